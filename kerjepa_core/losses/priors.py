"""The target distributions of the embeddings.

A built-in prior is a scale mixture Y = sqrt(v) N(0, I), with the score s(x) = -c(N) x at
N = |x|^2. An MMD needs the distribution of v, which projections preserve, and a KSD needs c.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, NoReturn

import torch
from torch import Tensor

from kerjepa_core.engine.private_torch import sample_gamma_like
from kerjepa_core.engine.quadrature import QuadratureRule, build_gamma_rule, build_point_rule
from kerjepa_core.engine.validation import as_float, check_positive

PRIORS: dict[str, type["Prior"]] = {}


class Mixing(NamedTuple):
    """The distribution of a prior's variance: v = scale * g^power, with g ~ Gamma(shape).

    Example:
        >>> gaussian, laplace = kj.Mixing(1.0), kj.Mixing(2.0, shape=1.0, power=1)
    """

    scale: float
    shape: float = 1.0
    power: int = 0

    def rule(self) -> QuadratureRule:
        g, weights = build_gamma_rule(self.shape) if self.power else build_point_rule(1.0)
        return QuadratureRule(self.scale * g**self.power, weights)

    def has_finite_mean(self) -> bool:
        """Return whether E sqrt(v), and so the prior's E |Y|, is finite."""
        return self.shape + self.power / 2 > 0


