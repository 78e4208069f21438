"""The weight of a discrepancy relative to the alignment term."""

import math
from functools import cache
from typing import Literal

import torch

from kerjepa_core.engine.validation import check_count
from kerjepa_core.losses.discrepancy import Discrepancy, Euclidean
from kerjepa_core.losses.kernels import TUNED_DIMENSION
from kerjepa_core.losses.priors import GaussianPrior, Prior
from kerjepa_core.losses.sliced import SlicedMMD

REFERENCE_WEIGHT = 13.1  # LeJEPA's lambda = 0.02 at batch 256
MIN_COLLAPSE_LOSS = 0.4  # unsliced KSDs collapsed in training at 0.07, and not at 0.42


def suggest_weight(discrepancy: Discrepancy, d: int) -> float:
    """Choose the weight in ``alignment(z) + weight * discrepancy(z)``, without a grid search.

    The weight makes a reference distribution score the same loss as it does in LeJEPA. The
    reference is the prior restricted to a quarter of its axes, with the same total variance.
    A KSD to a Laplace prior gets a lower weight, and an unsliced KSD at least enough to prevent
    collapse. The result is deterministic, and the global random state is unchanged.

    Args:
        discrepancy: A ``CustomPrior`` in it is replaced by a Gaussian of the same variance. For a
            spherical discrepancy, the alignment is assumed to be on unit vectors. A tensor gamma
            is taken at its initial value, and "median" at the default gamma.
        d: The embedding dimension.

    Returns:
        A positive weight.

    Example:
        >>> weight = kj.suggest_weight(kj.SlicedKSD(), d=16)
    """
    check_count("d", d)
    if not isinstance(discrepancy, Euclidean):
        return _get_reference_loss(d) / _estimate_low_rank_loss(discrepancy, GaussianPrior(), d) / d
    discrepancy = discrepancy.replace(kernel=discrepancy.kernel.with_initial_gamma())
    if discrepancy.stein and discrepancy.kernel.floor and d > TUNED_DIMENSION:
        # Once gamma is at its floor, the kernel is too narrow to detect the low-rank reference.
        return suggest_weight(discrepancy, TUNED_DIMENSION) * get_collapse_weight_factor(
            discrepancy, d
        )
    variance = discrepancy.prior.typical_square(d)  # alignment grows with it
    if not discrepancy.prior.is_isotropic:
        discrepancy = discrepancy.replace(prior=GaussianPrior(math.sqrt(variance)))
    weight = (
        variance
        * _get_reference_loss(d)
        / _estimate_low_rank_loss(discrepancy, discrepancy.prior, d)
    )
    if discrepancy.stein:
        weight *= discrepancy.prior.ksd_weight_factor
    if discrepancy.stein and not discrepancy.sliced:
        return max(weight, variance * MIN_COLLAPSE_LOSS / (2 * d * discrepancy.kernel_at(d).slope))
    return weight


def get_collapse_weight_factor(ksd: Euclidean, d: int) -> float:
    """Return the factor on the weight at d = 128 that preserves the collapse loss 2 d |phi'(0)|."""
    tuned, current = (dim * ksd.kernel_at(dim).bandwidth for dim in (TUNED_DIMENSION, d))
    return tuned / current


def weight_from_lambda(
    lam: float,
    *,
    batch_size: int,
    source: Literal["lejepa", "lightly", "stable-pretraining"] = "lejepa",
    views: int | None = None,
) -> float:
    """Convert another library's lambda to the weight of ``SlicedMMD`` at gamma = 1/2.

    Their SIGReg is n sqrt(2 pi) times the V-statistic. LeJEPA and lightly minimize
    lambda SIGReg + (1 - lambda) alignment, which is (1 - lambda) times this package's objective.
    stable-pretraining adds lambda SIGReg of all views pooled, so to match it, pass
    ``z.flatten(0, 1)`` to the discrepancy.

    Args:
        lam: The other library's lambda.
        batch_size: The global batch size, over all ranks.
        source: The other library.
        views: The number of views. Required for "stable-pretraining".

    Returns:
        The equivalent weight.

    Example:
        >>> round(kj.weight_from_lambda(0.02, batch_size=256, source="lightly"), 1)
        13.1
    """
    check_count("batch_size", batch_size, minimum=2, maximum=2**40)
    check_count("views", views)
    factor = batch_size * math.sqrt(2 * math.pi)
    if source in ("lejepa", "lightly"):
        if not 0 <= lam < 1:
            raise ValueError(f"In {source}, lambda must lie in [0, 1), got {lam}.")
        return factor * lam / (1 - lam)
    if source != "stable-pretraining":
        raise ValueError(f"source must be lejepa, lightly or stable-pretraining, got {source!r}.")
    if views is None or not 0 <= lam < math.inf:
        raise ValueError("source='stable-pretraining' requires `views` and a finite lam >= 0.")
    return factor * views * lam


@cache
def _get_reference_loss(d: int) -> float:
    return REFERENCE_WEIGHT * _estimate_low_rank_loss(SlicedMMD(), GaussianPrior(), d)


def _estimate_low_rank_loss(discrepancy: Discrepancy, prior: Prior, d: int) -> float:
    """Estimate the discrepancy of ``prior`` restricted to d / 4 axes, at equal total variance."""
    generator = torch.Generator().manual_seed(0)
    estimator = discrepancy.replace(estimator="u", block_size=None, local=True, generator=generator)
    z = prior.sample(2, 1024, d, generator=generator, dtype=torch.float32)
    rank = max(1, d // 4)
    z[..., rank:] = 0
    loss = float(estimator(z * math.sqrt(d / rank if d > 1 else 1 / 4)))  # at d = 1, shrink instead
    if not loss > 1e-12:
        raise ValueError(
            f"At d = {d} this discrepancy cannot distinguish its prior from one of a quarter the "
            "rank, so no weight is suitable. Omit gamma to use the default bandwidth."
        )
    return loss
