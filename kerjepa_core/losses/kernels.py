"""Radial kernels k(x, y) = phi(u), with u = |x - y|^2.

Such a kernel is a mixture of Gaussian kernels, phi(u) = E exp(-gamma g u). Its profile phi gives
the Stein kernel. The distribution of g gives its expectations under a prior, and its spectrum.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, InitVar, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import compute_root_and_inverse
from kerjepa_core.engine.interpolation import (
    CPU_FLOAT64,
    ChebyshevInterpolant,
    differentiate,
    fit_exponentials,
)
from kerjepa_core.engine.private_torch import sample_gamma_like
from kerjepa_core.engine.quadrature import QuadratureRule, build_gamma_rule, build_point_rule
from kerjepa_core.engine.validation import check_positive

Gamma = float | Tensor | Literal["median"] | None

TUNED_DIMENSION = 128
KERNELS: dict[str, Callable[[], "Kernel"]] = {}


@dataclass(frozen=True)
class Kernel(ABC):
    """Base class of the radial kernels. Calling one maps squared distances to phi, elementwise.

    A subclass implements ``profile``. If it sets ``name``, ``regularizer`` accepts that name.

    Args:
        gamma: The inverse squared length scale. If None, the discrepancy chooses it from d.
            A one-element tensor is read at each call and receives a gradient; a parameter also
            appears in the loss's ``parameters()``. "median" is 1 / median_(i < j) u_ij of each
            batch, times d on slices, and is detached.
        factor: Multiplies gamma, whether given or chosen.
        floor: A lower bound on a chosen gamma, stated for a prior of unit variance.

    Example:
        >>> class Cauchy(kj.Kernel):
        ...     def profile(self, u, order):
        ...         w, g = 1 / (1 + self.bandwidth * u), self.bandwidth
        ...         return [w, -g * w**2, 2 * g**2 * w**3, -6 * g**3 * w**4][: order + 1]
        >>> loss = kj.KSD(kernel=Cauchy())(torch.randn(256, 16))
    """

    name: ClassVar[str]
    has_gaussian_spectrum: ClassVar[bool] = False

    gamma: Gamma = None
    _: KW_ONLY
    factor: float = 1.0
    floor: float | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            KERNELS[cls.name] = cls

    def __post_init__(self) -> None:
        gamma = self.gamma
        if isinstance(gamma, str):
            if gamma != "median":
                raise ValueError(f"gamma must be a number, a tensor or 'median', got {gamma!r}.")
            gamma = None
        elif isinstance(gamma, Tensor):
            if gamma.numel() != 1:
                raise ValueError(f"gamma must have one element, got shape {tuple(gamma.shape)}.")
            gamma = float(gamma.detach())
        check_positive(gamma=gamma, factor=self.factor, floor=self.floor)
        object.__setattr__(self, "_initial_gamma", gamma)

    def __call__(self, u: Tensor) -> Tensor:
        if isinstance(self.gamma, Tensor):
            return replace(self, gamma=1.0)(u * self.gamma.reshape(()))
        return self.profile(u, 0)[0]

    @abstractmethod
    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        """Evaluate phi and its derivatives.

        Args:
            u: Squared distances, of any shape.
            order: The number of derivatives, at most 3.

        Returns:
            ``order + 1`` new tensors with the shape of ``u``. The caller may overwrite them.
        """

    @property
    def bandwidth(self) -> float:
        """The effective gamma, ``gamma * factor``."""
        if self.gamma is None or isinstance(self.gamma, str):
            raise ValueError("A standalone kernel requires gamma, such as GaussianKernel(0.5).")
        gamma = float(self.gamma.detach()) if isinstance(self.gamma, Tensor) else self.gamma
        return float(gamma * self.factor)

    @property
    def smoothness(self) -> float:
        """The number of derivatives of phi that are finite at u = 0."""
        return math.inf

    @property
    def peak(self) -> float:
        """phi(0)."""
        return float(self(CPU_FLOAT64.to_tensor(torch.zeros(1))))

    @property
    def slope(self) -> float:
        """-phi'(0)."""
        if self.smoothness < 1:
            return math.inf
        return -float(self.profile(CPU_FLOAT64.to_tensor(torch.zeros(1)), 1)[1])

    @property
    def rate(self) -> float:
        """An inverse scale: phi is nearly constant over a change in u far below 1 / rate."""
        if self.smoothness < 1:
            return self.bandwidth
        return max(self.bandwidth, self.slope / self.peak)

    def with_gamma(self, default: float, variance: float) -> Self:
        """Return a copy with a resolved gamma, and with ``factor`` and ``floor`` applied.

        Args:
            default: The gamma to use if none or "median" was given, for a prior of unit variance.
            variance: The prior's variance per coordinate.
        """
        if self.gamma is None or isinstance(self.gamma, str):
            gamma = max(default, self.floor or 0) / variance * self.factor
        else:
            gamma = self.bandwidth
        return replace(self, gamma=gamma, factor=1.0, floor=None)

    def with_initial_gamma(self) -> Self:
        """Return a copy with a tensor gamma's value at construction, or with None for "median"."""
        return replace(self, gamma=vars(self).get("_initial_gamma", self.gamma))

    def ksd_gamma(self, d: int) -> float:
        """Return the default gamma of a KSD at dimension ``d``, for a prior of unit variance.

        It is larger than an MMD's: a collapsed batch has a KSD of only 2 d |phi'(0)|, and with a
        small gamma, collapse lowers the alignment term by more than that.
        """
        return 2 / d

    def settings(self) -> dict[str, Any]:
        return {"kernel": type(self).__name__, "gamma": self.bandwidth}

    def mixing_rule(self) -> QuadratureRule:
        """Return quadrature nodes and weights for g. By default they are fitted to phi."""
        (g, weights), error = fit_exponentials(self, self.rate)
        if not error < 1e-5 * self.peak:
            raise ValueError(
                f"An MMD requires a mixture of Gaussian kernels, but the best fit to {self} has an "
                f"error of {error:.1g}: it is not positive definite in every dimension. Use a KSD."
            )
        return QuadratureRule(g / self.bandwidth, weights)

    def mixing_sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """Sample g. The kernel's frequencies are sqrt(2 gamma g) times a standard normal.

        Args:
            like: Gives the shape, dtype and device of the result.
            generator: The random generator, or None for the global one.
        """
        raise ValueError(
            f"Finite slices and Fourier features sample the kernel's spectrum, but {self} has no "
            "mixing_sample. Use MMD, KSD or a sliced discrepancy without `slices`, that is, the "
            "regularizers mmd, ksd, mmd-analytic or ksd-analytic."
        )


