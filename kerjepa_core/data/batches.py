"""Batches of decoded images on a device: GPU-resident if they fit, else streamed from the cache."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from kerjepa_core.data import Split

RESIDENT_MEMORY_FRACTION = 0.1  # of a GPU's memory; the rest is for activations


class Batch(NamedTuple):
    """Unaugmented images with their metadata, all on one device."""

    images: Tensor
    """uint8 ``(n, 3, size, size)``."""
    aspects: Tensor
    """``(n,)`` width over height of the original images."""
    labels: Tensor
    """``(n,)`` class indices, -1 for an unlabelled image; zeros if the split has no classes."""


class ImageLoader:
    """Serves batches of a split on one device, without host-device synchronization."""

    def __init__(self, split: Split, device: torch.device) -> None:
        self.split, self.device = split, device
        self.aspects = torch.tensor(split.aspects, device=device)
        labels = [0] * len(split) if split.labels is None else split.labels
        self.labels = torch.tensor(labels, device=device)

    def __len__(self) -> int:
        return len(self.split)

    @functools.cached_property
    def resident_images(self) -> Tensor | None:
        """All images on the GPU, or None if they are streamed."""
        if self.device.type == "cpu":
            return None  # the page cache already holds what fits
        total_memory = torch.cuda.get_device_properties(self.device).total_memory
        if self.split.nbytes > RESIDENT_MEMORY_FRACTION * total_memory:
            return None
        return torch.from_numpy(self.split.read(slice(None))).to(self.device)

    def batches(self, indices: Tensor, size: int) -> Iterator[Batch]:
        """Iterate over the images at ``indices``, in that order.

        Args:
            indices: ``(n,)`` indices into the split, on the CPU.
            size: The batch size. The last batch may be smaller.
        """
        chunks = zip(indices.split(size), indices.to(self.device).split(size), strict=True)
        for host_indices, device_indices in chunks:
            if self.resident_images is None:
                images = self._read_to_device(host_indices)
            else:
                images = self.resident_images[device_indices]
            yield Batch(images, self.aspects[device_indices], self.labels[device_indices])

    def _read_to_device(self, indices: Tensor) -> Tensor:
        images = torch.from_numpy(self.split.read(indices.numpy()))
        if self.device.type == "cpu":
            return images
        # The copy is queued behind the running step, so reading overlaps with computing.
        return images.pin_memory().to(self.device, non_blocking=True)
