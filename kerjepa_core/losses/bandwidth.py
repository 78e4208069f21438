"""Bandwidths that change between calls: the median heuristic, and a gamma that is a tensor.

A formula is built for a constant gamma, so both evaluate a copy of the loss at a float gamma.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_widest_dtype
from kerjepa_core.engine.autograd import EstimatorModule
from kerjepa_core.engine.private_torch import are_transforms_active
from kerjepa_core.engine.random_state import preserve_random_state
from kerjepa_core.engine.validation import as_float, check_positive

MAX_MEDIAN_SAMPLES = 1024


def compute_median_squared_distance(z: Tensor) -> float:
    """Return the median of |z_i - z_j|^2 over i < j, for at most 1,024 evenly spaced samples.

    Args:
        z: One batch of shape ``(n, d)``.
    """
    u = torch.pdist(z.detach()[:: math.ceil(len(z) / MAX_MEDIAN_SAMPLES)]).square()
    return float(u.median() - (-u).median()) / 2  # the mean of the lower and the upper median


class BandwidthModule(EstimatorModule):
    """Base class of the losses whose gamma may be a tensor."""

    def _get_tensor_gamma(self) -> Tensor | None:
        return None

    def _replace_gamma(self, gamma: float, d: int) -> "BandwidthModule":
        """Return an equivalent loss for dimension ``d``, with a constant ``gamma``."""
        raise NotImplementedError

    def _compute_loss(self, z: Tensor, mask: Tensor | None, mean: bool) -> Tensor:
        if (gamma := self._get_tensor_gamma()) is None:
            return super()._compute_loss(z, mask, mean)
        compute: Any = self._compute_with_tensor_gamma
        if torch.compiler.is_compiling():  # each value of gamma would be compiled anew
            compute = torch.compiler.disable(compute)
        return compute(gamma, as_float(z), mask, mean)

    def _compute_with_tensor_gamma(
        self, gamma: Tensor, z: Tensor, mask: Tensor | None, mean: bool
    ) -> Tensor:
        """Evaluate the loss D at the value of ``gamma``, and make it twice differentiable in it.

        The prior's terms are interpolated integrals that autograd cannot follow, so the derivatives
        in s = log(gamma) are central differences in float64, with common random numbers::

            D(s) = D(0) + s [D(h) - D(-h)] / (2 h) + s^2 [D(h) - 2 D(0) + D(-h)] / (2 h^2)
        """
        value = float(gamma.detach())
        check_positive(gamma=value)

        def compute_at(offset: float, z: Tensor) -> Tensor:
            loss = self._replace_gamma(value * math.exp(offset), z.shape[-1])
            with preserve_random_state(self.generator, z.device, enabled=offset != 0):
                return loss._compute_loss(z, mask, mean)

        if not (are_transforms_active() or (gamma.requires_grad and torch.is_grad_enabled())):
            return compute_at(0, z)
        wide_z = z.to(get_widest_dtype(z))
        # This h balances truncation against rounding. Frequencies are sampled in float32.
        h = torch.finfo(wide_z.dtype if self._is_pairwise() else torch.float32).eps ** 0.25
        below, above, centre = (compute_at(offset, wide_z) for offset in (-h, h, 0))
        log_gamma = gamma.reshape(()).to(wide_z).log()
        t = (log_gamma - log_gamma.detach()) / h  # s / h, whose value is 0
        correction = t * (above - below) / 2 + t * t * (above - 2 * centre + below) / 2
        return (centre + correction).to(z.dtype)