@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """The Gaussian kernel phi(u) = exp(-gamma u), for which g = 1. See ``Kernel`` for arguments.

    Example:
        >>> kj.GaussianKernel(0.5)(torch.tensor([0.0, 2.0]))  # elementwise, for any shape
        tensor([1.0000, 0.3679])
    """

    name = "gaussian"
    has_gaussian_spectrum = True

    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        # phi^(j) = (-gamma)^j phi. On a CPU, exp2 is 4 times as fast as exp.
        phi = (u * (-self.bandwidth / math.log(2))).exp2_()
        return [phi, *(phi * (-self.bandwidth) ** j for j in range(1, order + 1))]

    def mixing_rule(self) -> QuadratureRule:
        return build_point_rule(1.0)

    def mixing_sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.ones_like(like)


@dataclass(frozen=True)
class IMQKernel(Kernel):
    """The inverse multiquadric phi(u) = (1 + gamma u)^(-beta), for which g ~ Gamma(beta).

    Args:
        gamma, factor, floor: See ``Kernel``.
        beta: The positive exponent. A smaller one gives a heavier tail.

    Example:
        >>> kj.IMQKernel(1.0, beta=0.5)(torch.tensor([0.0, 3.0]))  # elementwise, for any shape
        tensor([1.0000, 0.5000])
    """

    name = "imq"
    beta: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(beta=self.beta)

    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        # phi^(j + 1) = -(beta + j) gamma phi^(j) / (1 + gamma u)
        inverse = (u * self.bandwidth).add_(1.0).reciprocal()
        derivatives = [inverse.sqrt() if self.beta == 0.5 else inverse ** float(self.beta)]
        for j in range(order):
            derivatives.append((derivatives[-1] * inverse).mul_(-(self.beta + j) * self.bandwidth))
        return derivatives

    def ksd_gamma(self, d: int) -> float:
        """Return 8 / min(d, 128). The heavy tail keeps the kernel effective at a larger d."""
        return 8 / min(d, TUNED_DIMENSION)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"beta": self.beta}

    def mixing_rule(self) -> QuadratureRule:
        return build_gamma_rule(self.beta)

    def mixing_sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return sample_gamma_like(like, self.beta, generator)


