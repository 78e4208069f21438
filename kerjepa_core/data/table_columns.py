"""Identify and parse the label, split and group columns of a table of images."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise, takewhile

from kerjepa_core.data.directory_names import (
    SUBJECT_PATTERN,
    normalize_words,
    parse_split,
    strip_generic_words,
)
from kerjepa_core.data.notes import format_names

# In order of preference. Headings are matched after `normalize_words`.
LABEL_HEADINGS = tuple(
    f"{word}(e?s)?( name| id)?"
    for word in ("label", "class", "category", "target", "diagnosis", "species", "breed")
)
FILE_HEADING = r"(\w+ )?(file|image|img|photo|pic|picture|path|fname) ?(name|path|file|id|no)?"
ID_HEADING = "name|id"
_INDEX_HEADING = "|unnamed|index|idx|level|row|x|no"  # from pandas, R and spreadsheets
_SPLIT_HEADING = r"(\w+ )?(split|partition)"
_FOLD_HEADING = r"(\w+ )?(k?fold|subset|set)"
_USAGE_HEADING = "stage|phase|mode|usage|dataset"
_SPLIT_SYNONYMS = {
    **dict.fromkeys(["dev", "development", "eval", "evaluation", "va"], "val"),
    **dict.fromkeys(["tr", "trn"], "train"),
    **dict.fromkeys(["te", "tst"], "test"),
}
_SPLIT_SYNONYMS |= dict.fromkeys(("holdout", "heldout", "public test", "private test"), "test")
_SPLIT_SYNONYMS |= {"unlabeled": "train", "unlabelled": "train", "trainval": "train"}
_MAX_SPLIT_VALUES = 100
_BOOLEANS = dict.fromkeys(("1", "1.0", "1,0", "true", "t", "yes", "y", "x"), True)
_BOOLEANS |= dict.fromkeys(("0", "0.0", "0,0", "-1", "false", "f", "no", "n", ""), False)


@dataclass(eq=False)
class TableColumn:
    """A column's data cells, with its 1-based number and its heading (None without a header)."""

    number: int
    heading: str | None
    cells: list[str]

    def __str__(self) -> str:
        return repr(self.heading) if self.heading else str(self.number)

    def has_heading(self, *patterns: str) -> bool:
        """Return whether the heading's words match one of the regular expressions."""
        if self.heading is None:
            return False
        words = normalize_words(self.heading) or self.heading
        return any(re.fullmatch(pattern, words) for pattern in patterns)

    def parse_booleans(self) -> list[bool] | None:
        """Return the cells as booleans, or None if one is not a boolean."""
        if all(cell.lower() in _BOOLEANS for cell in set(self.cells)):
            return [_BOOLEANS[cell.lower()] for cell in self.cells]
        return None

    @property
    def has_distinct_integers(self) -> bool:
        """Whether the cells are non-negative integers without repeats."""
        return all(map(str.isdecimal, self.cells)) and len(set(self.cells)) == len(self.cells)

    @property
    def is_consecutive(self) -> bool:
        """Whether the cells count up in steps of one."""
        return self.has_distinct_integers and all(
            int(b) == int(a) + 1 for a, b in pairwise(self.cells)
        )

    @property
    def is_index(self) -> bool:
        """Whether this may hold row numbers: distinct integers without a meaningful heading."""
        has_meaning = self.heading is not None and not self.has_heading(_INDEX_HEADING)
        return not has_meaning and self.has_distinct_integers


@dataclass
class ImageTable:
    """A table with one row per image."""

    row_numbers: list[int]
    names: TableColumn
    attributes: list[TableColumn]
    """The other columns, without row numbers."""
    unmatched: list[str]
    """The name cells of the rows that match no image, which the columns omit."""


