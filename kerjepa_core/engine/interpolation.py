"""Polynomial approximations of functions that are slow to evaluate, such as integrals.

The function is evaluated once, in float64, at a few nodes. Each pair of samples then costs one
polynomial: a global one where that is accurate, and otherwise a piecewise one.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev, polynomial
from torch import Tensor

from kerjepa_core.engine.arithmetic import compute_root_and_inverse
from kerjepa_core.engine.quadrature import FunctionStack, QuadratureRule

_OCTAVE_COUNT = 72  # an interpolant is constant beyond rate * x = 2^72
# (nodes per interval, intervals per octave). Each node costs one gather per evaluation.
_GRIDS = {torch.float64: (8, 8), torch.float32: (2, 512)}


class Precision(NamedTuple):
    """A formula's device and compute dtype, and the dtype whose accuracy it must reach."""

    device: torch.device
    dtype: torch.dtype
    accuracy: torch.dtype

    def to_tensor(self, values: Tensor | np.ndarray) -> Tensor:
        """Convert ``values`` to a contiguous tensor with this device and compute dtype."""
        return torch.as_tensor(values, dtype=self.dtype, device=self.device).contiguous()


CPU_FLOAT64 = Precision(torch.device("cpu"), torch.float64, torch.float64)


class ChebyshevInterpolant:
    """Piecewise Chebyshev interpolation in log(1 + rate x), for x >= 0.

    Args:
        functions: The elementwise functions to approximate, evaluated in float64 on the CPU.
        rate: The functions must be nearly constant for x below 1 / rate.
        precision: The device, dtype and accuracy of the interpolant.
    """

    def __init__(
        self, functions: FunctionStack, rate: float, precision: Precision = CPU_FLOAT64
    ) -> None:
        if precision.accuracy != torch.float64:
            functions = ChebyshevInterpolant(
                functions, rate
            )  # the float32 grid has too many points to integrate at
        node_count, self.per_octave = _GRIDS[precision.accuracy]
        self.rate, self.interval_count = rate, _OCTAVE_COUNT * self.per_octave
        nodes = (chebyshev.chebpts1(node_count) + 1) / 2
        octaves = (nodes[:, None] + np.arange(self.interval_count)) / self.per_octave
        x = torch.from_numpy(np.expm1(octaves * math.log(2)) / rate)
        self.polynomials = [
            precision.to_tensor(
                np.linalg.solve(np.vander(nodes, increasing=True), f.numpy())
            ).unbind()
            for f in functions(x)
        ]
        self._copies: dict[Precision, ChebyshevInterpolant] = {}

    def __call__(self, x: Tensor, count: int | None = None) -> list[Tensor]:
        """Evaluate the first ``count`` functions (default: all) elementwise at ``x``."""
        position = (x * self.rate + 1.0).log2() * float(self.per_octave)
        position = position.clamp_max(float(self.interval_count))
        interval = position.int().clamp_min(0).clamp_max(self.interval_count - 1)  # NaN included
        offset, index = position - interval, interval.flatten()
        return [
            _evaluate_polynomial(
                [c.index_select(0, index).view_as(offset) for c in coefficients], offset
            )
            for coefficients in self.polynomials[:count]
        ]

    def cast_like(self, x: Tensor) -> "ChebyshevInterpolant":
        """Return a cached copy of this float64 interpolant for the device and dtype of ``x``."""
        precision = Precision(x.device, x.dtype, x.dtype)
        if precision != CPU_FLOAT64 and precision not in self._copies:
            self._copies[precision] = ChebyshevInterpolant(self, self.rate, precision)
        return self._copies.get(precision, self)


