"""Named regularizers with tuned bandwidths and weights: the paper's Table 1, and four more.

The paper does not give its settings. These were tuned at d = 128 against ``alignment``, with
priors of unit variance per coordinate.
"""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerjepa_core.choices import check_choice
from kerjepa_core.engine.autograd import Estimate, T
from kerjepa_core.engine.distributed import EstimatorTask, Group
from kerjepa_core.engine.validation import check_positive
from kerjepa_core.losses.bandwidth import BandwidthModule
from kerjepa_core.losses.discrepancy import Discrepancy, Estimator, is_option
from kerjepa_core.losses.kernels import KERNELS, TUNED_DIMENSION, Kernel
from kerjepa_core.losses.ksd import KSD
from kerjepa_core.losses.mmd import MMD
from kerjepa_core.losses.norm_penalty import NormPenalty
from kerjepa_core.losses.priors import PRIORS, CustomPrior, Prior
from kerjepa_core.losses.sliced import SlicedKSD, SlicedMMD
from kerjepa_core.losses.spectral import SpectralKSD, SpectralMMD
from kerjepa_core.losses.sphere import SphereKSD, SphereMMD
from kerjepa_core.losses.weights import get_collapse_weight_factor, suggest_weight


class RegularizerSpec(NamedTuple):
    """The definition of a named regularizer. ``weight=None`` selects ``suggest_weight``."""

    discrepancy_class: Callable[..., Any]
    kernel: str
    prior: str | None  # None on the sphere
    weight: float | None = None
    slices: int | None = None


TABLE_1_SPECS = {
    "lejepa": RegularizerSpec(SlicedMMD, "gaussian", "gaussian", 13.2, slices=1024),
    "mmd": RegularizerSpec(MMD, "gaussian", "gaussian", 4.8),
    "mmd-analytic": RegularizerSpec(SlicedMMD, "gaussian", "gaussian", 13.1),
    "mmd-finite-laplace": RegularizerSpec(
        SlicedMMD, "gaussian", "laplace-mixture", 22.0, slices=1024
    ),
    "ksd": RegularizerSpec(KSD, "gaussian", "gaussian", 0.10),
    "ksd-laplace": RegularizerSpec(KSD, "gaussian", "laplace", 0.015),
    "ksd-imq": RegularizerSpec(KSD, "imq", "gaussian", 0.084),
    "ksd-imq-laplace": RegularizerSpec(KSD, "imq", "laplace", 0.0126),
    "ksd-analytic": RegularizerSpec(SlicedKSD, "gaussian", "gaussian", 3.2),
    "ksd-finite": RegularizerSpec(SlicedKSD, "gaussian", "gaussian", 3.2, slices=1024),
    "ksd-finite-laplace": RegularizerSpec(
        SlicedKSD, "gaussian", "laplace-mixture", 3.5, slices=1024
    ),
}
REGULARIZER_SPECS = TABLE_1_SPECS | {
    "mmd-spectral": RegularizerSpec(SpectralMMD, "gaussian", "gaussian"),
    "ksd-spectral": RegularizerSpec(SpectralKSD, "gaussian", "gaussian"),
    "mmd-sphere": RegularizerSpec(SphereMMD, "gaussian", None),
    "ksd-sphere": RegularizerSpec(SphereKSD, "gaussian", None),
}
REGULARIZERS = tuple(TABLE_1_SPECS)

PAPER_KNOTS = 21
LAPLACE_GAMMA_FACTOR = 8.0  # the factor on a KSD's gamma
JUMP_WIDTH = 0.5  # in standard deviations of the prior


