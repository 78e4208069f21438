"""The layouts that runs of formats 1 and 2 were trained on.

A run stores only its dataset's fingerprint, so `load_dataset` recovers its images, labels and
splits by trying these. They reproduce earlier releases exactly, misread tables included.
"""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from kerjepa_core.data.directory_names import normalize_words, parse_split
from kerjepa_core.data.discovery import FileListing, normalize_unicode
from kerjepa_core.data.label_tables import Annotations, ImageNameIndex, Labels
from kerjepa_core.data.layout import ImageDirectory, Layout, LayoutParser
from kerjepa_core.data.table_columns import LABEL_HEADINGS
from kerjepa_core.spreadsheets import read_cells


def iterate_legacy_layouts(listing: FileListing, labels: str | None) -> Iterator[Layout]:
    """Yield each layout that an earlier release may have inferred from ``listing``."""
    for as_cp1252 in False, True:  # format 2 decoded some UTF-8 tables as Windows-1252
        with contextlib.suppress(ValueError):
            reader = functools.partial(_read_format2_table, as_cp1252=as_cp1252)
            yield LayoutParser(listing, labels, reader).infer_splits()
    if labels is None:
        yield from _iterate_format1_layouts(listing)


def _iterate_format1_layouts(listing: FileListing) -> Iterator[Layout]:
    """Yield each choice of one training directory and at most one other, without tables."""
    root = ImageDirectory("", listing.names)
    children = root.skip_wrappers().subdirectories
    trains = [child for name, child in children.items() if parse_split(name) == "train"]
    vals = [child for name, child in children.items() if parse_split(name) in ("val", "test")]
    for train in [*trains, root]:
        labels = train.label_by_subdirectory(set()) or dict.fromkeys(train.names, "")
        for val in [*vals, ImageDirectory("", [])]:
            val_labels = val.label_by_subdirectory(set(labels.values()), is_validation=True)
            yield Layout(dict(labels), val_labels)


def _read_format2_table(
    path: Path, index: ImageNameIndex, label_column: str | None, *, as_cp1252: bool
) -> Annotations:
    """Read labels from the first column with a label heading, or else the first other column."""
    cells = read_cells(path)
    if as_cp1252:
        cells = cells.map(lambda cell: cell.encode().decode("cp1252", "replace").strip())
    keys = {column: index.make_keys(list(cells[column])) for column in cells}
    weights = {column: sum(map(len, index.images.keys() & keys[column])) for column in cells}
    if not any(weights.values()):
        return Annotations()
    name_column = max(weights, key=weights.__getitem__)
    first_match = next(row for row, key in enumerate(keys[name_column]) if key in index.images)
    others = [column for column in cells if column != name_column]
    choices = [
        (row + 1, column)
        for pattern in LABEL_HEADINGS
        for row in range(first_match)
        for column in others
        if re.fullmatch(pattern, normalize_words(cells[column].iloc[row]))
    ]
    if not choices and (not others or (len(others) > 1 and first_match)):
        raise ValueError("the label column is unclear")
    start, column = choices[0] if choices else (min(1, first_match), others[0])

    labels: Labels = {}
    rows = zip(keys[name_column], cells[column].map(normalize_unicode), strict=True)
    for key, label in list(rows)[start:]:
        names = index.images.get(key, [])
        if len(names) > 1 or (names and label and labels.setdefault(names[0], label) != label):
            raise ValueError(f"the rows of {key} are ambiguous")
    return Annotations(labels)
