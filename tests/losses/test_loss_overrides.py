"""Regularizers with overridden components: their weights, labels and option assignment."""

import copy
import itertools
import json
import pickle

import pytest
import torch
from loss_cases import assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj
from kerjepa_core.losses.kernels import KERNELS
from kerjepa_core.losses.priors import PRIORS
from kerjepa_core.losses.regularizers import REGULARIZER_SPECS

Z = sample_normal(2, 12, 4)


@pytest.mark.parametrize("name", REGULARIZER_SPECS)
def test_restating_defaults_preserves_label_and_value(name):
    spec, default = REGULARIZER_SPECS[name], kj.regularizer(name)
    restated = kj.regularizer(name, kernel=spec.kernel, prior=spec.prior, estimator="v")
    assert restated.label == default.label == name
    assert (
        restated.settings(4) == default.settings(4) == json.loads(json.dumps(default.settings(4)))
    )
    assert value_and_grad(restated, Z)[0] == value_and_grad(default, Z)[0]
    assert kj.regularizer(name, gamma_scale=2, weight_scale=3).label == name


@pytest.mark.parametrize("name", ["mmd", "ksd", "mmd-analytic", "ksd-analytic", "ksd-finite"])
@pytest.mark.slow
def test_each_combination_uses_suggested_weight_or_raises(name):
    built_count = 0
    for kernel, prior in itertools.product(["gaussian", "imq"], PRIORS):
        options = {"slices": 8} if "finite" in name else {}
        try:
            loss = kj.regularizer(name, kernel=kernel, prior=prior, weight_scale=2, **options)
        except ValueError as error:
            assert "the regularizer 'ksd" in str(error)
            continue
        built_count += 1
        assert (type(loss.kernel), type(loss.prior)) == (KERNELS[kernel], PRIORS[prior])
        if (kernel, prior) != ("gaussian", "gaussian"):
            assert loss.label.startswith(f"{name}+")
            assert loss.weight_at(4) == 2 * kj.suggest_weight(loss.discrepancy, 4)
    assert built_count == {"ksd": 6, "ksd-analytic": 2, "ksd-finite": 6}.get(name, 8)


@pytest.mark.parametrize(
    "name, options, label",
    [
        ("mmd-analytic", {"kernel": "imq", "prior": "student-t"}, "mmd-analytic+imq+student-t"),
        ("ksd-imq-laplace", {"prior": "gaussian"}, "ksd-imq-laplace+gaussian-prior"),
        ("ksd-imq", {"prior": kj.StudentTPrior(nu=3)}, "ksd-imq+student-t(nu=3)"),
        ("ksd-imq", {"kernel": kj.IMQKernel(0.1)}, "ksd-imq+imq(gamma=0.1)"),
        ("ksd", {"kernel": kj.CustomKernel(lambda u: 1 / (1 + u))}, "ksd+CustomKernel"),
        ("lejepa", {"kernel": "imq"}, "lejepa+imq+random-frequencies"),
        ("lejepa", {"knots": 64}, "lejepa+64-knots"),
        ("lejepa", {"knots": 21, "slices": 16}, "lejepa"),
        ("mmd-sphere", {"estimator": "u"}, "mmd-sphere+u-statistic"),
    ],
)
def test_label_lists_overrides_and_survives_copying(name, options, label):
    loss = kj.regularizer(name, **options)
    assert (
        loss.label == copy.deepcopy(loss).label == pickle.loads(pickle.dumps(loss)).label == label
    )


def test_composed_loss_is_not_labelled_as_a_named_regularizer():
    assert kj.Regularizer(kj.MMD()).label == "MMD(gaussian-kernel,gaussian-prior,v-statistic)"
    loss = kj.regularizer("mmd")
    loss.discrepancy = kj.KSD()
    assert loss.label.startswith("KSD(") and loss.weight is None


@pytest.mark.parametrize("through_discrepancy", [False, True])
@pytest.mark.parametrize(
    "name, option, value",
    [
        ("lejepa", "slices", 16),
        ("ksd-finite", "estimator", "u"),
        ("ksd-finite", "knots", 9),
        ("mmd", "kernel", kj.IMQKernel()),
        ("ksd", "prior", kj.StudentTPrior()),
        ("ksd-imq", "prior", kj.CustomPrior(score=torch.neg)),
    ],
)
def test_assigning_an_option_equals_passing_it(name, option, value, through_discrepancy):
    loss, expected = kj.regularizer(name), kj.regularizer(name, **{option: value})
    loss(Z)
    setattr(loss.discrepancy if through_discrepancy else loss, option, value)
    assert getattr(loss, option) == value
    assert (loss.label, loss.settings(4)) == (expected.label, expected.settings(4))
    assert_all_close(value_and_grad(loss, Z), value_and_grad(expected, Z), rtol=0)


@pytest.mark.parametrize("name", ["ksd", "ksd-imq", "mmd", "mmd-sphere"])
@pytest.mark.parametrize("d", [8, 512])
def test_assigned_weight_is_independent_of_d(name, d):
    loss, z = kj.regularizer(name, weight_scale=3), sample_normal(6, d)
    loss.weight = 1
    assert loss.weight == loss.settings(d)["weight"] == 1
    assert loss(z) == loss.discrepancy(z)


@pytest.mark.parametrize(
    "name, option, value",
    [
        ("mmd", "slices", 16),
        ("mmd", "gamma_scale", 2),
        ("mmd", "label", "ksd"),
        ("mmd", "stein", True),
        ("mmd", "weight", -1),
        ("mmd", "estimator", "biased"),
        ("mmd", "kernel", "imq"),
        ("lejepa", "kernel", kj.IMQKernel()),
        ("lejepa", "slices", 0),
        ("ksd-analytic", "prior", kj.StudentTPrior()),
        ("mmd-sphere", "kappa", 0),
    ],
)
def test_invalid_assignment_leaves_loss_unchanged(name, option, value):
    loss = kj.regularizer(name)
    with pytest.raises((AttributeError, TypeError, ValueError)):
        setattr(loss, option, value)
    assert (loss.label, loss.settings(4)) == (name, kj.regularizer(name).settings(4))


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("mmd", {"kernel": "imk"}, "Did you mean 'imq'"),
        ("mmd", {"prior": "student"}, "Did you mean 'student-t'"),
        ("mmd", {"knots": 21}, "require a finite-sliced regularizer"),
        ("lejepa", {"kernel": "imq", "knots": 21}, "Omit knots"),
        ("mmd-sphere", {"prior": "gaussian"}, "uniform prior"),
        ("ksd-sphere", {"kernel": "imq"}, "Gaussian kernel"),
    ],
)
def test_invalid_arguments_raise(name, options, message):
    with pytest.raises(ValueError, match=message):
        kj.regularizer(name, **options)


def test_space_normalizes_only_for_spherical_losses():
    assert kj.regularizer("ksd").space(Z) is Z
    torch.testing.assert_close(kj.regularizer("ksd-sphere").space(Z), Z / Z.norm(dim=-1)[..., None])
