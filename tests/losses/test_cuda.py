"""The CUDA path: Triton kernels, graph replay, and capture inside a caller's graph."""

import copy

import pytest
import torch
from loss_cases import ALL_DISCREPANCIES, assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj

pytestmark = pytest.mark.gpu


def build_deterministic_regularizer(name):
    """Build a regularizer with fixed directions, so that two devices can be compared."""
    loss = kj.regularizer(name)
    if getattr(loss.discrepancy, "slices", None):
        loss.discrepancy.directions = sample_normal(1024, 128)
    return loss


@pytest.mark.parametrize("name", kj.REGULARIZERS)
def test_regularizers_match_cpu_float64(name):
    loss, z = build_deterministic_regularizer(name), sample_normal(2, 150, 128)
    degenerate = z.clone()
    degenerate[0, 0], degenerate[1, 1] = 0, degenerate[1, 2]
    for x, rtol in [
        (degenerate, 1e-3),
        (z * 1e-4, 1e-2),
        (degenerate * 1e4, 0.05),
        (z + 1e3, 0.05),
    ]:
        if name == "ksd-finite-laplace":
            rtol = 0.05  # rounding flips the sign of a projection near 0
        expected = value_and_grad(loss, x.double())
        assert_all_close(value_and_grad(loss, x.cuda()), expected, rtol, atol=1e-9)


@pytest.mark.parametrize(
    "name, options",
    [
        *((name, {}) for name in kj.REGULARIZERS),
        ("ksd-imq", {"block_size": 100}),
        ("ksd", {"kernel": "matern"}),
        ("mmd-analytic", {"kernel": "energy"}),
    ],
)
def test_regularizers_can_be_captured_in_an_outer_cuda_graph(name, options):
    loss = kj.regularizer(name, **options)
    for d in 16, 128, 1024:
        z = sample_normal(4, 256, d).cuda().requires_grad_()

        def step(z=z):
            with torch.autocast("cuda", torch.bfloat16):
                value = kj.alignment(z) + loss(z)
            return value.detach(), torch.autograd.grad(value, z)[0]

        graph, capture_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(capture_stream):
            step()
            graph.capture_begin()
            outputs = step()
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(capture_stream)
        z.detach().mul_(0.7)
        for seed in 1, 2:
            torch.manual_seed(seed)
            graph.replay()
            torch.manual_seed(seed)
            assert_all_close(outputs, step(), rtol=1e-5)


@pytest.mark.parametrize("name", ["lejepa", "ksd-imq"])
def test_graph_replay_matches_eager_call(name):
    loss, inputs = (
        kj.regularizer(name),
        [sample_normal(2, 64, 128, seed=i).cuda() for i in range(6)],
    )
    results = [value_and_grad(loss, z, seed) for seed, z in enumerate(inputs)]
    assert len(loss._get_or_create_cached("graphs", None).graphs) == 1
    for seed, z in enumerate(inputs):
        assert_all_close(results[seed], value_and_grad(copy.deepcopy(loss), z, seed), rtol=1e-6)


@pytest.mark.parametrize("name", ["ksd-finite", "ksd-imq"])
def test_result_is_independent_of_tf32_and_propagates_nan(name):
    z = sample_normal(2, 256, 128).cuda()
    expected, before = (
        value_and_grad(build_deterministic_regularizer(name), z),
        torch.get_float32_matmul_precision(),
    )
    torch.set_float32_matmul_precision("high")
    try:
        assert_all_close(
            value_and_grad(build_deterministic_regularizer(name), z), expected, rtol=5e-5
        )
    finally:
        torch.set_float32_matmul_precision(before)
    z[1, 3, 5] = torch.nan
    assert build_deterministic_regularizer(name)(z).isnan()


@pytest.mark.parametrize("name", ["lejepa", "ksd-finite-laplace", "ksd-imq", "ksd-analytic"])
def test_large_batch_uses_under_1_gb_and_matches_unfused_path(name, monkeypatch):
    loss, z = kj.regularizer(name), sample_normal(32768, 128).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused = value_and_grad(loss, z)
    monkeypatch.setenv("KERJEPA_FUSE", "0")
    assert_all_close(fused, value_and_grad(loss, z), rtol=5e-3)
    assert torch.cuda.max_memory_allocated() - before < 1e9


IMQ_NAMES = ["mmd-finite-imq-student", "ksd-finite-imq-student", "ksd-analytic-imq-gaussian"]


@pytest.mark.parametrize(
    "name", [*IMQ_NAMES, "ksd-custom", "ksd-spectral", "mmd-spectral", "ksd-sphere"]
)
def test_other_estimators_match_the_cpu_and_replay(name):
    loss, z = ALL_DISCREPANCIES[name](estimator="u"), sample_normal(2, 70, 5)
    first = value_and_grad(loss, z.cuda())
    for _ in range(4):
        assert_all_close(value_and_grad(loss, z.cuda()), first, rtol=1e-6)
    loss.generator = torch.default_generator  # the same random numbers on both devices
    assert_all_close(value_and_grad(loss, z.cuda()), value_and_grad(loss, z.double()), rtol=1e-3)


@pytest.mark.parametrize(
    "discrepancy_class, options",
    [
        (kj.KSD, {"block_size": 16}),
        (kj.SlicedKSD, {"kernel": kj.MaternKernel()}),
        (kj.MMD, {"kernel": kj.EnergyKernel()}),
        (kj.MMD, {"kernel": kj.GaussianKernel("median")}),
    ],
)
def test_blocks_kernels_and_second_derivatives_match_the_cpu(discrepancy_class, options):
    loss, z = discrepancy_class(**options), sample_normal(2, 70, 5)
    loss.generator = torch.default_generator  # the same blocks on both devices

    def multiply_hessian(z):
        torch.manual_seed(0)
        return torch.autograd.functional.vhp(loss, z, z.cos())

    assert_all_close(value_and_grad(loss, z.cuda()), value_and_grad(loss, z.double()), rtol=1e-4)
    assert_all_close(multiply_hessian(z.cuda()), multiply_hessian(z.double()), rtol=1e-4)


def test_two_sample_mmd_matches_the_cpu_when_the_split_changes_between_replays():
    loss, z = kj.TwoSampleMMD(kernel=kj.EnergyKernel()), sample_normal(2, 70, 5)
    for n in range(10, 16):

        def split_loss(z, n=n):
            return loss(z[:, :n], z[:, n:] + 1)

        expected = value_and_grad(split_loss, z.double())
        assert_all_close(value_and_grad(split_loss, z.cuda()), expected, rtol=1e-4)


def test_parameter_gamma_moves_to_the_device_and_gets_a_gradient():
    loss = kj.KSD(kernel=kj.IMQKernel(torch.nn.Parameter(torch.tensor(0.3))), block_size=64)
    z = sample_normal(2, 64, 5)
    expected = torch.autograd.grad(loss(z), loss.gamma)
    assert_all_close(torch.autograd.grad(loss.cuda()(z.cuda()), loss.gamma), expected, rtol=1e-4)


def test_hypergeometric_functions_stay_on_the_device():
    x = -torch.logspace(-3, 8, 50)
    assert kj.hyp1f1(0.5, 64, x.cuda()).is_cuda
    torch.testing.assert_close(kj.hyp2f1(0.5, 0.5, 64, x.cuda()).cpu(), kj.hyp2f1(0.5, 0.5, 64, x))
