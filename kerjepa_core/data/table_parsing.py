"""Parse a delimited text file into an `ImageTable`: find its header and its file names."""

import re
from collections.abc import Callable
from itertools import compress, takewhile, zip_longest
from pathlib import Path

from kerjepa_core.data.notes import format_names
from kerjepa_core.data.table_columns import (
    FILE_HEADING,
    ID_HEADING,
    LABEL_HEADINGS,
    ImageTable,
    TableColumn,
    filter_by_heading,
    parse_split_value,
)
from kerjepa_core.spreadsheets import read_cells

ImageMatcher = Callable[[list[str]], list[str | None]]
"""Maps a column's cells to the keys of the images that they name, or to None."""


class UnrelatedTableError(ValueError):
    """No column of the table names an image."""


def read_image_table(path: Path, match_images: ImageMatcher) -> ImageTable:
    """Read a table, and separate its header and its column of file names from the rest.

    Args:
        path: A CSV, TSV or text file.
        match_images: Resolves cells to the dataset's images.

    Returns:
        The rows that name an image.

    Raises:
        UnrelatedTableError: No column names an image.
        ValueError: Several columns may be the file names.
    """
    frame = read_cells(path)
    is_spaced = frame.attrs["separator"] == " "
    rows: list[list[str]] = frame.to_numpy().tolist()
    if is_spaced:
        rows = _align_spaced_rows(rows, match_images)

    matches = [match_images(list(cells)) for cells in zip(*rows, strict=True)]
    counts = [len(set(keys) - {None}) for keys in matches]
    if not any(counts):
        raise UnrelatedTableError("no column names an image")
    candidates = [index for index, count in enumerate(counts) if 2 * count > max(counts)]
    # Any small integer matches 1.png, so a column of text is better evidence than one of numbers.
    textual = [
        index
        for index, keys in enumerate(matches)
        if 2 * len({key for key in keys if key and not key.isdigit()}) > max(counts)
    ]
    candidates = textual or candidates
    first_match = min(next(i for i, key in enumerate(matches[c]) if key) for c in candidates)
    header, start = _find_header(rows, first_match, candidates[0], has_text_names=bool(textual))
    # R's write.table has no heading above the row names, so its header is one cell short.
    if header and not header[-1] and all(row[-1] for row in rows[start:]):
        is_label_first = TableColumn(0, header[0], []).has_heading(*LABEL_HEADINGS)
        if 1 in candidates or (0 in candidates and is_label_first):
            header = ["", *header[:-1]]

    columns = [
        TableColumn(number, header[index] if header else None, list(cells))
        for index, (number, cells) in enumerate(
            zip(frame.columns, zip(*rows[start:], strict=True), strict=False)
        )
    ]
    names = _choose_name_column([columns[index] for index in candidates], columns, match_images)
    keys, row_numbers = match_images(names.cells), list(frame.index[start:])
    unmatched = [
        cell or f"row {number}"
        for cell, number, key in zip(names.cells, row_numbers, keys, strict=True)
        if not key
    ]
    for column in columns:
        column.cells = list(compress(column.cells, keys))
    attributes = [column for column in columns if column is not names]
    while len(attributes) > 1 and attributes[0].is_index:
        del attributes[0]
    if is_spaced:
        attributes = _join_label_words(attributes)
    return ImageTable(list(compress(row_numbers, keys)), names, attributes, unmatched)


def _find_header(
    rows: list[list[str]], first_match: int, name_index: int, *, has_text_names: bool
) -> tuple[list[str] | None, int]:
    """Return the header, which may follow title rows, and the index of the first data row."""
    filled = [cell for cell in rows[0] if cell]
    is_numbered = len(filled) > 1 and filled == list(map(str, range(len(filled))))
    if is_numbered and (not rows[0][0] or has_text_names):  # pandas' default column names
        return rows[0], 1

    def score_as_header(index: int) -> tuple[int, int]:
        """Count a row's known headings and its filled cells."""
        columns = [TableColumn(0, cell, []) for cell in rows[index] if cell]
        if len(columns) == 1 and index < first_match - 1:  # a title, even if it is "Labels"
            return 0, 1
        known_count = sum(c.has_heading(*LABEL_HEADINGS, FILE_HEADING, ID_HEADING) for c in columns)
        return known_count, len(columns)

    if not first_match:
        return None, 0
    index = max(range(min(first_match, 50)), key=score_as_header)
    # The row of a missing image is not a header: its label recurs below.
    repeats = [
        any(row[column] == cell for row in rows[first_match:])
        for column, cell in enumerate(rows[index])
        if cell and column != name_index
    ]
    if not score_as_header(index)[0] and any(repeats):
        return None, index
    return rows[index], index + 1


