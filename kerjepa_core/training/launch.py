"""Joining the process group that ``torchrun`` launched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from kerjepa_core.engine.distributed import DistributedContext
from kerjepa_core.training.hardware import select_device


@contextmanager
def init_distributed(device_name: str) -> Iterator[DistributedContext]:
    """Select this rank's device and yield its context. Without ``torchrun`` there is one rank."""
    device = select_device(device_name, int(os.environ.get("LOCAL_RANK", 0)))
    owns_group = dist.is_torchelastic_launched() and not dist.is_initialized()
    if owns_group:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        if dist.is_initialized():
            cpu_group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=7))
            yield DistributedContext(
                device, dist.get_rank(), dist.get_world_size(), cpu_process_group=cpu_group
            )
        else:
            yield DistributedContext(device)
    finally:
        if owns_group:
            dist.destroy_process_group()
