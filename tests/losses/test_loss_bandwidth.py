"""A gamma that is a tensor, a parameter or the median heuristic."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from loss_cases import assert_all_close, compute_gaussian_mmd, sample_normal, value_and_grad
from scipy.spatial.distance import pdist
from torch import nn

import kerjepa_core as kj

Z = sample_normal(2, 8, 3, dtype=torch.float64) + 0.4
BUILDERS = {
    "mmd": kj.MMD,
    "ksd-blocks": partial(kj.KSD, block_size=4),
    "mmd-analytic": kj.SlicedMMD,
    "ksd-analytic": kj.SlicedKSD,
    "ksd-custom": partial(kj.KSD, prior=kj.CustomPrior(score=lambda x: -(x**3))),
    "ksd-finite": partial(kj.SlicedKSD, slices=16),
    "mmd-spectral": kj.SpectralMMD,
    "regularizer": lambda kernel: kj.Regularizer(kj.KSD(kernel=kernel), weight=2.0),
}


def create_gamma(value=0.3):
    return nn.Parameter(torch.tensor(value, dtype=torch.float64))


def test_first_and_second_derivatives_match_plain_torch_formula():
    def compute_mmd(z, gamma):
        return kj.MMD(kernel=kj.GaussianKernel(gamma))(z)

    inputs = Z[0, :3], create_gamma()
    for derivative, rtol in (torch.autograd.functional.jacobian, 1e-7), (_flatten_hessian, 1e-6):
        expected = derivative(compute_gaussian_mmd, inputs)
        assert_all_close(derivative(compute_mmd, inputs), expected, rtol)


def _flatten_hessian(f, inputs):
    return [block for row in torch.autograd.functional.hessian(f, inputs) for block in row]


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("kernel_class", [kj.IMQKernel, kj.MaternKernel])
@pytest.mark.slow
def test_parameter_gets_gradient_and_leaves_value_unchanged(name, kernel_class):
    gamma = create_gamma()
    loss = BUILDERS[name](kernel=kernel_class(gamma))
    assert [parameter is gamma for parameter in loss.parameters()] == [True]
    below, expected, above = (
        value_and_grad(BUILDERS[name](kernel=kernel_class(x)), Z) for x in (0.299, 0.3, 0.301)
    )
    assert_all_close(value_and_grad(loss, Z), expected, rtol=1e-10)
    torch.manual_seed(0)
    loss(Z).backward()
    rtol = 1e-4 if loss._is_pairwise() else 5e-3  # frequencies are sampled in float32
    assert_all_close([gamma.grad], [(above[0] - below[0]) / 0.002], rtol)


def test_loss_follows_updates_of_gamma_but_weight_does_not():
    loss = kj.regularizer("mmd", kernel=kj.GaussianKernel(create_gamma()))
    restored, weight = copy.deepcopy(loss), loss.weight_at(3)
    assert weight == kj.regularizer("mmd", kernel=kj.GaussianKernel(0.3)).weight_at(3)
    loss(Z).backward()
    torch.optim.SGD(loss.parameters(), lr=0.1).step()
    restored.load_state_dict(loss.state_dict())
    gamma = json.loads(json.dumps(loss.settings(3)))["gamma"]
    assert gamma != 0.3 and loss.label == "mmd+gaussian-kernel(gamma=tensor)"
    for module in loss, restored:
        torch.testing.assert_close(module(Z), weight * compute_gaussian_mmd(Z, gamma))
    loss.kernel = kj.GaussianKernel(0.3)
    assert list(loss.parameters()) == []


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd])
def test_functional_call_differentiates_gamma(transform):
    loss, gamma = kj.MMD(kernel=kj.GaussianKernel(create_gamma())), create_gamma(0.7).detach()
    actual = transform(lambda gamma: torch.func.functional_call(loss, {"gamma": gamma}, Z))(gamma)
    torch.testing.assert_close(actual, transform(partial(compute_gaussian_mmd, Z))(gamma))


def test_vmap_supports_tensor_gamma_with_random_frequencies():
    loss = kj.SlicedMMD(kernel=kj.IMQKernel(create_gamma()), slices=4)
    torch.manual_seed(0)
    expected = torch.stack([loss(z) for z in Z[:1]])
    torch.manual_seed(0)
    torch.testing.assert_close(torch.func.vmap(loss)(Z[:1]), expected)


def test_standalone_kernel_differentiates_gamma():
    gamma = create_gamma()
    kj.GaussianKernel(gamma)(torch.tensor(2.0, dtype=torch.float64)).backward()
    assert float(gamma.grad) == pytest.approx(-2 * np.exp(-0.6))


@pytest.mark.parametrize("name", [name for name in BUILDERS if name != "ksd-blocks"])
def test_median_is_a_constant_gamma_from_the_unmasked_distances(name):
    z, mask = Z[0], torch.arange(8) > 0
    gamma = 1 / np.median(pdist(z[mask], "sqeuclidean"))
    loss = BUILDERS[name](kernel=kj.IMQKernel("median"))
    constant = BUILDERS[name](
        kernel=kj.IMQKernel(gamma * (3 if isinstance(loss, kj.Sliced) else 1))
    )
    actual, expected = (value_and_grad(partial(f, mask=mask), z) for f in (loss, constant))
    assert_all_close(actual, expected, rtol=1e-6)


def test_median_is_per_batch_and_survives_collapse_and_nan():
    loss = kj.regularizer("mmd", kernel=kj.GaussianKernel("median"))
    z = torch.stack([Z[0], 5 * Z[1], torch.ones_like(Z[0]), Z[0] * torch.nan])
    values = loss.values(z)
    torch.testing.assert_close(values[:3], torch.stack([loss(batch) for batch in z[:3]]))
    assert values[3].isnan() and loss.settings(3)["gamma"] == "median"
    gamma = 1 / np.median(pdist(Z[0], "sqeuclidean"))
    product = torch.autograd.functional.vhp(loss.discrepancy, Z[0], Z[1])
    expected = torch.autograd.functional.vhp(partial(compute_gaussian_mmd, gamma=gamma), Z[0], Z[1])
    assert_all_close(product, expected, rtol=1e-10)


def test_invalid_gamma_is_rejected():
    for gamma, message in ("mean", "'median'"), (torch.ones(2), "one element"):
        with pytest.raises(ValueError, match=message):
            kj.GaussianKernel(gamma)
    loss = kj.MMD(kernel=kj.GaussianKernel(create_gamma()))
    loss.gamma.data.fill_(-0.1)
    with pytest.raises(ValueError, match="gamma must be a finite positive number"):
        loss(Z)


@pytest.mark.slow
@pytest.mark.parametrize("gamma", ["median", create_gamma()], ids=["median", "parameter"])
def test_compiled_loss_matches_eager_loss(gamma):
    loss = kj.regularizer("ksd", kernel=kj.GaussianKernel(gamma))
    compiled = torch.compile(loss, fullgraph=isinstance(gamma, str), backend="aot_eager")
    assert_all_close(value_and_grad(compiled, Z), value_and_grad(loss, Z), rtol=1e-12)
