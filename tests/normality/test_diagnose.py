import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import kerjepa_core as kj
from kerjepa_core.diagnosis import check_statistics
from kerjepa_core.diagnosis.extreme_norms import sample_extreme_norms
from kerjepa_core.diagnosis.spectrum import compute_effective_rank

N, D = 1024, 128
CONSISTENT = "consistent with the prior"


def sample_gaussian(rng, n=N, d=D):
    return rng.standard_normal((n, d))


def sample_two_clusters(rng):
    direction = stats.uniform_direction(D).rvs(random_state=rng)
    return sample_gaussian(rng) + rng.choice([-2, 2], (N, 1)) * direction


def sample_with_column(rng, column):
    return np.c_[sample_gaussian(rng, d=D - 1), column]


DEVIATIONS = {
    "constant": ("collapsed", lambda rng: np.ones((N, D))),
    "nearly constant": ("collapsed", lambda rng: 1 + 1e-3 * sample_gaussian(rng)),
    "subspace": (
        "low rank",
        lambda rng: sample_gaussian(rng, d=8) @ sample_gaussian(rng, 8) / 8**0.5,
    ),
    "line": ("low rank", lambda rng: sample_gaussian(rng, d=1) @ sample_gaussian(rng, 1)),
    "one dead column": ("low rank", lambda rng: sample_with_column(rng, np.zeros(N))),
    "one large variance": (
        "low rank",
        lambda rng: sample_with_column(rng, 5**0.5 * rng.normal(size=N)),
    ),
    "half scale": ("wrong scale", lambda rng: 0.5 * sample_gaussian(rng)),
    "slightly scaled": ("wrong scale", lambda rng: 1.03 * sample_gaussian(rng)),
    "huge": ("wrong scale", lambda rng: 1e20 * sample_gaussian(rng)),
    "large shift": ("shifted", lambda rng: 1e3 + sample_gaussian(rng)),
    "small shift": ("shifted", lambda rng: 0.05 + sample_gaussian(rng)),
    "uniform": ("wrong tails", lambda rng: rng.uniform(-(3**0.5), 3**0.5, (N, D))),
    "exponential": ("wrong tails", lambda rng: rng.exponential(size=(N, D)) - 1),
    "binary": ("wrong tails", lambda rng: rng.choice([-1, 1], (N, D))),
    "student": ("wrong tails", lambda rng: sample_gaussian(rng) / rng.gamma(1.5, 2, (N, 1)) ** 0.5),
    "outlier": (
        "wrong tails",
        lambda rng: np.r_[sample_gaussian(rng, N - 1), np.full((1, D), 1e6)],
    ),
    "two clusters": ("clustered", sample_two_clusters),
    "bimodal coordinate": (
        "clustered",
        lambda rng: sample_with_column(rng, rng.choice([-1, 1], N)),
    ),
    "many clusters": (
        "clustered",
        lambda rng: 0.95 * sample_gaussian(rng, 128).repeat(8, 0) + 0.3 * sample_gaussian(rng),
    ),
    "duplicates": ("clustered", lambda rng: sample_gaussian(rng, N // 2).repeat(2, 0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DEVIATIONS)
def test_each_deviation_is_rejected_with_its_verdict(name):
    verdict, sample = DEVIATIONS[name]
    for seed in range(2):
        result = kj.diagnose(sample(np.random.default_rng(seed)), draws=99)
        assert (result.verdict, result.pvalue <= 0.05) == (verdict, True), result
        json.dumps(result.to_dict(), allow_nan=False)
        assert all(finding.advice and finding.advice in str(result) for finding in result.findings)


@pytest.mark.parametrize(
    "variances, is_collapsed",
    [
        (0.85 ** np.arange(64) + 1e-3, False),  # like preset `cpu`: effective rank 17, std 0.3
        (np.full(64, 1e-4), True),
        (np.r_[30, np.full(63, 1e-2)], True),
        (np.r_[np.ones(3), np.full(61, 1e-4)], True),
        (np.r_[np.ones(8), np.zeros(56)], True),
    ],
)
def test_only_collapse_gets_advice_to_change_training(variances, is_collapsed):
    z = sample_gaussian(np.random.default_rng(0), 300, 64) * variances**0.5 + 0.1
    result = kj.diagnose(z, draws=19)
    assert result.verdict in ("collapsed", "low rank")
    assert ("--weight-scale" in str(result)) == ("--lr" in str(result)) == is_collapsed


def test_diverged_embeddings_get_advice_to_lower_the_learning_rate():
    z = sample_gaussian(np.random.default_rng(0), 100, 8)
    assert "--lr" in str(kj.diagnose(1e3 * z, draws=19))
    assert "--lr" not in str(kj.diagnose(3 * z, draws=19))


@pytest.mark.slow
def test_false_positive_rate_matches_alpha():
    rng = np.random.default_rng(0)
    results = (kj.diagnose(sample_gaussian(rng)) for _ in range(200))
    outcomes = np.array([(r.pvalue <= 0.05, r.verdict != CONSISTENT) for r in results])
    assert np.array_equal(*outcomes.T)
    assert 4 <= outcomes[:, 0].sum() <= 17  # 97% of Binomial(200, 0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "prior, n, d",
    [
        (lambda: kj.GaussianPrior(2.0), 12, 1),
        (lambda: kj.LaplacePrior(), 20, 60),
        (lambda: kj.StudentTPrior(1.0, 3.0), 50, 4),
    ],
)
def test_pvalues_are_uniform_under_each_prior_and_shape(prior, n, d):
    samples = prior().sample(150, n, d, generator=torch.Generator().manual_seed(0))
    # A different seed per sample makes the Monte Carlo errors independent.
    pvalues = [kj.diagnose(z, prior(), draws=99, seed=i).pvalue for i, z in enumerate(samples)]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.002


@pytest.mark.parametrize("n", [1000, pytest.param(40_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("factor", [1e4, 4, 1e-2, 0])
def test_single_outlier_is_reported_with_its_index(n, factor):
    z = sample_gaussian(np.random.default_rng(1), n, 16)
    assert kj.diagnose(z, draws=99).verdict == CONSISTENT
    z[n - 7] *= factor
    result = kj.diagnose(z, draws=99)
    assert result.verdict == "wrong tails" and f"row {n - 7}," in result.findings[0].detail


def test_outlier_outside_the_subsample_is_listed_with_other_findings():
    z = 0.5 * sample_gaussian(np.random.default_rng(0), 40_000, 16)
    z[123] *= 1e4
    result = kj.diagnose(z, draws=99, max_rows=200)
    assert [finding.verdict for finding in result.findings] == ["wrong tails", "wrong scale"]


@pytest.mark.slow
def test_scaled_heavy_tailed_sample_is_not_reported_as_an_outlier():
    prior = kj.StudentTPrior(1.0, 3.0)
    samples = 4 * prior.sample(10, 5000, 8, generator=torch.Generator().manual_seed(0))
    results = [kj.diagnose(z, prior, draws=99, max_rows=500) for z in samples]
    assert [result.verdict for result in results].count("wrong scale") >= 9


PRIORS = [
    kj.GaussianPrior(0.7),
    kj.LaplacePrior(),
    kj.LaplaceMixturePrior(),
    kj.StudentTPrior(2, 1),
]


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("n, d", [(1, 3), (200, 1), (30, 64)])
def test_extreme_norms_match_direct_sampling(prior, n, d):
    generator = torch.Generator().manual_seed(0)
    extremes = prior.sample(2000, n, d, generator=generator).norm(dim=-1).aminmax(dim=1)
    for actual, expected in zip(
        sample_extreme_norms(prior, n, d, 2000, seed=0), extremes, strict=True
    ):
        assert stats.ks_2samp(actual, expected).pvalue > 0.001


def test_extreme_norms_match_the_f_distribution_at_large_n():
    n, d = 10**9, 128
    min_norms, max_norms = sample_extreme_norms(kj.StudentTPrior(1.0, 5.0), n, d, 5000, seed=0)
    distribution = stats.f(d, 5)  # of |Y|^2 / d
    for tail in distribution.cdf(min_norms**2 / d), distribution.sf(max_norms**2 / d):
        assert stats.kstest(n * tail, "expon").pvalue > 0.001


@pytest.mark.slow
@pytest.mark.parametrize("prior", PRIORS[::3])
def test_pvalues_are_uniform_with_subsampling(prior):
    samples = prior.sample(150, 3000, 4, generator=torch.Generator().manual_seed(0))
    options = {"draws": 99, "max_rows": 20}
    pvalues = [kj.diagnose(z, prior, seed=i, **options).pvalue for i, z in enumerate(samples)]
    assert stats.kstest(pvalues, "uniform").pvalue > 0.002


def test_n_below_d_is_not_reported_as_low_rank():
    rng = np.random.default_rng(0)
    assert kj.diagnose(sample_gaussian(rng, 48, 300), draws=99).verdict == CONSISTENT
    low_rank = sample_gaussian(rng, 48, 5) @ sample_gaussian(rng, 5, 300) / 5**0.5
    assert kj.diagnose(low_rank, draws=99).verdict == "low rank"


@pytest.mark.slow
def test_verdicts_hold_for_small_and_wide_samples():
    rng = np.random.default_rng(0)
    bimodal = sample_gaussian(rng, 400, 16) + rng.choice([-0.5, 0.5], (400, 1))
    assert kj.diagnose(bimodal, draws=99).verdict == "clustered"
    assert kj.diagnose(sample_gaussian(rng, 64, 256) * (np.arange(256) < 128)).verdict == "low rank"
    for d in (1, 2):
        skewed = rng.exponential(size=(5, 2000, d)) - 1
        assert {kj.diagnose(z, draws=99).verdict for z in skewed} == {"wrong tails"}


def test_gaussian_sample_has_wrong_tails_for_a_heavy_tailed_prior():
    z = sample_gaussian(np.random.default_rng(0), 200, 16)
    result = kj.diagnose(z, kj.LaplaceMixturePrior(), draws=99)
    assert result.verdict == "wrong tails"
    assert "lighter" in result.findings[0].detail


def test_multiple_findings_are_listed_in_order():
    z = 0.5 * sample_gaussian(np.random.default_rng(0)) * (np.arange(D) < 32) + 1
    assert kj.diagnose(z, draws=19).summary.startswith("low rank, shifted, wrong scale (p <= 0.05")


def test_floor_is_the_mean_discrepancy_of_prior_samples():
    result = kj.diagnose(sample_gaussian(np.random.default_rng(0)), draws=99)
    gamma = kj.MMD().settings(D)["gamma"]
    assert result.floor == pytest.approx((1 - (1 + 4 * gamma) ** (-D / 2)) / N, rel=0.01)
    assert result.discrepancy == pytest.approx(result.floor, rel=0.2)


def test_large_input_is_subsampled_uniformly_and_fully_validated():
    z = np.random.default_rng(0).standard_normal((1_000_000, 4), dtype=np.float32)
    z[500_000:, 0] += 8
    result = kj.diagnose(z, draws=19)
    assert (result.verdict, result.n, result.rows_used) == ("clustered", 1_000_000, 4096)
    assert "subsample of 4,096" in str(result)
    z[765_432, 2] = np.nan
    with pytest.raises(ValueError, match="row 765432, column 2"):
        kj.diagnose(z)


def test_result_is_independent_of_container_autocast_and_global_seed():
    z = torch.randn(40, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        expected = kj.diagnose(z.clone().requires_grad_(), draws=19).to_dict()
    assert torch.equal(state, torch.get_rng_state())
    check_statistics._simulate_null_statistics.cache_clear()
    for container in (z.double().numpy(), pd.DataFrame(z.float().numpy()), z.tolist()):
        assert kj.diagnose(container, draws=19).to_dict() == expected


@pytest.mark.parametrize(
    "shape, options, cause",
    [
        ((9, 2), {}, "at least 10 rows"),
        ((4, 20, 2), {}, "one view"),
        ((20, 2), {"prior": "laplace"}, "prior that can be sampled"),
        ((20, 2), {"alpha": 5}, "alpha"),
        ((20, 2), {"alpha": 0.01, "draws": 19}, "never reach"),
        ((20, 2), {"alpha": 1e-9}, "5,000,000,000 samples"),
        ((20, 2), {"draws": 0}, "at least 19"),
    ],
)
def test_invalid_arguments_raise_with_their_cause(shape, options, cause):
    with pytest.raises(ValueError, match=cause):
        kj.diagnose(np.ones(shape), **options)


def test_effective_rank_counts_directions_of_equal_variance():
    z = torch.cat([torch.eye(5, 9), -torch.eye(5, 9)]) * 7 + 3
    assert float(compute_effective_rank(z)) == pytest.approx(5)
    assert compute_effective_rank(torch.ones(4, 3)) == 0
    assert compute_effective_rank(z * torch.nan).isnan()


def test_plot_selects_the_non_gaussian_coordinate():
    rng = np.random.default_rng(0)
    z = torch.tensor(sample_with_column(rng, rng.exponential(size=N) - 1))
    figure = kj.diagnose(z, draws=19).plot()
    assert figure.axes[2].get_xlabel().startswith("coordinate 127")
    plt.close(figure)


@pytest.mark.parametrize("z", [np.zeros((10, 1)), np.ones((12, 30)), np.eye(12, 30) * 1e20])
def test_degenerate_embeddings_can_be_plotted(z):
    figure = kj.diagnose(z, draws=19).plot()
    assert [ax.get_title() for ax in figure.axes] == ["Spectrum", "Radii", "Worst projection"]
    plt.close(figure)
