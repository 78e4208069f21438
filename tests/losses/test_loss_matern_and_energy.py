"""Kernels with a cusp, against SciPy's Bessel function, quadrature and autograd."""

import itertools
import math

import numpy as np
import pytest
import torch
from loss_cases import PRIORS, assert_all_close, sample_normal, value_and_grad
from scipy import integrate, special, stats
from torch.func import grad, jacrev, vmap

import kerjepa_core as kj

MATERN_KERNELS = {f"matern-{nu}": kj.MaternKernel(0.3, nu=nu) for nu in (0.5, 1.5, 2.5)}
KERNELS = MATERN_KERNELS | {"energy": kj.EnergyKernel()}
STEIN_KERNELS = ["matern-1.5", "matern-2.5"]
CLOSED_FORMS = [
    *((name, cls) for name in KERNELS for cls in (kj.MMD, kj.SlicedMMD)),
    *((name, cls) for name in STEIN_KERNELS for cls in (kj.KSD, kj.SlicedKSD)),
]


def evaluate_reference(kernel, distance):
    if isinstance(kernel, kj.EnergyKernel):
        return -distance
    nu, r = kernel.nu, np.maximum(2 * math.sqrt(kernel.nu * kernel.gamma) * distance, 1e-30)
    return 2 ** (1 - nu) / special.gamma(nu) * r**nu * special.kv(nu, r)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_profile_matches_bessel_form_and_its_derivatives(kernel):
    u = torch.logspace(-3, 2, 20, dtype=torch.float64, requires_grad=True)
    profile = kernel.profile(u, 3)
    expected = evaluate_reference(kernel, u.detach().sqrt().numpy())
    np.testing.assert_allclose(profile[0].detach(), expected, rtol=1e-12)
    for f, slope in itertools.pairwise(profile):
        torch.testing.assert_close(torch.autograd.grad(f.sum(), u, retain_graph=True)[0], slope)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize("d", [1, 5])
def test_mmd_matches_quadrature_over_distances_to_gaussian_prior(kernel, d):
    z, sigma = sample_normal(3, d, dtype=torch.float64), 1.3

    def integrate_kernel(norm2, variance):  # |x - Y|^2 / variance is noncentral chi-squared
        def integrand(r):
            density = 2 * r * stats.ncx2.pdf(r * r, d, norm2 / variance)
            return evaluate_reference(kernel, r * math.sqrt(variance)) * density

        return integrate.fixed_quad(integrand, 0, 14, n=200)[0]

    expected = (
        evaluate_reference(kernel, torch.pdist(z).numpy()).mean()
        - 2 * np.mean([integrate_kernel(x, sigma**2) for x in z.square().sum(1).tolist()])
        + integrate_kernel(0, 2 * sigma**2)
    )
    actual = kj.MMD(kernel=kernel, prior=kj.GaussianPrior(sigma), estimator="u")(z)
    assert float(actual) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ["matern-0.5", "energy"])
@pytest.mark.parametrize("prior", ["radial", "mixture", "student"])
@pytest.mark.slow
def test_mmd_to_heavy_tailed_prior_matches_monte_carlo(name, prior):
    kernel, prior, z = KERNELS[name], PRIORS[prior], sample_normal(4, 3, dtype=torch.float64)
    y, other_y = prior.sample(2, 200_000, 3, generator=torch.manual_seed(0), dtype=torch.float64)
    terms = kernel((y - other_y).square().sum(1)) - 2 * kernel(torch.cdist(y, z).square()).mean(1)
    expected = kernel(torch.pdist(z).square()).mean() + terms.mean()
    actual = kj.MMD(kernel=kernel, prior=prior, estimator="u")(z)
    assert abs(actual - expected) < 5 * terms.std() / len(terms) ** 0.5


@pytest.mark.parametrize("name", STEIN_KERNELS)
@pytest.mark.slow
def test_ksd_matches_stein_operator_by_autograd(name):
    kernel, prior, z = KERNELS[name], PRIORS["student"], sample_normal(5, 3, dtype=torch.float64)

    def k(x, y):
        return kernel((x - y).square().sum())

    def h(x, y):
        sx, sy, (kx, ky) = prior.score(x), prior.score(y), grad(k, (0, 1))(x, y)
        return sx @ sy * k(x, y) + sx @ ky + sy @ kx + jacrev(grad(k), 1)(x, y).trace()

    expected = vmap(h)(*z[torch.triu_indices(5, 5, 1)]).mean()
    torch.testing.assert_close(kj.KSD(kernel=kernel, prior=prior, estimator="u")(z), expected)


