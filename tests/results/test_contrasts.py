"""Paired contrasts, against SciPy's t test and against simulation."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from kerjepa_core.results.contrasts import (
    compute_contrast,
    compute_curve_metrics,
    get_closed_form_weights,
    get_difference_weights,
)


def create_runs(scores=None, correct=None):
    """From scores (recipes, seeds), or per-image results (recipes, seeds, images)."""
    scores = np.asarray(scores if correct is None else 100 * correct.mean(-1))
    runs = pd.DataFrame(itertools.product(*map(range, scores.shape)), columns=["recipe", "seed"])
    by_image = {} if correct is None else {"right_linear": list(correct.reshape(scores.size, -1))}
    return runs.assign(top1_linear=scores.ravel(), **by_image)


def compare_first_two(runs):
    return compute_contrast(runs, get_difference_weights(runs, runs.recipe == 0, runs.recipe == 1))


def get_interval(contrast):
    return contrast.value - contrast.ci_half_width, contrast.value + contrast.ci_half_width


@pytest.mark.parametrize("seed_count", [2, 3, 5, 12])
def test_contrast_without_per_image_results_is_the_paired_t_test(seed_count):
    scores = np.random.default_rng(seed_count).normal(70, [[0.2], [1], [9]], (3, seed_count))
    contrast = compare_first_two(create_runs(scores))
    expected = stats.ttest_rel(scores[0], scores[1], alternative="greater")
    assert contrast.degrees_of_freedom == expected.df
    assert contrast.compute_p_value(0) == pytest.approx(expected.pvalue)
    expected_interval = stats.ttest_rel(scores[0], scores[1]).confidence_interval()
    assert get_interval(contrast) == pytest.approx(expected_interval)


def test_identical_seeds_leave_the_paired_standard_error_over_images():
    correct = np.random.default_rng(0).random((2, 1, 500)) < [[[0.7]], [[0.6]]]
    contrast = compare_first_two(create_runs(correct=correct.repeat(3, axis=1)))
    expected = stats.sem(100.0 * correct[0, 0] - 100 * correct[1, 0])
    assert contrast.standard_error == pytest.approx(expected)
    assert contrast.extrapolate(1000).standard_error == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed_count, seed_stds, image_effect, max_coverage",
    [
        (3, [0.06, 0.002], 0, 0.975),
        (5, [0.06, 0.002], 0, 0.975),
        (5, [0.002, 0.03], 0.15, 0.995),
    ],
)
def test_interval_covers_the_true_difference_with_unequal_variances(
    seed_count, seed_stds, image_effect, max_coverage
):
    """The compared recipes have ``seed_stds``, and four others in the table have no seed noise."""
    rng, trial_count, image_count = np.random.default_rng(1), 1000, 1000
    stds = np.array([*seed_stds, 0, 0, 0, 0])[:, None, None]
    weights, covered = pd.Series([1, -1, 0, 0, 0, 0]), []
    for _ in range(trial_count):
        probability = 0.5 + rng.normal(0, 0.02, (seed_count, 1))
        probability = probability + rng.uniform(-0.1, 0.1, image_count)
        probability = probability + stds * rng.standard_normal((6, seed_count, 1))
        probability += rng.choice([-image_effect, image_effect], (6, 1, image_count))
        probability[0] += 0.03
        correct = rng.random(probability.shape) < probability
        low, high = get_interval(compute_contrast(create_runs(correct=correct), weights))
        covered.append(low < 3 < high)
    sampling_error = 2 * np.sqrt(0.95 * 0.05 / trial_count)
    assert 0.95 - sampling_error < np.mean(covered) < max_coverage


def test_recipes_that_share_a_seed_are_not_independent_samples():
    """Twenty recipes all gain under seed 0, and lose less under the other two."""
    scores = 50 + 0.01 * np.random.default_rng(0).standard_normal((40, 3))
    scores[:20] += [3, -0.5, -0.5]
    runs = create_runs(scores)
    weights = get_difference_weights(runs, runs.recipe < 20, runs.recipe >= 20)
    contrast = compute_contrast(runs, weights)
    assert contrast.standard_error == pytest.approx(stats.sem([3, -0.5, -0.5]), rel=0.01)
    assert contrast.degrees_of_freedom == 2


def test_contrast_uses_only_the_seeds_that_both_recipes_have():
    runs = create_runs([[1, 2, 90], [0, 0, np.nan]])
    assert compare_first_two(runs)[:2] == (1.5, 2)
    assert str(compare_first_two(runs.query("seed == 0"))) == "+1.00"
    assert compare_first_two(runs.query("recipe == 0")) is None
    assert compute_contrast(runs.query("recipe == 0"), pd.Series([1, -1])) is None
    assert compute_contrast(runs[:0], pd.Series([1, -1])) is None


def test_closed_form_weights_select_one_number_of_slices():
    closed_form, few_slices, more_slices = [70.2, 71.9, 69.4], [65.0, 66.5, 63.9], [10, 90, 50]
    runs = create_runs([closed_form, few_slices, more_slices])
    runs["slices"] = np.repeat([np.nan, 16, 128], 3)
    contrast = compute_contrast(runs, get_closed_form_weights(runs, 16))
    expected = stats.ttest_rel(closed_form, few_slices).confidence_interval()
    assert get_interval(contrast) == pytest.approx(expected)
    assert compute_contrast(runs, get_closed_form_weights(runs, 1024)) is None


def test_curve_metrics_are_computed_per_run():
    top1 = [10, 20, 17, 30, 30, 29, 1, 2, 3, 4, 5, 6]
    progress = [k / 6 for k in range(1, 7)] * 2
    points = pd.DataFrame({"run": list("aaaaaabbbbbb"), "progress": progress, "top1_online": top1})
    assert compute_curve_metrics(points).to_numpy().tolist() == [[15, 0.8], [1.5, 0]]