def fit_power_tails(
    functions: FunctionStack, orders: Sequence[int], rate: float, precision: Precision
) -> FunctionStack:
    """Approximate functions that decay like x^(-1/2 - order), as means over all slices do.

    With w = 1 / (1 + rate x), each function is w^(1/2 + order) times a factor that is fitted by a
    low-degree polynomial in w. If that misses float32 accuracy, or float64 is required, the
    functions are interpolated piecewise.

    Args:
        functions: The elementwise functions to approximate.
        orders: The order of each function's decay.
        rate: The reciprocal of the x at which the decay begins.
        precision: The device, dtype and accuracy of the result.

    Returns:
        A fast replacement for ``functions``.
    """
    fits = []
    if precision.accuracy == torch.float32:
        w = (chebyshev.chebpts1(64) + 1) / 2
        values = functions(torch.from_numpy((1 / w - 1) / rate))
        fits = [
            _fit_polynomial(w - 0.5, f.numpy() / w ** (0.5 + order))
            for f, order in zip(values, orders, strict=True)
        ]
    polynomials = [precision.to_tensor(fit).unbind() for fit in fits if fit is not None]
    if len(polynomials) < len(orders):
        return ChebyshevInterpolant(functions, 8 * rate, precision)

    def evaluate(x: Tensor) -> list[Tensor]:
        w = (x * rate).add_(1.0).reciprocal_()
        tails, centred = [w.sqrt()], w - 0.5
        for _ in range(max(orders)):
            tails.append(tails[-1] * w)
        return [
            _evaluate_polynomial(p, centred).mul_(tails[j])
            for p, j in zip(polynomials, orders, strict=True)
        ]

    return evaluate


def interpolate_in_root(
    functions: FunctionStack, has_pole: Sequence[bool], rate: float, precision: Precision
) -> FunctionStack:
    """Approximate functions that are smooth in sqrt(x) but not in x, as for a kernel with a cusp.

    Args:
        functions: The elementwise functions to approximate.
        has_pole: Whether each function diverges like 1 / sqrt(x). Such a function is 0 at x = 0.
        rate: The reciprocal of the x at which the functions begin to vary.
        precision: The device, dtype and accuracy of the result.

    Returns:
        A fast replacement for ``functions``.
    """

    def scale_poles(values: Sequence[Tensor], factor: Tensor) -> list[Tensor]:
        return [f * factor if pole else f for f, pole in zip(values, has_pole, strict=True)]

    table = ChebyshevInterpolant(
        lambda r: scale_poles(functions(r.square()), r), 8 * math.sqrt(rate), precision
    )

    def evaluate(x: Tensor) -> list[Tensor]:
        r, inverse = compute_root_and_inverse(x)
        return scale_poles(table(r), inverse)

    return evaluate


def fit_exponentials(f: Callable[[Tensor], Tensor], rate: float) -> tuple[QuadratureRule, float]:
    """Fit f(x) = sum_k w_k exp(-g_k x) by least squares.

    Args:
        f: An elementwise function of x >= 0.
        rate: The centre of the logarithmic grid of g.

    Returns:
        The nodes g with their signed weights w, and the maximum absolute error.
    """
    g = rate * torch.arange(-30, 8, 0.2, dtype=torch.float64, device="cpu").exp()
    x = torch.arange(-18, 28, 0.03, dtype=torch.float64, device="cpu").exp() / rate
    basis, expected = x.outer(-g).exp(), f(x)
    weights = torch.from_numpy(np.linalg.lstsq(basis.numpy(), expected.numpy(), rcond=1e-12)[0])
    return QuadratureRule(g, weights), float((basis @ weights - expected).abs().max())


def differentiate(f: Callable[[Tensor], Tensor], order: int) -> FunctionStack:
    """Return a function that evaluates ``f`` and its first ``order`` derivatives by autograd."""

    @torch.inference_mode(False)
    @torch.enable_grad()
    def derivatives(x: Tensor) -> list[Tensor]:
        x = x.clone().requires_grad_()
        results = [f(x)]
        for _ in range(order):
            total = (results[-1] + 0 * x).sum()  # keeps a constant connected to x
            results += torch.autograd.grad(total, x, create_graph=True)
        return [derivative.detach() for derivative in results]

    return derivatives


def _fit_polynomial(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """Return the lowest-degree fit that is accurate and stable in float32, if any."""
    for degree in range(1, 17):
        fit = polynomial.polyfit(x, y, degree)
        magnitude = np.abs(y).max()
        is_stable = polynomial.polyval(0.5, np.abs(fit)) <= 4 * magnitude
        if is_stable and np.abs(polynomial.polyval(x, fit) - y).max() <= 2e-7 * magnitude:
            return fit
    return None


def _evaluate_polynomial(coefficients: Sequence[Tensor], x: Tensor) -> Tensor:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total = (x * coefficients[-1]).add_(coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = torch.addcmul(coefficient, total, x)
    return total