@pytest.mark.parametrize(
    "name, sliced_class", [case for case in CLOSED_FORMS if issubclass(case[1], kj.Sliced)]
)
def test_closed_form_matches_mean_over_directions_of_the_circle(name, sliced_class):
    options = {"kernel": KERNELS[name], "prior": PRIORS["gaussian"]}
    angles = (torch.arange(4000, dtype=torch.float64) + 0.5) * math.pi / 4000
    directions = torch.stack([angles.cos(), angles.sin()], dim=1)[..., None]
    z, unsliced = sample_normal(4, 2, dtype=torch.float64), kj.KSD if sliced_class.stein else kj.MMD
    expected = unsliced(**options)(z @ directions)
    torch.testing.assert_close(sliced_class(**options)(z), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("prior", ["gaussian", "student"])
def test_slicing_only_rescales_the_energy_distance(prior):
    options, d = {"kernel": kj.EnergyKernel(), "prior": PRIORS[prior]}, 7
    mean_abs_cosine = math.gamma(d / 2) / (math.sqrt(math.pi) * math.gamma((d + 1) / 2))
    z = 2 * sample_normal(6, d, dtype=torch.float64)
    expected = value_and_grad(lambda z: mean_abs_cosine * kj.MMD(**options)(z), z)
    assert_all_close(value_and_grad(kj.SlicedMMD(**options), z), expected, rtol=1e-8)


@pytest.mark.parametrize("name, discrepancy_class", CLOSED_FORMS)
@pytest.mark.slow
def test_gradient_matches_central_differences_at_duplicate_samples(name, discrepancy_class):
    """At a symmetric cusp, a central difference gives the subgradient 0 too."""
    loss, z = discrepancy_class(kernel=KERNELS[name]), sample_normal(5, 3, dtype=torch.float64)
    z[1], z[2] = z[0], 0
    assert torch.autograd.gradcheck(loss, z.requires_grad_(), eps=1e-3, atol=1e-4)
    for x in z, torch.ones_like(z), 1e-4 * z, 1e4 * z, z + 1e3:
        x = x.float()
        assert_all_close(value_and_grad(loss, x), value_and_grad(loss, x.double()), 1e-4, 1e-7)


@pytest.mark.parametrize(
    "name, sampled_class, options",
    [
        ("matern-0.5", kj.SlicedMMD, {"slices": 500}),
        ("matern-2.5", kj.SlicedKSD, {"slices": 500}),
        ("matern-1.5", kj.SpectralMMD, {}),
        ("matern-2.5", kj.SpectralKSD, {}),
    ],
)
def test_sampled_spectrum_is_unbiased(name, sampled_class, options):
    torch.manual_seed(0)
    exact_class = {kj.SpectralMMD: kj.MMD, kj.SpectralKSD: kj.KSD}.get(sampled_class, sampled_class)
    loss, z = sampled_class(kernel=KERNELS[name], **options), sample_normal(6, 3) + 0.5
    values = torch.stack([loss(z) for _ in range(40)])
    assert abs(values.mean() - exact_class(kernel=KERNELS[name])(z)) < 5 * values.std() / 40**0.5


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: kj.MaternKernel(nu=2), "nu must be 0.5, 1.5 or 2.5"),
        (lambda: kj.regularizer("ksd-imq", kernel="energy"), "not differentiable at x = y"),
        (lambda: kj.regularizer("ksd-analytic", kernel="matern-0.5"), "not differentiable"),
        (lambda: kj.regularizer("lejepa", kernel="energy"), "infinite mass"),
        (lambda: kj.MMD(kernel=KERNELS["energy"], prior=kj.StudentTPrior(1, 1)), "finite mean"),
    ],
)
def test_unsupported_combination_states_the_reason(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    "name, kernel",
    [
        ("ksd", "matern-1.5"),
        ("mmd-analytic", "matern-0.5"),
        ("mmd", "matern-2.5"),
        ("mmd", "energy"),
    ],
)
@pytest.mark.slow
def test_suggested_weight_trains_demo_preset(name, kernel, tmp_path):
    config = kj.Config(preset="demo", regularizer=name, kernel=kernel)
    summary = kj.train(config, tmp_path, progress=False)
    assert summary["top1_linear"] > summary["start_linear"]
    assert summary["top1_knn"] > summary["start_knn"]
