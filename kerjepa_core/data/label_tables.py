"""Labels, splits and groups from tables of file names."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from kerjepa_core.data import table_columns
from kerjepa_core.data.directory_names import find_splits, normalize_words
from kerjepa_core.data.discovery import FileListing, normalize_unicode
from kerjepa_core.data.notes import format_count, format_names, make_notes
from kerjepa_core.data.table_parsing import UnrelatedTableError, read_image_table
from kerjepa_core.paths import expand_user_path

Labels = dict[str, str]
"""Each image's class by image name; the empty string for an unlabelled image."""

_ZERO_PADDED = "\0"  # prefixes the key of all images named by one number; no file name has it
_PREDICTIONS = "submission|predict"
_MISSING_VALUE = re.compile(r"NA|<NA>|#?N/A|n/a|NaN|nan|NULL|null|\\N|\?|#[A-Z/0]+[!?]")


@dataclass
class Annotations:
    """The labels, splits and groups in one table, by image name."""

    labels: Labels = field(default_factory=dict)
    names: list[str] = field(default_factory=list)
    """The images that have a row."""
    label_source: str = ""
    """The columns that the labels come from."""
    label_notes: list[str] = field(default_factory=list)
    label_error: str = ""
    """Why the table gives no labels. Its splits and groups are valid regardless."""
    splits: dict[str, str] = field(default_factory=dict)
    split_error: str = ""
    groups: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each image's subject, by the heading of the column."""
    notes: list[str] = field(default_factory=list)
    """How the split and subject columns are used."""


class ImageNameIndex:
    """Resolves a table's cells to images by any trailing part of their paths."""

    def __init__(self, root: Path, names: list[str], table_path: Path, prefix: str) -> None:
        # A table that is named for a split does not describe other splits' directories.
        table_splits, root_name = find_splits(table_path.stem), root.resolve().name
        directories = set(map(posixpath.dirname, names))
        excluded = {
            directory
            for directory in directories
            if not f"{directory}/".startswith(prefix)
            or (table_splits and (splits := find_splits(directory)) and not splits & table_splits)
        }
        self.directory_names = {part for path in directories for part in path.split("/")}
        self.images: dict[str, list[str]] = defaultdict(list)
        """The images for each key: a lowercase path suffix, with or without its extension."""
        for name in names:
            if posixpath.dirname(name) not in excluded:
                parts = normalize_unicode(f"{root_name}/{name}").lower().split("/")
                for suffix in ("/".join(parts[start:]) for start in range(len(parts))):
                    for key in {suffix, posixpath.splitext(suffix)[0]}:
                        self.images[key].append(name)
        # Spreadsheets drop the leading zeros of a numeric name.
        for key in list(filter(str.isdigit, self.images)):
            self.images[_ZERO_PADDED + (key.lstrip("0") or "0")] += self.images[key]

    def make_keys(self, cells: list[str]) -> list[str]:
        """Normalize a column's cells, removing leading directories until one matches an image."""
        keys = [normalize_unicode(c).lower().replace("\\", "/").removeprefix("./") for c in cells]
        while self.images.keys().isdisjoint(keys) and any("/" in key for key in keys):
            keys = [key.partition("/")[2] or key.rstrip("/") for key in keys]
        return keys

    def match_images(self, cells: list[str]) -> list[str | None]:
        """Return each cell's key in `images`, or None if it names no image."""
        return [
            next(
                filter(self.images.__contains__, (key, _ZERO_PADDED + key.removesuffix(".0"))), None
            )
            for key in self.make_keys(cells)
        ]


TableReader = Callable[[Path, ImageNameIndex, str | None], Annotations]


