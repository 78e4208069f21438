"""Validating a name against a set of choices, with spelling suggestions."""

import difflib
from collections.abc import Collection

MAX_LISTED_CHOICES = 20


def suggest_choice(name: object, choices: Collection[str]) -> str:
    """Build the hint for an error message about an unknown name.

    Args:
        name: The unknown name. The comparison ignores case.
        choices: The valid names.

    Returns:
        A sentence with the closest choices. If none is close, one that lists all choices, or an
        empty string if there are more than `MAX_LISTED_CHOICES`.
    """
    by_lower_case = {choice.lower(): choice for choice in choices}
    match_count = 1 if len(choices) < 200 else 3
    if matches := difflib.get_close_matches(str(name).lower(), by_lower_case, n=match_count):
        return f"Did you mean {' or '.join(repr(by_lower_case[match]) for match in matches)}?"
    return f"Choose from {', '.join(choices)}." if len(choices) <= MAX_LISTED_CHOICES else ""


def check_choice(kind: str, name: object, choices: Collection[str]) -> None:
    """Raise ValueError, "Unknown ``kind`` ...", with a suggestion, unless ``name`` is a choice."""
    if not isinstance(name, str) or name not in choices:
        raise ValueError(f"Unknown {kind} {name!r}. {suggest_choice(name, choices)}".strip())
