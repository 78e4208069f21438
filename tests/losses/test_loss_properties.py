"""Mathematical properties that every discrepancy must have."""

import math

import pytest
import torch
from loss_cases import (
    ALL_DISCREPANCIES,
    COMBINATIONS,
    KERNELS,
    PRIORS,
    assert_all_close,
    sample_normal,
    value_and_grad,
)
from scipy import stats

import kerjepa_core as kj
from kerjepa_core.engine import blocks, projections
from kerjepa_core.losses import spectral

for_each_discrepancy = pytest.mark.parametrize("name", ALL_DISCREPANCIES)
D = 3


def is_within_noise(values, expected):
    """Return whether the mean of independent values is within 4 standard errors of expected."""
    error = values.mean(0) - expected
    return bool((error.abs() <= 4 * values.std(0) / math.sqrt(len(values)) + 1e-9).all())


@for_each_discrepancy
@pytest.mark.parametrize("estimator", "uv")
@pytest.mark.slow
def test_gradients_match_finite_differences(name, estimator):
    loss = ALL_DISCREPANCIES[name](estimator=estimator)

    def compute_seeded_values(z):
        torch.manual_seed(0)
        return loss.values(z)

    z = sample_normal(2, 3, D, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(compute_seeded_values, z, atol=1e-7, rtol=1e-5)


@for_each_discrepancy
def test_v_statistic_is_positive_and_permutation_invariant(name):
    loss = ALL_DISCREPANCIES[name]()
    z = sample_normal(50, 7, D, dtype=torch.float64) * torch.logspace(-2, 2, 50)[:, None, None]
    assert (loss.values(z) > 0).all()
    order = torch.tensor([3, 0, 6, 5, 1, 2, 4])
    value, grad = value_and_grad(loss, z)
    assert_all_close(value_and_grad(loss, z[:, order]), (value, grad[:, order]), rtol=1e-9)


@pytest.mark.parametrize(
    "name", [n for n in ALL_DISCREPANCIES if n[4:] not in ("custom", "spectral")]
)
def test_discrepancy_is_rotation_invariant(name):
    z, rotation = (
        sample_normal(9, D, dtype=torch.float64),
        torch.linalg.qr(sample_normal(D, D).double())[0],
    )
    theta = sample_normal(12, D, seed=1, dtype=torch.float64)
    before, after = (
        {"directions": t} if "finite" in name else {} for t in (theta, theta @ rotation)
    )
    value, grad = value_and_grad(ALL_DISCREPANCIES[name](**before), z)
    rotated = value_and_grad(ALL_DISCREPANCIES[name](**after), z @ rotation)
    assert_all_close(rotated, (value, grad @ rotation), rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in ALL_DISCREPANCIES if name != "ksd-custom"])
@pytest.mark.slow
def test_mean_under_the_prior_equals_sampling_floor(name):
    torch.manual_seed(0)
    u, v = (ALL_DISCREPANCIES[name](estimator=estimator) for estimator in "uv")
    z = getattr(u, "prior", kj.GaussianPrior()).sample(40, 20, 8, D, dtype=torch.float64)
    assert is_within_noise(torch.stack([u(batch) for batch in z]), u.sampling_floor(8, D))
    assert is_within_noise(torch.stack([v(batch) for batch in z]), v.sampling_floor(8, D))
    shifted = torch.stack([u(batch + 1) for batch in z])
    assert shifted.mean() > 0 and not is_within_noise(shifted, 0)


def sample_value_and_grad(loss, z):
    results = [value_and_grad(loss, z, seed) for seed in range(30)]
    return torch.stack(
        [torch.stack([value, (grad * z).sum(), grad[0, 0]]) for value, grad in results]
    )


@pytest.mark.parametrize("estimator, scale", [("u", 1), ("v", 1), ("v", 8)])
@pytest.mark.parametrize("name", [name for name in COMBINATIONS if "analytic" in name])
@pytest.mark.slow
def test_random_slices_are_unbiased_for_the_closed_form(name, estimator, scale):
    z = scale * sample_normal(6, D, dtype=torch.float64) + 0.4
    exact = sample_value_and_grad(COMBINATIONS[name](estimator=estimator), z)[0]
    assert is_within_noise(
        sample_value_and_grad(COMBINATIONS[name](estimator=estimator, slices=40), z), exact
    )


@pytest.mark.parametrize("discrepancy_class", [kj.SlicedMMD, kj.SlicedKSD])
def test_slicing_error_decays_as_inverse_square_root(discrepancy_class):
    z = 0.7 * sample_normal(16, 8) + 0.3
    exact = discrepancy_class()(z)
    few, many = (
        (sample_value_and_grad(discrepancy_class(slices=r, knots=21), z)[:, 0] - exact).norm()
        for r in (16, 1024)
    )
    assert 5 < few / many < 13


