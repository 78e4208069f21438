"""Contrasts between recipes, with confidence intervals that are paired over seeds and images.

A contrast is a weighted sum of the recipes' mean scores whose weights sum to zero, such as a
difference of two means. The runs are data frames from ``read_runs``.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

EARLY_PROGRESS = 0.34  # the first third of training, including its end point


class Contrast(NamedTuple):
    """An estimated contrast, and the two components of its variance. Both are NaN for one seed."""

    value: float
    seed_count: int
    seed_variance: float
    image_variance: float

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.seed_variance + self.image_variance)

    @property
    def degrees_of_freedom(self) -> int:
        return self.seed_count - 1

    @property
    def ci_half_width(self) -> float:
        """Half the width of the 95% Student's t interval."""
        return self.standard_error * float(stats.t.isf(0.025, self.degrees_of_freedom))

    def compute_p_value(self, bound: float) -> float:
        """The one-sided p-value for the alternative that the true contrast exceeds ``bound``."""
        t_statistic = (self.value - bound) / max(self.standard_error, 1e-12)
        return float(stats.t.sf(t_statistic, self.degrees_of_freedom))

    def extrapolate(self, seed_count: int) -> "Contrast":
        """The contrast from ``seed_count`` seeds with the same mean and standard deviation."""
        seed_variance = self.seed_variance * self.seed_count / seed_count
        return self._replace(seed_count=seed_count, seed_variance=seed_variance)

    def __str__(self) -> str:
        if self.seed_count == 1:
            return f"{self.value:+z.2f}"
        return f"{self.value:+z.2f} ± {self.ci_half_width:.2f}"


def get_difference_weights(runs: pd.DataFrame, first: pd.Series, second: pd.Series) -> pd.Series:
    """Express "the mean of some recipes minus the mean of others" as contrast weights.

    Args:
        runs: One row for each run.
        first: A boolean mask of the runs whose recipes are added.
        second: A boolean mask of the runs whose recipes are subtracted.

    Returns:
        A weight for each recipe. They are NaN if either mask is empty.
    """
    added, subtracted = (
        mask.groupby(runs["recipe"]).any().astype(float) for mask in (first, second)
    )
    return added / added.sum() - subtracted / subtracted.sum()


def get_closed_form_weights(
    runs: pd.DataFrame, slices: float, mask: pd.Series | bool = True
) -> pd.Series:
    """Express "the closed forms minus the finite-sliced losses" as contrast weights.

    Args:
        runs: One row for each run.
        slices: The number of slices of the finite-sliced losses.
        mask: Restricts both sides to these runs.

    Returns:
        A weight for each recipe.
    """
    closed_form, finite = runs["slices"].isna(), runs["slices"] == slices
    return get_difference_weights(runs, closed_form & mask, finite & mask)


def compute_contrast(
    runs: pd.DataFrame, weights: pd.Series, score: str = "top1_linear"
) -> Contrast | None:
    """Estimate a contrast from the seeds that all of its recipes have.

    Each seed gives one value of the contrast, as in a paired t test. If the runs record which
    images they got right, the variance from sampling the images is added.

    Args:
        runs: One row for each recipe and seed.
        weights: A weight for each recipe.
        score: The column to compare.

    Returns:
        The contrast, or None if the weights are NaN or zero, or their recipes share no seed.
    """
    weights = weights[weights != 0]
    if weights.empty or weights.isna().any():
        return None
    scores = runs.pivot(index="recipe", columns="seed", values=score).astype(float)
    scores = scores.reindex(weights.index).dropna(axis="columns")
    if scores.empty:
        return None
    by_seed = weights @ scores
    seed_count = len(by_seed)
    if seed_count == 1:
        return Contrast(by_seed.mean(), 1, math.nan, math.nan)

    image_variance, column = 0.0, score.replace("top1_", "right_")
    if column != score and column in runs:
        correct = runs.pivot(index="recipe", columns="seed", values=column).reindex_like(scores)
        if correct.notna().all(axis=None):
            by_image = 100 * np.tensordot(weights, np.array(correct.to_numpy().tolist()), axes=1)
            image_variance = _estimate_image_variance(by_image)
    return Contrast(by_seed.mean(), seed_count, by_seed.var() / seed_count, image_variance)


def compute_curve_metrics(points: pd.DataFrame) -> pd.DataFrame:
    """Summarize learning curves.

    Args:
        points: One row for each scored point of each curve, in order of ``progress``.

    Returns:
        By run, ``early``: the mean accuracy in the first third of training, and ``instability``:
        the mean decrease between consecutive points, where an increase counts as zero.
    """
    early = points[points["progress"] < EARLY_PROGRESS].groupby("run")["top1_online"].mean()
    decreases = (-points.groupby("run")["top1_online"].diff()).clip(lower=0)
    return pd.DataFrame({"early": early, "instability": decreases.groupby(points["run"]).mean()})


def _estimate_image_variance(values: np.ndarray) -> float:
    """The variance of the mean of ``(seeds, images)`` values that is due to the images alone.

    This is the image component of a two-way random-effects model. The seed-by-image residual is
    subtracted, because the variance over seeds contains it already.
    """
    seed_count, image_count = values.shape
    residuals = values - values.mean(0) - values.mean(1, keepdims=True) + values.mean()
    residual_variance = (residuals**2).sum() / ((seed_count - 1) * max(image_count - 1, 1))
    between_images = values.mean(0).var(ddof=1) - residual_variance / seed_count
    return max(float(between_images), 0) / image_count
