"""The normality statistics, as differentiable functions of standardized residuals.

Each maps float64 residuals ``y`` of shape ``(..., n, d)`` to a `LogScaledValue` of shape
``(...)``. The tests in `affine_invariant` document ``beta`` and ``gamma``. In the formulas,
G_jk = Y_j . Y_k, N_j = |Y_j|^2 and p_jk = |Y_j + Y_k|^2.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kerjepa_core.engine.blocks import sum_blocks
from kerjepa_core.losses.kernels import GaussianKernel
from kerjepa_core.losses.mmd import MMD
from kerjepa_core.losses.priors import GaussianPrior


class LogScaledValue(NamedTuple):
    """The number ``mantissa * exp(exponent)``, which can be ranked even if it overflows."""

    mantissa: Tensor
    exponent: Tensor

    @classmethod
    def from_tensor(cls, value: Tensor) -> "LogScaledValue":
        """Wrap ``value`` with an exponent of 0."""
        return cls(value, torch.zeros_like(value))

    def to_tensor(self, log_unit: Tensor | float = 0.0) -> Tensor:
        """Return the number divided by ``exp(log_unit)``. It may be infinite, but never NaN."""
        half = ((self.exponent - log_unit) / 2).clamp_max(709).exp()
        return self.mantissa * half * half


def compute_bhep(y: Tensor, beta: float) -> LogScaledValue:
    """Compute n times the V-statistic MMD to N(0, I), for a Gaussian kernel at beta^2 / 2."""
    return LogScaledValue.from_tensor(y.shape[-2] * _get_gaussian_mmd(beta**2 / 2).values(y))


def compute_mgf(y: Tensor, beta: float) -> LogScaledValue:
    """Compute n int (M_n(t) - exp(|t|^2 / 2))^2 exp(-beta |t|^2) dt, with M_n the empirical MGF::

    pi^(d/2) [ sum_jk exp(p_jk / (4 beta)) / (n beta^(d/2))                      (within)
               - 2 sum_j exp(N_j / (4 beta - 2)) / (beta - 1/2)^(d/2)            (cross)
               + n / (beta - 1)^(d/2) ]                                          (target)
    """
    n, d = y.shape[-2:]
    squared_norms = y.square().sum(-1)
    log_cross, log_target = (-d / 2 * math.log1p(-c / beta) for c in (0.5, 1))
    shift = (squared_norms.detach().amax(-1) / beta).clamp_min(log_target)
    within = _sum_exponential_pairs(y, beta, shift, lambda gram, p: 1) / n
    cross = (squared_norms / (4 * beta - 2) + log_cross - shift[..., None]).exp().sum(-1)
    target = n * (log_target - shift).exp()
    return LogScaledValue(within - 2 * cross + target, shift + d / 2 * math.log(math.pi / beta))


def compute_henze_visagie(y: Tensor, gamma: float) -> LogScaledValue:
    """Compute n int |grad M_n(t) - t M_n(t)|^2 exp(-gamma |t|^2) dt::

    (pi / gamma)^(d/2) / n  sum_jk exp(p_jk / (4 gamma))
                                   (G_jk + (d - p_jk) / (2 gamma) + p_jk / (4 gamma^2))
    """
    n, d = y.shape[-2:]
    shift = y.detach().square().sum(-1).amax(-1) / gamma
    slope = 1 / (4 * gamma**2) - 1 / (2 * gamma)
    total = _sum_exponential_pairs(
        y, gamma, shift, lambda gram, p: gram + slope * p + d / (2 * gamma)
    )
    return LogScaledValue(total / n, shift + d / 2 * math.log(math.pi / gamma))


def compute_cf_mgf_simplified(y: Tensor, gamma: float) -> LogScaledValue:
    """Compute sqrt(n) int (R_n(t) M_n(t) - 1) exp(-gamma |t|^2) dt, with R_n the real part of the
    empirical characteristic function::

    (pi / gamma)^(d/2) sqrt(n) (mean_jk e(Y_j, Y_k) - 1)
    e(a, b) = exp((|a|^2 - |b|^2) / (4 gamma)) cos(a . b / (2 gamma))
    """
    n, d = y.shape[-2:]
    exponents = y.square().sum(-1, keepdim=True) / (4 * gamma)  # (..., n, 1)
    high, low = exponents.detach().amax(-2, keepdim=True), exponents.detach().amin(-2, keepdim=True)
    growth, decay = (exponents - high).exp(), (low - exponents).exp()

    def sum_block(j: slice, y: Tensor, growth: Tensor, decay: Tensor) -> Tensor:
        cosines = (y[..., j, :] / (2 * gamma) @ y.mT).cos()
        return (growth[..., j, :].mT @ cosines @ decay)[..., 0, 0]

    shift = (high - low)[..., 0, 0]
    mantissa = math.sqrt(n) * (
        sum_blocks(sum_block, (y, growth, decay), n, n) / n**2 - (-shift).exp()
    )
    return LogScaledValue(mantissa, shift + d / 2 * math.log(math.pi / gamma))


def compute_cf_mgf(y: Tensor, gamma: float) -> LogScaledValue:
    """Compute n int (R_n(t) M_n(t) - 1)^2 exp(-gamma |t|^2) dt, with e as defined above::

    (pi / gamma)^(d/2) [ sum_jklm (e(Y_j + Y_k, Y_l - Y_m) + e(Y_j + Y_k, Y_l + Y_m)) / (2 n^3)
                         - 2 sum_jk e(Y_j, Y_k) / n + n ]

    For one b = Y_l +- Y_m, put t_j = Y_j . b / (2 gamma) and W_jk = exp(p_jk / (4 gamma)). Then
    sum_jk W_jk cos(t_j + t_k) = cos(t)' W cos(t) - sin(t)' W sin(t), so the n^4 terms take only
    n^3 cosines, and matrix products do the rest.
    """
    n, d = y.shape[-2:]
    gram, squared_norms = y @ y.mT, y.square().sum(-1)
    shift = squared_norms.detach().amax(-1) / gamma
    p = squared_norms[..., None] + squared_norms[..., None, :] + 2 * gram
    weights = (p / (4 * gamma) - shift[..., None, None]).exp()
    first, second = torch.triu_indices(n, n, device=y.device)  # e is even in b

    def sum_block(block: slice, gram: Tensor, squared_norms: Tensor, weights: Tensor) -> Tensor:
        i, m = first[block], second[block]
        total = torch.zeros_like(shift)
        for sign in (1, -1):
            t = (gram[..., i, :] + sign * gram[..., m, :]) / (2 * gamma)
            cos, sin = t.cos(), t.sin()
            inner = (cos @ weights * cos - sin @ weights * sin).sum(-1)
            b_squared = squared_norms[..., i] + squared_norms[..., m] + 2 * sign * gram[..., i, m]
            total = total + (inner * (-b_squared / (4 * gamma)).exp() * (1 + (i != m))).sum(-1)
        return total

    log_constant = d / 2 * math.log(math.pi / gamma)
    quartic = sum_blocks(sum_block, (gram, squared_norms, weights), len(first), 4 * n) / (2 * n**3)
    linear = compute_cf_mgf_simplified(y, gamma).to_tensor(shift + log_constant)
    return LogScaledValue(
        quartic - 2 * math.sqrt(n) * linear - n * (-shift).exp(), shift + log_constant
    )


def compute_mardia_skewness(y: Tensor) -> LogScaledValue:
    """Compute b_1 = mean_jk G_jk^3, which is also the sum of the squared third moments."""
    n, d = y.shape[-2:]

    def sum_gram_block(j: slice, y: Tensor) -> Tensor:
        return (y[..., j, :] @ y.mT).pow(3).sum((-2, -1))

    def sum_moment_block(a: slice, y: Tensor) -> Tensor:
        return ((y[..., a, None] * y[..., None, :]).flatten(-2).mT @ y).square().sum((-2, -1))

    if d * d < n:
        return LogScaledValue.from_tensor(
            sum_blocks(sum_moment_block, (y,), d, n * d, least=1) / n**2
        )
    return LogScaledValue.from_tensor(sum_blocks(sum_gram_block, (y,), n, n) / n**2)


def compute_mrs_skewness(y: Tensor) -> LogScaledValue:
    """Compute the Mori-Rohatgi-Szekely skewness, mean_jk G_jk N_j N_k = |mean_j N_j Y_j|^2."""
    return LogScaledValue.from_tensor(
        (y.square().sum(-1, keepdim=True) * y).mean(-2).square().sum(-1)
    )


def compute_mardia_kurtosis(y: Tensor) -> LogScaledValue:
    """Compute b_2 = mean_j N_j^2."""
    return LogScaledValue.from_tensor(y.square().sum(-1).square().mean(-1))


@lru_cache(maxsize=64)
def _get_gaussian_mmd(gamma: float) -> MMD:
    return MMD(kernel=GaussianKernel(gamma), prior=GaussianPrior(1.0), local=True)


def _sum_exponential_pairs(
    y: Tensor, gamma: float, shift: Tensor, factor: Callable[[Tensor, Tensor], Tensor | float]
) -> Tensor:
    """Compute sum_jk exp(p_jk / (4 gamma) - shift) factor(G_jk, p_jk) from the upper triangle."""
    n, squared_norms = y.shape[-2], y.square().sum(-1)

    def sum_block(j: slice, y: Tensor, squared_norms: Tensor) -> Tensor:
        gram = y[..., j, :] @ y[..., j.start :, :].mT
        p = (squared_norms[..., j, None] + squared_norms[..., None, j.start :]).add(gram, alpha=2)
        terms = (-shift[..., None, None]).add(p, alpha=1 / (4 * gamma)).exp() * factor(gram, p)
        column_sums = terms.sum(-2)
        return column_sums.sum(-1) + column_sums[..., j.stop - j.start :].sum(-1)

    return sum_blocks(sum_block, (y, squared_norms), n, n)