@dataclass(frozen=True)
class Prior(ABC):
    """Base class of the isotropic priors sqrt(v) N(0, I), whose score is -c(|x|^2) x.

    A subclass implements ``variance_ratio``, ``mixing``, ``score_factor`` and
    ``mean_square_score``. If it sets ``name``, ``regularizer`` accepts that name.

    Args:
        sigma: The scale. If None, it gives unit variance per coordinate at any d.

    Example:
        >>> prior = kj.StudentTPrior(nu=5)
        >>> prior.score(prior.sample(256, 16)).shape
        torch.Size([256, 16])
    """

    name: ClassVar[str]
    is_isotropic: ClassVar[bool] = True
    score_is_linear: ClassVar[bool] = False  # c is a constant
    score_jumps: ClassVar[bool] = False  # c is infinite at the origin
    ksd_weight_factor: ClassVar[float] = 1.0  # multiplies the suggested weight of a KSD

    sigma: float | None = None

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            PRIORS[cls.name] = cls

    def __post_init__(self) -> None:
        check_positive(sigma=self.sigma)

    @abstractmethod
    def variance_ratio(self, d: int) -> float:
        """Return the variance per coordinate at dimension ``d``, divided by sigma^2."""

    @abstractmethod
    def mixing(self, d: int) -> Mixing:
        """Return the distribution of v at dimension ``d``."""

    @abstractmethod
    def score_factor(self, norm2: Tensor, d: int) -> tuple[Any, Any]:
        """Return c(N) and c'(N) in the shape of ``norm2``; as floats if ``score_is_linear``."""

    @abstractmethod
    def mean_square_score(self, d: int) -> float:
        """Return the Fisher information J = E |s(Y)|^2 at dimension ``d``."""

    def check_use(self, *, stein: bool, sliced: bool) -> None:
        """Raise ValueError if this prior does not support that type of discrepancy."""
        return

    def scale(self, d: int) -> float:
        """Return sigma, as given or as chosen for dimension ``d``."""
        return float(self.sigma or self.variance_ratio(d) ** -0.5)

    def variance(self, d: int) -> float:
        """Return the variance per coordinate; infinite for a Student-t with nu <= 2."""
        return self.scale(d) ** 2 * self.variance_ratio(d)

    def typical_square(self, d: int) -> float:
        """Return a finite substitute for the variance, which sets the default bandwidth."""
        return self.variance(d)

    def settings(self, d: int) -> dict[str, Any]:
        return {"prior": type(self).__name__, "sigma": self.scale(d)}

    def score(self, z: Tensor) -> Tensor:
        """Return s(x) = grad log q(x) = -c(N) x. ``z`` and the result are ``(..., d)``."""
        return -self.score_factor(z.square().sum(-1, keepdim=True), z.shape[-1])[0] * z

    def line_score(self, t: Tensor) -> tuple[Tensor, Any]:
        """Return the score of a projection, s(t) = -c(t^2) t, and s'(t) = -c - 2 t^2 c'."""
        square = t * t
        c, c_slope = self.score_factor(square, 1)
        return -(t * c), square * c_slope * -2.0 - c

    def characteristic(self, omega: Tensor, d: int) -> Tensor:
        """Return a projection's characteristic function E exp(-v omega^2 / 2), elementwise."""
        scale, shape, power = self.mixing(d)
        x = omega.square() * (scale / 2)
        if power in (0, 1):
            return (-shape * x.log1p()).exp() if power else (-x).exp()
        rule = _get_gamma_rule_on_device(
            shape, x.device, x.dtype
        )  # a Bessel K function, which torch lacks
        return rule.integrate(lambda x, g: [(-x / g**-power).exp()], x)[0]

    def sample(
        self,
        *shape: int,
        generator: torch.Generator | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Tensor:
        """Sample independent vectors from the prior.

        Args:
            shape: The output shape, whose last entry is d: ``(n, d)`` or ``(views, n, d)``.
            generator, dtype, device: As in ``torch.randn``. The device defaults to the generator's.

        Returns:
            A tensor of that shape.
        """
        if device is None and generator is not None:
            device = generator.device
        normal = torch.randn(*shape, generator=generator, dtype=dtype, device=device)
        scale, concentration, power = self.mixing(normal.shape[-1])
        like = as_float(normal[..., :1])
        g = sample_gamma_like(like, concentration, generator) if power else torch.ones_like(like)
        return (normal * (math.sqrt(scale) * g ** (power / 2))).to(normal.dtype)


@dataclass(frozen=True)
class GaussianPrior(Prior):
    """N(0, sigma^2 I), with v = sigma^2 and c = 1 / sigma^2.

    Example:
        >>> loss = kj.MMD(prior=kj.GaussianPrior(sigma=0.5))(torch.randn(256, 16))
    """

    name = "gaussian"
    score_is_linear = True

    def variance_ratio(self, d: int) -> float:
        return 1.0

    def mixing(self, d: int) -> Mixing:
        return Mixing(self.scale(d) ** 2)

    def score_factor(self, norm2: Tensor, d: int) -> tuple[float, float]:
        return self.scale(d) ** -2, 0.0

    def mean_square_score(self, d: int) -> float:
        return d / self.scale(d) ** 2

    def line_score(self, t: Tensor) -> tuple[Tensor, float]:
        return t * (slope := -(self.scale(1) ** -2)), slope


@dataclass(frozen=True)
class LaplacePrior(Prior):
    """The radial Laplace distribution, with density proportional to exp(-|x| / sigma).

    v = 2 sigma^2 Gamma((d + 1) / 2) and c = 1 / (sigma sqrt(N)). The score is 0 at the origin.
    ``SlicedKSD`` does not support it.

    Example:
        >>> loss = kj.KSD(prior=kj.LaplacePrior())(torch.randn(256, 16))
    """

    name = "laplace"
    score_jumps = True
    ksd_weight_factor = 0.4  # larger weights trained worse

    def variance_ratio(self, d: int) -> float:
        return d + 1.0

    def mixing(self, d: int) -> Mixing:
        return Mixing(2 * self.scale(d) ** 2, (d + 1) / 2, 1)

    def score_factor(self, norm2: Tensor, d: int) -> tuple[Tensor, Tensor]:
        inverse = torch.where(norm2 == 0, math.inf, norm2).rsqrt()
        c = inverse / self.scale(d)
        return c, c * inverse * inverse * -0.5

    def mean_square_score(self, d: int) -> float:
        return self.scale(d) ** -2

    def check_use(self, *, stein: bool, sliced: bool) -> None:
        if stein and sliced:
            raise ValueError(
                "A sliced KSD does not support prior='laplace' (LaplacePrior): its projections are "
                "not Laplace and have no simple score. Use the regularizer 'ksd' (KSD), or "
                "'ksd-finite' (SlicedKSD(slices=1024)) with prior='laplace-mixture' "
                "(LaplaceMixturePrior), whose variance is 2 sigma^2, not (d + 1) sigma^2."
            )


@dataclass(frozen=True)
class LaplaceMixturePrior(Prior):
    """The distribution whose every projection is Laplace(sigma), with v = 2 sigma^2 Gamma(1).

    It is the target of the paper's sliced algorithm, and equals ``LaplacePrior`` only at d = 1.
    An unsliced KSD does not support it.

    Example:
        >>> loss = kj.SlicedMMD(prior=kj.LaplaceMixturePrior())(torch.randn(256, 16))
    """

    name = "laplace-mixture"
    score_jumps = True
    ksd_weight_factor = LaplacePrior.ksd_weight_factor

    def variance_ratio(self, d: int) -> float:
        return 2.0

    def mixing(self, d: int) -> Mixing:
        return Mixing(2 * self.scale(d) ** 2, 1.0, 1)

    def score_factor(self, norm2: Tensor, d: int) -> tuple[Tensor, Tensor]:
        self.check_use(stein=True, sliced=d == 1)
        return LaplacePrior(self.sigma).score_factor(norm2, d)

    def mean_square_score(self, d: int) -> float:
        self.check_use(stein=True, sliced=d == 1)
        return self.scale(d) ** -2

    def line_score(self, t: Tensor) -> tuple[Tensor, float]:
        return t.sign().mul_(-1 / self.scale(1)), 0.0

    def check_use(self, *, stein: bool, sliced: bool) -> None:
        if stein and not sliced:
            raise ValueError(
                "An unsliced KSD does not support prior='laplace-mixture' (LaplaceMixturePrior), "
                "which has a simple score only in one dimension. Use the regularizer 'ksd-finite' "
                "(SlicedKSD(slices=1024)), or prior='laplace' (LaplacePrior), with density "
                "exp(-|x| / sigma) and variance (d + 1) sigma^2, not 2 sigma^2."
            )


@dataclass(frozen=True)
class StudentTPrior(Prior):
    """The multivariate Student-t: v = nu sigma^2 / chi^2_nu and c = (nu + d) / (nu sigma^2 + N).

    Args:
        sigma: The scale. Required if nu <= 2, where the variance is infinite.
        nu: The degrees of freedom.

    Example:
        >>> loss = kj.MMD(prior=kj.StudentTPrior(nu=3))(torch.randn(256, 16))
    """

    name = "student-t"
    nu: float = 5.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(nu=self.nu)
        if self.sigma is None and self.nu <= 2:
            raise ValueError(f"With nu = {self.nu} the variance is infinite: give a sigma.")

    def variance_ratio(self, d: int) -> float:
        return self.nu / (self.nu - 2) if self.nu > 2 else math.inf

    def mixing(self, d: int) -> Mixing:
        return Mixing(self.nu * self.scale(d) ** 2 / 2, self.nu / 2, -1)

    def score_factor(self, norm2: Tensor, d: int) -> tuple[Tensor, Tensor]:
        inverse = (norm2 + self.nu * self.scale(d) ** 2).reciprocal()
        c = inverse * float(self.nu + d)
        return c, -(c * inverse)

    def mean_square_score(self, d: int) -> float:
        return d * (self.nu + d) / ((self.nu + d + 2) * self.scale(d) ** 2)

    def typical_square(self, d: int) -> float:
        return self.scale(d) ** 2  # the variance is dominated by the tails, and may be infinite

    def settings(self, d: int) -> dict[str, Any]:
        return super().settings(d) | {"nu": self.nu}


class CustomPrior(torch.nn.Module):
    """A prior for ``KSD`` or ``SpectralKSD``, given by either its score or its log density.

    Args:
        score: Maps ``(..., n, d)`` to ``(..., n, d)``, treating each sample independently.
        log_density: Maps ``(..., n, d)`` to ``(..., n)`` likewise. It need not be normalized.
        variance: The approximate variance per coordinate. It only sets an omitted gamma or weight.

    Example:
        >>> prior = kj.CustomPrior(log_density=lambda x: -x.pow(4).sum(-1))
        >>> loss = kj.KSD(prior=prior)(torch.randn(256, 16))
    """

    is_isotropic: ClassVar[bool] = False
    score_jumps: ClassVar[bool] = False

    def __init__(
        self,
        *,
        score: Callable[[Tensor], Tensor] | None = None,
        log_density: Callable[[Tensor], Tensor] | None = None,
        variance: float = 1.0,
    ) -> None:
        super().__init__()
        function = score if log_density is None else log_density
        if not callable(function) or (score is not None and log_density is not None):
            raise ValueError("Give exactly one of score and log_density, as a function.")
        check_positive(variance=variance)
        self.function, self.is_score, self._variance = function, score is not None, variance

    def score(self, z: Tensor) -> Tensor:
        if self.is_score:
            return self._call_function(z)
        return torch.func.grad(lambda x: self._call_function(x).sum())(z)

    def typical_square(self, d: int) -> float:
        return self._variance

    def mean_square_score(self, d: int) -> NoReturn:
        raise ValueError("The sampling floor needs E|score|^2, which a CustomPrior lacks.")

    def settings(self, d: int) -> dict[str, Any]:
        return {"prior": type(self).__name__}

    def check_use(self, *, stein: bool, sliced: bool) -> None:
        if sliced or not stein:
            raise ValueError(
                "An MMD or a sliced discrepancy needs more of a prior than its score. "
                "With a CustomPrior use KSD, or SpectralKSD for large batches."
            )

    def _call_function(self, z: Tensor) -> Tensor:
        result = self.function(z)
        name, shape = ("score", z.shape) if self.is_score else ("log_density", z.shape[:-1])
        if result.shape != shape:
            raise ValueError(
                f"{name} must map shape {tuple(z.shape)} to {tuple(shape)}, "
                f"got {tuple(result.shape)}."
            )
        return result


@cache
def _get_gamma_rule_on_device(
    shape: float, device: torch.device, dtype: torch.dtype
) -> QuadratureRule:
    g, weights = build_gamma_rule(shape)
    return QuadratureRule(
        g.clamp_min(torch.finfo(dtype).tiny).to(device, dtype), weights.to(device, dtype)
    )
