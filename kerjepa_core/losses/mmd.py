"""The maximum mean discrepancy; paper Section 3.2.

    MMD^2 = mean_ij phi(u_ij) - 2 mean_i m(N_i) + C,    m(|x|^2) = E k(x, Y),    C = E k(Y, Y')

Kernels and priors are both mixtures of Gaussians, so m and C are means of the Gaussian case, over
the kernel's g and the prior's v.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from kerjepa_core.engine.interpolation import CPU_FLOAT64, ChebyshevInterpolant, Precision
from kerjepa_core.engine.pairs import PairFormula
from kerjepa_core.engine.quadrature import FunctionStack, QuadratureRule
from kerjepa_core.losses.discrepancy import Euclidean
from kerjepa_core.losses.kernels import EnergyKernel, Kernel
from kerjepa_core.losses.priors import Mixing


class MMD(Euclidean):
    """The squared maximum mean discrepancy to a prior, in O(n^2 d) time and O(n d) memory.

    Maps embeddings ``(..., n, d)`` to a scalar. Expectations over the prior are integrated, never
    sampled.

    Args:
        kernel: By default ``GaussianKernel()``. An omitted gamma is 1 / (d variance).
        prior: By default ``GaussianPrior()``.
        options: Those of ``Discrepancy``, such as ``estimator`` and ``block_size``.

    Example:
        >>> z = torch.randn(4, 256, 16, requires_grad=True)
        >>> kj.MMD(prior=kj.StudentTPrior())(z).backward()
    """

    def mean_diagonal(self, d: int) -> float:
        kernel = self.kernel_at(d)
        return kernel.peak - compute_prior_constant(kernel, self.prior.mixing(d), d)

    def _build_pair_formula(self, d: int, precision: Precision) -> PairFormula:
        return build_unsliced_mmd(self.kernel_at(d), self.prior.mixing(d), d, precision)


def build_unsliced_mmd(kernel: Kernel, mixing: Mixing, d: int, precision: Precision) -> PairFormula:
    """Build the MMD in R^d to the prior whose variance has the distribution ``mixing``."""
    m, constant = (
        build_mean_embedding(kernel, mixing, d, precision),
        compute_prior_constant(kernel, mixing, d),
    )
    return build_mmd_formula(lambda u: kernel.profile(u, 1), m, constant, kernel.slope)


def build_mmd_formula(
    phi: FunctionStack, embedding: FunctionStack, constant: float, sharpness: float
) -> PairFormula:
    """Build an MMD from its three terms.

    Args:
        phi: Maps u to phi and phi'.
        embedding: Maps N to m and m'.
        constant: C.
        sharpness: See ``PairFormula``.
    """

    def unary(norm2: Tensor) -> tuple[Tensor, Tensor]:
        m, m_slope = embedding(norm2)
        return constant - 2 * m, -2 * m_slope

    return PairFormula(pair=lambda u, nx, ny: phi(u), unary=unary, sharpness=sharpness)


@lru_cache(maxsize=64)
def build_mean_embedding(
    kernel: Kernel, mixing: Mixing, d: int, precision: Precision
) -> FunctionStack:
    """Build N -> (m, m'), where m = E D^(-d/2) exp(-gamma g N / D) and D = 1 + 2 gamma g v."""
    if isinstance(kernel, EnergyKernel):
        return _build_energy_embedding(kernel, mixing, d, precision)
    (g, g_weights), (v, v_weights) = kernel.mixing_rule(), mixing.rule()
    gamma = kernel.bandwidth * g[:, None]
    rates = gamma / (1 + 2 * gamma * v)
    weights = g_weights.outer(v_weights) * _compute_overlap(gamma * v, d)
    if rates.numel() == 1:
        rate, weight = float(rates), float(weights)
        return lambda norm2: [m := (norm2 * -rate).exp() * weight, m * -rate]
    significant = weights.abs() >= 1e-16 * weights.abs().max()
    rates, weights = rates[significant], weights[significant]
    exponents, columns = -rates / math.log(2), torch.stack([weights, -rates * weights], dim=1)

    def evaluate_exactly(norm2: Tensor) -> tuple[Tensor, ...]:
        blocks = norm2.reshape(-1, 1).split(max(1, 2**16 // len(rates)))
        sums = [(block * exponents).clamp_min_(-800).exp2_() @ columns for block in blocks]
        return torch.cat(sums).T.view(2, *norm2.shape).unbind()

    grid_rate = 8 * kernel.rate
    if kernel.smoothness < math.inf:  # a cusp does not smooth out the prior's fine structure
        grid_rate = 2**12 * max(kernel.rate, 1 / mixing.scale)
    return ChebyshevInterpolant(evaluate_exactly, grid_rate, precision)


def _build_energy_embedding(
    kernel: Kernel, mixing: Mixing, d: int, precision: Precision
) -> FunctionStack:
    """Build N -> (m, m') as m(N) = E sqrt(gamma v) m_1(N / v), with m_1 = -E |x - N(0, I)|."""

    def given_g(norm2: Tensor, g: Tensor) -> list[Tensor]:
        rate = g / (1 + 2 * g)
        exponent = -d / 2 * (2 * g).log1p() - rate * norm2
        return [exponent.expm1(), -rate * exponent.exp()]

    g_rule, v_rule = kernel.mixing_rule(), mixing.rule()
    standard = ChebyshevInterpolant(lambda norm2: g_rule.integrate(given_g, norm2).unbind(), 8.0)

    def given_v(norm2: Tensor, v: Tensor) -> list[Tensor]:
        (m, m_slope), scale = standard(norm2 / v), (kernel.bandwidth * v).sqrt()
        return [m * scale, m_slope * scale / v]

    return ChebyshevInterpolant(
        lambda norm2: v_rule.integrate(given_v, norm2).unbind(), 2**12 / mixing.scale, precision
    )


@lru_cache(maxsize=64)
def compute_prior_constant(kernel: Kernel, mixing: Mixing, d: int) -> float:
    """Return C = E (1 + 2 gamma g (v + v'))^(-d/2)."""
    v, weights = mixing.rule()
    sum_rule = QuadratureRule((v[:, None] + v).flatten(), weights.outer(weights).flatten())
    if isinstance(kernel, EnergyKernel):  # C = E sqrt(v + v') m(0), with the m of N(0, I)
        standard = build_mean_embedding(kernel, Mixing(1.0), d, CPU_FLOAT64)
        at_origin = standard(CPU_FLOAT64.to_tensor(torch.zeros(1)))[0]
        return float(at_origin * (sum_rule.weights @ sum_rule.nodes.sqrt()))
    g, g_weights = kernel.mixing_rule()
    given_g = sum_rule.integrate(
        lambda gamma, v: [_compute_overlap(gamma * v, d)], kernel.bandwidth * g
    )[0]
    return float(given_g @ g_weights)


def _compute_overlap(gamma_v: Tensor, d: int) -> Tensor:
    """Return E exp(-gamma |Y|^2) = (1 + 2 gamma v)^(-d/2), for Y ~ N(0, v I)."""
    return (-d / 2 * (2 * gamma_v).log1p()).exp()
