"""The mean of a formula over all pairs of samples, with its gradient, one tile at a time."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_widest_dtype, has_full_precision_matmul, matmul
from kerjepa_core.engine.blocks import Tile, iterate_tiles
from kerjepa_core.engine.cuda import get_fused_reduction
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.interpolation import Precision
from kerjepa_core.engine.private_torch import are_transforms_active

# A formula allocates its own temporaries, so they cannot be preallocated. If all were freed at the
# end of a call, malloc would return their pages to the OS, and the next call would page-fault them
# back in. Holding the last tile of recent calls keeps those pages in the heap, to be reused.
_RECENT_TILES: deque[Sequence[Tensor]] = deque(maxlen=3)
_MAX_RETAINED_TILE_BYTES = 2**21


@dataclass
class PairFormula:
    """mean_ij h(u_ij, N_i, N_j) + mean_i r(N_i), for a symmetric h.

    u is a squared distance and N a squared norm. Both functions are elementwise.

    Attributes:
        pair: Maps (u, N_i, N_j) to h, dh/du and, unless it is zero, dh/dN_i.
        unary: Maps N to r and dr/dN.
        sharpness: h is nearly constant over a change in u below 1 / sharpness. It is infinite
            if h has a cusp at u = 0, which amplifies the rounding of u.
        singular_at_origin: Whether h divides by the norms, which amplifies rounding near 0.
        fused_cache: The Triton kernels built from this formula.
    """

    pair: Callable[[Tensor, Tensor, Tensor], Sequence[Tensor]]
    unary: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
    sharpness: float = 0.0
    singular_at_origin: bool = False
    fused_cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def is_accurate_in_float32(self, z: Tensor) -> bool:
        """Return whether float32 is accurate enough for the samples ``z``.

        Large norms cause cancellation in u = Nx + Ny - 2 x.y, and small norms in the sum of nearly
        equal values of h. The cube of an extreme sharpness overflows or underflows.
        """
        min_norm, max_norm = (self.sharpness * float(x) for x in z.square().sum(-1).aminmax())
        large_enough = (min_norm if self.singular_at_origin else max_norm) > 0.02
        return large_enough and max_norm < 256 and 1e-6 < self.sharpness < 1e6


def reduce_pairs(
    get_formula: Callable[[Precision], PairFormula], z: Tensor, task: EstimatorTask
) -> tuple[Tensor, Tensor]:
    """Average a formula over the pairs of each batch, in float32 where that is accurate enough.

    On a GPU, inspecting ``z`` would synchronize the device, so the dtype is always float64,
    which TF32 settings do not affect.

    Args:
        get_formula: Returns the formula for a precision.
        z: Samples of shape ``(batches, n, d)``.
        task: The estimator, and this rank's shard of the pairs.

    Returns:
        This rank's part of the values, ``(batches,)``, and of their gradient, ``(batches, n, d)``.
    """
    dtype = get_widest_dtype(z)
    if z.is_cpu and z.dtype == torch.float32 and has_full_precision_matmul(z):
        float32_formula = get_formula(Precision(z.device, z.dtype, z.dtype))
        if float32_formula.is_accurate_in_float32(z):
            dtype = z.dtype
    formula, z = get_formula(Precision(z.device, dtype, z.dtype)), z.to(dtype)

    batch_count, n, _ = z.shape
    centred = z - z.mean(1, keepdim=True)  # same distances, less cancellation
    norms = torch.stack([centred.square().sum(-1), z.square().sum(-1)])
    sums = z.new_zeros(3, batch_count, n)  # over j, of h, dh/du and dh/dN
    grad = torch.zeros_like(z)
    has_tangents, fused = are_transforms_active(), None  # true in a Hessian-vector product
    if not has_tangents:
        fused = get_fused_reduction("pairs", [formula.pair], z, formula.fused_cache)
    area, upper_triangle = 2**24 if fused else None, not (task.gradient or fused)
    last_tile: Sequence[Tensor] = ()
    for tile in iterate_tiles(z, task, area=area, upper_triangle=upper_triangle):
        b, i, j, multiplicity = tile
        dots = matmul(centred[b, i], centred[b, j].mT)
        if fused:
            x_norms, y_norms = norms[:, b, i], norms[:, b, j]
            h_u = fused(dots, x_norms, y_norms, i.start - j.start, task.unbiased, sums[:, b, i])
        else:
            u = tile.compute_squared_distances(dots, norms[0])
            terms = formula.pair(u, norms[1, b, i, None], norms[1, b, None, j])
            h_u, last_tile = terms[1], (dots, *terms)
            for index, term in enumerate(terms if task.gradient else terms[:1]):
                if task.unbiased or term is h_u:  # u is constant on the diagonal
                    tile.clear_diagonal(term)
                sums[index, b, i].add_(term.sum(-1), alpha=multiplicity)
        if task.gradient:
            grad[b, i].add_(matmul(h_u, centred[b, j]), alpha=-4 / task.count_pairs(n))
    if (
        z.is_cpu
        and last_tile
        and not has_tangents
        and last_tile[0].nbytes <= _MAX_RETAINED_TILE_BYTES
    ):
        _RECENT_TILES.append(last_tile)

    # By symmetry, sample i has the gradient 4 mean_j [dh/du (z_i - z_j) + dh/dN z_i].
    sums /= task.count_pairs(n)
    if formula.unary is not None and task.ranks.rank == 0:
        r, r_n = formula.unary(norms[1])
        sums[0].add_(r, alpha=1 / n)
        sums[2].add_(r_n, alpha=0.5 / n)
    if task.gradient:
        grad.addcmul_(sums[1, ..., None], centred, value=4)
        grad.addcmul_(sums[2, ..., None], z, value=4)
    return sums[0].sum(-1, dtype=get_widest_dtype(z)), grad


def reduce_weighted_pairs(
    formula: PairFormula, z: Tensor, groups: Tensor, weights: Tensor, task: EstimatorTask
) -> tuple[Tensor, Tensor]:
    """Compute sum_ij w_ij h(u_ij), where w_ij depends on the groups of the samples i and j.

    Args:
        formula: Its ``pair`` must depend on u alone, and accept any dtype. ``unary`` is ignored.
        z: Samples of shape ``(batches, n, d)``.
        groups: The one-hot group of each sample, ``(batches, n, groups)``.
        weights: The symmetric weight of each pair of groups, ``(batches, groups, groups)``.
        task: The estimator, and this rank's shard of the pairs.

    Returns:
        This rank's part of the values, ``(batches,)``, and of their gradient, ``(batches, n, d)``.
    """
    is_cpu_float32 = z.is_cpu and z.dtype == torch.float32 and has_full_precision_matmul(z)
    z = z.to(get_widest_dtype(z))
    z = z - z.mean(1, keepdim=True)  # same distances, less cancellation
    wide_operands = [z, z.square().sum(-1), groups.to(z), (groups @ weights).to(z)]
    operands, min_u = wide_operands, 0.0
    if is_cpu_float32 and formula.sharpness == math.inf:
        # A cusp amplifies the rounding of u only for close pairs, which are rare at a large d.
        min_u = 0.01 * float(wide_operands[1].max())
        is_cpu_float32 = 1e-6 < min_u < 1e12
    elif is_cpu_float32:
        is_cpu_float32 = formula.is_accurate_in_float32(z)
    if is_cpu_float32:
        operands = [operand.float() for operand in wide_operands]

    def compute_distances(tile: Tile) -> Tensor:
        z, norms, *_ = operands
        dots = matmul(z[tile.b, tile.i], z[tile.b, tile.j].mT)
        return tile.compute_squared_distances(dots, norms)

    values, grad, slope_sums = z.new_zeros(len(z)), *map(torch.zeros_like, operands[:2])
    for tile in iterate_tiles(z, task, upper_triangle=True):
        b, i, j, multiplicity = tile
        u = compute_distances(tile)
        if min_u and operands is not wide_operands and tile.find_min_off_diagonal(u) < min_u:
            operands = wide_operands  # for the remaining tiles too
            u, grad, slope_sums = compute_distances(tile), grad.double(), slope_sums.double()
        z, norms, groups, row_weights = operands
        h, h_u = formula.pair(u, norms[b, i, None], norms[b, None, j])
        w = row_weights[b, i] @ groups[b, j].mT
        if task.unbiased:
            tile.clear_diagonal(w)
        values[b].add_(h.mul_(w).sum(-1).sum(-1, dtype=values.dtype), alpha=multiplicity)
        if not task.gradient:
            continue
        # Sample i has the gradient 4 sum_j w dh/du (z_i - z_j). A tile above the diagonal also
        # stands for its transpose.
        slopes = tile.clear_diagonal(h_u.mul_(w))
        for rows, columns, tile_slopes in [(i, j, slopes), (j, i, slopes.mT)][:multiplicity]:
            slope_sums[b, rows].add_(tile_slopes.sum(-1))
            grad[b, rows].sub_(matmul(tile_slopes, z[b, columns]))
    return values, grad.addcmul_(slope_sums[..., None], operands[0]).mul_(4)
