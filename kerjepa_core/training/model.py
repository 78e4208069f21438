"""The encoder: any timm backbone, then the projector whose outputs the losses see."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import timm
import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

from kerjepa_core.choices import check_choice
from kerjepa_core.training.config import Config
from kerjepa_core.training.convnet import initialize_neutral_head
from kerjepa_core.training.hardware import select_precision

# These arguments of timm's load weights. They belong to a run's start, and not to its architecture.
LOADING_ARGS = ("pretrained", "pretrained_cfg", "pretrained_cfg_overlay", "checkpoint_path")
# timm changes the batch-norm epsilon of these architectures when pretrained=True.
PRETRAINED_BN_EPS = {"fbnetc_100": 1e-3}


def check_backbone(name: str) -> None:
    """Raise ValueError unless timm knows the architecture in ``name`` and its optional tag."""
    architecture, _, tag = name.partition(".")
    check_choice("timm backbone", architecture, timm.list_models())
    if tag:
        check_choice("pretrained model", name, timm.list_pretrained(f"{architecture}.*"))


def get_backbone_args(config: Config) -> dict[str, Any]:
    """Return the arguments with which timm builds the run's backbone, without loading weights."""
    check_backbone(config.backbone)
    args: dict[str, Any] = {"num_classes": 0}
    if getattr(timm.get_pretrained_cfg(config.backbone), "fixed_input_size", False):
        args["img_size"] = config.image_size
        if len(set(_get_input_sizes(config).values())) > 1:
            args["dynamic_img_size"] = True
    if config.backbone.partition(".")[0] in PRETRAINED_BN_EPS:
        args["bn_eps"] = 1e-5  # explicit, so that an export does not get the pretrained value
    if config.drop_path:
        args["drop_path_rate"] = config.drop_path
    return args | {k: v for k, v in config.backbone_args.items() if k not in LOADING_ARGS}


def create_backbone(name: str, args: dict[str, Any]) -> Any:
    """Call ``timm.create_model``, and raise ValueError if the model rejects ``args``."""
    try:
        return timm.create_model(name, **copy.deepcopy(args))  # some models edit their arguments
    except (TypeError, AssertionError) as error:
        raise ValueError(
            f"timm cannot build {name} with {args}: {error}. Change backbone_args, or the setting "
            "behind that argument (drop_path, image_size, eval_size, early_size)."
        ) from error


class Encoder(nn.Module):
    """Maps images ``(n, 3, H, W)`` to embeddings ``(n, dim)``. ``config.seed`` seeds the weights.

    ``backbone`` alone gives the ``(n, width)`` features that downstream tasks use.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # preserves the caller's RNG state
            torch.default_generator.manual_seed(config.seed)
            self.backbone = create_backbone(config.backbone, get_backbone_args(config))
            initialize_neutral_head(self.backbone)
            self.width: int = self.backbone.head_hidden_size
            self.projector = _build_projector(self.width, config)
        for layer in self.backbone.modules():
            if isinstance(layer, nn.GroupNorm) and layer.affine:
                layer.register_forward_pre_hook(_cast_to_weight_dtype)

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone(images))


def _cast_to_weight_dtype(norm: Any, inputs: tuple[Tensor]) -> Tensor:
    """Keep a group norm in float32 under CPU autocast, whose bf16 kernel is much slower."""
    return inputs[0].to(norm.weight.dtype)


def _build_projector(width: int, config: Config) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Linear(width, config.head_dim)] if config.head_dim else []
    width, hidden = config.head_dim or width, config.projector_dim
    for _ in range(config.projector_layers):
        layers += (
            nn.Linear(width, hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(inplace=True),
        )
        width = hidden
    return nn.Sequential(*layers, nn.Linear(hidden, config.dim))


def get_patch_size(backbone: nn.Module) -> int:
    """Return the side of a ViT's patches, or 1 for a backbone that accepts any image size."""
    embed = getattr(backbone, "patch_embed", None)
    needs_whole_patches = isinstance(embed, PatchEmbed) and not embed.dynamic_img_pad
    return math.lcm(*embed.patch_size) if needs_whole_patches else 1  # type: ignore[union-attr]


@torch.no_grad()
def check_input_sizes(backbone: nn.Module, config: Config) -> None:
    """Raise ValueError if ``backbone`` would reject or crop views of the configured sizes."""
    if (channels := config.backbone_args.get("in_chans", 3)) != 3:
        raise ValueError(
            f"in_chans must be 3, got {channels!r}. Every image is read as red, green and blue, "
            "and a grey one as three equal channels, so leave in_chans out."
        )
    patch_size = get_patch_size(backbone)
    for name, size in _get_input_sizes(config).items():
        if size % patch_size:
            raise ValueError(
                f"{name} {size} is not a multiple of {config.backbone}'s {patch_size} px patches. "
                f"Try {size - size % patch_size + patch_size}."
            )
        try:
            backbone.eval()(torch.zeros(1, 3, size, size))
        except (RuntimeError, AssertionError, ValueError) as error:
            pretrained_cfg: Any = backbone.pretrained_cfg
            cause = str(error).partition("\n")[0]
            raise ValueError(
                f"{config.backbone} cannot take {name} {size}; it was made for "
                f"{pretrained_cfg['input_size'][-1]} px. timm says: {cause}"
            ) from error


def select_training_precision(backbone: nn.Module, config: Config, device: torch.device) -> str:
    """Return "bf16" if it is native and gets this backbone's gradients right; else "fp32".

    oneDNN returns uninitialised memory as the bf16 gradient of a strided or wide convolution whose
    input is no larger than its padding.
    """
    precision, unsafe = select_precision(config.precision, device), []
    if device.type != "cpu" or precision != "bf16":
        return precision

    def check_convolution(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        padding = 0 if isinstance(layer.padding, str) else max(layer.padding)
        unsafe.append(min(inputs[0].shape[2:]) <= padding and padding + max(layer.stride) > 2)

    side = min(_get_input_sizes(config).values())
    with torch.no_grad(), ExitStack() as hooks:
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(check_convolution))
        backbone.eval()(torch.zeros(1, 3, side, side))
    if any(unsafe) and config.precision == "bf16":
        raise ValueError(
            f"At {side} px, torch computes {config.backbone}'s bf16 gradients wrongly on a CPU. "
            "Leave out precision, or raise image_size."
        )
    return "fp32" if any(unsafe) else precision


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Restore the buffers of ``model``, such as batch-norm statistics, on exit."""
    saved_buffers = [buffer.clone() for buffer in model.buffers()]
    yield
    for buffer, value in zip(model.buffers(), saved_buffers, strict=True):
        buffer.copy_(value)


def _get_input_sizes(config: Config) -> dict[str, int]:
    """Return each image size that the backbone will see, by the name of its setting."""
    names = ["image_size", "eval_size", "early_size"]
    if config.local_views:
        names.append("local_size")
    return {name: size for name in names if (size := getattr(config, name))}