def regularizer(
    name: str,
    *,
    gamma_scale: float = 1.0,
    weight_scale: float = 1.0,
    slices: int | None = None,
    kernel: str | Kernel | None = None,
    prior: str | Prior | CustomPrior | None = None,
    estimator: Estimator | None = None,
    knots: int | None = None,
    block_size: int | None = None,
    local: bool = False,
    group: Group = None,
    generator: torch.Generator | None = None,
) -> "Regularizer":
    """Build a named regularizer, weight included. The objective is ``alignment(z)`` plus this.

    Overriding the kernel, prior, estimator or knots replaces the tuned weight with that of
    ``suggest_weight``.

    Args:
        name: One of ``REGULARIZERS``, "mmd-spectral", "ksd-spectral", "mmd-sphere", "ksd-sphere".
        gamma_scale: Multiplies the bandwidth gamma. It does not change a tuned weight.
        weight_scale: Multiplies the weight.
        slices: For a finite-sliced regularizer, the number of directions; by default 1024.
        kernel, prior: A name or an object that overrides the default.
        estimator: "v" (the default) or "u".
        knots: For a finite-sliced regularizer, the number of Gauss-Hermite nodes. Setting it also
            disables the norm penalty.
        block_size: For a pairwise regularizer, average over random blocks of at most this many
            samples, in time linear in n. See ``Discrepancy``. It does not change the weight.
        local, group: See ``Discrepancy``.
        generator: The random generator for directions, frequencies and blocks.

    Returns:
        A ``Regularizer``, which maps ``(..., n, d)`` to a scalar.

    Example:
        >>> z = torch.randn(4, 256, 128, requires_grad=True)  # (views, n, d)
        >>> (kj.alignment(z) + kj.regularizer("ksd-imq")(z)).backward()
    """
    check_choice("regularizer", name, REGULARIZER_SPECS)
    check_positive(gamma_scale=gamma_scale, weight_scale=weight_scale or None)
    spec = REGULARIZER_SPECS[name]
    if spec.slices is None and (slices, knots) != (None, None):
        finite_names = ", ".join(key for key, other in REGULARIZER_SPECS.items() if other.slices)
        raise ValueError(
            f"`slices` and `knots` require a finite-sliced regularizer, got {name=}. "
            f"Choose one of: {finite_names}."
        )
    discrepancy = _build_discrepancy(name, kernel, prior, estimator, knots)
    discrepancy = discrepancy.replace(
        block_size=block_size, local=local, group=group, generator=generator
    )
    if slices is not None:
        discrepancy.slices = slices
    if spec.prior is None:
        discrepancy.kappa *= gamma_scale
    else:
        factor = discrepancy.kernel.factor * gamma_scale
        discrepancy.kernel = replace(discrepancy.kernel, factor=factor)
    loss = Regularizer(discrepancy)
    loss._spec_name, loss._weight_scale, loss._uses_norm_penalty = name, weight_scale, knots is None
    return loss


def _build_discrepancy(
    name: str, kernel: Any = None, prior: Any = None, estimator: Any = None, knots: Any = None
) -> Any:
    """Build a named regularizer's discrepancy with these overrides, and the options they need."""
    spec, estimator = REGULARIZER_SPECS[name], "v" if estimator is None else estimator
    kernel = _resolve_component("kernel", spec.kernel if kernel is None else kernel, KERNELS)
    if spec.prior is None:
        if prior is not None or kernel != KERNELS[spec.kernel]():
            raise ValueError(
                f"{name!r} supports only the Gaussian kernel and the uniform prior on the sphere. "
                "Omit `kernel` and `prior`, and set the bandwidth with `gamma_scale`."
            )
        return spec.discrepancy_class(estimator=estimator)
    prior = _resolve_component("prior", spec.prior if prior is None else prior, PRIORS)
    slice_options = {"slices": spec.slices, "knots": knots} if spec.slices else {}
    discrepancy = spec.discrepancy_class(
        kernel=kernel, prior=prior, estimator=estimator, **slice_options
    )
    if slice_options and knots is None and kernel.has_gaussian_spectrum:
        discrepancy.knots = PAPER_KNOTS
    if discrepancy.stein and discrepancy.sliced and prior.score_jumps:
        discrepancy.jump_width = JUMP_WIDTH * math.sqrt(prior.variance(1))
    if discrepancy.stein and not discrepancy.sliced and kernel.gamma is None:
        # Either of these prevents an unsliced KSD from collapsing at large d.
        # SpectralKSD is too noisy with a larger gamma, so it always gets the floor.
        if prior.score_jumps and spec.discrepancy_class is KSD:
            discrepancy.kernel = replace(kernel, factor=kernel.factor * LAPLACE_GAMMA_FACTOR)
        else:
            discrepancy.kernel = replace(kernel, floor=kernel.ksd_gamma(TUNED_DIMENSION))
    return discrepancy


