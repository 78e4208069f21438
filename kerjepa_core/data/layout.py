"""Infer splits, classes and groups from the directory tree and its tables."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from kerjepa_core.data import directory_names
from kerjepa_core.data.directory_names import (
    SUBJECT_PATTERN,
    is_storage_name,
    normalize_words,
    parse_split,
    strip_generic_words,
)
from kerjepa_core.data.discovery import FileListing, normalize_unicode
from kerjepa_core.data.label_tables import Labels, LabelTables, TableReader
from kerjepa_core.data.notes import format_count, format_names, make_notes

MAX_OUTLIER_FRACTION = 0.1  # of images that may deviate from a layout without invalidating it


@dataclass
class Layout:
    """The images of each split with their labels, before decoding."""

    train: Labels
    val: Labels = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    table_notes: list[str] = field(default_factory=list)
    find_groupings: Callable[[], dict[str, dict[str, str]]] = dict
    """Returns each image's subject, by column or directory. Only a hold-out reads these tables."""


class DirectoryContents(NamedTuple):
    """One level of the tree."""

    prefix: str
    top_level_images: list[str]
    subdirectories: dict[str, "ImageDirectory"]


@dataclass
class ImageDirectory:
    """The names of all images under ``prefix``, which is empty or ends with a slash."""

    prefix: str
    names: list[str]

    @cached_property
    def contents(self) -> DirectoryContents:
        """The images directly in this directory, and its subdirectories by name."""
        children, start = defaultdict(list), len(self.prefix)
        for name in self.names:
            children[name[start : max(name.find("/", start), 0)]].append(name)
        top_level_images = children.pop("", [])
        subdirectories = {k: ImageDirectory(f"{self.prefix}{k}/", v) for k, v in children.items()}
        return DirectoryContents(self.prefix, top_level_images, subdirectories)

    def exclude(self, others: list["ImageDirectory"]) -> "ImageDirectory":
        """Return this directory without the images of ``others``."""
        excluded = {name for other in others for name in other.names}
        if not excluded:
            return self
        return ImageDirectory(self.prefix, [name for name in self.names if name not in excluded])

    def skip_wrappers(self, classes: Collection[str] = ()) -> DirectoryContents:
        """Descend through single subdirectories, as archives have, except for ``classes``."""
        _, images, subdirectories = self.contents
        if len(subdirectories) == 1 and len(images) <= MAX_OUTLIER_FRACTION * len(self.names):
            ((name, child),) = subdirectories.items()
            if normalize_unicode(name) not in classes:
                inner = child.skip_wrappers(classes)
                return inner._replace(top_level_images=images + inner.top_level_images)
        return DirectoryContents(self.prefix, images, dict(subdirectories))

    def label_by_subdirectory(self, classes: set[str], *, is_validation: bool = False) -> Labels:
        """Return the labels of the images in class directories, or ``{}`` if there are none.

        Args:
            classes: The classes so far. One subdirectory suffices if it is among them.
            is_validation: Treat any subdirectory as a class, however many images are beside it.
        """
        _, images, subdirectories = self.skip_wrappers(classes)
        has_classes = len(subdirectories) > 1 or bool(
            classes & set(map(normalize_unicode, subdirectories))
        )
        if is_validation or (has_classes and len(images) <= MAX_OUTLIER_FRACTION * len(self.names)):
            return {
                image: normalize_unicode(name)
                for name, child in subdirectories.items()
                for image in child.names
            }
        return {}


