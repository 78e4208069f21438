"""Repeats a call's random directions, frequencies or blocks in the next call."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from kerjepa_core.engine.private_torch import suspend_transforms


@contextmanager
def preserve_random_state(
    generator: torch.Generator | None, device: torch.device, enabled: bool = True
) -> Iterator[None]:
    """On exit, restore the state of ``generator``, or of the global generator of ``device``."""
    if not enabled:
        yield
    elif generator is None:
        devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
        with torch.random.fork_rng(devices, device_type=device_type):
            yield
    else:
        with suspend_transforms():
            state = generator.get_state()
        yield
        generator.set_state(state)
