"""The named regularizers shrink a wide batch, and do not favour collapse."""

import pytest
import torch
from loss_cases import assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj
from kerjepa_core.losses.regularizers import REGULARIZER_SPECS

FINITE_SLICED = [name for name, regularizer in REGULARIZER_SPECS.items() if regularizer.slices]


def minimize(loss, z, lr, steps):
    optimizer = torch.optim.Adam([z.requires_grad_()], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(z).backward()
        optimizer.step()
    return z.detach()


@pytest.mark.parametrize("name", [*FINITE_SLICED, "ksd-laplace", "ksd-imq-laplace", "ksd-spectral"])
@pytest.mark.parametrize("d, scale, offset", [(8, 4, 0), (2, 10, 0), (4, 1, 10)])
@pytest.mark.slow
def test_minimizing_regularizer_shrinks_wide_batch(name, d, scale, offset):
    torch.manual_seed(0)
    loss = kj.regularizer(name, slices=16 if name in FINITE_SLICED else None)
    z = minimize(loss, scale * sample_normal(64, d) + offset, 0.2, 250)
    assert z.square().mean().sqrt() < (1.5 if name in FINITE_SLICED else 2.5)


@pytest.mark.parametrize("name", FINITE_SLICED)
def test_norm_penalty_applies_only_above_limit(name):
    regularizer, unpenalized = (
        kj.regularizer(name, slices=32),
        kj.regularizer(name, slices=32, knots=21),
    )
    for z in (
        0.1 * sample_normal(2, 40, 8),
        1.4 * sample_normal(2, 40, 8) + 0.3,
        regularizer.prior.sample(2, 256, 64, generator=torch.manual_seed(0)),
    ):
        assert_all_close(value_and_grad(regularizer, z), value_and_grad(unpenalized, z), rtol=0)
    wide = 5 * sample_normal(2, 40, 8)
    discrepancy_only = value_and_grad(
        lambda z: regularizer.weight * regularizer.discrepancy(z), wide
    )
    assert_all_close(value_and_grad(unpenalized, wide), discrepancy_only, rtol=1e-5)
    assert value_and_grad(regularizer, wide)[0] > 2 * discrepancy_only[0]


def test_norm_penalty_gradient_matches_finite_differences():
    loss = kj.regularizer("lejepa", slices=3)
    loss.directions = sample_normal(3, 2)
    z = sample_normal(2, 4, 2, dtype=torch.float64) * torch.tensor([1, 6])[:, None, None]
    assert torch.autograd.gradcheck(loss.values, z.requires_grad_())


@pytest.mark.parametrize("name", kj.REGULARIZERS)
@pytest.mark.parametrize("d, n", [(2, 8), (1024, 8), (4096, 8), (4096, 64)])
@pytest.mark.slow
def test_low_rank_encoder_has_lower_objective_than_collapse(name, d, n):
    """Early embeddings have low rank, and a quarter of their variance differs between views."""
    torch.manual_seed(0)
    loss = kj.regularizer(name, slices=32 if name in FINITE_SLICED else None)
    rank = min(d, 8)
    z = sample_normal(8, n, rank) @ sample_normal(rank, d, seed=1) / rank**0.5
    best = min(0.25 * scale**2 + loss(scale * z) for scale in (0.07, 0.15, 0.3, 0.6))
    assert best < 0.995 * loss(0.001 * z)
