"""Validation of a notebook's parameters. papermill only warns about an unknown name."""

import ast
import re
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

from kerjepa_core.choices import check_choice

# The first line of a notebook's parameters cell, and of the cell that papermill injects after it.
PARAMETERS_HEADER, INJECTED_HEADER = "# Parameters:", "# Parameters\n"

range_warnings: list[str] = []
"""One message for each out-of-range value in the latest call. A failed check repeats them."""


def read_parameters(
    namespace: dict[str, Any], also: Collection[str] = (), /, **allowed: Any
) -> dict[str, Any]:
    """Validate a notebook's parameters and return their values.

    Args:
        namespace: The notebook's ``globals()``.
        also: Optional parameters, which the parameters cell need not assign.
        allowed: For each required parameter, a type; a tuple of strings, to choose one; a set of
            strings, to list several; or the range ``(low, high)`` in which the notebook's checks
            hold. A number outside its range prints a warning.

    Returns:
        The value of each parameter in ``allowed``, and of each one in ``also`` that was assigned.

    Raises:
        ValueError: A parameter has an unknown name or an invalid value.
    """
    range_warnings.clear()
    names = [*allowed, *_find_assigned_parameters(namespace.get("In", []), allowed, also)]
    for name in names:
        check_choice("parameter", name, [*allowed, *also])
    for name, constraint in allowed.items():
        if constraint in (str, str | None) and type(namespace[name]) is int:
            namespace[name] = str(namespace[name])  # papermill parses -p runs 20270108 as an int
        _validate_value(name, namespace[name], constraint)
    for message in range_warnings:
        print(message)
    return {name: namespace[name] for name in names if name in namespace}


def _find_assigned_parameters(
    executed_cells: Sequence[str], required: Collection[str], optional: Collection[str]
) -> list[str]:
    """Return the names assigned by the latest run of the parameters cell, and after that run."""
    # The namespace cannot tell this: it keeps a setting whose line was deleted, and in a sweep,
    # whose runs share a kernel, every earlier run's settings. papermill.inspect_notebook reads
    # the saved file, which lacks unsaved edits and the injected cell.
    names: list[str] = []
    for cell in reversed(executed_cells):
        assignments = _parse_assignments(cell)
        if cell.startswith(INJECTED_HEADER):
            names += [name for name in assignments if not name.startswith("PAPERMILL_")]
        elif re.search(f"(?m)^{PARAMETERS_HEADER}", cell) or assignments.keys() >= set(required):
            return [*names, *assignments]
        else:  # `lr = 0.002` in a later cell is a setting; `optimizer = AdamW(...)` is not
            names += [n for n in optional if isinstance(assignments.get(n), ast.Constant)]
    return names


def _parse_assignments(source: str) -> dict[str, ast.expr]:
    """Map each name that ``source`` assigns at its top level to the assigned expression."""
    try:
        statements = ast.parse(source).body
    except SyntaxError:  # IPython also records the cells that failed to parse
        return {}
    return {
        node.id: statement.value
        for statement in statements
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        for node in ast.walk(target)
        if isinstance(node, ast.Name)
    }


def _validate_value(name: str, value: Any, constraint: Any) -> None:
    if not isinstance(constraint, Collection):
        if not isinstance(value, constraint):
            type_name = getattr(constraint, "__name__", constraint)
            raise ValueError(f"{name} must be of type {type_name}, got {value!r}.")
    elif isinstance(constraint, set):
        if not isinstance(value, list):
            raise ValueError(f"{name} must be a list, got {value!r}. Pass it to papermill with -y.")
        for choice in value:
            check_choice(f"entry of {name},", choice, sorted(constraint))
    elif all(isinstance(choice, str) for choice in constraint):
        check_choice(name, str(value), constraint)
    else:
        _validate_number(name, value, *constraint)


def _validate_number(name: str, value: Any, low: float, high: float) -> None:
    number_type, noun = (Integral, "integer") if isinstance(low, int) else (Real, "number")
    is_number = isinstance(value, number_type) and not isinstance(value, bool)
    if not (is_number and (value > 0 or value == low) and value < float("inf")):
        raise ValueError(
            f"{name} must be a finite positive {noun}, such as {low} to {high}; got {value!r}."
        )
    if not low <= value <= high:
        range_warnings.append(
            f"{name} = {value} is outside {low} to {high}, the range for which this notebook's "
            "checks are built. They may fail although the claims are true."
        )
