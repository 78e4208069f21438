"""The two-sample MMD, against explicit kernel matrices."""

from functools import partial

import numpy as np
import pytest
import torch
from loss_cases import assert_all_close, sample_normal
from scipy import stats
from scipy.spatial.distance import pdist

import kerjepa_core as kj

KERNELS = {
    "gaussian": (kj.GaussianKernel(0.3), lambda r: (-0.3 * r * r).exp()),
    "imq": (kj.IMQKernel(0.4, 0.8), lambda r: (1 + 0.4 * r * r) ** -0.8),
    "laplacian": (kj.MaternKernel(2.0, nu=0.5), lambda r: (-2 * r).exp()),
    "energy": (kj.EnergyKernel(), torch.neg),
    "custom": (kj.CustomKernel(lambda u: 1 / (1 + u)), lambda r: 1 / (1 + r * r)),
}
X, Y = sample_normal(2, 5, 3, dtype=torch.float64), sample_normal(7, 3, seed=1).double() + 0.5


def compute_reference(k, estimator, x, y):
    def compute_matrix(a, b):
        return k(torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"))

    def compute_within(a):
        included = torch.eye(a.shape[-2]) < (1 if estimator == "u" else 2)
        return compute_matrix(a, a)[..., included].mean()

    return compute_within(x) + compute_within(y) - 2 * compute_matrix(x, y).mean()


def compute_value_and_grads(loss, x, y):
    x, y = x.clone().requires_grad_(), y.clone().requires_grad_()
    value = loss(x, y)
    return value.detach(), *torch.autograd.grad(value, (x, y))


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("estimator", "uv")
@pytest.mark.parametrize("n, m", [(2, 7), (300, 270)])
def test_value_and_gradients_match_kernel_matrices(name, estimator, n, m):
    kernel, k = KERNELS[name]
    x, y = sample_normal(2, n, 3), 1.5 * sample_normal(m, 3, seed=1) + 0.5
    x[0, 1], y[0] = x[0, 0], x[1, 0]  # duplicates within and across the samples
    reference = partial(compute_reference, k, estimator)
    expected = compute_value_and_grads(reference, x.double(), y.double())
    loss = kj.TwoSampleMMD(kernel=kernel, estimator=estimator)
    assert_all_close(compute_value_and_grads(loss, x.double(), y.double()), expected, rtol=1e-6)
    assert_all_close(compute_value_and_grads(loss, x, y), expected, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("name", ["laplacian", "energy"])
@pytest.mark.parametrize("last_distance", [1.0, 1e-4])
def test_cusp_is_accurate_in_float32_with_or_without_a_close_pair(name, last_distance):
    x, y = 0.1 * sample_normal(300, 32), 0.1 * sample_normal(290, 32, seed=1) + 0.05
    y[-1] = y[-2] + last_distance * x[0]
    kernel, k = KERNELS[name]
    expected = compute_value_and_grads(partial(compute_reference, k, "v"), x.double(), y.double())
    actual = compute_value_and_grads(kj.TwoSampleMMD(kernel=kernel), x, y)
    assert_all_close(actual, expected, rtol=1e-4)


def test_energy_kernel_gives_scipy_energy_distance():
    x, y = X[0, :, :1], Y[:, :1]
    actual = kj.TwoSampleMMD(kernel=kj.EnergyKernel())(x, y)
    assert float(actual) == pytest.approx(stats.energy_distance(x[:, 0], y[:, 0]) ** 2)


def test_u_statistic_with_prior_samples_is_unbiased_for_mmd():
    y = sample_normal(4000, 6, 3, seed=2, dtype=torch.float64)
    values = kj.TwoSampleMMD(estimator="u").values(Y, y)
    assert abs(values.mean() - kj.MMD(estimator="u")(Y)) < 5 * values.std() / 4000**0.5


def test_median_pools_both_samples():
    gamma = 1 / np.median(pdist(torch.cat([X[0], Y]), "sqeuclidean"))
    actual, expected = (
        compute_value_and_grads(kj.TwoSampleMMD(kernel=kj.GaussianKernel(g)), X[0], Y)
        for g in ("median", gamma)
    )
    assert_all_close(actual, expected, rtol=1e-10)


def test_second_derivatives_and_transforms_cover_both_samples_and_gamma():
    def compute_loss(x, y, gamma):
        return kj.TwoSampleMMD(kernel=kj.IMQKernel(gamma))(x, y)

    inputs = [x.clone().requires_grad_() for x in (X, Y, torch.tensor(0.4, dtype=torch.float64))]
    assert torch.autograd.gradcheck(compute_loss, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(compute_loss, inputs, fast_mode=True, eps=1e-4)
    loss = kj.TwoSampleMMD()
    grads = torch.func.vmap(torch.func.grad(loss), in_dims=(0, None))(X, Y)
    torch.testing.assert_close(grads, 2 * compute_value_and_grads(loss, X, Y)[1])


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: kj.MMD()(X, Y), "use TwoSampleMMD"),
        (lambda: kj.TwoSampleMMD()(X, Y[:, :2]), "Expected x and y of shapes"),
        (lambda: kj.TwoSampleMMD()(X, Y.expand(3, -1, -1)), "must broadcast"),
        (lambda: kj.TwoSampleMMD(estimator="u")(X, Y[:1]), "needs n, m >= 2"),
        (lambda: kj.TwoSampleMMD(block_size=4), "could miss the smaller sample"),
        (lambda: kj.Regularizer(kj.TwoSampleMMD()), "a discrepancy to a prior"),
    ],
)
def test_invalid_use_states_the_reason(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.slow
def test_compiled_loss_matches_eager_loss_at_changing_sizes():
    loss = kj.TwoSampleMMD()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for y in Y, Y[:4]:
        expected = compute_value_and_grads(loss, X, y)
        assert_all_close(compute_value_and_grads(compiled, X, y), expected, rtol=1e-12)
