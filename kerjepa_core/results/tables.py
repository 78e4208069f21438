"""Tables as Markdown, LaTeX and CSV. Names that come from stored runs stay plain text in each."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

# Cells are not parsed or padded, so that a row's text does not depend on the other rows.
_TABULATE_OPTIONS: dict[str, Any] = {"disable_numparse": True, "stralign": None}
# tabulate leaves these. After a row's \\, a bracket or an asterisk would be its argument.
_LATEX_ESCAPES = str.maketrans({"|": r"\textbar{}", "±": r"$\pm$", "[": "{[}", "*": "{*}"})


def escape_markdown(text: object) -> str:
    """Format ``text`` as one line of Markdown that renders it literally."""
    return re.sub(r"[\\`*\[\]<>|$~&#{]|\b_|_\b", r"\\\g<0>", _join_lines(text))


def format_markdown(table: pd.DataFrame) -> str:
    """Format ``table``, without its index, as a Markdown table."""
    escaped = table.map(escape_markdown).rename(columns=escape_markdown)
    return str(escaped.to_markdown(index=False, tablefmt="github", **_TABULATE_OPTIONS))


def format_latex(table: pd.DataFrame) -> str:
    """Format ``table``, without its index, as a ``tabular`` for the booktabs package."""
    cells = table.map(_join_lines).rename(columns=_join_lines)
    text = cells.to_markdown(index=False, tablefmt="latex_booktabs", **_TABULATE_OPTIONS)
    return str(text).translate(_LATEX_ESCAPES)


def save_text(path: Path, *paragraphs: str) -> str:
    """Write the non-empty ``paragraphs`` to ``path``. Return the text, for a notebook to show."""
    text = "\n\n".join(filter(None, paragraphs))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n", encoding="utf-8", newline="\n")
    return text


def save_csv(path: Path, table: pd.DataFrame) -> None:
    """Write ``table``, with an apostrophe before any text that a spreadsheet would evaluate."""
    safe = table.map(lambda v: f"'{v}" if isinstance(v, str) and re.match(r"[=+\-@\t\r]", v) else v)
    save_text(path, safe.to_csv(index=False, float_format="%.5g", lineterminator="\n").rstrip("\n"))


def _join_lines(text: object) -> str:
    return " ".join(str(text).split())
