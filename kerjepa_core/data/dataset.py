"""Decoded images with their labels."""

from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kerjepa_core.data.cache import ImageCache
from kerjepa_core.data.discovery import escape_unprintable
from kerjepa_core.data.notes import format_count, format_names
from kerjepa_core.data.window import WindowSetting


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """A lazy view of ``n`` decoded images, each resized to a square without cropping."""

    store: ImageCache | NDArray[np.uint8]
    """The images of all splits, ``(total, 3, size, size)``."""
    store_indices: NDArray[np.int64]
    """``(n,)`` indices into ``store``."""
    aspects: NDArray[np.float32]
    """``(n,)`` width over height of the upright originals, to sample undistorted crops."""
    labels: NDArray[np.int64] | None
    """``(n,)`` class indices, -1 for an unlabelled image; None if there are no classes."""
    names: list[str]
    """Paths relative to the dataset's directory."""

    def __len__(self) -> int:
        return len(self.store_indices)

    @property
    def nbytes(self) -> int:
        """The size of `images` in bytes, computed without reading them."""
        return len(self) * int(np.prod(self.store.shape[1:]))

    @property
    def images(self) -> NDArray[np.uint8]:
        """All images, ``(n, 3, size, size)``: memory-mapped if contiguous on disk, else a copy."""
        indices = self.store_indices
        if isinstance(self.store, ImageCache) and len(self) and np.all(np.diff(indices) == 1):
            return cast(NDArray[np.uint8], self.store.array[indices[0] : indices[-1] + 1])
        return self.store[indices]

    def read(self, indices: ArrayLike | slice) -> NDArray[np.uint8]:
        """Copy some images into memory.

        Args:
            indices: A slice, or ``m`` integer indices into this split.

        Returns:
            uint8 ``(m, 3, size, size)``.
        """
        selection = indices if isinstance(indices, slice) else np.asarray(indices, np.int64)
        return self.store[self.store_indices[selection]]

    def take(self, indices: ArrayLike | slice) -> "Split":
        """Select a subset without reading any pixels.

        Args:
            indices: A slice, integer indices, or a boolean mask ``(n,)``.

        Returns:
            A split that shares this one's store.
        """
        selection = np.arange(len(self))[cast(Any, indices)]
        labels = None if self.labels is None else self.labels[selection]
        names = [self.names[index] for index in selection]
        return Split(
            self.store, self.store_indices[selection], self.aspects[selection], labels, names
        )


@dataclass(frozen=True)
class Dataset:
    """A training split and, if it has labels, the validation split that probes are scored on."""

    name: str
    fingerprint: str
    """A hash of the splits' names, labels and file contents; independent of size and location."""
    classes: list[str]
    train: Split
    val: Split | None
    notes: list[str] = field(default_factory=list)
    """How the directory was interpreted, and what was excluded."""
    window: WindowSetting | None = None
    """The values that map to black and white in files deeper than 8 bits; None without any."""

    def describe(self) -> str:
        """Return a printable summary of the split sizes and classes, followed by the notes."""
        summary = f"{self.name}: {format_count(len(self.train), 'training image')}"
        if self.val is None:
            summary += " without labels, so there is no probe."
        else:
            if unlabelled_count := np.count_nonzero(self.train.labels == -1):
                summary += f" ({unlabelled_count:,} without a label)"
            summary += (
                f" and {len(self.val):,} for validation, "
                f"in {len(self.classes):,} classes ({format_names(self.classes)})."
            )
        return escape_unprintable("\n  ".join([summary, *self.notes]))
