"""The optimizers, their parameter groups and their learning rates."""

from collections.abc import Iterable
from typing import Any

import torch
from timm.layers import PatchEmbed
from torch import Tensor, nn

from kerjepa_core.training.config import Config
from kerjepa_core.training.hardware import has_bf16
from kerjepa_core.training.model import Encoder
from kerjepa_core.training.muon import Muon
from kerjepa_core.training.schedule import get_backbone_lr_factor

DEFAULT_PROBE_LR = 3e-3


def build_optimizers(
    config: Config, encoder: Encoder, probe: nn.Module, loss: nn.Module
) -> list[torch.optim.Optimizer]:
    """Return fused AdamW and, if ``config.optimizer`` is "muon", Muon for the backbone's matrices.

    Each parameter group holds its ``peak_lr`` and the name of its ``module``. Checkpoints index
    the optimizer state by the order of the parameters in these groups, so that order is fixed.
    """

    def make_group(
        module: str, params: Iterable[Tensor], lr: float, decay: float = 0
    ) -> dict[str, Any]:
        return {"module": module, "params": list(params), "peak_lr": lr, "weight_decay": decay}

    matrices = {m.weight for m in encoder.modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    muon_params = _select_muon_params(encoder.backbone, config)
    excluded = set(muon_params)
    groups = [
        make_group(
            name,
            (p for p in module.parameters() if p not in excluded and (p in matrices) == is_matrix),
            config.lr,
            config.weight_decay if is_matrix or config.decay_all else 0,
        )
        for is_matrix in (True, False)
        for name, module in encoder.named_children()
    ]
    groups.append(make_group("probe", probe.parameters(), config.probe_lr or DEFAULT_PROBE_LR))
    groups.append(make_group("loss", loss.parameters(), config.lr))
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, fused=True)]
    if muon_params:
        muon_lr = config.lr * config.muon_lr_scale
        muon = Muon(
            [make_group("backbone", muon_params, muon_lr, config.weight_decay)],
            momentum=config.muon_momentum,
            ns_steps=config.muon_iterations,
            dtype=torch.bfloat16 if has_bf16(muon_params[0].device) else torch.float32,
        )
        optimizers.append(muon)
    return optimizers


def set_learning_rates(
    optimizers: list[torch.optim.Optimizer], config: Config, lr_factor: float, step: int
) -> None:
    """Set each group's learning rate to its peak times ``lr_factor`` or its module's factor."""
    module_factors = {
        "backbone": lr_factor * get_backbone_lr_factor(step, config),
        "probe": 1 if config.probe_lr else lr_factor,
    }
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * module_factors.get(group["module"], lr_factor)


def _select_muon_params(backbone: nn.Module, config: Config) -> list[Tensor]:
    """Return the weights that mix channels. Patch embeddings and grouped convolutions use AdamW."""
    if config.optimizer != "muon":
        return []
    patch_embeddings = {m.proj for m in backbone.modules() if isinstance(m, PatchEmbed)}

    def uses_muon(layer: nn.Module) -> bool:
        if isinstance(layer, nn.Conv2d):
            return config.muon_convolutions and layer.groups == 1 and layer not in patch_embeddings
        return isinstance(layer, nn.Linear)

    weights: list[Any] = [layer.weight for layer in backbone.modules() if uses_muon(layer)]
    return list(dict.fromkeys(weights))
