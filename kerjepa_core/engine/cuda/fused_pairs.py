"""One tile of ``reduce_pairs`` as a Triton kernel, which reads and writes the tile once."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kerjepa_core.engine.cuda.trace import translate_to_triton


class FusedPairReduction:
    """Evaluates ``pair``, which maps (u, N_i, N_j) to h and its derivatives, on a tile."""

    def __init__(self, pair: Callable[..., Sequence[Tensor]], like: Tensor) -> None:
        def compute_three_outputs(*inputs: Tensor) -> tuple[Tensor | float, ...]:
            h, h_u, *rest = pair(*inputs)
            return h, h_u, rest[0] if rest else 0.0

        self.formula, self.constants = translate_to_triton(compute_three_outputs, 3, like)

    def __call__(
        self,
        dots: Tensor,
        x_norms: Tensor,
        y_norms: Tensor,
        diagonal: int,
        unbiased: bool,
        sums: Tensor,
    ) -> Tensor:
        """Evaluate one tile, and accumulate its sums over j.

        Args:
            dots: Dot products of the centred samples, ``(batches, height, width)``.
            x_norms, y_norms: The centred and the uncentred squared norms of the samples i and j,
                ``(2, batches, height)`` and ``(2, batches, width)``.
            diagonal: The column offset at which a sample is paired with itself.
            unbiased: Exclude those pairs.
            sums: Accumulates h, dh/du and dh/dN, ``(3, batches, height)``.

        Returns:
            ``dots``, overwritten with dh/du.
        """
        batch_count, height, width = dots.shape
        with torch.cuda.device_of(dots):
            _reduce_row[(batch_count * height,)](
                *(dots, x_norms, y_norms, sums, self.constants),
                *(height, width, x_norms.stride(0), x_norms.stride(1), diagonal, int(unbiased)),
                formula=self.formula,
                block_size=128,
            )
        return dots


# Sizes and strides are not specialized, so a new batch size does not trigger a recompilation.
@triton.jit(
    do_not_specialize=["height", "width", "plane_stride", "n", "diagonal", "unbiased"],
    do_not_specialize_on_alignment=["x_norms", "y_norms", "sums"],
)
def _reduce_row(
    dots: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    sums: tl.tensor,
    constants: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    plane_stride: tl.tensor,
    n: tl.tensor,
    diagonal: tl.tensor,
    unbiased: tl.tensor,
    formula: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Reduce one row of a tile. The norms and sums are views with strides (plane_stride, n, 1)."""
    batch, i = tl.program_id(0) // height, tl.program_id(0) % height
    row = batch * n + i
    dots += tl.program_id(0) * width
    y_norms += batch * n
    zeros = tl.zeros([block_size], dots.dtype.element_ty)
    centred_x, norm_x = tl.load(x_norms + row), tl.load(x_norms + plane_stride + row)
    sum_h, sum_u, sum_n = zeros, zeros, zeros
    for start in range(0, width, block_size):
        j = start + tl.arange(0, block_size)
        in_bounds, on_diagonal = j < width, j == i + diagonal
        u = centred_x - 2 * tl.load(dots + j, in_bounds, 0.0) + tl.load(y_norms + j, in_bounds, 0.0)
        u = tl.where(on_diagonal | (u < 0), 0.0, u)
        h, h_u, h_n = formula(
            constants, u, norm_x, tl.load(y_norms + plane_stride + j, in_bounds, 0.0)
        )
        included = in_bounds & ((j != i + diagonal) | (unbiased == 0))
        h_u = tl.where(in_bounds & (j != i + diagonal), h_u, 0.0)
        tl.debug_barrier()  # all threads must finish reading before the overwrite
        tl.store(dots + j, h_u, in_bounds)
        sum_h += tl.where(included, h, 0.0)
        sum_u += h_u
        sum_n += tl.where(included, h_n, 0.0)
    sums += row
    tl.store(sums, tl.load(sums) + tl.sum(sum_h))
    tl.store(sums + plane_stride, tl.load(sums + plane_stride) + tl.sum(sum_u))
    tl.store(sums + 2 * plane_stride, tl.load(sums + 2 * plane_stride) + tl.sum(sum_n))
