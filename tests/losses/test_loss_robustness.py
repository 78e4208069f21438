"""Edge-case input, dtypes, torch.compile, memory, the Triton kernels and error messages."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from loss_cases import (
    ALL_DISCREPANCIES,
    KERNELS,
    PRIORS,
    assert_all_close,
    sample_normal,
    value_and_grad,
)
from torch.utils._python_dispatch import TorchDispatchMode

import kerjepa_core as kj

for_each_discrepancy = pytest.mark.parametrize("name", ALL_DISCREPANCIES)
for_each_regularizer = pytest.mark.parametrize("name", kj.REGULARIZERS)


def build_edge_cases(d):
    z = sample_normal(12, d)
    zero, duplicates, clusters, near_zero = z.clone(), z.clone(), z.clone(), z.clone()
    zero[:2], duplicates[1], near_zero[0] = 0, duplicates[0], 1e-6 * z[0]
    clusters[:6] += 1e3
    return {
        "plain": z,
        "zero samples": zero,
        "a near-zero sample": near_zero,
        "duplicate samples": duplicates,
        "collapsed": z[:1].expand(12, d),
        "collapsed at 0": torch.zeros(12, d),
        "tiny": z * 1e-4,
        "huge, with duplicates": duplicates * 1e4,
        "offset": z + 1e3,
        "two far clusters": clusters,
    }


@for_each_discrepancy
@pytest.mark.slow
def test_float32_matches_float64_on_edge_cases(name):
    loss = ALL_DISCREPANCIES[name]()
    for d in (3,) if "sphere" in name else (1, 3):
        for z in build_edge_cases(d).values():
            assert_all_close(value_and_grad(loss, z), value_and_grad(loss, z.double()), 1e-3, 1e-7)


@for_each_regularizer
@pytest.mark.slow
def test_regularizers_match_float64_at_d_128(name):
    loss = kj.regularizer(name, slices=64 if name == "lejepa" or "finite" in name else None)
    for z in [sample_normal(2, 300, 128), *build_edge_cases(128).values()]:
        assert_all_close(value_and_grad(loss, z), value_and_grad(loss, z.double()), 1e-3, 1e-8)


@pytest.mark.parametrize("sigma", [1e-4, 1e4])
@pytest.mark.parametrize("discrepancy_class", [kj.MMD, kj.KSD, kj.SlicedMMD, kj.SlicedKSD])
def test_default_bandwidth_scales_with_sigma(discrepancy_class, sigma):
    z, unit = sample_normal(20, 128), sigma**-2 if discrepancy_class.stein else 1
    value, grad = value_and_grad(discrepancy_class(), z)
    scaled = value_and_grad(discrepancy_class(prior=kj.GaussianPrior(sigma)), sigma * z)
    assert_all_close(scaled, (unit * value, unit / sigma * grad), rtol=1e-4)


@pytest.mark.parametrize("prior", ["gaussian", "radial", "student"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_ksd_matches_its_definition_on_edge_cases(kernel, prior):
    """The definition takes differences, so it has no Gram matrix to cancel."""
    phi, score = KERNELS[kernel], PRIORS[prior].score

    def definition(z):
        x, y = z[:, None].expand(-1, len(z), -1), z.expand(len(z), -1, -1)
        k = phi((x - y).square().sum(-1))
        k_x, k_y = torch.autograd.grad(k.sum(), (x, y), create_graph=True)
        trace = sum(
            torch.autograd.grad(k_x[..., c].sum(), y, create_graph=True)[0][..., c]
            for c in range(3)
        )
        return (
            (score(x) * (score(y) * k[..., None] + k_y) + score(y) * k_x).sum(-1) + trace
        ).mean()

    loss = kj.KSD(kernel=phi, prior=PRIORS[prior])
    for z in build_edge_cases(3).values():
        assert_all_close(
            value_and_grad(loss, z), value_and_grad(definition, z.double()), 1e-3, 1e-7
        )


@pytest.mark.parametrize("name", ["mmd-analytic", "ksd-analytic", "ksd-imq"])
@pytest.mark.parametrize("scale", [4, 100, 1e4])
def test_gradient_of_wide_batch_is_radial(name, scale):
    z = scale * sample_normal(256, 128)
    grad = value_and_grad(kj.regularizer(name), z)[1]
    assert torch.cosine_similarity(grad.flatten(), z.flatten(), dim=0, eps=0) > 0.6


@for_each_discrepancy
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf])
def test_non_finite_input_propagates_nan(name, non_finite):
    z = sample_normal(2, 5, 3)
    z[1, 2, 0] = non_finite
    for estimator in "uv":
        loss = ALL_DISCREPANCIES[name](estimator=estimator)
        assert loss.values(z).isnan().tolist() == [False, True]
        assert value_and_grad(loss, z)[1][1, 2].isnan().any()


@for_each_discrepancy
def test_dtypes_autocast_and_strides(name):
    loss, z = ALL_DISCREPANCIES[name](), sample_normal(3, 6, 2).bfloat16().float().permute(2, 1, 0)
    value, grad = value_and_grad(loss, z.contiguous())
    assert_all_close(value_and_grad(loss, z), (value, grad), rtol=1e-6)
    for dtype in torch.float16, torch.bfloat16, torch.float32:
        with torch.autocast("cpu", torch.bfloat16):
            actual, actual_grad = value_and_grad(loss, z.to(dtype))
        assert (actual.dtype, actual_grad.dtype) == (torch.float32, dtype)
        assert_all_close([actual], [value], rtol=1e-5)
        assert_all_close([actual_grad], [grad], rtol=1e-2)


@pytest.mark.parametrize("name", ["ksd-imq", "lejepa"])
def test_result_is_independent_of_matmul_precision(name):
    z = sample_normal(128, 128)
    expected = value_and_grad(kj.regularizer(name), z)
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert_all_close(value_and_grad(kj.regularizer(name), z), expected, rtol=5e-5)
    finally:
        matmul.fp32_precision = before


def test_leading_axes_are_averaged():
    loss, z = kj.KSD(), sample_normal(2, 3, 5, 4)
    each = torch.stack([loss(batch) for batch in z.flatten(0, 1)])
    torch.testing.assert_close(loss.values(z), each.view(2, 3))
    torch.testing.assert_close(loss(z), each.mean())


@pytest.mark.slow
def test_torch_compile_fullgraph_matches_eager():
    names = ["ksd-custom", "mmd-sphere", "ksd-spectral", "mmd-finite-imq-student"]
    losses = [*map(kj.regularizer, kj.REGULARIZERS), *(ALL_DISCREPANCIES[name]() for name in names)]

    def total(z):
        with torch.autocast("cpu", torch.bfloat16):
            return kj.alignment(z) + sum(loss(z) for loss in [*losses, losses[0]])

    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    for seed, n in enumerate([6, 6, 9]):
        z = sample_normal(2, n, 3)
        assert_all_close(
            value_and_grad(compiled, z, seed), value_and_grad(total, z, seed), rtol=1e-5
        )


def test_second_derivative_of_finite_slices_raises():
    z = sample_normal(5, 3).requires_grad_()
    (grad,) = torch.autograd.grad(
        kj.SlicedMMD(slices=4)(z) + z.square().sum(), z, create_graph=True
    )
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.square().sum().backward()


@for_each_regularizer
def test_copies_pickles_and_inference_mode(name):
    loss, z = kj.regularizer(name), sample_normal(6, 3)
    with torch.inference_mode():
        torch.manual_seed(0)
        value = loss(z)
    assert not loss.state_dict()
    for other in loss, copy.deepcopy(loss).half(), pickle.loads(pickle.dumps(loss)):
        assert value_and_grad(other, z)[0] == value


def test_a_changed_setting_takes_effect():
    loss, z = kj.MMD(), sample_normal(6, 3)
    loss(z)
    loss.kernel = kj.IMQKernel(2.0)
    assert loss(z) == kj.MMD(kernel=kj.IMQKernel(2.0))(z)


@pytest.mark.parametrize(
    "discrepancy_class, options", [(kj.SlicedKSD, {"slices": 4}), (kj.SpectralMMD, {})]
)
def test_generator_is_the_only_source_of_randomness(discrepancy_class, options):
    z, state = sample_normal(6, 3), torch.get_rng_state()
    a, b = (
        discrepancy_class(
            kernel=kj.IMQKernel(), generator=torch.Generator().manual_seed(5), **options
        )
        for _ in "ab"
    )
    first = a(z)
    assert first == b(z) and first != a(z)
    assert torch.equal(state, torch.get_rng_state())


class LargestTensorTracker(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.parametrize(
    "loss",
    [kj.MMD(), ALL_DISCREPANCIES["ksd-custom"](), kj.regularizer("ksd-finite"), kj.SpectralKSD()],
    ids=["pairs", "custom", "slices", "spectral"],
)
@pytest.mark.slow
def test_no_tensor_grows_with_pairs_or_slices(loss, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    n = 3000
    with LargestTensorTracker() as tracker:
        value_and_grad(loss, sample_normal(n, 4))
    assert tracker.size < 2**21 < n * 1024


def run_python(*arguments, **environment):
    subprocess.run([sys.executable, *arguments], check=True, env=os.environ | environment)


@pytest.mark.slow
def test_triton_kernels_match_eager_in_interpreter():
    triton = pytest.importorskip("triton")
    if triton.__version__.startswith("3.6") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("Triton 3.6's interpreter needs NumPy below 2.4.")
    run_python(Path(__file__).with_name("fused_on_cpu.py"), TRITON_INTERPRET="1")


@pytest.mark.slow
def test_triton_kernels_compile(tmp_path):
    pytest.importorskip("triton")
    run_python(Path(__file__).with_name("compiled_for_cuda.py"), TRITON_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("loss", [kj.MMD(), kj.regularizer("lejepa"), kj.SphereKSD()])
@pytest.mark.parametrize(
    "z, message",
    [
        (torch.ones(1, 4), "n >= 2"),
        (torch.ones(3, 0, 4), "n >= 2"),
        (torch.ones(4), r"\(\.\.\., n, d\), got \(4,\)"),
        (torch.ones(0, 4, 4), "shape"),
        (torch.ones(4, 4, dtype=torch.int64), "floating-point.*int64"),
        (torch.ones(4, 4, dtype=torch.complex64), "floating-point"),
    ],
)
def test_invalid_embeddings_raise(loss, z, message):
    with pytest.raises(ValueError, match=message):
        loss(z)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: kj.GaussianKernel(0), "gamma must be a finite positive"),
        (lambda: kj.IMQKernel(torch.nan), "gamma"),
        (lambda: kj.IMQKernel(1.0, -1), "beta"),
        (lambda: kj.LaplacePrior(-1.0), "sigma"),
        (lambda: kj.StudentTPrior(nu=2), "give a sigma"),
        (lambda: kj.SphereMMD(0), "kappa"),
        (lambda: kj.MMD(estimator="biased"), "'u' or 'v'"),
        (lambda: kj.KSD(prior=kj.LaplaceMixturePrior(1.0)), "SlicedKSD.*LaplacePrior"),
        (lambda: kj.SlicedKSD(prior=kj.LaplacePrior(1.0), slices=8), "KSD.*LaplaceMixturePrior"),
        (lambda: kj.SlicedKSD(prior=kj.LaplaceMixturePrior(1.0)), "slices=1024"),
        (lambda: kj.SlicedKSD(prior=kj.StudentTPrior(), kernel=kj.IMQKernel()), "slices=1024"),
        (lambda: kj.SlicedKSD(slices=8, jump_width=0.5), "no jump"),
        (lambda: kj.SlicedMMD(kernel=kj.IMQKernel(), slices=8, knots=21), "Omit knots"),
        (lambda: kj.SlicedMMD(knots=21), "slices=1024"),
        (lambda: kj.SlicedMMD(slices=0), "slices must be an integer"),
        (lambda: kj.SlicedMMD(directions=torch.zeros(2, 3)), "non-zero"),
        (lambda: kj.SlicedMMD(directions=torch.ones(2, 3))(torch.eye(4)), "d = 3.*d = 4"),
        (lambda: kj.MMD(prior=kj.CustomPrior(score=torch.neg)), "use KSD"),
        (lambda: kj.CustomPrior(), "exactly one"),
        (lambda: kj.KSD(prior=kj.CustomPrior(score=torch.sum))(torch.eye(4)), "must map shape"),
        (lambda: kj.alignment(torch.eye(4)), "views, n, d"),
        (lambda: kj.regularizer("ksd_imq"), "Did you mean 'ksd-imq'"),
        (lambda: kj.regularizer("mmd", slices=16), "require a finite-sliced regularizer"),
        (lambda: kj.regularizer("mmd", weight_scale=-1), "weight_scale"),
        (lambda: kj.weight_from_lambda(1.0, batch_size=8), "lambda must"),
        (lambda: kj.suggest_weight(kj.MMD(kernel=kj.GaussianKernel(9.0)), 128), "Omit gamma"),
    ],
)
def test_invalid_options_raise_with_an_alternative(build, message):
    with pytest.raises(ValueError, match=message):
        build()
