"""Load a dataset: list its files, infer the layout, decode through the cache, and split."""

import contextlib
import hashlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kerjepa_core.choices import suggest_choice
from kerjepa_core.data import builtin
from kerjepa_core.data.cache import CacheEntry, DecodeOptions, ImageCache, open_cache
from kerjepa_core.data.dataset import Dataset, Split
from kerjepa_core.data.discovery import FileListing, list_files, normalize_unicode
from kerjepa_core.data.holdout import assign_validation_split
from kerjepa_core.data.label_tables import Labels
from kerjepa_core.data.layout import Layout, LayoutParser
from kerjepa_core.data.legacy_layouts import iterate_legacy_layouts
from kerjepa_core.data.notes import format_count, format_names, make_notes
from kerjepa_core.data.window import (
    PER_IMAGE,
    IntensityRange,
    WindowSetting,
    describe_window,
    estimate_window,
    is_clipped,
    is_flattened,
    validate_window,
)
from kerjepa_core.paths import expand_user_path

PathLike = str | os.PathLike[str]
WindowArgument = Sequence[float] | Literal["per-image"] | None


def load_dataset(
    source: PathLike,
    *,
    size: int,
    holdout: bool = False,
    skip_broken: bool = False,
    labels: PathLike | None = None,
    window: WindowArgument = None,
    fingerprint: str | None = None,
) -> Dataset:
    """Load the training and validation splits of a dataset.

    Args:
        source: A directory of images, ``"imagenette"`` or ``"digits"``.
        size: Each image is resized to ``(3, size, size)``.
        holdout: Validate on a tenth of the labelled training images, and leave the real
            validation split unseen.
        skip_broken: Skip files that cannot be decoded. Otherwise a ValueError lists them.
        labels: A table as ``FILE`` or ``FILE:COLUMN``, or ``"none"``. By default the class
            directories, or else the tables among the images.
        window: The values ``(black, white)`` in files deeper than 8 bits, or `PER_IMAGE`. By
            default one window is estimated for the dataset.
        fingerprint: The fingerprint of a stored run with the same ``holdout``. If the rules of an
            earlier release reproduce it and today's do not, that dataset is returned.

    Returns:
        The dataset. Its ``val`` is None if it has no labels.
    """
    loader = _SourceLoader(source, size, skip_broken, labels, window)
    if fingerprint is None or loader.digits:
        return loader.build_dataset(loader.infer_splits(), holdout)
    try:
        dataset = loader.build_dataset(loader.infer_splits(), holdout)
    except ValueError:  # such as a broken file that the run did not use
        if legacy_dataset := loader.find_legacy_dataset(fingerprint, holdout):
            return legacy_dataset
        raise
    if dataset.fingerprint == fingerprint:
        return dataset
    return loader.find_legacy_dataset(fingerprint, holdout) or dataset


def load_images(
    source: PathLike,
    *,
    size: int,
    skip_broken: bool = False,
    labels: PathLike | None = None,
    window: WindowArgument = None,
) -> tuple[Split, list[str], list[str]]:
    """Load every image of a source, whatever its split, for inference.

    The arguments are those of `load_dataset`, except that ``window`` defaults to `PER_IMAGE`:
    an image's pixels never depend on the other files in its directory.

    Returns:
        The images, with the label -1 for those without a class; the class names; and notes for
        the user.
    """
    loader = _SourceLoader(
        source, size, skip_broken, labels, PER_IMAGE if window is None else window
    )
    layout = LayoutParser(loader.listing, loader.labels).label_all_images()
    images = loader.decode_images(layout)
    classes = sorted(set(layout.train.values()) - {""})
    return images.make_split(layout.train, classes), classes, loader.collect_notes(layout)


class _DecodedImages(NamedTuple):
    store: ImageCache | NDArray[np.uint8]
    entries: dict[str, CacheEntry]
    window: WindowSetting | None = None

    def make_split(self, labels: Labels, classes: list[str]) -> Split:
        """Return the images in ``labels``, with their labels as indices into ``classes``."""
        class_indices = {name: index for index, name in enumerate(classes)}
        targets = np.array([class_indices.get(label, -1) for label in labels.values()], np.int64)
        return Split(
            self.store,
            np.array([self.entries[name].array_index for name in labels], np.int64),
            np.array([self.entries[name].aspect for name in labels], np.float32),
            targets if classes else None,
            list(labels),
        )


