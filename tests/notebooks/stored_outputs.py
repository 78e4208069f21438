"""A pytest plug-in: nbval also compares each cell's stored text with what it prints now.

Words must be equal, and numbers within a tolerance, since last digits differ between processors.
Training magnifies those differences, so a cell that prints its results has the tag "trained".
"""

import math
import re
from functools import partial

NUMBER = re.compile(r"([-+]?\d+\.?\d*(?:e[-+]?\d+)?)")
TOLERANCE, TRAINED_TOLERANCE = 0.01, 0.1


def extract_text(outputs):
    """Join the printed text and the displayed values. nbval does not keep their order."""
    printed = [output["text"] for output in outputs if output.get("name") == "stdout"]
    displayed = [output["data"] for output in outputs if "data" in output]
    return "\n".join(
        ["".join(printed), *(s.get("text/markdown", s["text/plain"]) for s in displayed)]
    )


def find_first_difference(stored, actual, tolerance):
    stored, actual = NUMBER.split(stored), NUMBER.split(actual)  # words and numbers in turn
    for index, (old, new) in enumerate(zip(stored, actual, strict=False)):
        if not (_is_close(old, new, tolerance) if index % 2 else old.split() == new.split()):
            return f"after {''.join(stored[:index])[-80:]!r}: stored {old!r}, now {new!r}"
    return None if len(stored) == len(actual) else "one has more lines than the other"


def _is_close(old, new, tolerance):
    digits, _, exponent = old.partition("e")
    decimals = len(digits.partition(".")[2])
    rounding = 1.01 * 10.0 ** (int(exponent or 0) - decimals) if decimals or exponent else 0
    return math.isclose(float(old), float(new), rel_tol=tolerance, abs_tol=rounding)


def _compare_outputs(item, actual, stored):
    tolerance = TRAINED_TOLERANCE if "trained" in _get_tags(item) else TOLERANCE
    difference = find_first_difference(extract_text(stored), extract_text(actual), tolerance)
    item.comparison_traceback = [f"The stored output is stale {difference}. Run `make paper`."]
    return difference is None


def _get_tags(item):
    return item.cell.metadata.get("tags", [])


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb" and "remove-output" not in _get_tags(item):
            item.options["check"], item.compare_outputs = True, partial(_compare_outputs, item)
