import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import kerjepa_core as kj
from kerjepa_core import normality

NAMES = [name for name in normality.__all__ if name.islower() and name != "goodness_of_fit"]


def assert_uniform(pvalues):
    # 0.1 allows for the sampling error of the p-values and of the null that they share.
    assert stats.kstest(pvalues, "uniform").statistic < 0.1 + 0.7 / len(pvalues) ** 0.5
    assert np.mean(np.array(pvalues) <= 0.05) < 0.12


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("n, d", [(6, 1), (14, 10)])
def test_pvalues_are_uniform_in_small_samples(name, n, d):
    rng = np.random.default_rng(1)
    samples = rng.normal(size=(200, n, d)) @ rng.normal(size=(d, d)) + 3
    assert_uniform([getattr(normality, name)(x, draws=499).pvalue for x in samples])


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_lognormal_sample_is_rejected(name):
    x = np.random.default_rng(0).lognormal(size=(50, 3))
    assert getattr(normality, name)(x, draws=99).pvalue <= 0.02


def test_pvalues_agree_with_scipys_in_one_dimension():
    x = np.random.default_rng(3).standard_t(12, size=(300, 1))
    skewness, kurtosis = normality.mardia_skewness(x), normality.mardia_kurtosis(x)
    assert skewness.pvalue == pytest.approx(stats.skewtest(x[:, 0]).pvalue, abs=0.04)
    assert kurtosis.pvalue == pytest.approx(stats.kurtosistest(x[:, 0]).pvalue, abs=0.04)


def test_light_tails_fail_the_two_sided_tests():
    x = np.random.default_rng(0).uniform(size=(200, 3))
    assert normality.mardia_kurtosis(x, draws=199).pvalue == 0.01
    assert normality.cf_mgf_simplified(x, draws=199).pvalue == 0.01


def test_pvalue_is_not_simulated_until_it_is_read():
    x = np.random.default_rng(0).normal(size=(23, 2))
    result = normality.mgf(x, draws=99)
    assert "simulated when read" in repr(result)
    assert f"pvalue={result.pvalue:.4g}" in repr(result)


def test_pvalue_depends_on_seed_and_not_on_global_random_state():
    x, state = np.random.default_rng(0).normal(size=(21, 2)), torch.get_rng_state()
    pvalues = [normality.mardia_skewness(x, seed=seed).pvalue for seed in (5, 6)]
    assert torch.equal(torch.get_rng_state(), state)
    normality.affine_invariant._simulate_null.cache_clear()
    torch.manual_seed(123)
    assert normality.mardia_skewness(x, seed=5).pvalue == pvalues[0] != pvalues[1]


@pytest.mark.slow
def test_henze_zirkler_raises_no_power_at_d_128_but_bhep_rejects():
    x = np.random.default_rng(0).uniform(size=(400, 128))
    result = normality.henze_zirkler(x)
    assert result.statistic == pytest.approx(1, abs=1e-14)
    with pytest.raises(normality.NoPowerError, match="no power"):
        _ = result.pvalue
    skewed = np.random.default_rng(0).exponential(size=(400, 128))
    assert normality.bhep(skewed, draws=39).pvalue == 1 / 40


@pytest.mark.parametrize("name", NAMES)
def test_no_test_has_power_with_one_row_more_than_columns(name):
    with pytest.raises(normality.NoPowerError, match="add rows"):
        _ = getattr(normality, name)(np.random.default_rng(0).exponential(size=(7, 6))).pvalue


@pytest.mark.parametrize("name, parameter", [("mgf", 1e7), ("bhep", 1e-4), ("henze_visagie", 1e10)])
def test_a_statistic_lost_to_cancellation_has_no_power(name, parameter):
    x = np.random.default_rng(0).exponential(size=(30, 2))
    with pytest.raises(normality.NoPowerError):
        _ = getattr(normality, name)(x, parameter).pvalue


DISCREPANCIES = {
    "mmd": lambda: kj.MMD(kernel=kj.IMQKernel(), prior=kj.StudentTPrior(0.7, 4.0)),
    "ksd-u": lambda: kj.KSD(prior=kj.LaplacePrior(0.5), estimator="u"),
    "analytic": lambda: kj.SlicedKSD(prior=kj.GaussianPrior(1.5)),
    "finite": lambda: kj.SlicedMMD(prior=kj.LaplaceMixturePrior(), slices=8),
    "spectral": lambda: kj.SpectralKSD(features=32),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DISCREPANCIES)
