"""The block estimator, against explicit partitions and the exact estimator on the whole batch."""

import json

import pytest
import torch
from loss_cases import ALL_DISCREPANCIES, assert_all_close, sample_normal, value_and_grad

import kerjepa_core as kj

PAIRWISE_NAMES = [
    *("mmd-gaussian-gaussian", "ksd-imq-student", "mmd-analytic-gaussian-gaussian"),
    *("ksd-analytic-gaussian-gaussian", "ksd-custom", "mmd-sphere", "ksd-sphere"),
]


def sample_sorted_batch(n, d=3):
    return sample_normal(n, d, dtype=torch.float64).sort(0).values + 0.3


def assert_mean_within_5_standard_errors(samples, expected):
    standard_error = samples.std(0) / len(samples) ** 0.5
    assert ((samples.mean(0) - expected).abs() <= 5 * standard_error + 1e-12).all()


@pytest.mark.parametrize("name", PAIRWISE_NAMES)
@pytest.mark.parametrize("estimator", "uv")
@pytest.mark.parametrize("block_size, sizes", [(4, [4, 4, 3]), (2, [3, 2, 2]), (5, [5, 5])])
def test_value_is_size_weighted_mean_over_a_partition(name, estimator, block_size, sizes):
    exact, n = ALL_DISCREPANCIES[name](estimator=estimator), sum(sizes)
    torch.manual_seed(0)
    orders = torch.randint(2**62, (2, n)).argsort()

    def average_blocks(z):
        blocks = [block for i in range(2) for block in z[i, orders[i]].split(sizes)]
        return sum(len(block) / n * exact(block) for block in blocks) / 2

    z = sample_normal(2, n, 3, dtype=torch.float64)
    actual = value_and_grad(exact.replace(block_size=block_size), z)
    assert_all_close(actual, value_and_grad(average_blocks, z), rtol=1e-10)


@pytest.mark.parametrize("discrepancy_class", [kj.MMD, kj.KSD])
def test_u_statistic_is_unbiased_on_sorted_batch_of_indivisible_size(discrepancy_class):
    torch.manual_seed(0)
    z = sample_sorted_batch(11)
    value, grad = value_and_grad(discrepancy_class(estimator="u"), z)
    copies = z.repeat(2000, 1, 1).requires_grad_()
    values = discrepancy_class(estimator="u", block_size=4).values(copies)
    assert_mean_within_5_standard_errors(values, value)
    assert_mean_within_5_standard_errors(torch.autograd.grad(values.sum(), copies)[0], grad)


def test_sampling_floor_is_the_mean_on_prior_samples():
    torch.manual_seed(0)
    loss = kj.KSD(block_size=4)
    values = loss.values(sample_normal(2000, 11, 3))
    assert_mean_within_5_standard_errors(values, loss.sampling_floor(11, 3))


def test_lejepa_loss_with_blocks_is_unbiased_for_the_whole_batch():
    torch.manual_seed(0)
    z, exact = sample_sorted_batch(11), kj.LeJEPALoss(1.0)
    value, grad = value_and_grad(lambda z: exact(local_proj=z[None], global_proj=z[None]), z)
    copies = z.repeat(2000, 1, 1).requires_grad_()
    values = kj.LeJEPALoss(1.0, block_size=4).sigreg.values(copies)
    assert_mean_within_5_standard_errors(values, value)
    assert_mean_within_5_standard_errors(torch.autograd.grad(values.sum(), copies)[0], grad)


@pytest.mark.parametrize("name", ["ksd-imq", "mmd-analytic", "ksd-laplace"])
def test_batch_within_one_block_is_unchanged_and_consumes_no_random_numbers(name):
    z = sample_normal(2, 20, 8)
    expected, state = value_and_grad(kj.regularizer(name), z), torch.get_rng_state()
    assert_all_close(value_and_grad(kj.regularizer(name, block_size=20), z), expected, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


def test_masked_samples_join_no_block():
    torch.manual_seed(0)
    z, mask = sample_sorted_batch(14), torch.arange(14) % 4 != 0
    expected = kj.MMD(estimator="u")(z[mask])
    copies = z.where(mask[:, None], torch.nan).repeat(2000, 1, 1).requires_grad_()
    values = kj.MMD(estimator="u", block_size=4).values(copies, mask)
    assert_mean_within_5_standard_errors(values, expected)
    grad = torch.autograd.grad(values.sum(), copies)[0]
    assert (grad[:, ~mask] == 0).all() and (grad[:, mask] != 0).all()


def test_generator_determines_the_blocks():
    z, state = sample_normal(40, 4), torch.get_rng_state()
    first, same, other = (
        kj.regularizer("mmd", block_size=8, generator=torch.Generator().manual_seed(seed))(z)
        for seed in (0, 0, 1)
    )
    assert first == same != other
    assert torch.equal(state, torch.get_rng_state())


def test_settings_and_label_record_block_size_and_keep_the_weight():
    loss = kj.regularizer("ksd-imq", block_size=64)
    assert loss.label == "ksd-imq+blocks-of-64"
    expected = kj.regularizer("ksd-imq").settings(128) | {"block_size": 64}
    assert json.loads(json.dumps(loss.settings(128))) == expected
    assert kj.suggest_weight(kj.MMD(block_size=8), 4) == kj.suggest_weight(kj.MMD(), 4)


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda: kj.regularizer("lejepa", block_size=64), "already take time linear"),
        (lambda: kj.SpectralKSD(block_size=64), "already take time linear"),
        (lambda: setattr(kj.SlicedMMD(block_size=64), "slices", 8), "already take time linear"),
        (lambda: kj.MMD(block_size=1), "block_size must be an integer"),
        (lambda: kj.LeJEPALoss(block_size=2.5), "block_size must be an integer"),
    ],
)
def test_invalid_block_size_is_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.slow
def test_compiled_loss_samples_the_same_blocks():
    loss, z = kj.regularizer("ksd-imq", block_size=8), sample_normal(2, 30, 4)
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for seed in 0, 1:
        assert_all_close(value_and_grad(compiled, z, seed), value_and_grad(loss, z, seed), rtol=0)
