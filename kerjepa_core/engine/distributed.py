"""Collective operations on a batch that is sharded over the ranks of ``torch.distributed``.

Every rank gathers all samples and computes a shard of the work, and the partial results are summed.
"""

from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup | None"
T = TypeVar("T")
Count = TypeVar("Count", int, Tensor)


class DistributedContext(NamedTuple):
    """This process's position in a process group. With one rank, no method communicates."""

    device: torch.device = torch.device("cpu")
    rank: int = 0
    size: int = 1
    group: Group = None
    cpu_process_group: Group = None
    """Carries Python objects. Its timeout allows a rank to decode images for longer than NCCL's."""

    @classmethod
    def from_group(cls, local: bool, group: Group) -> "DistributedContext":
        """Look up ``group`` (None for the default one), or return a single rank if ``local``."""
        if local or not (dist.is_available() and dist.is_initialized()):
            return cls()
        if dist.get_rank(group) < 0:
            raise ValueError("This process is not in `group`. Give each process its own group.")
        return cls(rank=dist.get_rank(group), size=dist.get_world_size(group), group=group)

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def get_local_shard(self, batch: Tensor, dim: int = 0) -> Tensor:
        """Return this rank's chunk of a global ``batch`` along ``dim``."""
        return batch.chunk(self.size, dim)[self.rank]

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum ``tensor`` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite ``tensor`` with rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=0)
        return tensor

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's picklable ``value``."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, src=0, group=self.cpu_process_group)
        return values[0]

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's picklable ``value``, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.cpu_process_group)
        return values

    def all_gather_samples(self, z: Tensor) -> tuple[Tensor, slice]:
        """Concatenate every rank's ``(batches, n, d)`` tensor along n, without a gradient.

        Returns:
            The global batch, and the slice of it that this rank contributed. Ranks may differ in n.
        """
        if self.size == 1:
            return z, slice(None)
        local_shape = torch.tensor([*z.shape, z.element_size()], device=z.device)
        shapes = torch.stack(self._all_gather(local_shape)).tolist()
        if len({(batches, d, size) for batches, _, d, size in shapes}) > 1:
            raise ValueError(
                "Ranks may differ only in their number of samples, but their "
                f"[batches, samples, columns, bytes per element] are {shapes}. "
                "A mask counts as a column."
            )
        counts = [shape[1] for shape in shapes]
        shards = self._all_gather(torch.nn.functional.pad(z, (0, 0, 0, max(counts) - z.shape[1])))
        gathered = torch.cat([shard[:, :n] for shard, n in zip(shards, counts, strict=True)], dim=1)
        start = sum(counts[: self.rank])
        return gathered, slice(start, start + z.shape[1])

    def all_gather_with_grad(self, x: Tensor) -> Tensor:
        """Concatenate every rank's ``(views, n, width)`` tensor along n, differentiably.

        All ranks must have the same n, so the host does not wait for the device.
        """
        if self.size == 1:
            return x
        before, after = self.rank * x.shape[1], (self.size - 1 - self.rank) * x.shape[1]
        return _AllReduce.apply(torch.nn.functional.pad(x.float(), (0, 0, before, after)), self)

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        tensor = tensor.contiguous()
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, group=self.group)
        return gathered


class _AllReduce(torch.autograd.Function):
    """The sum over ranks, whose gradient is also the sum over ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, context: DistributedContext) -> Tensor:
        ctx.context = context
        return context.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(grad_output, ctx.context), None


class EstimatorTask(NamedTuple):
    """What this rank computes: a U- or V-statistic, with or without its gradient."""

    unbiased: bool
    gradient: bool
    ranks: DistributedContext = DistributedContext()
    sort_keys: Tensor | None = None
    """Random integers ``(batches, n)``, equal on all ranks, if the batches are split in blocks."""

    def get_local_blocks(self, total: int, size: int) -> list[slice]:
        """Split this rank's shard of ``range(total)`` into slices of at most ``size`` indices."""
        start, stop = (total * (self.ranks.rank + i) // self.ranks.size for i in (0, 1))
        return [slice(i, min(i + size, stop)) for i in range(start, stop, size)]

    def count_pairs(self, n: Count) -> Count:
        return n * (n - 1) if self.unbiased else n * n
