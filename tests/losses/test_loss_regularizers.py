"""The regularizers of Table 1, their weights, and the alignment term."""

import itertools
import json

import pytest
import torch
from loss_cases import ALL_DISCREPANCIES, OTHER_DISCREPANCIES, sample_normal

import kerjepa_core as kj


def test_regularizers_match_table_1():
    def describe(name):
        settings = json.loads(json.dumps(kj.regularizer(name).settings(128)))
        return (
            name,
            settings["discrepancy"],
            settings["kernel"][:3],
            settings["prior"][:-5],
            settings.get("slices"),
            settings.get("knots"),
        )

    assert list(map(describe, kj.REGULARIZERS)) == [
        ("lejepa", "SlicedMMD", "Gau", "Gaussian", 1024, 21),
        ("mmd", "MMD", "Gau", "Gaussian", None, None),
        ("mmd-analytic", "SlicedMMD", "Gau", "Gaussian", None, None),
        ("mmd-finite-laplace", "SlicedMMD", "Gau", "LaplaceMixture", 1024, 21),
        ("ksd", "KSD", "Gau", "Gaussian", None, None),
        ("ksd-laplace", "KSD", "Gau", "Laplace", None, None),
        ("ksd-imq", "KSD", "IMQ", "Gaussian", None, None),
        ("ksd-imq-laplace", "KSD", "IMQ", "Laplace", None, None),
        ("ksd-analytic", "SlicedKSD", "Gau", "Gaussian", None, None),
        ("ksd-finite", "SlicedKSD", "Gau", "Gaussian", 1024, 21),
        ("ksd-finite-laplace", "SlicedKSD", "Gau", "LaplaceMixture", 1024, 21),
    ]


@pytest.mark.parametrize("d", [16, 128])
def test_scales_multiply_the_tuned_values_independently(d):
    tuned = kj.regularizer("ksd-imq").settings(d)
    loss = kj.regularizer("ksd-imq", gamma_scale=2, weight_scale=3)
    gamma, weight = 2 * tuned["gamma"], 3 * tuned["weight"]
    assert loss.settings(d) == pytest.approx(tuned | {"gamma": gamma, "weight": weight})
    z = sample_normal(8, d)
    torch.testing.assert_close(loss(z), weight * kj.KSD(kernel=kj.IMQKernel(gamma))(z))


@pytest.mark.parametrize("name", kj.REGULARIZERS)
@pytest.mark.parametrize("d", [1, 2, 16, 128, 1024])
@pytest.mark.slow
def test_prior_has_lower_objective_than_collapse_at_any_d(name, d):
    """If views share half their variance, some scale of the prior has a lower objective."""
    torch.manual_seed(0)
    loss = kj.regularizer(name, slices=64 if name == "lejepa" or "finite" in name else None)
    z = loss.discrepancy.prior.sample(256, d)
    best = min(0.5 * scale**2 + loss(scale * z) for scale in (0.1, 0.2, 0.4, 0.7))
    assert best < 0.9 * loss(0 * z)


@pytest.mark.parametrize("name", sorted({*kj.REGULARIZERS} - {"ksd-laplace", "ksd-imq-laplace"}))
def test_suggested_weight_is_close_to_tuned_weight(name):
    loss, state = kj.regularizer(name), torch.get_rng_state()
    assert kj.suggest_weight(loss.discrepancy, 128) == pytest.approx(loss.weight, rel=0.1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["ksd", "ksd-laplace", "ksd-imq", "ksd-imq-laplace"])
def test_collapse_loss_is_constant_above_tuned_dimension(name):
    loss = kj.regularizer(name)
    torch.testing.assert_close(loss(torch.zeros(4, 4096)), loss(torch.zeros(4, 128)))


def test_suggested_weight_scales_with_prior_variance():
    unit, wide = (
        kj.suggest_weight(kj.KSD(prior=kj.GaussianPrior(settings)), 8) for settings in (1.0, 3.0)
    )
    assert wide == pytest.approx(81 * unit, rel=1e-3)  # alignment times 9, KSD divided by 9


@pytest.mark.parametrize("name", OTHER_DISCREPANCIES)
def test_regularizer_suggests_weight_for_any_discrepancy(name):
    discrepancy, z = ALL_DISCREPANCIES[name](), sample_normal(5, 3)
    loss, before = kj.Regularizer(discrepancy), repr(discrepancy)
    torch.manual_seed(0)
    actual = loss(z)
    torch.manual_seed(0)
    torch.testing.assert_close(actual, loss.settings(3)["weight"] * discrepancy(z))
    assert actual > 0 and repr(discrepancy) == before


def test_alignment_is_a_multiple_of_the_mean_over_positive_pairs():
    z = sample_normal(4, 6, 5)
    pairs = [(a - b).square().sum(-1).mean() for a, b in itertools.permutations(z, 2)]
    torch.testing.assert_close(kj.alignment(z) * 2 * 5 * 4 / 3, torch.stack(pairs).mean())
    assert kj.alignment(z.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize(
    "name, gamma, weight",
    [
        ("lejepa", 1 / 2, 13.2),
        ("mmd", 1 / 128, 4.8),
        ("mmd-analytic", 1 / 2, 13.1),
        ("mmd-finite-laplace", 1 / 2, 22),
        ("ksd", 2 / 128, 0.1),
        ("ksd-laplace", 16 / 128, 0.015),
        ("ksd-imq", 8 / 128, 0.084),
        ("ksd-imq-laplace", 64 / 128, 0.0126),
        ("ksd-analytic", 1 / 2, 3.2),
        ("ksd-finite", 1 / 2, 3.2),
        ("ksd-finite-laplace", 1 / 2, 3.5),
    ],
)
def test_released_settings_at_d_128_are_unchanged(name, gamma, weight):
    settings = kj.regularizer(name).settings(128)
    assert (settings["gamma"], settings["weight"]) == pytest.approx((gamma, weight))
