"""Second derivatives and torch.func transforms, against finite differences and plain autograd."""

import pytest
import torch
from loss_cases import (
    ALL_DISCREPANCIES,
    assert_all_close,
    compute_gaussian_mmd,
    sample_normal,
    value_and_grad,
)
from torch.autograd import functional, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import kerjepa_core as kj

NAMES = [
    *("mmd-gaussian-gaussian", "mmd-imq-student", "ksd-imq-radial", "ksd-gaussian-gaussian"),
    *("mmd-analytic-gaussian-gaussian", "ksd-analytic-imq-gaussian", "ksd-custom", "ksd-sphere"),
]
BUILDERS = {name: ALL_DISCREPANCIES[name] for name in NAMES} | {
    "matern": lambda **options: kj.SlicedKSD(kernel=kj.MaternKernel(), **options),
    "energy": lambda **options: kj.MMD(kernel=kj.EnergyKernel(), **options),
    "regularizer": lambda **options: kj.regularizer("ksd-laplace", **options),
}
pytestmark = pytest.mark.slow  # the first forward-mode derivative imports torch._dynamo

Z = sample_normal(2, 5, 3, dtype=torch.float64)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("estimator", "uv")
def test_second_derivative_matches_finite_differences(name, estimator):
    loss = BUILDERS[name](estimator=estimator)
    assert gradgradcheck(loss.values, Z.clone().requires_grad_(), fast_mode=True, rtol=1e-5)


TRANSFORMS = {
    "grad": grad,
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "vmap": vmap,
    "vmap-dim-1": lambda f: vmap(f, in_dims=1),
    "vmap-grad": lambda f: vmap(grad(f)),
    "grad-vmap": lambda f: grad(lambda z: vmap(f)(z).square().sum()),
    "backward-vmap": lambda f: lambda z: value_and_grad(lambda z: vmap(f)(z).square().sum(), z)[1],
    "hessian": hessian,
    "jacrev-jacrev": lambda f: jacrev(jacrev(f)),
    "jacrev-jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacfwd-jacfwd": lambda f: jacfwd(jacfwd(f)),
    "vmap-hessian": lambda f: vmap(hessian(f)),
    "hessian-no-grad": lambda f: torch.no_grad()(hessian(f)),
    "functional-hessian": lambda f: lambda z: functional.hessian(f, z),
    "functional-hvp": lambda f: lambda z: functional.hvp(f, z, z.cos())[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transform_matches_plain_torch_formula_at_duplicate_samples(transform):
    z = Z[:, :3, :2].clone()
    z[:, 1] = z[:, 0]
    actual = transform(kj.MMD(kernel=kj.GaussianKernel(0.3)))(z)
    torch.testing.assert_close(actual, transform(compute_gaussian_mmd)(z), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", BUILDERS)
def test_first_call_inside_transforms_matches_ordinary_autograd(name):
    loss, z = BUILDERS[name](), sample_normal(2, 6, 7)
    grads, products = vmap(lambda z: jvp(grad(loss), (z,), (z.cos(),)))(z)
    for x, actual in zip(z, zip(grads, products, strict=True), strict=True):
        expected = value_and_grad(loss, x)[1], functional.vhp(loss, x, x.cos())[1]
        assert_all_close(actual, expected, rtol=1e-5)


def test_second_derivative_with_mask_and_blocks_matches_finite_differences():
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 1]])

    def compute_loss(z):
        generator = torch.Generator().manual_seed(0)
        return kj.regularizer("ksd", block_size=3, generator=generator)(z, mask)

    assert gradgradcheck(compute_loss, Z.clone().requires_grad_(), fast_mode=True)
    expected = functional.vhp(compute_loss, Z, Z.cos())[1]
    torch.testing.assert_close(jvp(grad(compute_loss), (Z,), (Z.cos(),))[1], expected)


def test_second_derivative_over_several_tiles_matches_plain_torch_formula():
    z = sample_normal(300, 2, dtype=torch.float64)
    actual = functional.vhp(kj.MMD(kernel=kj.GaussianKernel(0.3)), z, z.cos())
    assert_all_close(actual, functional.vhp(compute_gaussian_mmd, z, z.cos()), rtol=1e-10)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_vmap_respects_randomness_argument(generator):
    loss, z = kj.SlicedMMD(slices=4, generator=generator), Z[0].expand(3, -1, -1)
    assert len(vmap(loss, randomness="same")(z).unique()) == 1
    assert len(vmap(loss, randomness="different")(z).unique()) == 3


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("middle", [jacrev, jacfwd])
def test_third_derivative_raises(outer, middle):
    with pytest.raises(RuntimeError, match="no third"):
        outer(middle(grad(kj.MMD())))(Z[0, :2, :1])


def test_changing_an_option_before_the_second_derivative_raises():
    loss, z = kj.regularizer("mmd"), Z.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(z), z, create_graph=True)
    loss.kernel = kj.IMQKernel()
    with pytest.raises(RuntimeError, match="changed before its second derivative"):
        gradient.sum().backward()
