"""A goodness-of-fit test that uses any discrepancy as its statistic."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.losses.discrepancy import Discrepancy, Euclidean
from kerjepa_core.losses.ksd import compute_stein_tiles
from kerjepa_core.losses.mmd import MMD
from kerjepa_core.losses.priors import CustomPrior, GaussianPrior, Prior
from kerjepa_core.losses.regularizers import Regularizer
from kerjepa_core.normality import montecarlo
from kerjepa_core.normality.result import Result
from kerjepa_core.normality.samples import to_sample


def goodness_of_fit(
    x: Any,
    discrepancy: Discrepancy | Regularizer | None = None,
    *,
    draws: int | None = None,
    seed: int = 0,
) -> Result:
    """Test whether ``x`` holds independent samples of ``discrepancy.prior``.

    The p-value is exact for every built-in prior, with random slices too. A ``CustomPrior`` cannot
    be sampled, so its p-value comes from the wild bootstrap, whose level is only approximate in
    small samples.

    Args:
        x: An array, tensor or data frame of shape ``(n, d)``. It is not standardized, and n may
            be below d.
        discrepancy: The statistic, by default ``kj.MMD()``. A regularizer's weight is ignored.
        draws: The number of null samples. By default 9999, 999 or 199, depending on their cost.
        seed: The seed of the null samples and of any random slices or features.

    Returns:
        The value of ``discrepancy(x)`` and its p-value.
    """
    if isinstance(discrepancy, Regularizer):
        discrepancy = discrepancy.discrepancy
    if not isinstance(discrepancy, Discrepancy | None):
        raise TypeError(
            f"Expected a discrepancy, such as kj.KSD(prior=kj.LaplacePrior()), got {discrepancy!r}."
        )
    x = to_sample(x)
    n, d = x.shape
    discrepancy = MMD() if discrepancy is None else discrepancy
    settings = discrepancy.settings(d)
    # Discrepancies on the sphere have no prior: they normalize Gaussian samples to uniform ones.
    prior = getattr(discrepancy, "prior", GaussianPrior())
    directions = getattr(discrepancy, "directions", None)
    direction_values = None if directions is None else tuple(directions.flatten().tolist())
    kernel = getattr(discrepancy, "kernel", None)  # settings do not distinguish custom kernels
    key = _DiscrepancyKey((*settings.items(), kernel, direction_values), prior, discrepancy)
    discrepancy = _get_local_copy(key)
    statistic = _evaluate_with_seed(discrepancy, x, seed)
    if statistic.isnan():
        raise ValueError("The discrepancy is NaN: the sample or the prior's score overflows.")
    cost = n * (8 * (settings.get("slices") or 0) or settings.get("features") or n) + 8 * n * d
    draws = montecarlo.resolve_draw_count(draws, cost)

    if isinstance(discrepancy, Euclidean) and not prior.is_isotropic:
        snapshot = x.detach().double().clone()  # x may change before the p-value is read
        get_pvalue = partial(_compute_bootstrap_pvalue, snapshot, discrepancy, draws, seed)
    else:
        null_args = prior, n, d, cost, draws, seed
        observed = float(statistic.detach())
        get_pvalue = partial(_compute_simulated_pvalue, observed, discrepancy, *null_args)
    return Result("goodness_of_fit", statistic, draws, get_pvalue)


@dataclass(frozen=True)
class _DiscrepancyKey:
    """A cache key under which equal discrepancies share their integrals and null distribution."""

    settings: Hashable
    prior: Prior | CustomPrior
    discrepancy: Discrepancy = field(compare=False)


@lru_cache(maxsize=64)
def _get_local_copy(key: _DiscrepancyKey) -> Discrepancy:
    """Return a copy of the discrepancy with its own generator and no distributed communication."""
    return key.discrepancy.replace(local=True, generator=torch.Generator())


def _evaluate_with_seed(discrepancy: Discrepancy, x: Tensor, seed: int) -> Tensor:
    """Evaluate with random slices fixed by ``seed``, so the data and the null share them."""
    assert discrepancy.generator is not None
    discrepancy.generator.set_state(montecarlo.create_null_generator(seed + 1).get_state())
    return discrepancy.values(x.double())


def _compute_simulated_pvalue(observed: float, discrepancy: Discrepancy, *null_args: Any) -> float:
    null = _simulate_null(discrepancy, *null_args)
    advice = "Omit gamma, so that it is chosen for this d."
    montecarlo.check_power(str(discrepancy), observed, null, 0.0, advice)
    return montecarlo.compute_pvalue(observed, null)


@lru_cache(maxsize=64)
def _simulate_null(
    discrepancy: Discrepancy, prior: Prior, n: int, d: int, cost: int, draws: int, seed: int
) -> Tensor:
    """Return the discrepancies of ``draws`` prior samples of shape ``(n, d)``."""
    generator = montecarlo.create_null_generator(seed)

    def simulate_batch(count: int) -> Tensor:
        x = prior.sample(count, n, d, generator=generator, dtype=torch.float32)
        return _evaluate_with_seed(discrepancy, x, seed)

    return montecarlo.simulate_in_batches(simulate_batch, draws, cost)


@torch.no_grad()
def _compute_bootstrap_pvalue(x: Tensor, ksd: Euclidean, draws: int, seed: int) -> float:
    """Rank sum_{i != j} h_ij among the sums of w_i w_j h_ij over random signs w.

    Under the prior the Stein kernel h has mean 0 in each argument, so the signs do not change the
    sum's limiting distribution (Chwialkowski, Strathmann and Gretton, 2016).
    """
    n, d = x.shape
    generator = montecarlo.create_null_generator(seed)
    signs = torch.randint(2, (n, 1 + draws), generator=generator).to(x) * 2 - 1
    signs[:, 0] = 1  # column 0 gives the observed statistic
    sums, task = x.new_zeros(1 + draws), EstimatorTask(unbiased=True, gradient=False)
    centered, scores = (x - x.mean(0))[None], ksd.prior.score(x)[None]
    for tile, (h, *_) in compute_stein_tiles(ksd.kernel_at(d), centered, scores, task):
        sums += (h[0] @ signs[tile.j] * signs[tile.i]).sum(0)
    observed, null = float(sums[0]), sums[1:]
    advice = "The kernel vanishes for every pair of samples: widen it, or use IMQKernel."
    montecarlo.check_power("This KSD", observed, null, 0.0, advice)
    return montecarlo.compute_pvalue(observed, null)