@dataclass(frozen=True)
class MaternKernel(Kernel):
    """The Matérn kernel, a mixture of Gaussian kernels with g = nu / Gamma(nu).

    With r = 2 sqrt(nu gamma u), phi is::

        nu = 0.5:  exp(-r)      nu = 1.5:  (1 + r) exp(-r)      nu = 2.5:  (1 + r + r^2 / 3) exp(-r)

    It tends to ``GaussianKernel(gamma)`` as nu grows. A KSD requires nu >= 1.5. Where a loss has a
    cusp at duplicate samples, that pair contributes the subgradient 0.

    Args:
        gamma, factor, floor: See ``Kernel``.
        nu: 0.5 (the Laplacian kernel), 1.5 or 2.5. A larger one gives a smoother kernel.

    Example:
        >>> kj.MaternKernel(0.5, nu=0.5)(torch.tensor([0.0, 4.0]))  # elementwise, for any shape
        tensor([1.0000, 0.1353])
    """

    name = "matern"
    nu: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nu not in (0.5, 1.5, 2.5):
            raise ValueError(f"nu must be 0.5, 1.5 or 2.5, got {self.nu!r}.")

    @property
    def smoothness(self) -> int:
        return int(self.nu)

    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        # phi^(j) = (-2 nu gamma)^j P_(p - j)(r) exp(-r) / P_p(0), for p = nu - 1/2 and
        # P_0 = 1, P_1 = 1 + r, P_2 = 3 + 3 r + r^2, P_(-k) = P_(k - 1) / r^(2 k - 1).
        p, rate = self.smoothness, 4 * self.nu * self.bandwidth
        r, inverse = compute_root_and_inverse(u * rate)
        decay = (r * (-1 / math.log(2))).exp2_()

        def evaluate_term(k: int) -> Tensor:  # P_k(r) exp(-r)
            if k < 0:
                return evaluate_term(-k - 1) * inverse ** (-2 * k - 1)
            return decay if k == 0 else decay * (r + 1.0 if k == 1 else (r + 3.0) * r + 3.0)

        peak = 3 if p == 2 else 1
        return [evaluate_term(p - j) * ((-rate / 2) ** j / peak) for j in range(order + 1)]

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"matern_nu": self.nu}  # "nu" is the Student-t prior's

    def mixing_rule(self) -> QuadratureRule:
        nodes, weights = build_gamma_rule(self.nu)
        return QuadratureRule(self.nu / nodes, weights)

    def mixing_sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.nu / sample_gamma_like(like, self.nu, generator)


KERNELS |= {f"matern-{nu}": partial(MaternKernel, nu=nu) for nu in (0.5, 1.5, 2.5)}


