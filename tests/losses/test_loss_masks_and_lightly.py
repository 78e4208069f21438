"""Masks, tokens, multi-crop alignment, and the replacement for lightly's LeJEPALoss."""

import math

import pytest
import torch
from loss_cases import ALL_DISCREPANCIES, assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj

# The batches keep 4, 6, 1, 4 and 0 of their samples.
MASK = torch.tensor(
    [[int(c) for c in row] for row in ["101101", "111111", "000100", "011110", "000000"]]
)
MASK = MASK.bool()


def pad_with_nan(z, mask):
    return z.masked_fill(~mask[..., None], torch.nan)


@pytest.mark.parametrize("estimator", "uv")
@pytest.mark.parametrize("name", ALL_DISCREPANCIES)
def test_masking_equals_removing_samples(name, estimator):
    loss, z = (
        ALL_DISCREPANCIES[name](estimator=estimator),
        sample_normal(5, 6, 3, dtype=torch.float64),
    )

    def compute_without_mask(z):  # in the order of the counts, so that the random directions match
        return (2 * loss(torch.stack([z[0, MASK[0]], z[3, MASK[3]]])) + loss(z[1])) / 3

    actual = value_and_grad(lambda z: loss(z, mask=MASK), pad_with_nan(z, MASK))
    assert_all_close(actual, value_and_grad(compute_without_mask, z), rtol=1e-12)


@pytest.mark.slow
def test_mask_broadcasts_in_regularizer_values_and_compile():
    loss, z, keep = kj.regularizer("ksd-imq"), sample_normal(2, 5, 6, 3), MASK[0]
    expected = value_and_grad(lambda z: loss(z[..., keep, :]), z)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    compiled(sample_normal(3, 4, 7, 3))  # after a second shape, the sizes are symbolic
    for call in loss, compiled:
        actual = value_and_grad(
            lambda z, call=call: call(z, mask=keep.long()), pad_with_nan(z, keep)
        )
        assert_all_close(actual, expected, rtol=1e-6)
    assert (loss.values(z, mask=MASK) > 0).tolist() == [[True, True, False, True, False]] * 2


def test_padding_does_not_affect_gradient_of_learned_score():
    power = torch.tensor(0.5, requires_grad=True)
    loss = kj.KSD(prior=kj.CustomPrior(score=lambda x: -x / x.norm(dim=-1, keepdim=True) ** power))
    z = sample_normal(6, 3)
    actual, expected = loss(pad_with_nan(z, MASK[0]), mask=MASK[0]), loss(z[MASK[0]])
    torch.testing.assert_close(*(torch.autograd.grad(x, power) for x in (actual, expected)))


@pytest.mark.parametrize(
    "mask, message",
    [(MASK.float(), "boolean"), (MASK.T, r"shape \(5, 6\)"), (MASK[2], "n >= 2 unmasked")],
)
def test_invalid_mask_raises(mask, message):
    with pytest.raises(ValueError, match=message):
        kj.MMD()(sample_normal(5, 6, 3), mask=mask)


def test_alignment_supports_tokens_and_masks():
    z = sample_normal(3, 5, 6, 4)
    torch.testing.assert_close(kj.alignment(z), kj.alignment(z.flatten(1, 2)))
    actual = value_and_grad(lambda z: kj.alignment(z, mask=MASK), pad_with_nan(z, MASK))
    assert_all_close(actual, value_and_grad(lambda z: kj.alignment(z[:, MASK]), z), rtol=1e-6)


def test_alignment_excludes_samples_without_an_anchor():
    z = torch.tensor([[1.0, 9.0], [3.0, 5.0], [7.0, 6.0]])[..., None]
    mask = torch.tensor([[True, False], [True, True], [False, True]])
    assert kj.alignment(z, anchors=1, mask=mask) == (0**2 + 2**2) / 2


def compute_lightly_formula(z, anchors, directions, knots=17, t_max=3.0, lam=0.05):
    t = torch.linspace(0, t_max, knots, dtype=z.dtype)
    psi, phases = (-t * t / 2).exp(), (z @ directions.T)[..., None] * t
    error = (phases.cos().mean(1) - psi).square() + phases.sin().mean(1).square()
    sigreg = 2 * z.shape[1] * torch.trapezoid(error * psi, t).mean()
    return lam * sigreg + (1 - lam) * (z[:anchors].mean(0) - z).square().mean()


@pytest.mark.parametrize("scale", [0.1, 1, 4])
@pytest.mark.parametrize("d, knots, t_max", [(1, 17, 3.0), (2, 17, 3.0), (2, 9, 5.0)])
def test_lejepa_loss_is_the_mean_over_all_directions(d, knots, t_max, scale):
    angle = torch.arange(300, dtype=torch.float64) * math.pi / 300
    directions = torch.stack([angle.cos(), angle.sin()], dim=1) if d == 2 else torch.ones(1, 1)
    loss = kj.LeJEPALoss(sigreg_knots=knots, sigreg_t_max=t_max)
    z = scale * sample_normal(5, 12, d, dtype=torch.float64)
    expected = value_and_grad(
        lambda z: compute_lightly_formula(z, 2, directions.double(), knots, t_max), z
    )
    for x in z, z.float():
        actual = value_and_grad(lambda z: loss(local_proj=z[2:], global_proj=z[:2]), x)
        assert_all_close(actual, expected, rtol=2e-4)


@pytest.mark.slow
def test_lejepa_loss_equals_expectation_of_lightly_loss():
    lightly_loss, kerjepa_loss = (
        pytest.importorskip("lightly.loss").LeJEPALoss(0.1),
        kj.LeJEPALoss(0.1),
    )
    z = 0.8 * sample_normal(8, 16, 32) + 0.2

    def call(loss, seed=0):
        value, grad = value_and_grad(lambda z: loss(local_proj=z[2:], global_proj=z[:2]), z, seed)
        return torch.cat([value[None], grad[[0, 7], 0, :3].flatten()])

    samples = torch.stack([call(lightly_loss, seed) for seed in range(30)])
    assert ((samples.mean(0) - call(kerjepa_loss)).abs() < 4 * samples.std(0) / 30**0.5).all()
