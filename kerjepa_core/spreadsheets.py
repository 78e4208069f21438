"""Read delimited text files (CSV, TSV, space-separated) as tables of strings."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv", ".txt")
MAX_BYTES = 2**28


def read_cells(path: Path) -> "pd.DataFrame":
    """Read every cell of a delimited text file, header included, as a stripped string.

    Args:
        path: A file whose columns are separated by tabs, semicolons, bars, commas or spaces.

    Returns:
        The cells without empty rows and columns. Rows and columns keep their 1-based numbers in
        the file. ``attrs["separator"]`` is the separator, with ``" "`` for any whitespace.
    """
    import ftfy
    import pandas as pd

    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file exceeds the limit of {MAX_BYTES >> 20} MiB for a table")
    text, _ = ftfy.guess_bytes(path.read_bytes())
    lines = [line for line in text.splitlines() if line.strip()]
    if not lines or "\0" in text:
        raise ValueError("the file is empty or not text: save it as CSV UTF-8")
    separator = _detect_separator(lines[:200])
    width = max(
        len(line.split()) if separator == " " else line.count(separator) + 1 for line in lines
    )
    cells = pd.read_csv(
        io.StringIO(text),
        sep=r"\s+" if separator == " " else separator,
        names=range(1, width + 1),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).map(str.strip)
    cells.index += 1
    is_filled = cells != ""
    cells = cells.loc[is_filled.any(axis=1), is_filled.any(axis=0)]
    cells.attrs["separator"] = separator
    return cells


def _detect_separator(lines: list[str]) -> str:
    """Return the separator on most lines. A comma loses ties, as it may be a decimal mark."""
    counts = {separator: sum(separator in line for line in lines) for separator in "\t;|,"}
    best = max(counts, key=counts.__getitem__)
    return best if best in lines[0] or 2 * counts[best] >= len(lines) else " "
