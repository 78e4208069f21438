"""Parse a delimited text file of numbers into its header and data rows.

`spreadsheets.read_cells` does not serve here: it cannot tell a decimal comma from a delimiter, or a
row of missing values from a blank line.
"""

import csv
import math
import re
from statistics import mode
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DELIMITERS = {"tab": "\t", ";": ";", "|": "|", ",": ",", "space": " "}
MISSING_MARKERS = frozenset(
    {"", "-", ".", "?", "na", "n/a", "<na>", "nan", "-nan", "none", "null", "missing"}
    | {"#n/a", "#div/0!", "#num!", "#value!"}
)


class ParsedCells(NamedTuple):
    """Arrays of one shape that describe each cell of a table."""

    text: NDArray[np.object_]
    values: NDArray[np.float64]  # NaN unless is_number
    is_number: NDArray[np.bool_]
    is_text: NDArray[np.bool_]  # neither a number nor a missing value
    is_fractional: NDArray[np.bool_]  # 0.5, but not 3.0
    is_float_literal: NDArray[np.bool_]  # 0.5 and 3.0, but not 3

    def select(self, index: object) -> "ParsedCells":
        """Apply a NumPy index to every array."""
        return ParsedCells(*(array[index] for array in self))  # type: ignore[call-overload]


class NumericTable(NamedTuple):
    """The data rows of a file, with their 1-based line numbers and their header."""

    cells: ParsedCells
    line_numbers: list[int]
    headings: list[str]  # empty strings if there is no header