def extract_splits(table: ImageTable) -> tuple[list[str], list[str]]:
    """Remove the split and fold columns from ``table.attributes``, and parse them.

    Returns:
        Each row's split (``train``, ``val``, ``test`` or empty), or ``[]`` if the table has no
        split column; and notes for the user.

    Raises:
        ValueError: A split column has an unknown value, or two of them disagree.
    """
    splits, notes = [""] * len(table.row_numbers), []
    flagged_splits: set[str] = set()
    columns = [column for column in table.attributes if not column.has_heading(*LABEL_HEADINGS)]
    has_class_flags = any(c.parse_booleans() and not _parse_split_column(c) for c in columns)
    for column in columns:
        if has_class_flags and column.has_heading("train"):  # a class, beside "car" and "plane"
            continue
        if values := _parse_split_column(column):
            for index, value in enumerate(values):
                if value and splits[index] not in ("", value):
                    raise ValueError(
                        f"row {table.row_numbers[index]} is in both {splits[index]} and {value}: "
                        "keep one split column"
                    )
                splits[index] = value or splits[index]
            notes.append(f"column {column} assigns the splits")
        elif (
            column.has_heading(_FOLD_HEADING)
            and len(table.attributes) > 1
            and all(re.search(r"\d", cell) for cell in column.cells)
        ):
            notes.append(f"column {column} is ignored, as it has no values train, val or test")
        else:
            continue
        table.attributes.remove(column)
        if values and column.parse_booleans():
            flagged_splits.update(values)
    # The rows that no flag marks: is_valid=False is for training, is_train=False is not.
    default = "test" if "train" in flagged_splits else "train" if flagged_splits else ""
    splits = [split or default for split in splits]
    return (splits if any(splits) else []), notes


def find_subject_columns(table: ImageTable) -> list[TableColumn]:
    """Return the columns that identify each image's subject, such as ``patient_id``."""
    columns = [column for column in table.attributes if column.has_heading(SUBJECT_PATTERN)]
    # Beside another subject column, a group or study with a few values is a cohort.
    cohorts = [c for c in columns if c.has_heading(".*(group|study).*") and len(set(c.cells)) < 10]
    return [column for column in columns if column not in cohorts] or columns


def extract_labels(table: ImageTable) -> tuple[list[str], str]:
    """Return each row's class (empty if it has none), and which columns they come from.

    Raises:
        ValueError: The label column is ambiguous, or an image has several labels.
    """
    columns = table.attributes
    has_header = table.names.heading is not None
    headed = filter_by_heading(columns, LABEL_HEADINGS)
    unnumbered = [column for column in headed if not re.search(r"\d", column.heading or "")]
    if len(unnumbered) == 1:  # "label" beside "label_2"
        headed = unnumbered
    if not has_header:
        binary = list(takewhile(TableColumn.parse_booleans, columns))
    else:
        binary = [column for column in columns if column.parse_booleans()]
        if len(binary) < 3 or not _is_one_hot(binary):  # otherwise "target" may be a class
            binary = [column for column in binary if column in (headed or columns)]
    if len(binary) > 1 and (not unnumbered or set(unnumbered) < set(binary)):
        flags = list(zip(*(column.parse_booleans() or [] for column in binary), strict=True))
        # Flags such as sex_M and sex_F are not the classes if another column may be.
        is_alone = len(binary) == len(columns)
        has_rival = has_header and any(
            1 < len(set(column.cells)) <= max(2, len(flags) / 2)
            for column in set(columns) - {*binary, *find_subject_columns(table)}
        )
        if (_is_one_hot(binary) and not has_rival) or (is_alone and max(map(sum, flags)) == 1):
            classes = [column.heading or str(index) for index, column in enumerate(binary)]
            labels = [classes[row.index(True)] if any(row) else "" for row in flags]
            return labels, f"one-hot columns {format_names(sorted(map(str, binary)))}"
        if is_alone or not has_header:
            raise _make_column_error("its columns are multi-label, not one class per row", binary)

    candidates = headed or (columns if has_header else columns[:1])
    # Columns such as class_id and class_name are interchangeable if they map one to one.
    distinct_rows = set(zip(*(column.cells for column in candidates), strict=True))
    is_equivalent = all(len(set(column.cells)) == len(distinct_rows) for column in candidates)
    if not candidates or (len(candidates) > 1 and not (headed and is_equivalent)):
        raise _make_column_error("the label column is unclear", candidates)
    column = candidates[0]
    if example := _find_multi_label(column):
        raise _make_column_error(f"{example!r} is multi-label, not one class", [column])
    return column.cells, f"column {column}"


