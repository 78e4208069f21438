import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_iris

from kerjepa_core import normality
from kerjepa_core.engine import blocks

REFERENCE = json.loads((Path(__file__).parents[1] / "reference_values.json").read_text())
SETOSA = load_iris().data[:50]
NAMES = [name for name in normality.__all__ if name.islower() and name != "goodness_of_fit"]
parametrize_tests = pytest.mark.parametrize(
    "test", [getattr(normality, n) for n in NAMES], ids=NAMES
)


def sample_skewed(n, d, seed=0):
    return np.random.default_rng(seed).gamma(3, size=(n, d))


@pytest.mark.parametrize("case", REFERENCE["normality"], ids=lambda case: case["function"])
def test_reference_values(case):
    test = getattr(normality, case["function"].removesuffix("_statistic"))
    result = test(REFERENCE["inputs"][case["input"]], **case["args"])
    assert result.statistic == pytest.approx(case["value"], rel=1e-10)


@pytest.mark.parametrize(
    "d, hz, skewness, kurtosis, tolerance",
    [(4, 0.9488453, 25.6643445196298, 1.29499223711605, 1e-9), (2, 0.2856007, 0.76, 0.093, 5e-4)],
)
def test_iris_values_published_for_the_r_package_mvn(d, hz, skewness, kurtosis, tolerance):
    x, limit = SETOSA[:, :d], d * (d + 2)
    assert normality.henze_zirkler(x).statistic == pytest.approx(hz, abs=5e-8)
    b1, b2 = normality.mardia_skewness(x).statistic, normality.mardia_kurtosis(x).statistic
    assert 50 * b1 / 6 == pytest.approx(skewness, abs=tolerance)
    assert (b2 - limit) / math.sqrt(8 * limit / 50) == pytest.approx(kurtosis, abs=tolerance)


@parametrize_tests
@settings(max_examples=8, deadline=None, derandomize=True)
@given(seed=st.integers(0, 999), d=st.integers(1, 5), extra=st.integers(3, 30))
def test_statistic_is_invariant_to_affine_maps_and_permutations(test, seed, d, extra):
    rng = np.random.default_rng(seed)
    x = sample_skewed(d + extra, d, seed)
    mapped = (rng.permutation(x) @ rng.normal(size=(d, d)) + 100) * 10.0 ** rng.integers(-9, 9, d)
    assert test(mapped).statistic == pytest.approx(test(x).statistic, rel=1e-7, abs=1e-10)


@parametrize_tests
def test_gradient_matches_finite_differences(test):
    x = torch.tensor(sample_skewed(7, 2), requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: test(x).tensor, x, fast_mode=True)


@parametrize_tests
def test_block_size_changes_neither_value_nor_gradient(test, monkeypatch):
    def compute_value_and_gradient():
        x = torch.tensor(sample_skewed(70, 9), requires_grad=True)
        value = test(x).tensor
        return value, *torch.autograd.grad(value, x)

    expected = compute_value_and_gradient()
    monkeypatch.setattr(blocks, "TERMS", 1)
    torch.testing.assert_close(compute_value_and_gradient(), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "cf_mgf"])
def test_the_backward_pass_keeps_memory_linear_in_n(name):
    n, d, saved = 1500, 40, []
    x = torch.tensor(sample_skewed(n, d), requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        getattr(normality, name)(x)
    assert 0 < sum(t.numel() for t in saved) < 15 * n * d < n * n / 2


@parametrize_tests
@pytest.mark.parametrize("outlier, dtype", [(1e8, np.float32), (1e12, np.float64)])
def test_an_outlier_is_rejected_and_gives_no_nan(test, outlier, dtype):
    x = np.random.default_rng(0).normal(size=(40, 2)).astype(dtype)
    x[3] = outlier
    statistic, pvalue = test(x, draws=99)
    assert math.isfinite(statistic)
    assert pvalue <= 0.02


@pytest.mark.parametrize(
    "name, n, parameter", [("mgf", 900, 1.1), ("henze_visagie", 300, 0.3), ("cf_mgf", 30, 0.03)]
)
def test_a_statistic_beyond_float64_is_infinite_and_still_rejects(name, n, parameter):
    x = np.random.default_rng(0).normal(size=(n, 2))
    x[0, 0] = 1e200
    assert tuple(getattr(normality, name)(x, parameter, draws=19)) == (math.inf, 0.05)


def test_every_container_gives_the_same_statistic():
    x = np.random.default_rng(0).integers(0, 100, size=(30, 3))
    read_only = x.astype(float)
    read_only.flags.writeable = False
    frame = pd.DataFrame(x, columns=list("abc"))
    containers = [
        x.tolist(),
        x[::-1],
        np.asfortranarray(x, dtype=">f4"),
        x.astype(np.float16),
        read_only,
        torch.tensor(x),
        torch.tensor(x).bfloat16(),
        frame,
        frame.astype({"a": "Int64", "b": "Float32"}),
    ]
    expected = normality.henze_zirkler(x).statistic
    assert [normality.henze_zirkler(f).statistic for f in containers] == pytest.approx(
        [expected] * 9
    )


def sample_with_entry(value):
    x = sample_skewed(20, 3)
    x[4, 1] = value
    return x


@parametrize_tests
@pytest.mark.parametrize(
    "x, cause",
    [
        (sample_skewed(5, 5), "n > d"),
        (sample_with_entry(np.nan), "NaN.* row 4, column 1"),
        (np.c_[sample_skewed(20, 2), sample_skewed(20, 2) @ [0.3, 7] + 1], "singular.* column 2"),
    ],
)
def test_invalid_sample_raises_with_its_cause(test, x, cause):
    with pytest.raises(ValueError, match=cause):
        test(x)


@pytest.mark.parametrize(
    "x, cause",
    [
        (sample_with_entry(np.inf), "infinite"),
        (np.ma.masked_equal(sample_with_entry(-999), -999), "missing value"),
        (pd.DataFrame(sample_with_entry(np.nan)).astype("Float64"), "missing value"),
        (pd.DataFrame(SETOSA).assign(species="setosa"), "'species'.* not numeric"),
        (np.c_[np.full(20, 0.1), sample_skewed(20, 2)], "singular.* column 0"),
        (
            torch.layer_norm(torch.tensor(sample_skewed(500, 64)).float(), [64]),
            "singular.* column 63",
        ),
        (sample_skewed(20, 2) * 1j, "real numbers"),
        (np.arange(9.0), r"x\[:, None\]"),
        (np.ones((2, 9, 3)), "one view"),
    ],
)
def test_invalid_values_and_shapes_raise_with_their_cause(x, cause):
    with pytest.raises(ValueError, match=cause):
        normality.bhep(x)


@pytest.mark.parametrize("name, value", [("bhep", 0), ("mgf", 1), ("henze_visagie", math.nan)])
def test_parameter_with_a_divergent_integral_is_rejected(name, value):
    with pytest.raises(ValueError, match="finite and above"):
        getattr(normality, name)(SETOSA, value)


def test_cf_mgf_rejects_more_than_200_samples():
    with pytest.raises(ValueError, match=r"200 rows.*cf_mgf_simplified"):
        normality.cf_mgf(sample_skewed(201, 2))
