"""Whether a step's saved activations fit in the free memory."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from kerjepa_core.training.backbone_forward import BackboneForward
from kerjepa_core.training.model import preserve_buffers
from kerjepa_core.training.schedule import Phase, ViewGroup

USABLE_FRACTION = 0.75  # of the free memory; the rest is for gradients, the optimizer and scoring

PROCESS_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# controller (empty in cgroup v2): (limit file, usage file, key of the page cache in memory.stat)
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
}


def needs_recomputation(
    forward: BackboneForward, phase: Phase, batch_size: int, free_bytes: float
) -> bool:
    """Return whether a step needs activation checkpointing to fit in ``free_bytes``.

    Raises:
        MemoryError: If the step does not fit either way.
    """
    required_bytes = estimate_activation_bytes(forward, phase, batch_size, recompute=False)
    if required_bytes <= USABLE_FRACTION * free_bytes:
        return False
    with suppress(ValueError):  # a model without activation checkpointing may still just fit
        required_bytes = estimate_activation_bytes(forward, phase, batch_size, recompute=True)
    if required_bytes > free_bytes:
        raise MemoryError(
            f"A step needs over {required_bytes / 1e9:.1f} GB, "
            f"and {free_bytes / 1e9:.1f} GB are free."
        )
    return forward.recompute


def get_free_bytes(device: torch.device) -> int:
    """Return the memory available on ``device``; on a CPU, within any container or Slurm limit."""
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *_read_cgroup_free_bytes()])
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def estimate_activation_bytes(
    forward: BackboneForward, phase: Phase, batch_size: int, *, recompute: bool
) -> float:
    """Extrapolate the bytes that autograd saves from batches of 2 and 4, so that weights cancel."""
    device, use_compile = forward.device, forward.use_compile

    def measure_saved_bytes(image_count: int, group: ViewGroup) -> int:
        storages = {}

        def record_storage(tensor: Tensor) -> None:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        size = group.augmentation.size
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda _: torch.empty(0)):
            forward(torch.zeros(image_count, 3, size, size, device=device), group.token_fraction)
        return sum(storage.nbytes() for storage in storages.values())

    forward.set_recompute(recompute)
    forward.use_compile = False  # these batch sizes do not occur in training
    cuda_devices = [device] if device.type == "cuda" else []
    try:
        with preserve_buffers(forward.backbone), torch.random.fork_rng(cuda_devices):
            return batch_size * sum(
                group.view_count
                * (measure_saved_bytes(4, group) - measure_saved_bytes(2, group))
                / 2
                for group in phase
            )
    finally:
        forward.use_compile = use_compile


def _read_cgroup_free_bytes() -> Iterator[int]:
    """Yield the unused memory of each cgroup above this process. The page cache counts as free."""
    lines = PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []
    for _, controller, path in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        limit_file, usage_file, cache_key = _CGROUP_FILES[controller]
        relative_path = Path(path.lstrip("/"))
        for ancestor in (relative_path, *relative_path.parents):
            directory = CGROUP_ROOT / controller / ancestor
            with suppress(OSError, ValueError):  # not mounted here, or the limit is "max"
                limit, usage = (int((directory / f).read_text()) for f in (limit_file, usage_file))
                statistics = dict(
                    map(str.split, (directory / "memory.stat").read_text().splitlines())
                )
                yield limit - usage + int(statistics.get(cache_key, 0))