def read_annotations(path: Path, index: ImageNameIndex, label_column: str | None) -> Annotations:
    """Read one table.

    Args:
        path: A CSV, TSV or text file.
        index: The images that it may describe.
        label_column: The argument of `select_columns`, or None to identify the label column.

    Raises:
        ValueError: The rows cannot be matched to images.
    """
    table = read_image_table(path, index.match_images)
    images = []
    keys = index.match_images(table.names.cells)
    for row, (cell, key) in enumerate(zip(table.names.cells, keys, strict=True)):
        matches = index.images[str(key)]
        if len(matches) > 1:  # the row's label or split may be the name of the directory
            for column in table.attributes:
                directory = f"/{column.cells[row]}/"
                matches = [name for name in matches if directory in f"/{name}"] or matches
        if len(matches) > 1:
            raise ValueError(
                f"{cell} in row {table.row_numbers[row]} may be {format_names(matches)}: "
                "add its directory, or write its whole name"
            )
        images.append(matches[0])

    def map_by_image(cells: list[str], field_name: str) -> dict[str, str]:
        values: dict[str, str] = {}
        for row_number, image, cell in zip(table.row_numbers, images, cells, strict=False):
            # pandas writes the integers of a column with a missing value as 1.0, 2.0 ...
            value = re.sub(r"^(-?\d+)\.0$", r"\1", normalize_unicode(cell))
            if _MISSING_VALUE.fullmatch(value) and value not in index.directory_names:
                continue
            if value and values.setdefault(image, value) != value:
                raise ValueError(f"row {row_number} gives {image} a second {field_name}, {value!r}")
        return values

    result, selected = Annotations(names=images), []
    try:
        selected = table_columns.select_columns(table, label_column) if label_column else []
    except ValueError as error:
        result.label_error = str(error)
    table.attributes = [column for column in table.attributes if column not in selected]
    try:
        splits, result.notes = table_columns.extract_splits(table)
        result.splits = map_by_image(splits, "split")
    except ValueError as error:
        result.split_error = str(error)
    subject_columns = table_columns.find_subject_columns(table)
    for column in table.attributes:
        if column in subject_columns:
            result.groups[str(column.heading)] = map_by_image(column.cells, str(column.heading))
            result.notes.append(f"column {column} may identify subjects")
        elif column.has_heading(r".+ u?id") and not column.has_heading(
            *table_columns.LABEL_HEADINGS, table_columns.FILE_HEADING
        ):
            result.notes.append(f"column {column} is no subject: if it is, name it subject_id")
    result.notes = [f"In {path.name}, {note}." for note in result.notes]
    if result.label_error:
        return result
    try:
        cells, result.label_source = (
            (selected[0].cells, f"column {selected[0]}")
            if len(selected) == 1
            else table_columns.extract_labels(
                replace(table, attributes=selected or table.attributes)
            )
        )
        labels = map_by_image(cells, "label")
        missing = sorted(set(filter(_MISSING_VALUE.fullmatch, cells)) - index.directory_names)
        if "NA" in missing and all(re.fullmatch("[A-Z]{2}", label) for label in labels.values()):
            raise ValueError("'NA' may be a class or a missing label: rename it or empty its cells")
    except ValueError as error:
        return replace(result, label_error=str(error))
    count = format_count(len(labels), "image")
    notes = [f"Labels of {count} come from {path.name}, {result.label_source}."]
    notes += make_notes(f"Read as no label in {path.name}", missing, "value")
    notes += make_notes(f"No image for a row of {path.name}", table.unmatched, "row")
    return replace(result, labels=labels, label_notes=notes)