class LayoutParser:
    """Applies the layout rules of docs/data.md to one directory tree.

    Args:
        listing: The files.
        labels: The ``labels`` argument of `load_dataset`.
        legacy_reader: Follow the rules of format 2 runs, which read tables with this function.
    """

    def __init__(
        self, listing: FileListing, labels: str | None, legacy_reader: TableReader | None = None
    ) -> None:
        self._labels, self._legacy = labels, legacy_reader is not None
        self._all_names = listing.names
        root = ImageDirectory("", self._all_names)
        special = list(self._find_special_directories(root))
        self._masks = [directory for kind, directory in special if kind == "masks"]
        self._unlabelled = [d.exclude(self._masks) for kind, d in special if kind == "unlabelled"]
        self._root = root.exclude(self._masks + self._unlabelled)
        self._tables = LabelTables(listing, self._root.names, labels, legacy_reader)
        self._notes: list[str] = []

    def infer_splits(self) -> Layout:
        """Assign the images to training, validation or neither. Nothing is held out yet."""
        _, top_level_images, remaining = self._root.skip_wrappers()
        train_names, val_names = _find_split_directories(remaining)
        training = [remaining.pop(name) for name in train_names] or [self._root]
        layout = Layout({}, notes=self._notes, table_notes=self._tables.notes)
        for directory in training:
            layout.train |= self._label_directory(directory, _get_classes(layout.train))

        classes, val_name = _get_classes(layout.train), ""
        for name in val_names if classes else []:
            labels = self._label_directory(remaining[name], classes, is_validation=True)
            if any(labels.values()):
                layout.val, val_name = labels, name
                break
        if not self._legacy and parse_split(val_name) != "val":
            if self._apply_image_splits(layout, training):
                val_name = ""
            elif val_name:
                self._notes.append(f"{val_name}/ serves for validation.")
        remaining.pop(val_name, None)
        unlabelled = [name for name, label in layout.val.items() if not label]
        self._notes += make_notes("Not used", unlabelled, "validation image", "without a label")
        layout.val = {name: label for name, label in layout.val.items() if label}
        if not self._legacy:
            layout.find_groupings = partial(self._find_groupings, dict(layout.train), training[:])

        unused = list(remaining.values()) if train_names else []
        for directory in self._unlabelled:
            if train_names and directory_names.find_splits(directory.prefix) & {"val", "test"}:
                unused.append(directory)
            else:
                training.append(directory)
                layout.train |= dict.fromkeys(directory.names, "")
        if len(sources := [d.prefix or "./" for d in training if d.names]) > 1:
            self._notes.append(f"Training on {format_names(sources)}.")
        if self._masks:
            self._notes.append(
                f"Not used, as masks: {format_names([d.prefix for d in self._masks])}."
            )
        if train_names:
            self._notes += make_notes("Not used", top_level_images, qualifier="outside the splits")
        for directory in unused:
            count = format_count(len(directory.names), "image")
            self._notes.append(f"Not used: {directory.prefix} ({count}).")
        return layout

    def label_all_images(self) -> Layout:
        """Return every image as a training image, with its label whatever its split."""
        _, _, subdirectories = self._root.skip_wrappers()
        train_names, val_names = _find_split_directories(subdirectories)
        split_names = train_names + val_names
        if not split_names and all(is_storage_name(n) and parse_split(n) for n in subdirectories):
            split_names = sorted(subdirectories, reverse=True)  # val/ and test/ without train/
        labels: Labels = {}
        if not split_names:
            labels = self._label_directory(self._root, set())
        for name in dict.fromkeys([*split_names, *subdirectories] if split_names else []):
            classes = _get_classes(labels)
            new = self._label_directory(subdirectories[name], classes)
            if name in split_names or classes & _get_classes(new):
                labels |= new
        all_labels = dict.fromkeys(self._all_names, "") | labels
        return Layout(all_labels, table_notes=self._tables.notes)

    def _find_groupings(
        self, labels: Labels, training: list[ImageDirectory]
    ) -> dict[str, dict[str, str]]:
        subjects, others = _group_by_directory(labels, training)
        self._notes += make_notes("Not subjects, so in both splits", others, "directory name")
        prefixes = [directory.skip_wrappers().prefix for directory in training]
        return self._tables.get_groupings(prefixes) | (
            {"directories": subjects} if subjects else {}
        )

    def _find_special_directories(
        self, parent: ImageDirectory
    ) -> Iterator[tuple[str, ImageDirectory]]:
        """Yield ``("masks" or "unlabelled", directory)`` for such directories at any depth."""
        children = dict(parent.contents.subdirectories)
        for name in directory_names.find_mask_directories(children, legacy=self._legacy):
            yield "masks", children.pop(name)
        for name, child in children.items():
            if directory_names.is_unlabelled_name(name):
                yield "unlabelled", child
            yield from self._find_special_directories(child)

    def _label_directory(
        self, directory: ImageDirectory, classes: set[str], *, is_validation: bool = False
    ) -> Labels:
        """Label images by an explicit table, else class directories, else discovered tables."""
        unlabelled = dict.fromkeys(directory.names, "")
        if self._labels == "none":
            return unlabelled
        prefix, top_level_images, children = directory.skip_wrappers(classes)
        labels = directory.label_by_subdirectory(classes, is_validation=is_validation)
        if not classes & children.keys() and directory_names.are_storage_directories(children):
            labels = {}
        if (self._labels or not labels) and (
            table_labels := self._tables.get_labels(directory.names, prefix, classes)
        ):
            return unlabelled | table_labels
        if labels:
            qualifier = "outside the class directories"
            self._notes += make_notes("Not used", top_level_images, qualifier=qualifier)
            if not classes and (
                masks := directory_names.find_mask_directories(children, legacy=True)
            ):
                self._notes.append(
                    f"{format_names(masks)}: used as a class. If it holds segmentation masks, pass "
                    "the directory of the images as --data, or name that directory images."
                )
        elif len(children) > 1:
            cause = (
                f"the images beside them ({format_names(top_level_images)})"
                if top_level_images
                else "their names"
            )
            self._notes.append(
                f"{format_names(children)}: not used as classes, because of {cause}."
            )
        return labels or unlabelled

    def _apply_image_splits(self, layout: Layout, training: list[ImageDirectory]) -> bool:
        """Remove from training the images that a table or ``CLASS/test/`` puts in val or test.

        Returns:
            Whether they replace ``layout.val``.
        """
        members: dict[str, Labels] = {"val": {}, "test": {}}
        for directory in training:
            prefix = directory.skip_wrappers().prefix
            splits = _find_nested_splits(directory) | self._tables.get_splits(
                directory.names, prefix
            )
            for name, split in splits.items():
                if split != "train" and name in layout.train:
                    members[split][name] = layout.train[name]
        excluded = members["val"] | members["test"]
        if len(excluded) == len(layout.train):  # such as the directory of a test set alone
            return False
        layout.train = {name: label for name, label in layout.train.items() if name not in excluded}
        is_replaced = False
        for split, labels in members.items():
            if any(labels.values()) and not is_replaced and (split == "val" or not layout.val):
                layout.val, is_replaced = labels, True
                self._notes.append(f"The {split} split serves for validation.")
            else:
                self._notes += make_notes("Not used", labels, qualifier=f"of the {split} split")
        return is_replaced


