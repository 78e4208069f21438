"""A penalty on batches that are much wider than the prior, for losses that cannot shrink them.

On such a batch, Gauss-Hermite knots alias, random frequencies give a gradient dominated by noise,
and a KSD with a bounded score decreases outward. The named regularizers of these types add::

    p E h(Y, Y) max(R / limit - 1, 0),    R^8 = mean_i r_i^8,    r_i = |z_i| / sqrt(d + 1)

The eighth power makes the radius R sensitive to a few outliers, but not to Laplace tails.
The weight p must exceed the loss's outward radial gradient. A much larger p would inflate Adam's
second-moment estimate and slow the subsequent steps.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class NormPenalty(NamedTuple):
    """The penalty ``weight * max(R / limit - 1, 0)`` on the radius R of each batch."""

    limit: float
    weight: float

    @classmethod
    def from_discrepancy(cls, discrepancy: Any, d: int) -> "NormPenalty":
        """Set the limit to twice the prior's std, or lower if the knots alias sooner."""
        prior = discrepancy.prior
        std = math.sqrt(min(prior.variance(d), 2 * prior.typical_square(d)))
        limit = 2 * std
        if getattr(discrepancy, "knots", None):
            aliasing_limit = (2 / discrepancy.kernel_at(d).bandwidth) ** 0.5
            limit = min(limit, max(1.5 * std, aliasing_limit))
        return cls(limit, discrepancy.spread_price(d) * discrepancy.mean_diagonal(d))

    def apply(self, z: Tensor, values: Tensor, grad: Tensor) -> None:
        """Add the penalty and its gradient in place.

        Args:
            z: Samples of shape ``(batches, n, d)``.
            values: The loss of each batch, ``(batches,)``.
            grad: Its gradient, ``(batches, n, d)``.
        """
        _, n, d = z.shape
        norms, unit = torch.linalg.vector_norm(z, dim=2, keepdim=True), math.sqrt(d + 1)
        if z.is_cpu and float(norms.max()) <= self.limit * unit:  # a GPU would synchronize
            return
        max_norm = norms.amax(1, keepdim=True).clamp_min(self.limit)  # prevents overflow
        radius = (norms / max_norm).pow(8).mean(1, keepdim=True).pow(1 / 8) * max_norm / unit
        values += (radius.flatten() / self.limit - 1).clamp_min(0) * self.weight
        # dR/dz_i = (r_i / R)^6 z_i / (n (d + 1) R)
        slope = (norms / (radius * unit)).pow(6) / (radius * (n * (d + 1)))
        grad.addcmul_(z, slope.where(radius > self.limit, 0), value=self.weight / self.limit)
