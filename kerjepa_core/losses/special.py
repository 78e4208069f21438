"""The hypergeometric functions of sliced kernels, in torch.

Both are means over T ~ Beta(a, c - a) of a kernel's profile at -x T. The first call with given
parameters interpolates that mean. Every call runs on the device of x, and is differentiable in x.
"""

from functools import lru_cache

import torch
from torch import Tensor

from kerjepa_core.engine.interpolation import ChebyshevInterpolant, Precision
from kerjepa_core.engine.quadrature import FunctionStack, build_beta_mean
from kerjepa_core.engine.validation import as_float, check_positive
from kerjepa_core.losses.kernels import GaussianKernel, IMQKernel, Kernel


def hyp1f1(a: float, c: float, x: Tensor) -> Tensor:
    """Evaluate Kummer's function 1F1(a; c; x) = E exp(x T), with T ~ Beta(a, c - a).

    Args:
        a, c: Parameters with 0.1 <= a <= 8, and c = a or c >= a + 0.1.
        x: Any shape.

    Returns:
        The shape of ``x``, with NaN outside -1e20 <= x <= 0.

    Example:
        >>> d, gamma, u = 128, 0.5, torch.logspace(-2, 8, 5)
        >>> sliced_gaussian_kernel = kj.hyp1f1(0.5, d / 2, -gamma * u)
    """
    return _evaluate_beta_mean(GaussianKernel(1.0), a, c, x)


def hyp2f1(b: float, a: float, c: float, x: Tensor) -> Tensor:
    """Evaluate Gauss's function 2F1(b, a; c; x) = E (1 - x T)^(-b), with T ~ Beta(a, c - a).

    Args:
        b: The exponent, with 0 < b <= 8.
        a, c: As in ``hyp1f1``.
        x: Any shape.

    Returns:
        The shape of ``x``, with NaN outside -1e20 <= x <= 0.

    Example:
        >>> d, gamma, beta, u = 128, 0.5, 0.5, torch.logspace(-2, 8, 5)
        >>> sliced_imq_kernel = kj.hyp2f1(beta, 0.5, d / 2, -gamma * u)
    """
    check_positive(b=b)
    if b > 8:
        raise ValueError(f"hyp2f1 supports b up to 8, got {b}.")
    return _evaluate_beta_mean(IMQKernel(1.0, b), a, c, x)


def _evaluate_beta_mean(kernel: Kernel, a: float, c: float, x: Tensor) -> Tensor:
    check_positive(a=a, c=c)
    if not (0.1 <= a <= 8 and (c == a or c >= a + 0.1)):
        raise ValueError(f"Expected 0.1 <= a <= 8, and c = a or c >= a + 0.1; got {a=}, {c=}.")
    x = as_float(x)
    value = _get_interpolant(kernel, a, c, x.device)(-x.double())[0]
    return torch.where((x <= 0) & (x >= -1e20), value, torch.nan).to(x.dtype)


@lru_cache(maxsize=256)
def _get_interpolant(kernel: Kernel, a: float, c: float, device: torch.device) -> FunctionStack:
    mean = build_beta_mean(lambda u: kernel.profile(u, 0), a, c)
    return (
        mean
        if c == a
        else ChebyshevInterpolant(mean, 8.0, Precision(device, torch.float64, torch.float64))
    )
