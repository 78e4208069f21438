"""The two terms of a run's loss: alignment and the regularizer."""

from typing import Any

import torch
from torch import Tensor, nn

from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.losses.objective import alignment
from kerjepa_core.losses.regularizers import Regularizer
from kerjepa_core.training.config import Config, build_configured_regularizer
from kerjepa_core.training.presets import NO_REGULARIZER


class Loss(nn.Module):
    """Alignment and the regularizer that ``config`` names. ``term`` is a checkpoint key."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.term, label, self.scale, self.source_digests = build_configured_regularizer(config)
        self.label = label if config.weight_scale else NO_REGULARIZER
        self.is_built_in = not self.source_digests
        self.adds_alignment = not getattr(self.term, "whole_objective", False)
        self.anchors = config.views if config.local_views and config.align_to == "global" else None

    def forward(self, z: Tensor, context: DistributedContext) -> tuple[Tensor, Tensor]:
        """Return the scalar alignment and regularizer of a global batch ``(views, n, d)``."""
        aligned = None
        if self.adds_alignment:
            aligned = alignment(self._map_to_alignment_space(z), anchors=self.anchors, local=True)
        # A built-in regularizer shards its work over the ranks. A custom loss gets all samples.
        value = self.term(context.get_local_shard(z, dim=1) if self.is_built_in else z)
        if not isinstance(value, Tensor) or value.numel() != 1:
            actual = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{self.label} must return a tensor of one number, got {actual}.")
        if z.requires_grad and not value.requires_grad:
            raise ValueError(f"{self.label} returned a value with no gradient: it cannot train.")
        value = self.scale * value.reshape(()).float()
        return torch.zeros_like(value) if aligned is None else aligned, value

    def is_scale_invariant(self, z: Tensor) -> bool:
        """Return whether the loss may leave the norm of ``z`` free, as a loss on angles does."""
        return not self.adds_alignment or self._map_to_alignment_space(z) is not z

    def settings(self, d: int) -> dict[str, Any]:
        """Return the loss's resolved settings at dimension ``d``, for the run's record."""
        get_term_settings = getattr(self.term, "settings", None)
        settings = get_term_settings(d) if callable(get_term_settings) else {}
        if self.is_built_in:
            return settings
        return settings | self.source_digests | {"whole_objective": not self.adds_alignment}

    def _map_to_alignment_space(self, z: Tensor) -> Tensor:
        return self.term.space(z) if isinstance(self.term, Regularizer) else z