def _get_classes(labels: Labels) -> set[str]:
    return set(labels.values()) - {""}


def _find_split_directories(directories: dict[str, ImageDirectory]) -> tuple[list[str], list[str]]:
    """Return the names of the training directories, and of val and test in order of preference."""
    by_split = {
        split: [name for name in sorted(directories, key=len) if parse_split(name) == split]
        for split in ("train", "val", "test")
    }
    train_names = by_split["train"]
    base_names = set(map(strip_generic_words, train_names))
    val_names = [
        n for n in by_split["val"] + by_split["test"] if strip_generic_words(n) in base_names
    ]
    # Beside car/ and plane/, a single train/ without class directories is itself a class.
    plain = [directories[name] for name in train_names if not strip_generic_words(name)]
    if val_names or len(plain) > 1 or any(d.skip_wrappers().subdirectories for d in plain):
        return train_names, val_names
    return [], []


def _find_nested_splits(directory: ImageDirectory) -> dict[str, str]:
    """Return the split of each image in ``CLASS/train/``, ``CLASS/val/`` or ``CLASS/test/``."""
    splits: dict[str, str] = {}
    for child in directory.skip_wrappers().subdirectories.values():
        nested = [
            (split, grandchild)
            for name, grandchild in child.contents.subdirectories.items()
            if is_storage_name(name) and (split := parse_split(name))
        ]
        if any(split == "train" for split, _ in nested):
            splits |= {name: split for split, grandchild in nested for name in grandchild.names}
    return splits


def _group_by_directory(
    labels: Labels, training: list[ImageDirectory]
) -> tuple[dict[str, str], list[str]]:
    """Return each image's subject directory, and the names of directories that are not subjects.

    In ``CLASS/subject/``, equal names in two classes are one subject. Where a table gives the
    classes, directories are subjects if there are more than two per class.
    """
    subpaths: dict[tuple[str, str], list[str]] = {}  # below the class, by (directory, label)
    has_class_directories = True
    for directory, label in {(name.rpartition("/")[0], label) for name, label in labels.items()}:
        prefix = next((d.prefix for d in training if f"{directory}/".startswith(d.prefix)), "")
        parts = normalize_unicode(directory[len(prefix) :]).split("/")
        if label in parts:
            parts = parts[parts.index(label) + 1 :]
        elif label:
            has_class_directories = False
        subpaths[directory, label] = parts

    # The subject is the first level at which some class branches. Storage names are tried last.
    class_count, rejected = len(_get_classes(labels)), set[str]()
    for skip_storage in (True, False) if has_class_directories else (True,):
        levels = {
            key: [part for part in parts if part and not (skip_storage and is_storage_name(part))]
            for key, parts in subpaths.items()
        }
        for depth in range(max(map(len, levels.values()), default=0)):
            subjects = {key: "".join(parts[depth : depth + 1]) for key, parts in levels.items()}
            pairs = {(label, subject) for (_, label), subject in subjects.items() if label}
            names = {subject for _, subject in pairs} - {""}
            if len(pairs) <= class_count:
                continue
            # Two names that recur in the classes, such as 40X and 100X, are a category.
            is_category = len(names) == 2 < sum(name in names for _, name in pairs) and not any(
                re.fullmatch(SUBJECT_PATTERN, normalize_words(name)) for name in names
            )
            needs_many = not (has_class_directories and skip_storage)
            if is_category or (needs_many and len(names) <= 2 * class_count):
                rejected |= names
                continue
            return {
                name: f"{subject}/"
                for name, label in labels.items()
                if (subject := subjects[name.rpartition("/")[0], label])
            }, []
    return {}, sorted(rejected)
