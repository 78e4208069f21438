"""The kernel Stein discrepancy, which needs only the prior's score s; paper Section 3.3.

KSD^2 = mean_ij h(z_i, z_j)
h(x, y) = s(x).s(y) k + s(x).grad_y k + s(y).grad_x k + tr grad_x grad_y k
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_widest_dtype
from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.blocks import Tile, iterate_tiles
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.interpolation import Precision
from kerjepa_core.engine.pairs import PairFormula
from kerjepa_core.losses.discrepancy import Euclidean
from kerjepa_core.losses.kernels import Kernel
from kerjepa_core.losses.priors import Prior


def compute_stein_kernel(
    kernel: Kernel, u: Tensor, scores_dot: Tensor, scores_along: Tensor, d: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Evaluate the Stein kernel h of k = phi(u), elementwise over pairs (x, y).

    Args:
        kernel: Gives phi.
        u: |x - y|^2.
        scores_dot: s(x).s(y).
        scores_along: (s(x) - s(y)).(x - y).
        d: The embedding dimension.

    Returns:
        h, dh/du, phi and phi'. The last two give the derivatives of h in the score terms.
    """
    phi, phi1, phi2, phi3 = kernel.profile(u, 3)
    bracket = scores_along + float(d)

    # h = s(x).s(y) phi - 2 [(s(x) - s(y)).(x - y) + d] phi' - 4 u phi''
    h = scores_dot * phi
    h.addcmul_(bracket, phi1, value=-2)
    h.addcmul_(u, phi2, value=-4)

    # dh/du = s(x).s(y) phi' - 2 [(s(x) - s(y)).(x - y) + d + 2] phi'' - 4 u phi'''
    h_u = scores_dot * phi1
    h_u.addcmul_(bracket.add_(2.0), phi2, value=-2)
    h_u.addcmul_(u, phi3, value=-4)
    return h, h_u, phi, phi1


class KSD(Euclidean):
    """The squared kernel Stein discrepancy to a prior, in O(n^2 d) time and O(n d) memory.

    Maps embeddings ``(..., n, d)`` to a scalar. With the IMQ kernel and beta < 1 the U-statistic
    is unbounded below, so train with ``estimator="v"``.

    Args:
        kernel: By default ``GaussianKernel()``. An omitted gamma is 2 / d, or 8 / min(d, 128) for
            the IMQ kernel, divided by the prior's variance.
        prior: A ``Prior`` or a ``CustomPrior``; by default ``GaussianPrior()``.
        options: Those of ``Discrepancy``, such as ``estimator`` and ``block_size``.

    Example:
        >>> z = torch.randn(4, 256, 16, requires_grad=True)
        >>> kj.KSD(kernel=kj.IMQKernel())(z).backward()
    """

    stein = True

    def spread_price(self, d: int) -> float:
        return 0.05 if self.prior.is_isotropic and not self.prior.score_is_linear else 0.0

    def mean_diagonal(self, d: int) -> float:
        # E h(Y, Y) = J phi(0) - 2 d phi'(0)
        kernel = self.kernel_at(d)
        return self.prior.mean_square_score(d) * kernel.peak + 2 * d * kernel.slope

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        return build_isotropic_ksd(self.kernel_at(d), self.prior, d)

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        if self._appends_scores():
            kernel = self.kernel_at(self._get_dimension(samples))
            return self._average_blocks(partial(_estimate_with_scores, kernel), samples, task)
        return super()._estimate(samples, task)

    def _appends_scores(self) -> bool:
        """Return whether each sample is [z, s(z)], so that autograd differentiates the score."""
        return not self.prior.is_isotropic

    def _prepare_samples(self, z: Tensor) -> Tensor:
        return torch.cat([z, self.prior.score(z)], dim=-1) if self._appends_scores() else z

    def _get_dimension(self, samples: Tensor) -> int:
        return samples.shape[-1] // (2 if self._appends_scores() else 1)