class _SourceLoader:
    """Lists a source's files once, and builds datasets from layouts of them."""

    def __init__(
        self,
        source: PathLike,
        size: int,
        skip_broken: bool,
        labels: PathLike | None,
        window: WindowArgument,
    ) -> None:
        source = os.fspath(source)
        root = expand_user_path(source)
        self.size, self.skip_broken = size, skip_broken
        self.labels = None if labels is None else os.fspath(labels)
        self.window = None if window is None else validate_window(window)
        self.name = Path(os.path.normpath(root.absolute())).name
        self.listing = list_files(root) if root.is_dir() else FileListing(root)
        self.digits = None
        if self.listing.signatures:  # a directory of images shadows a built-in dataset
            return
        if source == "digits":
            self.digits = builtin.load_digits(size)
            self.listing = FileListing(root, dict.fromkeys(self.digits[1], ""))
        elif source == "imagenette":
            self.listing = list_files(builtin.download_imagenette())
        else:
            raise ValueError(_describe_empty_source(self.listing))

    def infer_splits(self) -> Layout:
        """Return the layout under today's rules."""
        if self.digits and self.labels is None:
            return self.digits[2]
        return LayoutParser(self.listing, self.labels).infer_splits()

    def find_legacy_dataset(self, fingerprint: str, holdout: bool) -> Dataset | None:
        """Return the dataset with ``fingerprint`` under an earlier release's rules, if any."""
        for layout in iterate_legacy_layouts(self.listing, self.labels):
            with contextlib.suppress(ValueError):  # a broken file that the run did not use
                dataset = self.build_dataset(layout, holdout, legacy=True)
                if dataset.fingerprint == fingerprint:
                    dataset.notes.append(
                        "The images, labels and splits are those that the run was trained on, "
                        "which a new run would read differently."
                    )
                    return dataset
        return None

    def build_dataset(self, layout: Layout, holdout: bool, *, legacy: bool = False) -> Dataset:
        """Decode, split and fingerprint ``layout``; if ``legacy``, as formats 1 and 2 did."""
        images = self.decode_images(layout, legacy=legacy)
        digests = {name: images.entries[name].digest for name in layout.train | layout.val}
        classes = assign_validation_split(layout, {} if legacy else digests, holdout=holdout)
        hasher = hashlib.sha256()
        for split in layout.train, layout.val:
            hasher.update(b"split")
            for name, label in split.items():
                hasher.update(ascii((normalize_unicode(name), label, digests[name])).encode())
                if images.entries[name].differs_from_legacy:  # equal bytes, but other pixels
                    hasher.update(b"format 3")
        train_digests = {digests[name] for name in layout.train}
        duplicate_images = [name for name in layout.val if digests[name] in train_digests]
        notes = self.collect_notes(layout)
        notes += make_notes("Also among the training files", duplicate_images, "validation image")
        train = images.make_split(layout.train, classes)
        val = images.make_split(layout.val, classes) if classes else None
        return Dataset(
            self.name, hasher.hexdigest()[:12], classes, train, val, notes, images.window
        )

    def collect_notes(self, layout: Layout) -> list[str]:
        """Return the notes on the tables, or else on the ignored files, and then the others."""
        if self.listing.other_suffixes and not layout.table_notes:
            return [f"Ignored {_describe_other_files(self.listing)}.", *layout.notes]
        return layout.table_notes + layout.notes

    def decode_images(self, layout: Layout, *, legacy: bool = False) -> _DecodedImages:
        """Decode the images of ``layout``, removing skipped files from it and adding notes."""
        if self.digits:
            return _DecodedImages(*self.digits[:2])
        names, options = [*layout.train, *layout.val], DecodeOptions(self.size, self.window)
        cache = open_cache(self.listing, names, options)
        if legacy and any(cache.entries[name].differs_from_legacy for name in names):
            options = options._replace(legacy=True)
            cache = open_cache(self.listing, names, options)
        ranges = {
            name: IntensityRange(*values)
            for name in names
            if (values := cache.entries[name].intensity_range)
        }
        window = None
        if ranges:
            window = self.window or estimate_window(list(ranges.values()))
            cache = open_cache(self.listing, names, options._replace(window=window))
            layout.notes.append(describe_window(window))
            clipped = [name for name in ranges if is_clipped(ranges[name], window)]
            layout.notes += make_notes(
                "Outside the run's window, so partly black or white", clipped
            )
            flattened = [name for name in ranges if is_flattened(ranges[name], window)]
            if 2 * len(flattened) >= len(ranges):
                layout.notes += make_notes(
                    "Nearly flat in the window (save all files on one scale)", flattened
                )

        self._remove_broken_files(layout, cache.entries)
        images_by_warning = defaultdict(list)
        for name in names:
            for warning in cache.entries[name].warnings:
                images_by_warning[warning].append(name)
        for warning, affected in images_by_warning.items():
            layout.notes += make_notes(warning, affected)
        return _DecodedImages(cache, cache.entries, window)

    def _remove_broken_files(self, layout: Layout, entries: dict[str, CacheEntry]) -> None:
        """Remove the undecodable files from ``layout``, or raise unless ``skip_broken``."""
        broken = [name for name in layout.train | layout.val if entries[name].error]
        if not broken:
            return
        for name in broken:
            layout.train.pop(name, None)
            layout.val.pop(name, None)
        details = "".join(f"\n    {name}: {entries[name].error}" for name in broken)
        if not (self.skip_broken and layout.train):
            advice = (
                "Fix or remove them, or pass --skip-broken."
                if layout.train
                else "That leaves no images."
            )
            count = format_count(len(broken), "file")
            raise ValueError(f"Cannot read {count} in {self.listing.root}:{details}\n{advice}")
        layout.notes.append(f"Skipped {format_count(len(broken), 'broken file')}:{details}")


def _describe_empty_source(listing: FileListing) -> str:
    root = listing.root
    if root.is_dir():
        contents = f" It holds {_describe_other_files(listing)}." if listing.other_suffixes else ""
        return f"No images (JPEG, PNG, WebP, TIFF, BMP ...) in {root}.{contents}"
    cause = "is a file" if root.exists() else "does not exist"
    siblings = [path.name for path in root.parent.glob("*/")]
    suggestion = suggest_choice(root.name, [*builtin.BUILTIN_DATASETS, *siblings])
    suggestion = f" {suggestion}" if suggestion.startswith("Did") else ""
    return f"{root} {cause}. Pass a directory of images, 'imagenette' or 'digits'.{suggestion}"


def _describe_other_files(listing: FileListing) -> str:
    suffixes = [suffix for suffix, _ in listing.other_suffixes.most_common()]
    return (
        f"{format_count(listing.other_suffixes.total(), 'other file')} ({format_names(suffixes)})"
    )