class LabelTables:
    """The tables of a dataset: the one that ``labels`` names, and those in its directory.

    A discovered table is read on first use. If it is invalid, that is a note and not an error.
    With a ``legacy_reader``, tables are discovered as for runs of format 2.
    """

    def __init__(
        self,
        listing: FileListing,
        names: list[str],
        labels: str | None,
        legacy_reader: TableReader | None,
    ) -> None:
        self.notes: list[str] = []
        self._root, self._names = listing.root, names
        self._read_table = legacy_reader or read_annotations
        self._ignore_labels, self._column = labels == "none", ""
        self._cache: dict[Path, Annotations] = {}
        self._explicit: Annotations | None = None
        self._prefixes = _discover_tables(listing, legacy=legacy_reader is not None)
        if not labels or self._ignore_labels:
            return
        path = expand_user_path(labels)
        if ":" in path.name and not path.exists():
            file_name, _, self._column = path.name.partition(":")
            path = path.with_name(file_name)
        try:
            index = ImageNameIndex(self._root, names, path, "")
            self._explicit = self._cache[path] = self._read_table(path, index, self._column)
            if self._explicit.label_error:
                raise ValueError(self._explicit.label_error)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ValueError(f"Cannot read labels from {path}: {cause}.") from None
        self.notes += self._explicit.label_notes
        # The other splits' tables are beside train.csv, even outside the dataset's directory,
        # unless that directory is one split. Those of other folds have other numbers.
        has_siblings = find_splits(path.stem) and not find_splits(self._root.resolve().name)
        siblings = sorted(path.parent.glob(f"[!.]*{path.suffix}")) if has_siblings else []
        others = dict.fromkeys(filter(_is_split_table, siblings), "") | self._prefixes
        unique = {other.resolve(): other for other in others if not _is_other_fold(other, path)}
        unique.pop(path.resolve(), None)
        self._prefixes = {path: ""} | {p: others[p] for p in unique.values() if not legacy_reader}

    def get_labels(self, names: list[str], prefix: str, known_classes: set[str]) -> Labels:
        """Look up the labels of images, leaving out those that have none.

        Args:
            names: The images, which are all under the directory ``prefix``.
            prefix: Tables for this directory and its ancestors are consulted.
            known_classes: The classes so far. A discovered table must share one with them.
        """
        result: Labels = {}
        explicit_labels: Labels = {}
        tables = {} if self._ignore_labels else self._load_tables(prefix)
        if explicit := self._explicit:  # only other splits' tables with its column add to it
            explicit_labels = {n: explicit.labels[n] for n in names if n in explicit.labels}
            known_classes = known_classes | set(explicit.labels.values())
            tables = {
                path: table
                for path, table in tables.items()
                if _is_split_table(path)
                and table.label_source == explicit.label_source
                and explicit.labels.keys().isdisjoint(table.labels)
            }
        # A table of only subjects gives the classes if no other table does.
        class_tables = {p: t for p, t in tables.items() if t.labels not in t.groups.values()}
        has_classes = any(table.labels for table in class_tables.values())
        for path, table in (class_tables if has_classes else tables).items():
            labels = {name: table.labels[name] for name in names if name in table.labels}
            classes = set(labels.values())
            if any(result.get(name, label) != label for name, label in labels.items()):
                self._add_notes(f"{path.name} disagrees with another table: choose with --labels.")
                return explicit_labels
            is_free_text = len(classes - known_classes) > max(2, len(labels) / 2)
            if is_free_text or (classes and known_classes and not classes & known_classes):
                self._add_notes(f"Not used: {path.name}, whose values are not the classes.")
            elif labels:
                result |= labels
                self._add_notes(*table.label_notes)
        for path, table in tables.items():
            if table.label_error and not result.keys() >= set(table.names):
                self._add_notes(f"No labels are read from {path.name}: {table.label_error}.")
        return result | explicit_labels

    def get_splits(self, names: list[str], prefix: str) -> dict[str, str]:
        """Look up the split (``train``, ``val`` or ``test``) of the images that have one.

        The arguments are those of `get_labels`. The explicit table's split column has priority.

        Raises:
            ValueError: The splits are ambiguous, unless ``labels`` is ``"none"``.
        """
        result: dict[str, str] = {}
        tables = self._load_tables(prefix)
        explicit = self._explicit.splits if self._explicit else {}
        for path, table in tables.items():
            splits, notes = table.splits, table.notes
            # test.csv defines a split, unless it is the dataset's only table and has labels.
            is_split_list = not table.labels or any(t.names for p, t in tables.items() if p != path)
            if not splits and is_split_list and find_splits(path.stem) in ({"val"}, {"test"}):
                (split,) = find_splits(path.stem)
                splits = dict.fromkeys(table.names, split)
                notes = [*notes, f"{path.name} lists the {split} split."] if splits else []
            splits = {name: explicit.get(name, splits[name]) for name in names if name in splits}
            error = table.split_error
            if conflicts := [n for n in splits if result.get(n, splits[n]) != splits[n]]:
                error = f"another table puts {format_names(conflicts)} in another split"
            if not error:
                result |= splits
                self._add_notes(*notes)
            elif self._ignore_labels or explicit:
                self._add_notes(f"No splits are read from {path.name}: {error}.")
            else:
                raise ValueError(
                    f"Cannot read the splits from {path}: {error}. Correct or remove it, or pass "
                    "--labels none to train on these images without a probe."
                )
        return result

    def get_groupings(self, prefixes: list[str]) -> dict[str, dict[str, str]]:
        """Return each image's subject by column heading, from the tables for ``prefixes``."""
        groupings: dict[str, dict[str, str]] = defaultdict(dict)
        for table in (t for prefix in prefixes for t in self._load_tables(prefix).values()):
            for heading, subjects in table.groups.items():
                groupings[heading] |= {name: f"{heading} {key}" for name, key in subjects.items()}
                self._add_notes(*table.notes)
        return groupings

    def _add_notes(self, *notes: str) -> None:
        self.notes += [note for note in notes if note not in self.notes]

    def _load_tables(self, prefix: str) -> dict[Path, Annotations]:
        """Return the tables for the directory ``prefix`` and its ancestors."""
        paths = [path for path, scope in self._prefixes.items() if prefix.startswith(scope)]
        for path in (path for path in paths if path not in self._cache):
            self._cache[path] = Annotations()
            try:
                index = ImageNameIndex(self._root, self._names, path, self._prefixes[path])
                column = self._column if _is_split_table(path) else None
                self._cache[path] = self._read_table(path, index, column)
            except UnrelatedTableError:
                pass
            except (OSError, ValueError) as error:
                self.notes.append(f"No labels are read from {path.name}: {error}.")
        return {path: self._cache[path] for path in paths}