@pytest.mark.parametrize("estimator", "uv")
@pytest.mark.parametrize("name", [name for name in COMBINATIONS if name.count("-") == 2])
@pytest.mark.slow
def test_fourier_features_are_unbiased_for_the_pairwise_form(name, estimator):
    z, exact = (
        sample_normal(6, D, dtype=torch.float64) + 0.4,
        COMBINATIONS[name](estimator=estimator),
    )
    discrepancy_class = kj.SpectralKSD if exact.stein else kj.SpectralMMD
    loss = discrepancy_class(
        kernel=exact.kernel, prior=exact.prior, features=200, estimator=estimator
    )
    assert is_within_noise(sample_value_and_grad(loss, z), sample_value_and_grad(exact, z)[0])


@for_each_discrepancy
def test_result_is_independent_of_block_size(name, monkeypatch):
    loss, z = ALL_DISCREPANCIES[name](estimator="u"), sample_normal(2, 7, D, dtype=torch.float64)
    expected = value_and_grad(loss, z)
    monkeypatch.setattr(blocks, "get_tile_shape", lambda z, area: (1, 3, 4))
    for module in projections, spectral:
        monkeypatch.setattr(module, "get_direction_block_size", lambda z, copies=1: 5)
    monkeypatch.setattr(projections, "PHASES_PER_THREAD", 200)
    assert_all_close(value_and_grad(loss, z), expected, rtol=1e-12)
    torch.manual_seed(0)
    assert_all_close(
        [loss(z)], expected[:1], rtol=1e-12
    )  # without a gradient, only half the tiles run


@pytest.mark.parametrize("name", PRIORS)
def test_samples_follow_the_prior(name):
    prior, d = PRIORS[name], 4
    z = prior.sample(20_000, d, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    observed, distribution = {
        "gaussian": (z[:, 0], stats.norm(scale=1.3)),
        "radial": (z.norm(dim=1), stats.gamma(d, scale=0.6)),
        "mixture": (z.sum(1) / 2, stats.laplace(scale=0.8)),
        "student": (z.sum(1) / 2, stats.t(4.5, scale=1.2)),
    }[name]
    assert stats.kstest(observed, distribution.cdf).pvalue > 1e-3
    omega = torch.tensor([0.3, 1.1], dtype=torch.float64)
    assert is_within_noise((z[:, :1] * omega).cos(), prior.characteristic(omega, d))
    assert is_within_noise(z[:, 0] ** 2, prior.variance(d))
    assert type(prior)().variance(d) == pytest.approx(1)


@pytest.mark.parametrize("kernel", KERNELS.values())
@pytest.mark.slow
def test_a_custom_prior_equals_the_built_in_one(kernel):
    def log_density(x):
        return -(4.5 + D) / 2 * (x.square().sum(-1) / (4.5 * 1.2**2)).log1p()

    z = sample_normal(2, 9, D, dtype=torch.float64)
    for discrepancy_class in kj.KSD, kj.SpectralKSD:
        expected = value_and_grad(discrepancy_class(kernel=kernel, prior=PRIORS["student"]), z)
        for options in {"log_density": log_density}, {"score": PRIORS["student"].score}:
            loss = discrepancy_class(kernel=kernel, prior=kj.CustomPrior(**options))
            assert_all_close(value_and_grad(loss, z), expected, rtol=1e-10)


def test_ksd_to_gaussian_mixture_is_zero_only_on_its_samples():
    torch.manual_seed(0)
    centers = torch.tensor([[-1.5, 0.0], [1.5, 0.0]])
    prior = kj.CustomPrior(
        log_density=lambda x: (-(x[..., None, :] - centers).square().sum(-1) / 2).logsumexp(-1)
    )
    loss = kj.KSD(kernel=kj.IMQKernel(0.5), prior=prior, estimator="u")
    noise = torch.randn(200, 32, 2)
    assert is_within_noise(loss.values(noise + centers[torch.randint(2, (200, 32))]), 0)
    assert not is_within_noise(loss.values(noise), 0)


def test_jump_width_recovers_gradient_of_laplace_score():
    prior = kj.LaplaceMixturePrior(1.0)
    z = prior.sample(4000, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64) + 0.5
    options = {"kernel": kj.GaussianKernel(0.5), "prior": prior, "slices": 1, "knots": 21}
    plain = kj.SlicedKSD(**options)
    value, grad = value_and_grad(plain, z)
    soft_value, soft_grad = value_and_grad(kj.SlicedKSD(**options, jump_width=0.1), z)
    slope = (plain(z + 0.1) - plain(z - 0.1)) / 0.2
    assert soft_value == value
    assert abs(grad.sum()) < 1e-12
    assert soft_grad.sum().item() == pytest.approx(slope.item(), rel=0.1)
