"""The block estimator: a random partition of each batch, and the mean of the blocks' estimates.

This is the B-test statistic of Zaremba, Gretton and Blaschko (2013). Every pair of samples is
equally likely to share a block, so the mean of a block U-statistic is that of the whole batch.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_thread_count, get_widest_dtype
from kerjepa_core.engine.distributed import DistributedContext, EstimatorTask


def count_blocks(n: int, block_size: int | None) -> int:
    """Return ceil(n / block_size), or fewer if a block would otherwise hold a single sample."""
    return 1 if block_size is None else max(1, min(-(-n // block_size), n // 2))


def sample_sort_keys(z: Tensor, generator: torch.Generator | None) -> Tensor:
    """Sample one integer for each sample of ``z``. Sorting by them shuffles each batch."""
    device = z.device if generator is None else generator.device
    return torch.randint(2**62, z.shape[:-1], generator=generator, device=device).to(z.device)


def average_random_blocks(
    estimate: Callable[[Tensor, EstimatorTask], tuple[Tensor, Tensor]],
    z: Tensor,
    block_count: int,
    task: EstimatorTask,
) -> tuple[Tensor, Tensor]:
    """Compute sum_b (n_b / n) estimate(block b), for block sizes n_b that differ by at most 1.

    Args:
        estimate: Maps blocks ``(blocks, n_b, width)`` to their values and gradients.
        z: Samples of shape ``(batches, n, width)``.
        block_count: The number of blocks in each batch.
        task: Its ``sort_keys`` define the partition. The ranks divide the blocks between them.

    Returns:
        This rank's part of the values, ``(batches,)``, and of their gradient.
    """
    assert task.sort_keys is not None
    batch_count, n, width = z.shape
    offsets = n * torch.arange(batch_count, device=z.device)
    order, samples = task.sort_keys.argsort(dim=1) + offsets[:, None], z.flatten(0, 1)
    values, grad = z.new_zeros(batch_count, dtype=get_widest_dtype(z)), torch.zeros_like(samples)
    local_task = task._replace(ranks=DistributedContext())
    chunk_elements = 2**17 * get_thread_count() if z.is_cpu else 2**23  # on a CPU, cache-sized

    small_size, large_count = divmod(n, block_count)
    split = large_count * (small_size + 1)
    for size, indices in (small_size + 1, order[:, :split]), (small_size, order[:, split:]):
        blocks = indices.reshape(-1, size)
        block_values = values.new_zeros(len(blocks))
        for chunk in task.get_local_blocks(len(blocks), max(1, chunk_elements // (size * width))):
            index = blocks[chunk].flatten()
            selected = samples.index_select(0, index).view(-1, size, width)
            block_values[chunk], block_grad = estimate(selected, local_task)
            if task.gradient:
                grad.index_add_(0, index, block_grad.flatten(0, 1).to(grad.dtype), alpha=size / n)
        values += block_values.view(batch_count, indices.shape[1] // size).sum(1) * (size / n)
    return values, grad.view(z.shape)