def _choose_name_column(
    candidates: list[TableColumn], columns: list[TableColumn], match_images: ImageMatcher
) -> TableColumn:
    """Choose the column of file names among the ``candidates``, which all match images."""
    # A column with an index heading holds the names only if no other column identifies the rows.
    identifiers = [
        column
        for column in columns
        if column.has_heading(FILE_HEADING, ID_HEADING)
        or (column.has_distinct_integers and not column.is_index)
    ]
    if identifiers:
        candidates = [c for c in candidates if c.heading is None or not c.is_index]
        if not candidates:
            raise ValueError(f"only its row numbers match images, and not column {identifiers[0]}")
    candidates = [c for c in candidates if not c.has_heading(*LABEL_HEADINGS)] or candidates
    # An id that counts the rows may be a database key, so that heading decides nothing.
    ids = [c for c in candidates if c.has_heading(ID_HEADING) and not c.is_consecutive]
    candidates = filter_by_heading(candidates, (FILE_HEADING,)) or ids or candidates

    match_counts = {c: len(set(match_images(c.cells)) - {None}) for c in candidates}
    best = max(candidates, key=match_counts.__getitem__)
    rivals = [c for c in candidates if match_counts[c] >= 0.9 * match_counts[best]]
    if len({tuple(map(int, c.cells)) for c in rivals if all(map(str.isdecimal, c.cells))}) > 1:
        raise ValueError(
            f"columns {format_names(list(map(str, rivals)))} all match the file names: "
            "give the right one the heading 'file'"
        )
    return best


def _align_spaced_rows(rows: list[list[str]], match_images: ImageMatcher) -> list[list[str]]:
    """Put the file names of a space-separated table in one column, despite spaces in its cells."""
    words = [[cell for cell in row if cell] for row in rows]
    width = len(rows[0])
    for count in range(min(width - 1, 8), 1, -1):  # "my photo.png cat"
        names = [" ".join(row[:count]) for row in words]
        for row, name, key in zip(words, names, match_images(names), strict=True):
            if key and " " in key:
                row[:count] = [name]
    last_words = [row[-1] for row in words if not row[-1].isdigit()]
    is_ragged = len(set(map(len, words))) > 1
    if is_ragged and 2 * sum(map(bool, match_images(last_words))) > len(rows):
        return [[" ".join(row[:-1]), row[-1]] for row in words]  # "golden retriever 1.png"
    width = max(map(len, words))
    if all(len(new) == len(list(filter(None, old))) for new, old in zip(words, rows, strict=True)):
        return rows  # keeps the position of quoted empty cells
    return [row + [""] * (width - len(row)) for row in words]


def _join_label_words(columns: list[TableColumn]) -> list[TableColumn]:
    """Rejoin the class names that a space-separated table has split over several columns."""
    if len(columns) < 2:
        return columns
    rows = [[cell for cell in row if cell] for row in zip(*(c.cells for c in columns), strict=True)]
    has_header = columns[0].heading is not None
    start = next((i for i, c in enumerate(columns) if c.has_heading(*LABEL_HEADINGS)), 0)
    if has_header:  # "name" is the second word of the heading "class name"
        headings = [c.heading for c in columns[start + 1 :] if not c.has_heading("|name")]
    elif all(map(_is_number, columns[0].cells)):
        return columns
    else:
        headings = [None] * _count_trailing_fields(rows)
    if start + 1 + len(headings) == len(columns) and has_header:
        return columns

    joined = [
        TableColumn(columns[start].number + offset, heading, [])
        for offset, heading in enumerate([columns[start].heading, *headings])
    ]
    for row in rows:
        end = max(start + 1, len(row) - len(headings))
        for column, cell in zip_longest(joined, [" ".join(row[start:end]), *row[end:]]):
            column.cells.append(cell or "")
    if not has_header and len(joined) == 2 and all(map(_is_number, joined[1].cells)):
        if len(set(joined[0].cells)) == 1:  # "grade 1", "grade 2"
            return [TableColumn(joined[0].number, None, [" ".join(row) for row in rows])]
        pairs = set(zip(joined[0].cells, joined[1].cells, strict=True))
        if len(set(joined[0].cells)) < len(pairs) <= len(rows) / 2:  # "Boeing 707", "Boeing 737"
            raise ValueError(
                f"{' '.join(min(pairs))!r} may be one class name or two columns: separate the "
                "columns with commas"
            )
    return columns[:start] + joined


def _count_trailing_fields(rows: list[list[str]]) -> int:
    """Count the last words that are a number or a split in every row, and so not the label's."""

    def is_field(word: str) -> bool:
        return _is_number(word) or parse_split_value(word) is not None

    return min((len(list(takewhile(is_field, row[:0:-1]))) for row in rows if row), default=0)


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?\d+(\.\d*)?", cell))
