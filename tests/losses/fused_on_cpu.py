"""Compare the Triton kernels with the eager path, on the CPU. Requires TRITON_INTERPRET=1."""

import types

import pytest
import torch
import triton
import triton.language as tl
from loss_cases import ALL_DISCREPANCIES, assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj
from kerjepa_core.engine import blocks, cuda, pairs
from kerjepa_core.engine.cuda import fused_projections, trace

fused_projections.libdevice = types.SimpleNamespace(
    fast_cosf=lambda x: tl.cos(x), fast_sinf=lambda x: tl.sin(x)
)
pairs.PairFormula.is_accurate_in_float32 = lambda self, z: False  # as on a GPU


def assert_fused_matches_eager(loss, z, traced=True):
    cuda.can_fuse = lambda z: False
    expected = value_and_grad(loss, z)
    cuda.can_fuse = lambda z: True
    assert_all_close(value_and_grad(loss, z), expected, rtol=1e-4)
    formulas = getattr(loss, "discrepancy", loss)._cache.values()
    kernels = [kernel for x in formulas for kernel in getattr(x, "fused_cache", {}).values()]
    assert all(bool(kernel) == traced for kernel in kernels)


z = sample_normal(2, 3, 5)
z[0, 0] = 0
for index, name in enumerate(ALL_DISCREPANCIES):
    if "finite" not in name and not (name.startswith("mmd") and "imq" in name):
        assert_fused_matches_eager(ALL_DISCREPANCIES[name](estimator="uv"[index % 2]), z)
for name in ["lejepa", "mmd-finite-laplace", "ksd-finite", "ksd-finite-laplace"]:
    assert_fused_matches_eager(kj.regularizer(name, slices=2), sample_normal(2, 70, 5))
for discrepancy_class in kj.SlicedMMD, kj.SlicedKSD:
    assert_fused_matches_eager(
        discrepancy_class(prior=kj.StudentTPrior(), slices=2, frequencies=3, estimator="u"), z
    )
    assert_fused_matches_eager(discrepancy_class(slices=2, knots=5, estimator="u"), z)
assert_fused_matches_eager(kj.regularizer("ksd-analytic"), sample_normal(1, 3, 128))
assert_fused_matches_eager(kj.KSD(kernel=kj.CustomKernel(lambda u: (1 + u / 8) ** -2, factor=2)), z)

# Several tiles, which start off the diagonal.
blocks.get_tile_shape = lambda z, area: (1, 3, 3)
assert_fused_matches_eager(kj.KSD(kernel=kj.IMQKernel(), estimator="u"), sample_normal(2, 5, 3))


class UntraceableKernel(kj.Kernel):
    def profile(self, u, order):
        phi = (-self.bandwidth * u).expm1() + 1
        return [phi * (-self.bandwidth) ** j for j in range(order + 1)]


assert_fused_matches_eager(kj.KSD(kernel=UntraceableKernel()), z, traced=False)
assert_fused_matches_eager(kj.KSD(kernel=kj.MaternKernel()), z)
assert_fused_matches_eager(kj.SlicedMMD(kernel=kj.EnergyKernel()), z)


@triton.jit
def apply_formula(x, constants, formula: tl.constexpr):
    i = tl.arange(0, 8)
    y, _ = formula(constants, tl.load(x + i))
    tl.store(x + i, y)


def update_with_discarded_result(x):
    y = x * 2.0
    y.add_(1.0)
    return y


def update_through_an_alias(x):
    y = x * 2.0
    before, alias, view = y + 0, y, y.flatten()
    y += 1
    view.mul_(3.0)
    return alias + before


SUPPORTED_FORMULAS = [
    update_with_discarded_result,
    update_through_an_alias,
    torch.exp,
    lambda x: x.add(x * x, alpha=-2),
    lambda x: x**3 + x**-2.0 + 1 / x - 2,
    lambda x: (x * x) ** 0.3,
    lambda x: torch.where(x.sign() == 1, x, 0.5).sigmoid(),
]
UNSUPPORTED_FORMULAS = [
    torch.erf,
    lambda x: x.sum(),
    lambda x: x[:1],
    lambda x: x if x == 0 else -x,
    lambda x: (x == 0) + (x == 0),
    lambda x: x.div(2.0, rounding_mode="floor"),
    lambda x: torch.mul(x, 2.0, out=x),
    lambda x: torch.ones(()).add_(x),
    lambda x: x * torch.arange(8.0),
    lambda x: 2.0**x,
]
for formula in SUPPORTED_FORMULAS:
    x = sample_normal(8)
    expected = formula(x.clone())
    traced, constants = trace.translate_to_triton(
        lambda x, formula=formula: (formula(x), 0.0), 1, x
    )
    apply_formula[(1,)](x, constants, traced)
    torch.testing.assert_close(x, expected, rtol=1e-5, atol=1e-6)
for formula in UNSUPPORTED_FORMULAS:
    with pytest.raises(trace.UntraceableError):
        trace.translate_to_triton(lambda x, formula=formula: (formula(x),), 1, x)
