"""The disk cache of decoded images: a ``.npy`` array and a JSON index per directory and size.

An array is immutable and has a unique file name. An update writes a new array, then atomically
replaces the index that names it, so a running job keeps the images that it has opened.
"""

import hashlib
import io
import json
import os
import shutil
import uuid
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from kerjepa_core.data.bands import MAX_BYTES
from kerjepa_core.data.decoding import decode_image
from kerjepa_core.data.discovery import FileListing
from kerjepa_core.data.window import FULL_RANGE, WindowSetting, validate_window
from kerjepa_core.files import acquire_lock, write_atomically
from kerjepa_core.paths import get_cache_directory

CACHE_VERSION = 3  # increment it when the file layout or the decoded pixels change
MIN_IMAGES_FOR_PROCESSES = 3000


class CacheEntry(NamedTuple):
    """The index record of one image file."""

    array_index: int
    signature: str
    """The file's `os.stat` signature when it was decoded."""
    digest: str = ""
    """A hash of the file's content."""
    aspect: float = 1.0
    error: str = ""
    """Why the file cannot be decoded; empty if it can."""
    warnings: Sequence[str] = ()
    intensity_range: Sequence[float] | None = None
    """The `IntensityRange` of a file deeper than 8 bits."""
    window: Any = None
    """The `WindowSetting` with which such a file was decoded."""
    differs_from_legacy: bool = False


class DecodeOptions(NamedTuple):
    """The arguments of `decode_image`. With ``window=None``, any cached window is acceptable."""

    size: int
    window: WindowSetting | None = None
    legacy: bool = False