def build_isotropic_ksd(kernel: Kernel, prior: Prior, d: int) -> PairFormula:
    """Build the KSD for a score -c(Nx) x: h depends only on u and the squared norms Nx, Ny."""

    def pair(u: Tensor, nx: Tensor, ny: Tensor) -> Sequence[Tensor]:
        (cx, cx_slope), (cy, _) = prior.score_factor(nx, d), prior.score_factor(ny, d)
        half_product: Any = cx * (cy * 0.5)
        minus_mean: Any = cx * -0.5 - cy * 0.5

        # s(x).s(y) = cx cy G, with 2 G = Nx + Ny - u
        twice_g = (nx + ny).sub_(u)
        scores_dot = twice_g * half_product
        # (s(x) - s(y)).(x - y) = -[(cx + cy) u + (cx - cy)(Nx - Ny)] / 2
        scores_along = u * minus_mean
        if not prior.score_is_linear:
            c_diff, n_diff = cx - cy, nx - ny
            scores_along.addcmul_(c_diff, n_diff, value=-0.5)
        h, h_u, phi, phi1 = compute_stein_kernel(kernel, u, scores_dot, scores_along, d)

        # Through the score terms, dh/du gains (cx + cy) phi' - cx cy phi / 2, and
        # dh/dNx = cx cy phi / 2 + (cx - cy) phi' + c'(Nx) [cy G phi + (u + Nx - Ny) phi'].
        h_n = phi * half_product
        h_u.sub_(h_n).sub_(phi1 * minus_mean, alpha=2)
        if not prior.score_is_linear:
            h_c = twice_g.mul_(phi).mul_(cy * 0.5).addcmul_(n_diff.add_(u), phi1)
            h_n.addcmul_(c_diff, phi1).addcmul_(h_c, cx_slope)
        return h, h_u, h_n

    sharpness = kernel.slope if kernel.smoothness >= 2 else math.inf  # h has a cusp at u = 0
    return PairFormula(pair, sharpness=sharpness, singular_at_origin=prior.score_jumps)


def compute_stein_tiles(
    kernel: Kernel, z: Tensor, s: Tensor, task: EstimatorTask
) -> Iterator[tuple[Tile, Sequence[Tensor]]]:
    """Evaluate the Stein kernel for arbitrary scores, one tile at a time.

    Args:
        kernel: A kernel with a resolved gamma.
        z: Centred samples of shape ``(batches, n, d)``.
        s: The scores at the uncentred samples, of the same shape.
        task: The estimator, and this rank's shard of the pairs.

    Yields:
        Each tile with its h, dh/du, phi and phi', all ``(batches, height, width)``.
    """
    norms, score_dot_z = z.square().sum(-1), (s * z).sum(-1)
    for tile in iterate_tiles(z, task):
        b, i, j, _ = tile
        x, y, sx, sy = z[b, i], z[b, j], s[b, i], s[b, j]
        u = tile.compute_squared_distances(x @ y.mT, norms)
        # (s(x) - s(y)).(x - y) = s(x).x + s(y).y - s(x).y - x.s(y)
        scores_along = score_dot_z[b, i, None] + score_dot_z[b, None, j] - sx @ y.mT - x @ sy.mT
        terms = compute_stein_kernel(
            kernel, u, sx @ sy.mT, tile.clear_diagonal(scores_along), z.shape[-1]
        )
        yield tile, [tile.clear_diagonal(term) for term in terms] if task.unbiased else terms


def _estimate_with_scores(kernel: Kernel, samples: Tensor, task: EstimatorTask) -> Estimate:
    """Return the KSD of samples [z, s(z)], and its gradient in both halves."""
    z, s = samples.to(get_widest_dtype(samples)).chunk(2, dim=-1)
    z = z - z.mean(1, keepdim=True)  # same distances, less cancellation
    values, grad = z.new_zeros(len(z)), z.new_zeros(samples.shape)
    grad_z, grad_s = grad.chunk(2, dim=-1)
    for tile, (h, h_u, phi, phi1) in compute_stein_tiles(kernel, z, s, task):
        b, i, j, _ = tile
        values[b] += h.sum((1, 2))
        if task.gradient:
            # dh/dx = 2 dh/du (x - y) - 2 phi' (s(x) - s(y)),  dh/ds(x) = phi s(y) - 2 phi' (x - y)
            grad_z[b, i] += 2 * (_sum_differences(tile, h_u, z) - _sum_differences(tile, phi1, s))
            grad_s[b, i] += phi @ s[b, j] - 2 * _sum_differences(tile, phi1, z)
    pair_count = task.count_pairs(z.shape[1])
    return values / pair_count, grad.mul_(2 / pair_count)


def _sum_differences(tile: Tile, weights: Tensor, x: Tensor) -> Tensor:
    """Return sum_j weights_ij (x_i - x_j) over the tile."""
    b, i, j, _ = tile
    return tile.clear_diagonal(weights).sum(-1, keepdim=True) * x[b, i] - weights @ x[b, j]
