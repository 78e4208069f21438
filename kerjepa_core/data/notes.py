"""Formatting of the notes that tell the user how a dataset was loaded."""

from collections.abc import Collection
from itertools import islice


def format_count(count: int, noun: str) -> str:
    """Return ``"1 image"`` or ``"1,200 images"``."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_names(names: Collection[str], limit: int = 4) -> str:
    """Join the first ``limit`` names with commas, and count the remainder."""
    remainder = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(islice(names, limit)) + remainder


def make_notes(
    prefix: str, names: Collection[str], noun: str = "image", qualifier: str = ""
) -> list[str]:
    """Return ``["PREFIX: 2 NOUNs QUALIFIER (a, b)."]``, or ``[]`` if ``names`` is empty."""
    count = f"{format_count(len(names), noun)} {qualifier}".strip()
    return [f"{prefix}: {count} ({format_names(names)})."] if names else []