@dataclass(frozen=True)
class EnergyKernel(Kernel):
    """The energy kernel phi(u) = -sqrt(u).

    Its squared MMD is the energy distance::

        2 E |X - Y| - E |X - X'| - E |Y - Y'|

    It has no length scale, so it also attracts distant samples. It supports ``MMD``,
    ``TwoSampleMMD`` and the closed form of ``SlicedMMD``, with any prior of finite mean. A pair of
    duplicate samples contributes the subgradient 0.

    Args:
        gamma, factor: Multiply u, and so only rescale the loss by their square root.

    Example:
        >>> kj.EnergyKernel()(torch.tensor([1.0, 4.0]))  # elementwise, for any shape
        tensor([-1., -2.])
    """

    name = "energy"
    gamma: Gamma = 1.0

    @property
    def smoothness(self) -> int:
        return 0

    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        # phi^(j + 1) = (1/2 - j) phi^(j) / u
        r, inverse = compute_root_and_inverse(u)
        scale = math.sqrt(self.bandwidth)
        derivatives = [r.mul_(-scale), inverse * (-scale / 2)]
        for j in range(1, order):
            derivatives.append(derivatives[-1] * inverse.square() * (0.5 - j))
        return derivatives[: order + 1]

    def mixing_rule(self) -> QuadratureRule:
        """Return the rule of -sqrt(u) = int (exp(-g u) - 1) g^(-3/2) dg / (2 sqrt(pi)).

        Its weights have no finite sum, so the integrand must include the -1.
        """
        step = 0.25
        g = torch.arange(-120, 70, step, dtype=torch.float64, device="cpu").exp()
        return QuadratureRule(g, step / (4 * math.pi * g).sqrt())

    def mixing_sample(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        raise ValueError(
            "Finite slices and Fourier features sample the kernel's spectrum, but the spectrum of "
            "EnergyKernel has infinite mass. Use MMD or SlicedMMD without `slices`, that is, the "
            "regularizers mmd or mmd-analytic."
        )


@dataclass(frozen=True)
class CustomKernel(Kernel):
    """A kernel phi(u) = function(u), for any smooth profile written in torch operations.

    The function and its derivatives are interpolated once, at construction. It then runs about as
    fast as a built-in kernel, but later changes to the function have no effect.

    Args:
        function: Maps squared distances, elementwise, to a tensor of the same shape.
        factor: Multiplies the squared distances.

    Example:
        >>> kernel = kj.CustomKernel(lambda u: (1 + u / 8) ** -2)
        >>> loss = kj.KSD(kernel=kernel)(torch.randn(256, 16))
    """

    function: InitVar[Callable[[Tensor], Tensor] | None] = None
    _: KW_ONLY
    gamma: Gamma = field(default=1.0, repr=False)
    table: ChebyshevInterpolant = field(default=None, repr=False)  # type: ignore[assignment]

    def __post_init__(self, function: Callable[[Tensor], Tensor] | None) -> None:
        super().__post_init__()
        if self.table is None:
            object.__setattr__(self, "table", _interpolate_profile(function))

    def profile(self, u: Tensor, order: int) -> list[Tensor]:
        gamma, table = self.bandwidth, self.table.cast_like(u)
        if gamma == 1:
            return table(u, order + 1)
        return [f.mul_(gamma**j) for j, f in enumerate(table(u * gamma, order + 1))]

    @property
    def rate(self) -> float:
        return self.bandwidth * self.table.rate / 8


def _interpolate_profile(function: Callable[[Tensor], Tensor] | None) -> ChebyshevInterpolant:
    """Validate a custom profile, and interpolate it with three derivatives."""
    u = torch.logspace(-16, 16, 1000, dtype=torch.float64, device="cpu")
    values = None
    with suppress(TypeError):  # not a function, or not of one argument
        values = function(u.clone())  # type: ignore[misc]
    if function is None or not isinstance(values, Tensor) or values.shape != u.shape:
        raise ValueError(
            "CustomKernel needs a function from a tensor of squared distances to a tensor of the "
            "same shape, such as lambda u: (1 + u / 8) ** -2."
        )
    if values.requires_grad:
        raise ValueError(
            "A CustomKernel is interpolated once, so its parameters cannot be learned. Detach them."
        )
    decreased = values < 0.999 * values[0]
    if not (values[0] > 0 and decreased.any() and values.max() <= values[0] * (1 + 1e-9)):
        raise ValueError(
            "A kernel's profile must be finite, positive at u = 0, and decreasing from there."
        )
    rate = 0.008 / float(u[decreased][0])  # 8 gamma, for a Gaussian kernel
    table = ChebyshevInterpolant(differentiate(function, 3), rate)
    u = torch.logspace(-7, 7, 1000, dtype=torch.float64, device="cpu") / rate
    for actual, expected in zip(table(u, 2), differentiate(function, 1)(u), strict=True):
        if not (actual - expected).abs().max() <= 1e-4 * expected.abs().max():
            raise ValueError(
                "A kernel's profile must be twice differentiable in u, the squared distance, "
                "for all u >= 0. This one has a kink, a singular point or a fast oscillation."
            )
    return table
