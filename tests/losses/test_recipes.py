"""The examples in docs/losses.md run, and behave as documented."""

import contextlib
import copy
import itertools
import re
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import kerjepa_core as kj

PAGE = Path(__file__).parents[2] / "docs" / "losses.md"

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::pytorch_lightning")]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The variables that the page's code blocks define, executed in order."""
    names = {}
    torch.manual_seed(0)
    with contextlib.chdir(tmp_path_factory.mktemp("recipes")):
        for block in re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.S):
            exec(block, names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(1)


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def get_flat_gradient(loss, *inputs):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, inputs)])


def test_particle_example_converges_to_mixture_modes(page):
    assert page.particles[:, 0].abs().median().item() == pytest.approx(1.5, abs=0.3)


def test_lightning_example_learns_content_and_ignores_noise(page):
    content = torch.randn(2000, 4)

    def get_residual_variance(module):
        z = module.encoder(page.two_views(list(content))[0]).detach()
        z = z - z.mean(0)
        return (z @ torch.linalg.lstsq(z, content).solution - content).square().mean()

    assert get_residual_variance(page.module) < 0.05
    assert get_residual_variance(page.KerJEPA()) > 0.4
    assert page.module.encoder(page.two_views(list(content))[0]).std(0).min() > 0.7


@pytest.mark.parametrize("padding", [0.0, 1e6, torch.nan])
def test_sequence_loss_equals_loop_over_valid_samples(page, padding):
    lengths = torch.tensor([2, 3, 3, *[4] * 6, 5, 6, 6])
    valid = torch.arange(8) < lengths[:, None]
    z = randn(2, 12, 8, 3).masked_fill(~valid[..., None], padding).requires_grad_()
    per_step = [page.regularizer(z[:, lengths > time, time]) for time in range(4)]
    expected = kj.alignment(z[:, valid]) + sum(per_step) / 4
    actual = page.sequence_loss(z, lengths)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(get_flat_gradient(actual, z), get_flat_gradient(expected, z))


def test_token_loss_averages_over_positions(page):
    z = randn(2, 10, 5, 3)
    each = [kj.alignment(token) + page.regularizer(token) for token in z.unbind(2)]
    torch.testing.assert_close(page.token_loss(z), sum(each) / 5)


def test_only_batch_axis_detects_position_only_tokens(page):
    healthy, positions = randn(2, 8, 64, 4), randn(64, 4).expand(2, 8, 64, 4)
    collapse = page.token_loss(positions)
    assert collapse > 3 * page.regularizer(healthy.transpose(1, 2))
    assert page.regularizer(positions) < collapse / 10
    assert page.regularizer(positions.flatten(1, 2)) < collapse / 10


@pytest.fixture
def networks(page):
    return copy.deepcopy(page.encoder).double(), copy.deepcopy(page.projector).double()


def compute_full_batch_loss(page, features, projector):
    z = projector(features).unflatten(0, (2, -1))
    return kj.alignment(z) + page.regularizer(z)


@pytest.mark.parametrize("micro_batch", [1, 7, 48])
def test_accumulated_gradient_equals_full_batch_gradient(page, networks, micro_batch):
    (encoder, projector), views = networks, randn(2, 24, 12)
    encoder.eval()  # no dropout; the projector's batch norm stays on
    weights = [*encoder.parameters(), *projector.parameters()]
    torch.testing.assert_close(
        get_flat_gradient(page.batch_loss(encoder, projector, views, micro_batch), *weights),
        get_flat_gradient(
            compute_full_batch_loss(page, encoder(views.flatten(0, 1)), projector), *weights
        ),
    )


def test_recomputation_uses_the_same_dropout_mask(page, networks):
    (encoder, projector), views = networks, randn(2, 24, 12)
    with torch.random.fork_rng(devices=[]):
        features = torch.cat([encoder(part) for part in views.flatten(0, 1).split(8)])
    torch.testing.assert_close(
        get_flat_gradient(page.batch_loss(encoder, projector, views, 8), *encoder.parameters()),
        get_flat_gradient(
            compute_full_batch_loss(page, features, projector), *encoder.parameters()
        ),
    )


def test_only_one_micro_batch_of_activations_is_alive(page, networks):
    (encoder, projector), storages, alive_counts = networks, [], []

    def count_alive(layer, inputs, output):
        storages.append(weakref.ref(output.untyped_storage()))
        alive_counts.append(sum(storage() is not None for storage in storages))

    encoder[0].register_forward_hook(count_alive)
    page.batch_loss(encoder, projector, randn(2, 24, 12), 8).backward()
    assert alive_counts == [1] * 12
    alive_counts.clear()
    torch.cat([encoder(part) for part in randn(48, 12).split(8)])
    assert max(alive_counts) == 6  # without the recipe


def test_encoder_batch_norm_updates_twice_per_micro_batch(page, networks):
    (encoder, projector), views = networks, randn(2, 24, 12)
    encoder[2] = nn.BatchNorm1d(64).double()
    accumulated = get_flat_gradient(
        page.batch_loss(encoder, projector, views, 8), encoder[0].weight
    )
    assert encoder[2].num_batches_tracked == 2 * 6
    full_batch = get_flat_gradient(
        compute_full_batch_loss(page, encoder(views.flatten(0, 1)), projector), encoder[0].weight
    )
    assert (accumulated - full_batch).norm() > 0.1 * full_batch.norm()


@pytest.mark.parametrize("discrepancy_class", [kj.MMD, kj.SlicedMMD])
def test_plain_accumulation_is_unbiased_with_u_and_shrinks_with_v(discrepancy_class):
    z = randn(8, 3).requires_grad_()
    every_micro_batch = z[torch.tensor(list(itertools.combinations(range(8), 3)))]

    def get_gradient_bias(loss):
        difference = loss(every_micro_batch) - loss(z)
        return torch.autograd.grad(difference, z, retain_graph=True)[0]

    torch.testing.assert_close(
        get_gradient_bias(discrepancy_class(estimator="u")), torch.zeros_like(z)
    )
    assert (
        get_gradient_bias(discrepancy_class(estimator="v")) * z
    ).sum() > 0.01  # descent moves the samples inward
