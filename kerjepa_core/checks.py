"""The notebooks' assertions. Each prints one line that starts with "ok", or raises CheckFailed.

Arguments may be numbers, arrays or tensors. NaN, infinity and empty arrays always fail. The printed
lines omit rounding errors, which would differ between machines.
"""

from typing import Any

import numpy as np
import torch

from kerjepa_core.parameters import range_warnings


class CheckFailed(AssertionError):
    """A failed check. The message has the claim, the actual values and any range warnings."""

    def __init__(self, message: str) -> None:
        super().__init__("\n".join([message, *range_warnings]))


def agree(claim: str, actual: Any, expected: Any, *, rtol: float = 1e-9, atol: float = 0) -> None:
    """Assert that ``|actual - expected| <= atol + rtol * |expected|`` for every element.

    Args:
        claim: The label of the printed line or the error.
        actual: The values under test, of any shape.
        expected: The reference values, of the same shape.
        rtol: Relative tolerance.
        atol: Absolute tolerance.
    """
    actual, expected = _to_finite_arrays(claim, actual, expected)
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=rtol, atol=atol):
        raise CheckFailed(f"{claim}\nExpected {expected}, got {actual} ({rtol=}, {atol=}).")
    tolerance = f"±{atol:g}" if atol > rtol * np.abs(expected).max() else f"{rtol:g} relative"
    summary = f"{round(actual.item(), 12) + 0:.6g}" if actual.size == 1 else f"{actual.size} values"
    print(f"ok  {claim}: {summary} (to {tolerance})")


def matches_mean(claim: str, value: Any, draws: Any, *, errors: float = 5) -> None:
    """Assert that ``value`` is within ``errors`` standard errors of a Monte Carlo mean.

    Args:
        claim: The label of the printed line or the error.
        value: The claimed expectation: a scalar, or of shape ``(...)``.
        draws: Independent samples, of shape ``(sample_count, ...)``.
        errors: The tolerance in standard errors. A normal mean exceeds 5 with a probability
            below 1e-6, so a true claim passes for almost any seed.
    """
    value, samples = _to_finite_arrays(claim, value, draws)
    mean, stderr = samples.mean(axis=0), samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    min_stderr = 1e-12 * np.abs(mean) + 1e-300  # constant samples still have rounding error
    z_score = np.max(np.abs(value - mean) / np.maximum(stderr, min_stderr))
    if not z_score <= errors:
        raise CheckFailed(
            f"{claim}\n{value} is {z_score:.1f} standard errors from {mean} ± {stderr}."
        )
    if mean.size == 1:
        print(f"ok  {claim}: {value.item():.4g}, sampled {mean.item():.4g} ± {stderr.item():.1g}")
    else:
        print(f"ok  {claim}: {mean.size} values, at most {z_score:.1f} standard errors off")


def holds(claim: str, condition: Any) -> None:
    """Assert that every element of ``condition`` is true.

    Args:
        claim: The label of the printed line or the error.
        condition: Booleans of any shape.
    """
    (condition,) = _to_finite_arrays(claim, condition)
    if not condition.all():
        raise CheckFailed(f"{claim}\nFalse in {(condition == 0).sum()} of {condition.size} cases.")
    print(f"ok  {claim}")


def skipped(claim: str, reason: str) -> None:
    """Print that a check was not run, so that missing output is not mistaken for a pass.

    Args:
        claim: The label that the check would have printed.
        reason: Why it does not apply.
    """
    print(f"skipped  {claim}: {reason}")


def _to_finite_arrays(claim: str, *values: Any) -> list[np.ndarray]:
    arrays = [np.asarray(_detach_tensors(value), dtype=float) for value in values]
    for array in arrays:
        if array.size == 0 or not np.isfinite(array).all():
            raise CheckFailed(f"{claim}\nExpected finite numbers, got {array}.")
    return arrays


def _detach_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_detach_tensors(item) for item in value]
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