def _is_split_table(path: Path) -> bool:
    return bool(find_splits(path.stem)) and not re.search(_PREDICTIONS, path.stem.lower())


def _is_other_fold(first: Path, second: Path) -> bool:
    numbers = [re.findall(r"\d+", p.stem) for p in (first, second) if _is_split_table(p)]
    return len(numbers) == 2 and all(numbers) and numbers[0] != numbers[1]


def _discover_tables(listing: FileListing, *, legacy: bool) -> dict[Path, str]:
    """Return the prefix of the images that each table describes; skip sidecars and prose."""
    if not listing.tables:
        return {}
    image_stems = {name.rpartition(".")[0] for name in listing.signatures}
    keywords = "label|annot" if legacy else "label|annot|split|metadata"
    prefixes = {}
    for table in sorted(listing.tables):
        stem, _, suffix = table.rpartition(".")
        words = normalize_words(posixpath.basename(stem))
        has_keyword = find_splits(words) or re.search(keywords, words)
        is_table = has_keyword or suffix.lower() != "txt"
        if is_table and stem not in image_stems and not re.search(_PREDICTIONS, words):
            prefix = table[: table.rfind("/") + 1]
            # meta/test.txt, in a directory without images, describes those of its parent.
            while prefix and has_keyword and not legacy:
                if any(name.startswith(prefix) for name in image_stems):
                    break
                prefix = prefix[: prefix.rfind("/", 0, -1) + 1]
            prefixes[listing.root / table] = prefix
    return prefixes