class ImageCache:
    """A memory-mapped array of images ``(n, 3, size, size)``, with their entries by name."""

    def __init__(self, index_path: Path) -> None:
        index = json.loads(index_path.read_bytes())
        self.array_path = index_path.with_name(index["array"])
        self.array = np.lib.format.open_memmap(self.array_path, "r")
        self.shape = self.array.shape
        self._descriptor = os.open(self.array_path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.entries = {name: CacheEntry(*entry) for name, entry in index["entries"].items()}

    def __getitem__(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Copy the images at ``indices`` into memory."""
        # Measured: indexing the map grows resident memory to the file's size, and releasing the
        # pages with madvise after each batch takes 1.4 to 1.9 times the CPU time of these reads.
        images = np.empty((len(indices), *self.shape[1:]), np.uint8)
        for image, index in zip(images, indices.tolist(), strict=True):
            position = self.array.offset + index * image.size
            if os.preadv(self._descriptor, [image.data], position) < image.size:
                raise OSError(f"The cache {self.array_path} was truncated while in use.")
        return images

    def is_current(self, name: str, listing: FileListing, window: WindowSetting | None) -> bool:
        """Return whether the image is cached, unchanged on disk, and decoded with ``window``."""
        entry = self.entries.get(name)
        if entry is None or entry.signature != listing.signatures.get(name):
            return False
        return window is None or entry.window is None or validate_window(entry.window) == window


def open_cache(listing: FileListing, names: Sequence[str], options: DecodeOptions) -> ImageCache:
    """Return a cache that contains ``names``, decoding only the new and changed files.

    Args:
        listing: The directory that the images are in.
        names: The images needed. Other current entries are kept.
        options: How to decode them.
    """
    key = hashlib.sha256(os.fsencode(listing.root.resolve())).hexdigest()[:16]
    stem = f"{key}-{options.size}px-v{CACHE_VERSION}" + ("-legacy" if options.legacy else "")
    directory = get_cache_directory().absolute() / "decoded"
    directory.mkdir(parents=True, exist_ok=True)
    index_path = directory / f"{stem}.json"
    with acquire_lock(directory / f"{stem}.lock", wait=True):  # only one process decodes
        try:
            previous = ImageCache(index_path)
        except (OSError, ValueError):  # absent or corrupt
            previous = None
        if previous and all(previous.is_current(name, listing, options.window) for name in names):
            return previous

        # Delete the arrays of processes that were killed.
        _delete_arrays(index_path, keep=previous.array_path if previous else None)
        array_path = directory / f"{stem}.{uuid.uuid4().hex[:8]}.npy"
        with write_atomically(array_path) as temporary:
            entries = _write_array(temporary, listing, names, options, previous)
        # Every load parses the index, so the default fields of an ordinary image are omitted.
        records = {name: entry if any(entry[4:]) else entry[:4] for name, entry in entries.items()}
        with write_atomically(index_path) as temporary:
            temporary.write_text(json.dumps({"array": array_path.name, "entries": records}))
        _delete_arrays(index_path, keep=array_path)
        return ImageCache(index_path)


def _delete_arrays(index_path: Path, keep: Path | None) -> None:
    """Delete the index's arrays other than ``keep``, and any partially written files."""
    for pattern in f"{index_path.stem}.*.npy", f".{index_path.stem}.*":
        for path in index_path.parent.glob(pattern):
            if path != keep:
                path.unlink()


def _write_array(
    path: Path,
    listing: FileListing,
    names: Sequence[str],
    options: DecodeOptions,
    previous: ImageCache | None,
) -> dict[str, CacheEntry]:
    """Write the current images of ``previous``, and decode the rest of ``names``, to ``path``."""
    reusable = {}
    if previous:
        is_current = previous.is_current
        reusable = {
            n: e for n, e in previous.entries.items() if is_current(n, listing, options.window)
        }
    names = list(dict.fromkeys([*names, *reusable]))
    required, free = len(names) * 3 * options.size**2, shutil.disk_usage(path.parent).free
    if required > free:
        raise OSError(
            f"The decoded images need {required / 1e9:.2f} GB and {path.parent} has "
            f"{free / 1e9:.2f} GB free. Set KERJEPA_CACHE to a larger disk, or lower stored_size."
        )
    shape = (len(names), 3, options.size, options.size)
    offset = np.lib.format.open_memmap(path, "w+", np.uint8, shape).offset

    entries, pending = {}, []
    with path.open("rb+") as file:
        for index, name in enumerate(names):
            if previous and name in reusable:
                entries[name] = reusable[name]._replace(array_index=index)
                pixels = previous[np.array([reusable[name].array_index])]
                _write_pixels(file, offset, index, pixels)
            else:
                pending.append((name, CacheEntry(index, listing.signatures[name])))

    # Threads start at once, but hold the GIL for a quarter of a small image's decoding time.
    core_count = joblib.cpu_count()
    use_processes = len(pending) >= MIN_IMAGES_FOR_PROCESSES and core_count > 2
    parallel = joblib.Parallel(
        core_count,
        backend="loky" if use_processes else "threading",
        return_as="generator",
        batch_size=1,
        idle_worker_timeout=10,
    )
    chunk_size = min(64, 1 + len(pending) // (4 * core_count))
    chunks = (pending[start : start + chunk_size] for start in range(0, len(pending), chunk_size))
    task, root = joblib.delayed(_decode_chunk), listing.root.absolute()
    with (
        warnings.catch_warnings(),  # restores the filters that worker threads set
        tqdm(desc="Decoding", total=len(pending), leave=False, disable=None, unit="image") as bar,
    ):
        for decoded in parallel(task(path, offset, root, chunk, options) for chunk in chunks):
            entries.update(decoded)
            bar.update(len(decoded))
    return entries


def _decode_chunk(
    path: Path, offset: int, root: Path, chunk: list[tuple[str, CacheEntry]], options: DecodeOptions
) -> dict[str, CacheEntry]:
    """Decode images into the array at ``path``, and return their completed entries."""
    warnings.filterwarnings("ignore", module="PIL")  # about unusual metadata and large images
    entries = {}
    with path.open("rb+") as file:
        for name, entry in chunk:
            pixels, entries[name] = _decode_file(root / name, entry, options)
            if pixels is not None:
                _write_pixels(file, offset, entry.array_index, pixels)
    return entries


def _write_pixels(
    file: io.BufferedRandom, offset: int, index: int, pixels: NDArray[np.uint8]
) -> None:
    # Not through the memory map, where a full disk raises SIGBUS instead of OSError.
    file.seek(offset + index * pixels.size)
    file.write(pixels.tobytes())


def _decode_file(
    path: Path, entry: CacheEntry, options: DecodeOptions
) -> tuple[NDArray[np.uint8] | None, CacheEntry]:
    """Return a file's pixels and completed entry, or None and an entry with the error."""
    try:
        byte_count = path.stat().st_size
        if not 0 < byte_count <= MAX_BYTES:
            return None, entry._replace(
                error="larger than 2 GiB" if byte_count else "an empty file"
            )
        content = path.read_bytes()
    except (FileNotFoundError, PermissionError) as error:  # other I/O errors may be transient
        return None, entry._replace(error=str(error.strerror))
    window = options.window or FULL_RANGE
    try:
        image = decode_image(io.BytesIO(content), options.size, window, legacy=options.legacy)
    except MemoryError:
        raise
    except Exception as error:  # corrupt files raise many exception types
        return None, entry._replace(error=str(error) or type(error).__name__)
    entry = entry._replace(
        digest=hashlib.sha256(content).hexdigest()[:16],
        aspect=image.aspect,
        warnings=image.warnings,
        differs_from_legacy=image.differs_from_legacy,
    )
    if intensities := image.intensity_range:
        entry = entry._replace(intensity_range=intensities, window=window)
        if window == FULL_RANGE and not intensities.fits_type_range:
            entry = entry._replace(
                error=f"values from {intensities.low:g} to {intensities.high:g} lie outside the "
                f"full range that is in use: rescale them to 0..{intensities.type_max}"
            )
    return image.pixels, entry