class Regularizer(BandwidthModule):
    """``weight * discrepancy(z)``. Maps embeddings ``(..., n, d)`` to a scalar.

    The discrepancy's options can be read and assigned as attributes of this module.

    Args:
        discrepancy: The unweighted loss.
        weight: A constant for every d. If None, it is ``suggest_weight`` at the d of the input.

    Example:
        >>> regularizer = kj.Regularizer(kj.MMD(kernel=kj.IMQKernel()), weight=5.0)
        >>> loss = regularizer(torch.randn(4, 256, 16))
    """

    _spec_name: str | None = None
    _weight_scale = 1.0
    _uses_norm_penalty = False

    def __init__(self, discrepancy: Discrepancy, weight: float | None = None) -> None:
        super().__init__()
        self.discrepancy, self.weight = discrepancy, weight

    @property
    def label(self) -> str:
        """The regularizer's name followed by its overrides: "mmd-analytic+imq+student-t"."""
        if self._spec_name is None:
            traits = ",".join(self.discrepancy.traits().values())
            return f"{type(self.discrepancy).__name__}({traits})"
        return "+".join([self._spec_name, *self._get_overrides().values()])

    def weight_at(self, d: int) -> float:
        """Return the weight that is applied to embeddings of dimension ``d``."""

        def compute_weight() -> float:
            if (tuned := self._get_tuned_weight(d)) is not None:
                return tuned
            return suggest_weight(self.discrepancy, d) * self._weight_scale

        if self._weight is not None:
            return self._weight
        return self._get_or_create_cached(("weight", d), compute_weight)

    def settings(self, d: int) -> dict[str, Any]:
        """Return every setting, resolved at dimension ``d``, as a JSON-serializable dict."""
        return self.discrepancy.settings(d) | {"weight": self.weight_at(d)}

    def space(self, z: Tensor) -> Tensor:
        """Return the input for ``alignment``: ``z``, normalized if the loss is on the sphere."""
        return self.discrepancy.space(z)

    def extra_repr(self) -> str:
        return f"{self.label}, weight={self.weight}"

    def _prepare_samples(self, z: Tensor) -> Tensor:
        return self.discrepancy._prepare_samples(z)

    def _is_pairwise(self) -> bool:
        return self.discrepancy._is_pairwise()

    def _can_replay(self) -> bool:
        return self.discrepancy._can_replay()

    def _get_tensor_gamma(self) -> Tensor | None:
        return self.discrepancy._get_tensor_gamma()

    def _replace_gamma(self, gamma: float, d: int) -> "Regularizer":
        discrepancy: Any = self.discrepancy._replace_gamma(gamma, d)
        other = Regularizer(discrepancy, self.weight_at(d))
        other._uses_norm_penalty = self._uses_norm_penalty
        return other

    def _get_weight(self, samples: Tensor) -> float:
        return self.weight_at(self.discrepancy._get_dimension(samples))

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        values, grad = self.discrepancy._estimate_batches(samples, task)
        d = self.discrepancy._get_dimension(samples)
        has_penalty = self._uses_norm_penalty and self.discrepancy.spread_price(d)
        if has_penalty and task.ranks.is_primary:  # the ranks' values are summed afterwards
            penalty = self._get_or_create_cached(
                ("penalty", d), lambda: NormPenalty.from_discrepancy(self.discrepancy, d)
            )
            penalty.apply(samples[..., :d], values, grad[..., :d])
        return values, grad

    def _get_overrides(self) -> dict[str, str]:
        """Return the traits of the discrepancy that differ from its named specification."""

        def compare_traits() -> dict[str, str]:
            traits, defaults = self.discrepancy.traits(), _get_default_traits(self._spec_name)
            return {key: trait for key, trait in traits.items() if trait != defaults.get(key)}

        return self._get_or_create_cached("overrides", compare_traits)

    def _get_tuned_weight(self, d: int) -> float | None:
        """Return the tuned weight at dimension ``d``, or None if it does not apply."""
        if self._spec_name is None or self._get_overrides().keys() - {"block_size"}:
            return None
        weight = REGULARIZER_SPECS[self._spec_name].weight
        if weight is None:
            return None
        factor = _get_dimension_factor(self._spec_name, self.discrepancy, d)
        return factor * (weight * self._weight_scale)

    def _get_or_create_cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Use the discrepancy's cache, which is cleared whenever an option changes."""
        return self.discrepancy._get_or_create_cached(
            (self._registry_key, self._uses_norm_penalty, key), build
        )

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # a tuned weight is reported at d = 128, a suggested one as None
            return self._get_tuned_weight(TUNED_DIMENSION) if self._weight is None else self._weight
        if name != "discrepancy" and is_option(name) and self.discrepancy.has_option(name):
            return getattr(self.discrepancy, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            check_positive(weight=None if value == 0 else value)
            self._weight = value
        elif name == "discrepancy":
            if not (isinstance(value, Discrepancy) and value.has_prior):
                raise TypeError(f"Expected a discrepancy to a prior, such as KSD(); got {value!r}.")
            super().__setattr__(name, value)
            self._spec_name, self._uses_norm_penalty = None, False
            self._reset_cache()  # a new registry key invalidates the cached weights and overrides
        elif is_option(name):
            setattr(self.discrepancy, name, value)
            self._uses_norm_penalty &= name != "knots" or value is None
        else:
            super().__setattr__(name, value)


def _resolve_component(kind: str, value: Any, registry: dict[str, Any]) -> Any:
    """Instantiate the kernel or prior that ``value`` names, or return an object unchanged."""
    if not isinstance(value, str):
        return value
    check_choice(kind, value, registry)
    return registry[value]()


@cache
def _get_default_traits(name: str) -> dict[str, str]:
    return _build_discrepancy(name).traits()


def _get_dimension_factor(name: str, ksd: Any, d: int) -> float:
    """Return the factor on a tuned weight at dimension ``d``. It is 1 unless the loss is KSD."""
    if REGULARIZER_SPECS[name].discrepancy_class is not KSD or d == TUNED_DIMENSION:
        return 1.0
    if d > TUNED_DIMENSION:
        return get_collapse_weight_factor(ksd, d)
    if ksd.prior.score_is_linear:  # it is less sensitive to rank at small d
        return _get_suggested_weight(name, d) / _get_suggested_weight(name, TUNED_DIMENSION)
    return 1.0


@cache
def _get_suggested_weight(name: str, d: int) -> float:
    return suggest_weight(_build_discrepancy(name), d)
