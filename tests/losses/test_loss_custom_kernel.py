"""User-defined kernels and priors."""

import functools
from dataclasses import dataclass

import pytest
import torch
from loss_cases import PRIORS, assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj
from kerjepa_core.losses import kernels, priors

EQUIVALENT_KERNELS = {
    "gaussian": (kj.CustomKernel(lambda u: (-0.3 * u).exp()), kj.GaussianKernel(0.3)),
    "imq": (kj.CustomKernel(lambda u: (1 + u / 8) ** -2), kj.IMQKernel(1 / 8, 2.0)),
}
DISCREPANCIES_AND_PRIORS = [
    (kj.MMD, "gaussian"),
    (kj.MMD, "radial"),
    (kj.KSD, "gaussian"),
    (kj.KSD, "radial"),
    (kj.KSD, "student"),
    (kj.SlicedMMD, "student"),
    (kj.SlicedKSD, "gaussian"),
]


@pytest.mark.parametrize("kernel_name", EQUIVALENT_KERNELS)
@pytest.mark.parametrize("discrepancy_class, prior", DISCREPANCIES_AND_PRIORS)
@pytest.mark.slow
def test_custom_kernel_matches_equivalent_built_in_kernel(kernel_name, discrepancy_class, prior):
    custom, built_in = (
        discrepancy_class(kernel=kernel, prior=PRIORS[prior])
        for kernel in EQUIVALENT_KERNELS[kernel_name]
    )
    z = sample_normal(2, 9, 5, dtype=torch.float64) + 0.3
    expected = value_and_grad(built_in, z)
    assert_all_close(value_and_grad(custom, z), expected, rtol=1e-7)
    assert_all_close(value_and_grad(custom, z.float()), expected, rtol=1e-4)
    assert custom.sampling_floor(9, 5) == pytest.approx(built_in.sampling_floor(9, 5))


def matern(u):
    r = (5 * u / 4).sqrt()
    return 3 * (1 + r + r * r / 3) * (-r).exp()


def test_a_matern_mmd_equals_its_definition():
    z, y = sample_normal(7, 2, dtype=torch.float64), torch.linspace(-8, 8, 161, dtype=torch.float64)
    y = torch.cartesian_prod(y, y)

    def convolve_with_gaussian(x, variance):
        density = (-y.square().sum(1) / (2 * variance)).softmax(0)
        return matern(torch.cdist(x, y).square()) @ density

    expected = matern(torch.cdist(z, z).square()).mean() - 2 * convolve_with_gaussian(z, 1).mean()
    expected += convolve_with_gaussian(0 * z, 2)[0]
    loss = kj.MMD(kernel=kj.CustomKernel(matern))
    assert loss(z).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("discrepancy_class", [kj.MMD, kj.KSD, kj.SlicedMMD, kj.SlicedKSD])
@pytest.mark.slow
def test_matern_kernel_has_correct_gradient_and_sampling_floor(discrepancy_class):
    loss = discrepancy_class(kernel=kj.CustomKernel(matern, factor=0.7))
    assert torch.autograd.gradcheck(loss, sample_normal(4, 3, dtype=torch.float64).requires_grad_())
    values = loss.values(sample_normal(4000, 6, 3))
    assert abs(values.mean() - loss.sampling_floor(6, 3)) < 4 * values.std() / 4000**0.5


@pytest.mark.slow
def test_custom_kernel_supports_inference_mode_and_compile():
    z = sample_normal(6, 3)
    with torch.inference_mode():
        loss = kj.KSD(kernel=kj.CustomKernel(lambda u: 1 / (1 + u)))
        value = loss(z)
    expected = value_and_grad(kj.KSD(kernel=kj.IMQKernel(1.0, 1.0)), z)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_all_close([value, *value_and_grad(compiled, z)], [expected[0], *expected], rtol=1e-5)


def test_goodness_of_fit_distinguishes_custom_kernels():
    z = sample_normal(20, 2)
    for kernel, built_in in EQUIVALENT_KERNELS.values():
        actual = kj.normality.goodness_of_fit(z, kj.KSD(kernel=kernel)).statistic
        assert actual == pytest.approx(kj.KSD(kernel=built_in)(z).item(), rel=1e-4)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: kj.CustomKernel(2.0), "needs a function"),
        (lambda: kj.CustomKernel(torch.sum), "same shape"),
        (lambda: kj.CustomKernel(lambda u: 1 + u), "decreasing"),
        (lambda: kj.CustomKernel(lambda u: (-u.sqrt()).exp()), "twice differentiable"),
        (lambda: kj.CustomKernel(lambda u: (1 - u).relu()), "twice differentiable"),
        (lambda: kj.CustomKernel(lambda u: (-u * torch.ones(1).requires_grad_()).exp()), "learn"),
        (lambda: kj.SlicedMMD(kernel=EQUIVALENT_KERNELS["imq"][0], slices=8), "spectrum"),
        (lambda: kj.SpectralKSD(kernel=EQUIVALENT_KERNELS["imq"][0]), "spectrum"),
    ],
)
def test_invalid_arguments_raise(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.fixture
def restore_registries():
    before = [(registry, dict(registry)) for registry in (kernels.KERNELS, priors.PRIORS)]
    yield
    for registry, contents in before:
        registry.clear()
        registry.update(contents)


def test_subclass_with_name_is_registered(restore_registries):
    class Cauchy(kj.Kernel):
        name = "cauchy"

        def profile(self, u, order):
            w, gamma = 1 / (1 + self.bandwidth * u), self.bandwidth
            return [w, -gamma * w**2, 2 * gamma**2 * w**3, -6 * gamma**3 * w**4][: order + 1]

    @dataclass(frozen=True)
    class Wide(kj.Prior):
        name = "wide"
        score_is_linear = True

        def variance_ratio(self, d):
            return 4.0

        def mixing(self, d):
            return kj.Mixing(self.variance(d))

        def score_factor(self, norm2, d):
            return 1 / self.variance(d), 0.0

        def mean_square_score(self, d):
            return d / self.variance(d)

    z = sample_normal(2, 8, 3, dtype=torch.float64)
    for name in "mmd", "ksd":
        build = functools.partial(kj.regularizer, name)
        loss = build(kernel="cauchy", prior="wide")
        assert loss.label == f"{name}+cauchy+wide"
        built_in = build(kernel=kj.IMQKernel(loss.settings(3)["gamma"], 1.0)).discrepancy
        assert_all_close(
            value_and_grad(loss.discrepancy, z), value_and_grad(built_in, z), rtol=1e-7
        )
