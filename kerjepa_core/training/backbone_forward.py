"""The backbone's forward pass in training: its precision, compilation and checkpointing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from kerjepa_core.training import hardware
from kerjepa_core.training.config import Config
from kerjepa_core.training.convnet import compute_convnet_features, has_neutral_head
from kerjepa_core.training.model import select_training_precision
from kerjepa_core.training.vit import compute_vit_features, is_plain_vit, select_attention_backend


class BackboneForward:
    """Computes ``backbone(views)`` by the fastest code path for the backbone and ``device``."""

    def __init__(self, backbone: Any, config: Config, device: torch.device) -> None:
        self.backbone, self.device = backbone, device
        self.precision = select_training_precision(backbone, config, device)
        self.use_compile = config.compile and hardware.supports_triton(device)
        self.recompute = False
        self.is_plain_vit = is_plain_vit(backbone)
        self._forward: Callable[..., Tensor] = _call_module
        if has_neutral_head(backbone):
            self._forward = compute_convnet_features
            nn.ModuleList([backbone.conv_head, backbone.norm_head]).requires_grad_(False)
        if not self.is_plain_vit:
            backbone.to(memory_format=torch.channels_last)

    def __call__(self, views: Tensor, token_fraction: float) -> Tensor:
        """Map ``(n, 3, H, W)`` views to ``(n, width)``. Only a plain ViT drops tokens."""
        with hardware.autocast(self.device, self.precision):
            if self.is_plain_vit:
                return compute_vit_features(
                    self.backbone,
                    views,
                    token_fraction=token_fraction,
                    compile=self.use_compile,
                    recompute=self.recompute,
                )
            views = views.contiguous(memory_format=torch.channels_last)
            is_short = views.shape[-1] <= 48 and not self.recompute
            with select_attention_backend(views, is_short=is_short):
                return hardware.maybe_compile(self._forward, self.use_compile)(self.backbone, views)

    def set_recompute(self, enabled: bool) -> None:
        """Turn activation checkpointing on or off. Raise ValueError if the model lacks it."""
        if enabled != self.recompute and not self.is_plain_vit:
            try:
                self.backbone.set_grad_checkpointing(enabled)
            except (AttributeError, AssertionError):
                name = type(self.backbone).__name__
                raise ValueError(f"timm cannot recompute the activations of a {name}.") from None
        self.recompute = enabled


def _call_module(model: nn.Module, images: Tensor) -> Tensor:
    return model(images)