def select_columns(table: ImageTable, selector: str) -> list[TableColumn]:
    """Return the attribute columns with these headings or 1-based numbers, separated by commas."""
    by_name = {str(column.number): column for column in table.attributes}
    by_name |= {column.heading: column for column in table.attributes if column.heading}
    names = [selector] if selector in by_name else selector.split(",")
    if not by_name.keys() >= set(names):
        raise _make_column_error(f"there is no column {selector!r}", table.attributes)
    return [by_name[name] for name in names]


def filter_by_heading(columns: list[TableColumn], patterns: tuple[str, ...]) -> list[TableColumn]:
    """Return the columns that match the earliest pattern which any column matches."""
    for pattern in patterns:
        if matches := [column for column in columns if column.has_heading(pattern)]:
            return matches
    return []


def _make_column_error(cause: str, columns: list[TableColumn]) -> ValueError:
    if not columns:
        return ValueError("it has no column of labels beside the file names")
    choices = format_names([column.heading or str(column.number) for column in columns], 8)
    return ValueError(
        f"{cause}. Choose a column (or one-hot columns, as A,B) "
        f"with --labels FILE:COLUMN, from: {choices}"
    )


def _is_one_hot(columns: list[TableColumn]) -> bool:
    """Return whether each row is true in exactly one of the boolean ``columns``."""
    rows = zip(*(column.parse_booleans() or [] for column in columns), strict=True)
    return len(columns) > 1 and all(sum(row) == 1 for row in rows)


def parse_split_value(value: str) -> str | None:
    """Return the split that a cell such as ``Training``, ``valid`` or ``dev`` names."""
    synonym = _SPLIT_SYNONYMS.get(normalize_words(value))
    return synonym or (None if strip_generic_words(value) else parse_split(value))


def _parse_split_column(column: TableColumn) -> list[str]:
    """Return each row's split or empty string, or ``[]`` if this is not a split column."""
    flag_split = parse_split_value(
        re.sub("^(is ?|in |for )", "", normalize_words(column.heading or ""))
    )
    if flag_split and not column.has_heading(".*labell?ed") and (flags := column.parse_booleans()):
        if flag_split == "val" and len(flags) / 2 < sum(flags) < len(flags):
            raise ValueError(
                f"column {column} puts most rows in val: name it split with the values train and "
                "val, or rename it if it marks valid records"
            )
        return [flag_split if flag else "" for flag in flags]
    values = set(column.cells) - {""}
    if len(values) > _MAX_SPLIT_VALUES and not column.has_heading(_SPLIT_HEADING):
        return []
    splits = {value: parse_split_value(value) for value in values}
    known = set(splits.values()) - {None}
    unknown = sorted(cell for cell, split in splits.items() if split is None)
    is_headed = column.has_heading(_SPLIT_HEADING) or (
        known and column.has_heading(_FOLD_HEADING, _USAGE_HEADING)
    )
    if unknown and (is_headed or (len(known) > 1 and len(unknown) == 1)):
        raise ValueError(
            f"column {column} has the values {format_names(unknown)}: replace them with train, "
            "val or test, or rename the column if it is not a split"
        )
    return [] if unknown or not known else [splits.get(cell) or "" for cell in column.cells]


def _find_multi_label(column: TableColumn) -> str | None:
    """Return a cell that lists several classes, such as ``a|b``, or ``a b`` beside both parts."""
    parts = {label: re.split(r"\s*[,/+&]\s*|\s+", label) for label in sorted(set(column.cells))}
    permutation_counts = Counter(map(frozenset, parts.values()))
    for label, words in parts.items():
        if re.search(r"\w\s*[|;]\s*\w|[^\W\d],\w|^\[.*,.*\]$", label):
            return label
        if len(words) > 1 and (
            column.has_heading("tags")
            or permutation_counts[frozenset(words)] > 1
            or all(word and word in parts for word in words)
        ):
            return label
    return None
