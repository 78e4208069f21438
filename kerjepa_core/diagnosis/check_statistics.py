"""One hypothesis test against the prior, combining statistics that each detect one deviation.

A kernel discrepancy alone is a weak test in high dimension: at d = 128 it cannot distinguish
uniform coordinates from Gaussian ones. So each statistic is standardized over samples of the prior,
and their maximum is ranked among the maxima of those samples (Westfall and Young's max-T).
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from kerjepa_core.diagnosis.extreme_norms import sample_extreme_norms
from kerjepa_core.losses.mmd import MMD
from kerjepa_core.losses.priors import Prior
from kerjepa_core.normality import montecarlo

TWO_SIDED_CHECKS = ("scale", "tails")
EPS = 1e-12


@dataclass(frozen=True)
class CheckResult:
    """One statistic of the embeddings, compared with its distribution under the prior."""

    value: float
    expected: float  # the median under the prior
    score: float  # log(value / expected), in robust standard deviations
    pvalue: float  # adjusted for multiple testing

    @property
    def ratio(self) -> float:
        """The value divided by its median under the prior."""
        return self.value / self.expected


def run_checks(
    z: Tensor, norms: Tensor, prior: Prior, draws: int, seed: int
) -> dict[str, CheckResult]:
    """Compare the statistics of embeddings with those of simulated prior samples.

    Args:
        z: A random subsample of the embeddings, of shape ``(n, d)``.
        norms: The norms of all the embeddings, of shape ``(total_count,)``.
        prior: The null hypothesis.
        draws: The number of simulated samples.
        seed: The seed of the simulation.

    Returns:
        The result of each check, by name.
    """
    n, d = z.shape
    observed = _compute_statistics(z[None], prior) | _compute_norm_statistics(norms[None])
    null = _simulate_null_statistics(prior, n, d, draws, seed)
    if extra_count := len(norms) - n:  # extend the null's norm statistics to total_count samples
        extremes = map(torch.from_numpy, sample_extreme_norms(prior, extra_count, d, draws, seed))
        extra = _stack_statistics(_compute_norm_statistics(torch.stack([*extremes], -1)))
        null = torch.cat([null[:, :-2], null[:, -2:].maximum(extra)], -1)
    logs = torch.cat([_stack_statistics(observed), null]).nan_to_num().clamp(EPS, 1e100).log()

    # Standardizing the observed and simulated statistics together keeps them exchangeable under
    # the null, which makes the p-value exact.
    low, median, high = logs.quantile(logs.new_tensor([0.16, 0.5, 0.84]), dim=0)
    robust_std = torch.where(logs > median, high - median, median - low)
    scores = (logs - median) / robust_std.clamp_min(1e-4)  # at d = 1 some statistics are constant
    is_two_sided = torch.tensor([name in TWO_SIDED_CHECKS for name in observed])
    scores = torch.where(is_two_sided, scores.abs(), scores)
    null_max_scores = scores[1:].amax(-1)
    return {
        name: CheckResult(
            value=float(logs[0, index].exp()),
            expected=float(median[index].exp()),
            score=float(scores[0, index]),
            pvalue=montecarlo.compute_pvalue(float(scores[0, index]), null_max_scores),
        )
        for index, name in enumerate(observed)
    }


@lru_cache(maxsize=64)
def get_mmd(prior: Prior) -> MMD:
    """Return the shared `MMD` to ``prior``, so that its cached integrals are reused."""
    return MMD(prior=prior, local=True)


def _compute_statistics(x: Tensor, prior: Prior) -> dict[str, Tensor]:
    """Map ``(batch, n, d)`` samples to each check's positive statistic, of shape ``(batch,)``."""
    n, d = x.shape[-2:]
    mean = x.mean(-2, keepdim=True)
    centered = x - mean
    radii = centered.norm(dim=-1)
    rms_radius = radii.square().mean(-1).sqrt()
    # The spectrum is that of the unit vectors, so heavy tails do not count as anisotropy.
    directions = centered.div_(radii.clamp_min(torch.finfo(x.dtype).tiny)[..., None])
    gram = (directions.mT @ directions if n > d else directions @ directions.mT) / n
    axes = _estimate_top_eigenvectors(gram)
    variances = (gram @ axes * axes).sum(-2)
    projections = directions, directions @ axes if n > d else axes
    jarque_bera = torch.cat([_compute_jarque_bera(t) for t in projections], dim=-1)
    cubed_radii = (radii / rms_radius[..., None]).pow(3)
    statistics = {
        "shift": mean.norm(dim=(-2, -1)) / rms_radius,
        "scale": rms_radius / math.sqrt(d),
        "anisotropy": d * gram.square().sum((-2, -1)),
        "strongest direction": d * variances.amax(-1),
        "tails": radii.std(-1) / rms_radius,
        "skewness": (cubed_radii[..., None, :] @ directions).norm(dim=(-2, -1)) / n,
        "worst projection": jarque_bera.amax(-1),
    }
    if n >= 2 * d:
        factor, error_code = torch.linalg.cholesky_ex(d * gram)
        min_pivot = factor.diagonal(dim1=-2, dim2=-1).amin(-1).where(error_code == 0, 0)
        statistics["weakest direction"] = 1 / min_pivot.clamp_min(EPS)
    # Only the MMD is quadratic in n, and in high dimension it adds little power.
    statistics["discrepancy"] = get_mmd(prior).values(x[:, : 512 if d < 32 else 128])
    return statistics | _compute_norm_statistics(x.norm(dim=-1))


def _compute_norm_statistics(norms: Tensor) -> dict[str, Tensor]:
    """Compute the two statistics that use every embedding, including those not subsampled."""
    return {"shortest row": 1 / norms.amin(-1).clamp_min(EPS), "longest row": norms.amax(-1)}


def _stack_statistics(statistics: dict[str, Tensor]) -> Tensor:
    return torch.stack([*statistics.values()], dim=-1)


@lru_cache(maxsize=64)
def _simulate_null_statistics(prior: Prior, n: int, d: int, draws: int, seed: int) -> Tensor:
    """Return the statistics of ``draws`` prior samples, of shape ``(draws, check_count)``."""
    generator = montecarlo.create_null_generator(seed)

    def simulate_batch(count: int) -> Tensor:
        x = prior.sample(count, n, d, generator=generator, dtype=torch.float32, device="cpu")
        return _stack_statistics(_compute_statistics(x, prior))

    return montecarlo.simulate_in_batches(simulate_batch, draws, n * d).double()


def _estimate_top_eigenvectors(gram: Tensor, count: int = 4, steps: int = 12) -> Tensor:
    """Run subspace iteration. The null samples have the same error, so the test stays exact."""
    size = gram.shape[-1]
    generator = torch.Generator().manual_seed(0)
    axes = torch.randn(size, min(count, size), generator=generator, dtype=torch.float32).to(gram)
    for _ in range(steps // 2):
        axes = torch.linalg.qr(gram @ (gram @ axes)).Q
    return axes


def _compute_jarque_bera(t: Tensor) -> Tensor:
    """Compute a Jarque-Bera statistic, with log kurtosis, for each column of ``(..., n, k)``."""
    powers = t.square()
    variance = powers.mean(-2).clamp_min(EPS)
    skewness = powers.mul_(t).mean(-2) / variance**1.5  # in place: this runs for every null sample
    kurtosis = powers.mul_(t).mean(-2) / variance**2
    return skewness.square() / 6 + (3 * (kurtosis.clamp_min(1) / 3).log()).square() / 24
