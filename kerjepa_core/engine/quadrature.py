"""Expectations over Gamma and Beta distributions, as weighted sums in float64.

Both use the trapezoid rule after a change of variable to the whole real line. It converges
geometrically and, unlike Gaussian quadrature, has nodes at every scale. That matters because the
integrands concentrate near zero as the dimension or the distance grows.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FunctionStack = Callable[[Tensor], Sequence[Tensor]]
"""Maps x >= 0, elementwise, to several functions of x; usually f, f', f'' and so on."""

_STEP = 0.3  # for an error near exp(-pi^2 / step) = 5e-15
_LOG_TAIL = 34.0  # tails with probability below exp(-34) are truncated
_LOG_MAX_ARGUMENT = 56.0  # functions of x * node are resolved up to x = exp(56)


class QuadratureRule(NamedTuple):
    """Nodes and weights such that E f(X) is approximately ``weights @ f(nodes)``."""

    nodes: Tensor
    weights: Tensor

    def integrate(
        self, integrands: Callable[[Tensor, Tensor], Sequence[Tensor]], x: Tensor
    ) -> Tensor:
        """Compute E integrands(x, X) elementwise in ``x``, in cache-sized blocks.

        Args:
            integrands: Maps a column of ``x`` and the nodes to m tensors ``(block, nodes)``.
            x: Any shape.

        Returns:
            Shape ``(m, *x.shape)``.
        """
        blocks = x.reshape(-1, 1).split(max(1, (2**16 if x.is_cpu else 2**22) // len(self.nodes)))
        means = [
            torch.stack([(f * self.weights).sum(-1) for f in integrands(block, self.nodes)])
            for block in blocks
        ]
        return torch.cat(means, dim=1).view(-1, *x.shape)


def build_point_rule(value: float) -> QuadratureRule:
    """Build the rule of the distribution that always equals ``value``."""
    return QuadratureRule(*torch.tensor([[value], [1.0]], dtype=torch.float64, device="cpu"))


def build_gamma_rule(shape: float) -> QuadratureRule:
    """Build a rule for Gamma(shape, 1), in s = log g with density exp(shape s - e^s)."""
    log_width = math.sqrt(2 * _LOG_TAIL / shape)
    low = math.log(shape) - log_width - _LOG_TAIL / shape
    step = _STEP / math.sqrt(max(1, shape / 2))
    s = _build_grid(
        max(low, -_LOG_MAX_ARGUMENT - _LOG_TAIL),
        math.log(shape + _LOG_TAIL + shape * log_width),
        step,
    )
    weights = step * (shape * s - s.exp() - math.lgamma(shape)).exp()
    if low < s[0] - step:  # a tiny shape has mass below the grid, where g is effectively 0
        weights[0] += 1 - weights.sum()
    return QuadratureRule(s.exp(), weights / weights.sum())


def build_beta_rule(a: float, c: float) -> QuadratureRule:
    """Build a rule for Beta(a, c - a), in s = logit t with density exp(a s) / (1 + e^s)^c."""
    step = _STEP / math.sqrt(max(1, a))
    s = _build_grid(
        -_LOG_MAX_ARGUMENT - _LOG_TAIL / a,
        math.log1p((_LOG_TAIL + 3 * a) / (c - a)) + _LOG_TAIL / (c - a),
        step,
    )
    return QuadratureRule(s.sigmoid(), (a * s - c * s.logaddexp(torch.zeros_like(s))).softmax(0))


def build_beta_mean(derivatives: FunctionStack, a: float, c: float) -> FunctionStack:
    """Average a function of x T over T ~ Beta(a, c - a).

    With a = 1/2 and c = d/2, T is the squared cosine between a fixed and a random direction
    of R^d, so this is the mean over all slices.

    Args:
        derivatives: Returns f, f', ... elementwise.
        a, c: The parameters of T, with c >= a.

    Returns:
        The function x -> E f(x T), with as many derivatives.
    """
    if c == a:  # T = 1: at d = 1 there is a single slice
        return derivatives
    rule = build_beta_rule(a, c)

    def integrands(x: Tensor, t: Tensor) -> list[Tensor]:
        return [f * t**order for order, f in enumerate(derivatives(x * t))]

    return lambda x: rule.integrate(integrands, x).unbind()


def build_mean_cosine(d: int) -> FunctionStack:
    """Return x -> E cos(sqrt(x) theta_1), over unit vectors theta of R^d, and its derivative.

    The integrand oscillates, so this uses the midpoint rule in the angle. Where the rule cannot
    resolve the oscillation, the mean has decayed and 0 is returned.
    """
    max_angle = min(math.pi / 2, 9 / math.sqrt(d))
    angle = _build_grid(0.5, 511, 1) * max_angle / 512
    rule = (
        QuadratureRule(angle.sin(), ((d - 2) * angle.cos().log()).softmax(0))
        if d > 1
        else build_point_rule(1.0)
    )

    def integrands(x: Tensor, theta: Tensor) -> list[Tensor]:
        phase = x.sqrt() * theta
        return [phase.cos(), torch.sinc(phase / math.pi) * theta.square() / -2]

    return lambda x: (rule.integrate(integrands, x) * (x.sqrt() * max_angle < 1500)).unbind()


def _build_grid(low: float, high: float, step: float) -> Tensor:
    return torch.arange(low, high + step, step, dtype=torch.float64, device="cpu")