def test_goodness_of_fit_holds_its_level_and_detects_a_shift(name):
    discrepancy = DISCREPANCIES[name]()
    samples = discrepancy.prior.sample(80, 40, 3, generator=torch.Generator().manual_seed(2))
    assert_uniform([normality.goodness_of_fit(x, discrepancy, draws=199).pvalue for x in samples])
    assert normality.goodness_of_fit(samples[0] + 2, discrepancy, draws=199).pvalue == 1 / 200


@pytest.mark.parametrize("class_name", ["SphereMMD", "SphereKSD"])
def test_goodness_of_fit_on_the_sphere(class_name):
    discrepancy = getattr(kj, class_name)()
    samples = np.random.default_rng(0).normal(size=(80, 30, 3))
    assert_uniform([normality.goodness_of_fit(x, discrepancy, draws=199).pvalue for x in samples])
    assert normality.goodness_of_fit(abs(samples[0]), discrepancy, draws=199).pvalue == 1 / 200


def test_goodness_of_fit_distinguishes_priors_at_n_below_d():
    x = kj.LaplaceMixturePrior().sample(60, 80, generator=torch.Generator().manual_seed(0))
    matched, mismatched = (
        kj.MMD(prior=prior) for prior in (kj.LaplaceMixturePrior(), kj.GaussianPrior())
    )
    result = normality.goodness_of_fit(x, mismatched, draws=99)
    assert result.statistic == pytest.approx(float(mismatched(x)), rel=1e-4)
    assert result.pvalue == 0.01 < normality.goodness_of_fit(x, matched, draws=99).pvalue


def test_goodness_of_fit_with_random_slices_is_deterministic_and_preserves_rng_state():
    generator = torch.Generator().manual_seed(4)
    x = np.random.default_rng(0).normal(size=(30, 3))
    before = torch.get_rng_state(), generator.get_state()
    results = [
        tuple(normality.goodness_of_fit(x, kj.SlicedMMD(slices=4, generator=g), draws=19))
        for g in (None, generator)
    ]
    assert results[0] == results[1]
    torch.testing.assert_close((torch.get_rng_state(), generator.get_state()), before)


@pytest.mark.slow
def test_wild_bootstrap_holds_its_level_for_a_custom_prior():
    def compute_mixture_log_density(x):
        return torch.logaddexp(-(x - 1).square().sum(-1) / 2, -(x + 1).square().sum(-1) / 2)

    ksd = kj.KSD(
        kernel=kj.IMQKernel(),
        prior=kj.CustomPrior(log_density=compute_mixture_log_density, variance=2),
    )
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(150, 100, 2)) + rng.choice([-1, 1], (150, 100, 1))
    assert_uniform([normality.goodness_of_fit(x, ksd, draws=199).pvalue for x in samples])
    assert normality.goodness_of_fit(rng.normal(size=(900, 2)), ksd, draws=199).pvalue == 1 / 200


def test_goodness_of_fit_has_no_power_under_a_kernel_too_narrow_for_the_dimension():
    x = np.random.default_rng(0).uniform(-2, 2, size=(40, 256))
    with pytest.raises(normality.NoPowerError, match="Omit gamma"):
        _ = normality.goodness_of_fit(x, kj.MMD(kernel=kj.GaussianKernel(0.5)), draws=19).pvalue


@pytest.mark.slow
@pytest.mark.parametrize("name", kj.REGULARIZERS)
def test_goodness_of_fit_accepts_every_regularizer(name):
    x = np.random.default_rng(0).normal(size=(200, 2)) + 2
    assert normality.goodness_of_fit(x, kj.regularizer(name), draws=19).pvalue == 0.05


@pytest.mark.parametrize("name", ["mgf", "goodness_of_fit"])
def test_result_can_be_pickled_before_its_pvalue_is_read(name):
    result = getattr(normality, name)(np.random.default_rng(0).normal(size=(20, 2)), draws=99)
    restored = pickle.loads(pickle.dumps(result))
    assert (restored[0], restored[1]) == (result.statistic, result.pvalue)
