"""The engine's private torch calls, its CPU backends and its reused buffers."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loss_cases import assert_all_close, sample_normal, value_and_grad
from scipy import stats

import kerjepa_core as kj
from kerjepa_core.engine import arithmetic, fourier_features, private_torch


def test_gamma_sampler_has_gamma_distribution_and_uses_generator():
    state, like = torch.get_rng_state(), torch.empty(5000, dtype=torch.float64)
    a, b = (
        private_torch.sample_gamma_like(like, 0.7, torch.Generator().manual_seed(1)) for _ in "ab"
    )
    assert torch.equal(a, b) and torch.equal(state, torch.get_rng_state())
    assert stats.kstest(a, stats.gamma(0.7).cdf).pvalue > 1e-3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_matmul_matches_torch_matmul():
    a, b = sample_normal(40, 33), sample_normal(33, 50, seed=1)
    for x, y in (a, b), (b.T, a.T):
        torch.testing.assert_close(private_torch.onednn_matmul(x, y), x @ y)


@pytest.mark.parametrize("avx512, thread_count", [(True, 1), (False, 1), (False, 8)])
def test_write_cos_sin_matches_torch_on_each_backend(avx512, thread_count, monkeypatch):
    monkeypatch.setattr(arithmetic, "_HAS_AVX512", avx512)
    monkeypatch.setattr(arithmetic, "get_thread_count", lambda: thread_count)
    t, cos_sin = 10 * sample_normal(1000), torch.empty(2, 1000)
    arithmetic.write_cos_sin(2.0, t, *cos_sin)
    torch.testing.assert_close(
        cos_sin, torch.stack([(2 * t).cos(), (2 * t).sin()]), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("thread_count", [1, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("n, first_omega", [(2, 0.0), (37, 0.0), (37, 0.3), (70_000, 0.0)])
def test_fourier_features_match_einsum_on_each_backend(
    n, first_omega, dtype, thread_count, monkeypatch
):
    monkeypatch.setattr(fourier_features, "get_thread_count", lambda: thread_count)
    omega = torch.tensor([[first_omega], [0.7], [2.0]], dtype=dtype)
    (t, s), amplitudes = (
        sample_normal(2, 5, n, dtype=dtype),
        sample_normal(4, 3, 5, seed=1, dtype=dtype),
    )
    features = fourier_features.FourierFeatures(
        *fourier_features.allocate_feature_buffer(omega, 6, n), projection_count=5
    )
    phases = omega[..., None].double() * t
    cos_sin = torch.stack([phases.cos(), phases.sin()])
    means = torch.cat([cos_sin, cos_sin * s]).mean(-1)
    sums = torch.einsum("rpkl,pkln->rln", amplitudes.double().view(2, 2, 3, 5), cos_sin)
    torch.testing.assert_close(torch.stack(features.compute_means(omega, t, s)), means.to(dtype))
    torch.testing.assert_close(
        torch.stack(features.compute_weighted_sum(amplitudes)), sums.to(dtype)
    )


@pytest.mark.parametrize("name", ["lejepa", "ksd-finite", "ksd-imq"])
def test_result_is_independent_of_previous_calls(name):
    def build():
        return kj.regularizer(name, slices=None if name == "ksd-imq" else 8)

    loss = build()
    with torch.inference_mode():
        loss(torch.full((2, 9, 3), torch.nan))
    inputs = [
        sample_normal(2, 9, 3),
        sample_normal(2, 9, 3, seed=1),
        sample_normal(1, 5, 3),
        sample_normal(1, 5, 3).double(),
    ]
    results = [value_and_grad(loss, z) for z in inputs]
    for z, result in zip(inputs, results, strict=True):
        assert_all_close(result, value_and_grad(build(), z), rtol=0)


def test_concurrent_calls_match_sequential_calls():
    loss = kj.SlicedKSD(directions=sample_normal(64, 4), knots=21)
    inputs = [sample_normal(128, 4, seed=seed) for seed in range(16)]
    expected = [loss(z) for z in inputs]
    with ThreadPoolExecutor(4) as executor:
        assert_all_close(list(executor.map(loss, inputs)), expected, rtol=1e-5)


IMPORT_SCRIPT = """
import torch, kerjepa_core as kj

with torch.profiler.profile(profile_memory=True) as profile:
    for name in "regularizer", "LeJEPALoss", "hyp1f1", "alignment":
        getattr(kj, name)
assert max([0, *(event.cpu_memory_usage for event in profile.events())]) < 1024
"""
DEPENDENCY_SCRIPT = """
import sys, torch, kerjepa_core as kj

kj.regularizer("lejepa")(torch.eye(4))
assert not {"timm", "matplotlib", "seaborn", "torch._dynamo"} & set(sys.modules)
"""


@pytest.mark.slow
def test_importing_losses_allocates_no_large_tensor():
    subprocess.run([sys.executable, "-c", IMPORT_SCRIPT], check=True)


@pytest.mark.slow
def test_losses_import_neither_timm_nor_plotting():
    subprocess.run([sys.executable, "-c", DEPENDENCY_SCRIPT], check=True)
