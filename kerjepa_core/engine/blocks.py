"""Splits long sums into blocks, so that memory stays linear in the number of samples."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_thread_count
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.private_torch import are_transforms_active

_MAX_CPU_PROJECTED_VALUES = 2**20  # projected values in one block
TERMS = 2**17  # terms in one block of sum_blocks


class Tile(NamedTuple):
    """The pairs of samples ``i`` and ``j`` in the batches ``b``, counted ``multiplicity`` times."""

    b: slice
    i: slice
    j: slice
    multiplicity: int = 1

    def clear_diagonal(self, terms: Tensor) -> Tensor:
        """Zero the entries of ``terms`` that pair a sample with itself, in place."""
        terms.diagonal(self.i.start - self.j.start, 1, 2).zero_()
        return terms

    def find_min_off_diagonal(self, u: Tensor) -> float:
        """Return the smallest squared distance between distinct samples."""
        diagonal = u.diagonal(self.i.start - self.j.start, 1, 2)
        diagonal.fill_(torch.inf)
        minimum = float(u.amin())
        diagonal.zero_()
        return minimum

    def compute_squared_distances(self, dots: Tensor, norms: Tensor) -> Tensor:
        """Compute u = |x|^2 + |y|^2 - 2 x.y in place.

        Args:
            dots: The tile's dot products, ``(batches, height, width)``. Overwritten.
            norms: The squared norms of all samples, ``(batches, n)``.

        Returns:
            The squared distances, in the shape of ``dots``.
        """
        out = None if are_transforms_active() else dots  # forward-mode AD does not support `out`
        u = torch.sub(norms[self.b, self.i, None], dots, alpha=2, out=out)
        return self.clear_diagonal(u.add_(norms[self.b, None, self.j]).clamp_min_(0))


def get_tile_shape(z: Tensor, area: int | None) -> tuple[int, int, int]:
    """Return (batches, height, width) of a tile of ``area`` pairs; by default cache-sized."""
    _, n, d = z.shape
    area = area or (2**16 * get_thread_count() * (1 if d < 512 else 4) if z.is_cpu else 2**21)
    width = min(n, area // 256)
    height = min(n, area // width)
    return area // (width * height), height, width


def iterate_tiles(
    z: Tensor, task: EstimatorTask, *, area: int | None = None, upper_triangle: bool = False
) -> Iterator[Tile]:
    """Iterate over the tiles that cover this rank's pairs of samples.

    Args:
        z: Samples of shape ``(batches, n, d)``.
        task: Selects this rank's shard of the samples ``i``.
        area: The number of pairs in a tile. By default a tile fits the cache.
        upper_triangle: Skip the tiles below the diagonal, and count those above it twice. This
            gives the total of a symmetric function, but not its sum for each sample.
    """
    (batch_count, n, _), (depth, height, width) = z.shape, get_tile_shape(z, area)
    for first_batch, i in itertools.product(
        range(0, batch_count, depth), task.get_local_blocks(n, height)
    ):
        spans = [(i.start, i.stop, 1), (i.stop, n, 2)] if upper_triangle else [(0, n, 1)]
        for start, stop, multiplicity in spans:
            for j in range(start, stop, width):
                yield Tile(
                    slice(first_batch, first_batch + depth),
                    i,
                    slice(j, min(j + width, stop)),
                    multiplicity,
                )


def get_direction_block_size(z: Tensor, copies: int = 1) -> int:
    """Return how many directions to project ``z`` on at once, given ``copies`` live results."""
    return max(
        64, (_MAX_CPU_PROJECTED_VALUES if z.is_cpu else 2**25) // (copies * z[..., 0].numel())
    )


def sum_blocks(
    compute_block: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    count: int,
    width: int,
    least: int = 32,
) -> Tensor:
    """Sum a function over blocks of indices, recomputing each block in the backward pass.

    Args:
        compute_block: Called as ``compute_block(index_slice, *inputs)``.
        inputs: The only tensors that receive a gradient.
        count: The number of indices.
        width: The number of terms for each index, which sets the block size.
        least: The minimum block size.

    Returns:
        The sum of the results over all blocks.
    """
    blocks = EstimatorTask(unbiased=False, gradient=True).get_local_blocks(
        count, max(least, TERMS // width)
    )
    return _RecomputedSum.apply(compute_block, blocks, *inputs)


class _RecomputedSum(torch.autograd.Function):
    """Recomputes each block in the backward pass, and keeps no autograd graph for it.

    torch.utils.checkpoint keeps a small graph for each block. Those fragment the heap, and the
    process grows as if it had kept every block.
    """

    @staticmethod
    def forward(
        ctx: Any, compute_block: Callable[..., Tensor], blocks: list[slice], *inputs: Tensor
    ) -> Any:
        ctx.compute_block, ctx.blocks = compute_block, blocks
        ctx.save_for_backward(*inputs)
        return sum(compute_block(block, *inputs) for block in blocks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        leaves = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            for block in ctx.blocks:
                ctx.compute_block(block, *leaves).backward(grad_output)
        return None, None, *(leaf.grad for leaf in leaves)