def parse_table(text: str, delimiter: str | None, has_header: bool | None) -> NumericTable:
    """Split a file into its header and data rows, skipping titles, comments and blank lines.

    Args:
        text: The content of the file.
        delimiter: A key of `DELIMITERS`, or None to infer it.
        has_header: Whether the first row after any title is a header, or None to infer it.

    Returns:
        A table whose cells have shape ``(row_count, column_count)``.

    Raises:
        ValueError: If the rows differ in length, or the delimiter or the header is ambiguous.
    """
    lines = [line.strip(" ") for line in re.split(r"\r*\n|\r", text)]
    comments = {number: line[2:] for number, line in enumerate(lines, 1) if line.startswith("# ")}
    lines = ["" if line.startswith(("# ", "sep=")) else line for line in lines]
    separator = DELIMITERS[delimiter] if delimiter else _infer_separator(lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: dict[int, list[str]] = {}  # by line number
    for row in filter(None, reader):
        rows[reader.line_num] = [cell.strip() for cell in row]
    while rows and not any(next(reversed(rows.values()))):  # spreadsheets append empty rows
        rows.popitem()
    if not rows:
        raise ValueError("the file has no data rows.")

    width = mode(len(row) for row in rows.values())
    cells = _parse_cells([(row + [""] * width)[:width] for row in rows.values()])
    line_numbers = list(rows)
    header_index, start = _locate_header(cells, line_numbers, has_header)
    data = cells.select(np.s_[start:])
    if not data.is_number.any():
        raise ValueError("the file has a header but no rows of numbers.")
    filled_width = int(np.flatnonzero((data.text != "").any(0))[-1]) + 1
    for number in line_numbers[start:]:
        if len(rows[number]) < filled_width or any(rows[number][width:]):
            raise ValueError(
                f"line {number} has {len(rows[number])} cells, expected {width} with the "
                f"delimiter {separator!r}. Correct the line, or pass --delimiter."
            )

    if header_index is not None:
        headings = [cell.removeprefix("#") for cell in rows[line_numbers[header_index]]]
    else:  # numpy.savetxt writes its header as a comment
        comment = comments.get(line_numbers[start] - 1, "") if has_header is None else ""
        headings = re.split(r"\s*[,;\t|]\s*" if re.search("[,;\t|]", comment) else r"\s+", comment)
        headings = headings if len(headings) == filled_width else []
    # R's write.table omits the heading of the row names.
    if headings and len(headings) == filled_width - 1 and not data.is_fractional[:, 0].any():
        headings = ["", *headings]
    headings = [] if any(headings[width:]) else headings  # a title that contains the delimiter
    return NumericTable(data, line_numbers[start:], (headings + [""] * width)[:width])


def parse_number(cell: str) -> float:
    """Return the value of a cell with a decimal point or comma, or NaN if it is not a number."""
    if "_" in cell or cell.endswith(","):  # float() would accept the ID "1_2"
        return math.nan
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def _infer_separator(lines: list[str]) -> str:
    """Return the separator under which the most characters of the last lines parse as numbers."""
    sample = [line for line in lines if line.strip("\t;|, ")][-50:]
    with_comma = [line for line in sample if "," in line]
    if with_comma and all(map(_is_number, with_comma)):
        raise ValueError(
            f"{with_comma[0]!r} is either two integers or one number with a decimal comma. "
            "Pass --delimiter ',' for two columns, or --delimiter ';' for one."
        )

    def count_numeric_characters(separator: str) -> int:
        rows = csv.reader(sample, delimiter=separator, skipinitialspace=True)
        return sum(len(cell.strip()) for row in rows for cell in row if _is_number(cell))

    candidates = [
        separator
        for separator in DELIMITERS.values()
        if sum(separator in line for line in sample) > len(sample) / 2
    ]
    return max(candidates, key=count_numeric_characters, default=";")


def _is_number(cell: str) -> bool:
    """Return whether `parse_number` gives a value other than NaN, as it does for "1,5"."""
    return not math.isnan(parse_number(cell))


def _parse_cells(rows: list[list[str]]) -> ParsedCells:
    text = np.array(rows, dtype=object)
    values = np.array([[parse_number(cell) for cell in row] for row in rows])
    is_number = ~np.isnan(values)
    is_fractional = is_number & (values != values.round())
    is_whole = is_number & ~is_fractional
    is_text, is_float_literal = ~is_number, is_fractional.copy()
    is_text[~is_number] = [cell.lower() not in MISSING_MARKERS for cell in text[~is_number]]
    is_float_literal[is_whole] = [
        not cell.lstrip("+-\N{MINUS SIGN}").isdigit() for cell in text[is_whole]
    ]
    return ParsedCells(text, values, is_number, is_text, is_fractional, is_float_literal)


def _locate_header(
    cells: ParsedCells, line_numbers: list[int], has_header: bool | None
) -> tuple[int | None, int]:
    """Return the index of the header row, if there is one, and that of the first data row."""
    is_numeric_column = cells.is_number.sum(0) > cells.is_text.sum(0)
    if not is_numeric_column.any():
        raise ValueError("no column holds mostly numbers. Check the file, or pass --delimiter.")
    numeric = cells.select(np.s_[:, is_numeric_column])
    is_data_row = numeric.is_number.all(1) | numeric.is_fractional.any(1)
    preamble_length = 0 if has_header is False else is_data_row.argmax()
    text_rows = np.flatnonzero(numeric.is_text[:preamble_length].mean(1) > 0.5).tolist()
    header_index, start = None, 0
    if text_rows:  # of several, the others hold a title, group names or units
        header_index = max(text_rows, key=lambda index: len(set(cells.text[index])))
        start = text_rows[-1] + 1
    else:
        is_title = (cells.is_text | (cells.text == "")).all(1)
        start = int(is_title.argmin())
    # Text may be a title or the first level of a MultiIndex, so column numbers can still follow.
    is_header = _is_numeric_header(cells.select(np.s_[start:]))
    if not text_rows and has_header is not None:
        is_header = has_header
    elif not text_rows and is_header is None:
        raise ValueError(
            f"line {line_numbers[start]} ({', '.join(cells.text[start, :4])}, ...) is either a "
            "header or a data row. Pass --header or --no-header."
        )
    return (start, start + 1) if is_header else (header_index, start)


def _is_numeric_header(cells: ParsedCells) -> bool | None:
    """Return whether the first row numbers the columns, as pandas does, or None if ambiguous."""
    first, rest = cells.select(0), cells.select(np.s_[1:])
    numbers = first.values[first.is_number]
    has_inner_missing = not (first.is_number | first.is_text)[1 : len(numbers)].all()
    is_constant = len(numbers) > 1 and (numbers == numbers[0]).all()
    if not len(numbers) or first.is_fractional.any() or is_constant or has_inner_missing:
        return False
    is_range = numbers[0] in (0, 1) and (np.diff(numbers) == 1).all()
    float_row_count = rest.is_float_literal.any(1).sum()
    is_only_integer_row = not first.is_float_literal.any() and float_row_count > 0.9 * len(
        rest.text
    )
    # A heading such as "label", or the empty heading of an index, above a column of numbers.
    is_heading = first.is_text.copy()
    is_heading[0] |= not first.text[0]
    has_other_heading = (is_heading & rest.is_number.all(0)).any()
    if is_range and len(numbers) > 1 and (is_only_integer_row or has_other_heading):
        return True
    return None if is_range or is_only_integer_row else False
