import numpy as np
import pytest
import torch

from kerjepa_core.checks import CheckFailed, agree, holds, matches_mean

SAMPLES = np.random.default_rng(0).standard_normal((10_000, 2))  # standard errors near 0.01


def test_true_claims_print_one_line_each(capsys):
    agree("third", torch.tensor(1 / 3, dtype=torch.float64, requires_grad=True), 1 / 3 + 1e-12)
    agree("zero", -1e-16, 0, atol=1e-9)
    matches_mean("centred", [0.0, 0.02], SAMPLES)
    holds("positive", [torch.tensor(True), np.True_])
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == ["ok  third: 0.333333 (to 1e-09 relative)", "ok  zero: 0 (to ±1e-09)"]
    assert lines[2].startswith("ok  centred: 2 values")
    assert lines[3] == "ok  positive"


def test_matches_mean_allows_rounding_error_for_constant_samples(capsys):
    matches_mean("constant", [0.1 + 0.2, 0], [[0.3, 0], [0.3, 0]])
    assert capsys.readouterr().out.startswith("ok  constant")


@pytest.mark.parametrize(
    "check, arguments",
    [
        (agree, (1 + 1e-8, 1)),
        (agree, ([1, 1], [1, 2])),
        (agree, ([1, 1], 1)),
        (agree, (np.nan, np.nan)),
        (agree, (np.inf, np.inf)),
        (agree, ([], [])),
        (matches_mean, ([0, 0.08], SAMPLES)),
        (matches_mean, (np.nan, SAMPLES)),
        (matches_mean, (0, [0.1, np.inf])),
        (matches_mean, (1 + 1e-9, [1, 1])),
        (holds, ([True, False],)),
        (holds, ([],)),
    ],
)
def test_a_false_or_empty_check_raises_with_its_claim(check, arguments, capsys):
    with pytest.raises(CheckFailed, match=r"^the claim\n"):
        check("the claim", *arguments)
    assert capsys.readouterr().out == ""
