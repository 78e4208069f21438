"""Read embeddings from a CSV or TSV file, separating coordinates from IDs, names and labels."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Literal, NamedTuple

import ftfy
import numpy as np
from numpy.typing import NDArray

from kerjepa_core.diagnosis.numeric_csv import NumericTable, ParsedCells, parse_table
from kerjepa_core.spreadsheets import MAX_BYTES

METADATA_HEADING = re.compile(
    r"(?<![a-z])(id|idx|index|unnamed|label|class(es)?|target|category|cluster|split|fold|name"
    r"|file|filename|path)s?(?![a-z])"
)
# Such as "[0.1, 0.2]", "tensor(0.1)" or "0.1 mm": coordinates that are not plain numbers.
FORMATTED_NUMBER = re.compile(r"([\w.]*[\[(]+\s*[-+]?\d+[.,]\d|[-+]?\d+[.,]\d+[\s%])")

ColumnRole = Literal["coordinate", "metadata", "ambiguous"]


class TableOptions(NamedTuple):
    """The options of `kerjepa diagnose` that resolve an ambiguous table."""

    delimiter: str | None = None
    has_header: bool | None = None
    drop_columns: Sequence[str] = ()
    keep_columns: Sequence[str] = ()


def read_embedding_table(
    path: Path, options: TableOptions
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Read a table that has one row per embedding.

    Args:
        path: A delimited text file.
        options: Overrides of the inferred delimiter, header and columns.

    Returns:
        The ``(n, d)`` coordinates, and the names of the columns that were dropped.

    Raises:
        ValueError: If a coordinate is missing or not a number, or the table is ambiguous.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"a table may have at most {MAX_BYTES >> 20} MiB. Save it as .npy.")
    text = ftfy.guess_bytes(path.read_bytes())[0].removeprefix("\ufeff")
    table = parse_table(text, options.delimiter, options.has_header)
    heading_counts = Counter(table.headings)
    names = np.array(
        [
            heading if heading and heading_counts[heading] == 1 else f"column {number}"
            for number, heading in enumerate(table.headings, 1)
        ]
    )
    dropped_indices = _find_columns(options.drop_columns, names.tolist())
    roles = np.array(_classify_columns(table, dropped_indices), dtype=object)
    roles[_find_columns(options.keep_columns, names.tolist())] = "coordinate"
    roles[dropped_indices] = "metadata"
    if ambiguous := shlex.join(names[roles == "ambiguous"]):
        raise ValueError(
            f"cannot tell whether these columns are coordinates or labels: {ambiguous}. "
            f"Pass --drop-columns {ambiguous} or --keep-columns {ambiguous}."
        )
    is_coordinate = roles == "coordinate"
    if not is_coordinate.any():
        raise ValueError("no column holds coordinates. Select them with --keep-columns.")
    coordinates = table.cells.select(np.s_[:, is_coordinate])
    _validate_coordinates(coordinates, table.line_numbers, names[is_coordinate].tolist())
    is_dropped = ~is_coordinate & (table.cells.text != "").any(0)
    return coordinates.values, tuple(names[is_dropped].tolist())


def _find_columns(selectors: Sequence[str], names: list[str]) -> list[int]:
    """Return the index of each column that is selected by name or else by 1-based number."""
    indices = {str(index + 1): index for index in range(len(names))}
    indices |= {name: index for index, name in enumerate(names)}
    if unknown := [selector for selector in selectors if selector not in indices]:
        raise ValueError(f"there is no column {unknown[0]!r}. The columns are {shlex.join(names)}.")
    return [indices[selector] for selector in selectors]


def _classify_columns(table: NumericTable, dropped_indices: list[int]) -> list[ColumnRole]:
    """Return "coordinate", "metadata" or "ambiguous" per column, from its heading and values."""
    cells, headings = table.cells, table.headings
    is_numeric = cells.is_number.any(0)
    is_filled = (cells.text != "").any(0)
    first_filled, last_filled = np.flatnonzero(is_filled)[[0, -1]]
    has_metadata_heading = np.array([bool(METADATA_HEADING.search(h.lower())) for h in headings])
    # Headings that differ only by a number (V1, V2, ... or 0, 1, ...) name the coordinates.
    patterns = [re.sub(r"\d+", "0", heading) for heading in headings]
    pattern_counts = Counter(patterns)
    has_numbered_heading = np.array(
        ["0" in pattern and pattern_counts[pattern] > 1 for pattern in patterns]
    )
    # Only the longest series that remains is known to be coordinates: emb_0 ..., not umap_1 ...
    is_candidate = has_numbered_heading & is_numeric
    is_candidate[dropped_indices] = False
    series_lengths = Counter(compress(patterns, is_candidate))
    main_series = max(series_lengths, key=series_lengths.__getitem__, default=None)
    is_other_series = is_candidate & [pattern != main_series for pattern in patterns]
    has_series = (has_numbered_heading & is_numeric).sum() > (
        is_numeric & ~has_metadata_heading
    ).sum() / 2
    has_non_coordinate_heading = ~has_numbered_heading & (has_metadata_heading | has_series)
    is_float = cells.is_float_literal.any(0)
    is_integer = (
        is_numeric & ~is_float & ~has_non_coordinate_heading & np.nan_to_num(cells.values).any(0)
    )
    has_fractions = cells.is_fractional.any()

    def classify_column(index: int) -> ColumnRole:
        column = cells.select(np.s_[:, index])
        numbers = column.values[column.is_number]
        if any(headings) and not headings[index] and (index == first_filled or not len(numbers)):
            # The index that pandas and R write, or a spacer.
            return "ambiguous" if column.is_fractional.any() else "metadata"
        if not len(numbers):  # as a "coordinate", _validate_coordinates reports its first cell
            if any(FORMATTED_NUMBER.match(cell) for cell in column.text[:10]):
                return "metadata" if has_metadata_heading[index] else "coordinate"
            is_empty_edge_column = not headings[index] and not first_filled <= index <= last_filled
            is_metadata = (
                column.is_text.any() or has_non_coordinate_heading[index] or is_empty_edge_column
            )
            return "metadata" if is_metadata else "coordinate"
        if is_other_series[index]:
            return "ambiguous"
        if column.is_fractional.any():
            return "ambiguous" if has_non_coordinate_heading[index] else "coordinate"

        # The column holds only whole numbers.
        is_row_index = numbers[0] in (0, 1) and (np.diff(column.values) == 1).all()
        if has_non_coordinate_heading[index] or (is_row_index and is_numeric.sum() > 1):
            return "metadata"
        if column.is_text.mean() > 0.5:
            return "metadata"
        if is_integer[index] and is_float.any():
            is_label = not has_numbered_heading[index] and numbers.min() >= 0
            return "metadata" if is_label and is_integer.sum() <= is_float.sum() else "ambiguous"
        is_constant = (numbers == numbers[0]).all()  # a constant coordinate
        return "coordinate" if is_constant or not has_fractions else "ambiguous"

    return [classify_column(index) for index in range(len(headings))]


def _validate_coordinates(cells: ParsedCells, line_numbers: list[int], names: list[str]) -> None:
    """Raise unless every cell is a finite number and no row is the sum of the others."""
    is_invalid = ~np.isfinite(cells.values)
    if is_invalid.any():
        row, column = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        is_missing = not (cells.is_text[row, column] or cells.is_number[row, column])
        problem = "a missing value" if is_missing else "not a finite number"
        raise ValueError(
            f"line {line_numbers[row]} has {cells.text[row, column][:40]!r} in {names[column]!r}, "
            f"which is {problem}. Correct or delete the line. If the column is not a coordinate, "
            f"pass --drop-columns {shlex.quote(names[column])}."
        )
    if all(any(mark in str(cell) for cell in cells.text.flat) for mark in ",."):
        raise ValueError(
            "some numbers contain ',' and others '.', so one may be a thousands separator. "
            "Save the table with one decimal mark and no thousands separators."
        )
    rows, last_row = cells.values[:-1], cells.values[-1]
    if len(rows) > 2 and last_row.any() and np.allclose(last_row, rows.sum(0), rtol=1e-4, atol=0):
        raise ValueError(f"line {line_numbers[-1]} holds the totals of the others. Delete it.")
