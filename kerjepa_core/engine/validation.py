"""Argument checks, whose errors state the expected and the actual value."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor


def check_positive(**values: float | None) -> None:
    """Raise ValueError unless each keyword's value is a finite positive number or None."""
    for name, value in values.items():
        if value is None:
            continue
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite positive number, got {value!r}.")


def check_count(name: str, value: int | None, minimum: int = 1, maximum: int = 2**20) -> None:
    """Raise ValueError unless ``value`` is None or an integer in [minimum, maximum]."""
    if value is None:
        return
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= value <= maximum
    ):
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum}, got {value!r}.")


def as_float(z: Tensor) -> Tensor:
    """Cast ``z`` to at least float32: a discrepancy is a small difference of large terms."""
    if not isinstance(z, Tensor):
        raise TypeError(f"Expected a torch.Tensor, got {type(z).__name__}.")
    if not z.is_floating_point():
        raise ValueError(
            f"Expected a floating-point tensor, got {z.dtype}. Convert it with .float()."
        )
    return z if z.dtype in (torch.float32, torch.float64) else z.float()


def as_mask(mask: Tensor, z: Tensor) -> Tensor:
    """Validate a sample mask, and broadcast it.

    Args:
        mask: A boolean or integer tensor, True at the valid samples.
        z: Samples of shape ``(..., n, d)``.

    Returns:
        A boolean tensor of shape ``(..., n)`` on the device of ``z``.
    """
    shape = z.shape[:-1]
    if not isinstance(mask, Tensor) or mask.is_floating_point():
        actual_type = mask.dtype if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"mask must be a boolean tensor, True at the valid samples; got {actual_type}. "
            "To compare two samples x and y, use TwoSampleMMD()(x, y)."
        )
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    # Not `size in (1, expected)`, which torch 2.11 compiles to False once a size is symbolic.
    if not 1 <= mask.ndim <= len(shape) or any(
        size != 1 and size != expected for size, expected in sizes
    ):
        raise ValueError(
            f"For embeddings of shape {tuple(z.shape)}, mask must have the shape {tuple(shape)} "
            f"or broadcast to it; got {tuple(mask.shape)}."
        )
    return mask.to(z.device, torch.bool).expand(shape)
