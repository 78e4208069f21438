"""Discrepancies to the uniform distribution on the unit sphere; after the paper's Appendix H.

The von Mises-Fisher kernel k = exp(kappa (t - 1)), t = x.y, is the Gaussian kernel with
gamma = kappa / 2, since u = 2 - 2 t on the sphere.
"""

from collections.abc import Sequence
from typing import Any

import mpmath
import torch
from torch import Tensor

from kerjepa_core.engine.interpolation import Precision
from kerjepa_core.engine.pairs import PairFormula
from kerjepa_core.engine.validation import as_float, check_positive
from kerjepa_core.losses.discrepancy import Discrepancy
from kerjepa_core.losses.kernels import GaussianKernel

DEFAULT_KAPPA = 2.0  # equivalent to gamma = 1 / (d variance) in R^d


class Spherical(Discrepancy):
    """Base class of the discrepancies on the unit sphere. Samples are normalized first."""

    def __init__(self, kappa: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.kappa = DEFAULT_KAPPA if kappa is None else kappa
        self._validate_options()

    def space(self, z: Tensor) -> Tensor:
        """Normalize ``(..., d)`` vectors to unit length. A zero vector maps to the first axis."""
        z = as_float(z)
        if z.shape[-1] < 2:
            raise ValueError(f"A spherical discrepancy requires d >= 2, got d = {z.shape[-1]}.")
        max_abs = z.detach().abs().amax(-1, keepdim=True)
        first_axis = torch.eye(1, z.shape[-1], dtype=z.dtype, device=z.device)
        z = torch.where(max_abs == 0, first_axis, z / torch.where(max_abs == 0, 1, max_abs))
        return z / z.norm(dim=-1, keepdim=True)

    def settings(self, d: int) -> dict[str, Any]:
        return super().settings(d) | {"kappa": float(self.kappa), "gamma": self.kappa / 2}

    def extra_repr(self) -> str:
        return f"kappa={self.kappa}, {super().extra_repr()}"

    def _prepare_samples(self, z: Tensor) -> Tensor:
        return self.space(z)

    def _validate_options(self) -> None:
        check_positive(kappa=self.kappa or 0)
        super()._validate_options()


class SphereMMD(Spherical):
    """The squared MMD from normalized embeddings to the uniform distribution on the sphere.

    Maps ``(..., n, d)`` with d >= 2 to the scalar mean_ij k(z_i, z_j) - C, where
    k = exp(kappa (x.y - 1)) and C = E k = exp(-kappa) 0F1(; d/2; kappa^2 / 4).

    Args:
        kappa: The kernel's concentration; by default 2.
        options: Those of ``Discrepancy``.

    Example:
        >>> loss = kj.SphereMMD(kappa=2.0)(torch.randn(4, 256, 16))
    """

    def mean_diagonal(self, d: int) -> float:
        return 1 - self._compute_prior_constant(d)

    def _compute_prior_constant(self, d: int) -> float:
        return float(mpmath.exp(-self.kappa) * mpmath.hyp0f1(d / 2, self.kappa**2 / 4))

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        kernel, constant = GaussianKernel(self.kappa / 2), self._compute_prior_constant(d)
        return PairFormula(
            pair=lambda u, nx, ny: kernel.profile(u, 1),
            unary=lambda norm2: (torch.full_like(norm2, -constant), torch.zeros_like(norm2)),
            sharpness=kernel.slope,
        )


class SphereKSD(Spherical):
    """The squared KSD from normalized embeddings to the uniform distribution on the sphere.

    Maps ``(..., n, d)`` with d >= 2 to a scalar. For the Stein operator
    (I - x x^T) grad - (d - 1) x, t = x.y and k = exp(kappa (t - 1)), it is the mean over pairs of::

        h = k [(d - 1)^2 t + kappa (d - 1 - (2 d - 1)(1 - t^2)) - kappa^2 t (1 - t^2)]

    Args:
        kappa: The kernel's concentration; by default 2.
        options: Those of ``Discrepancy``.

    Example:
        >>> loss = kj.SphereKSD(kappa=2.0)(torch.randn(4, 256, 16))
    """

    def mean_diagonal(self, d: int) -> float:
        return (d - 1) * (d - 1 + self.kappa)

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        kappa, kernel = float(self.kappa), GaussianKernel(self.kappa / 2)

        def pair(u: Tensor, nx: Tensor, ny: Tensor) -> Sequence[Tensor]:
            k, k_u = kernel.profile(u, 1)
            t = 1.0 - u * 0.5
            # h = k [(d - 1)^2 t + kappa (d - 1) - (1 - t^2) (kappa^2 t + kappa (2 d - 1))]
            sine2, damping = (t + 1.0) * u * 0.5, t * kappa**2 + kappa * (2 * d - 1)
            bracket = t * (d - 1.0) ** 2 + kappa * (d - 1) - sine2 * damping
            # dh/du = k' [...] - k d[...]/dt / 2
            bracket_t = t * damping * 2.0 - sine2 * kappa**2 + (d - 1.0) ** 2
            return k * bracket, k_u * bracket - k * bracket_t * 0.5

        return PairFormula(pair, sharpness=kernel.slope)
