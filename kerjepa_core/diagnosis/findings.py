"""Classify failed checks into findings, each with a verdict, a description and advice."""

import math
from typing import NamedTuple

from torch import Tensor

from kerjepa_core.diagnosis.check_statistics import CheckResult
from kerjepa_core.diagnosis.clusters import compute_neighbor_distance_ratio, find_bimodal_direction
from kerjepa_core.diagnosis.spectrum import (
    COLLAPSE_THRESHOLD,
    compute_rank_from_spectrum,
    compute_spectrum,
)

CONSISTENT = "consistent with the prior"

VERDICT_BY_CHECK = {
    "shift": "shifted",
    "scale": "wrong scale",
    "anisotropy": "low rank",
    "strongest direction": "low rank",
    "weakest direction": "low rank",
    "tails": "wrong tails",
    "skewness": "wrong tails",
    "worst projection": "wrong tails",
    "discrepancy": "wrong tails",
    "shortest row": "wrong tails",
    "longest row": "wrong tails",
}

# A healthy encoder deviates from its prior in most of these ways, so only collapse and divergence
# get advice about training.
ADVICE_BY_VERDICT = {
    CONSISTENT: "",
    "collapsed": "Train with a larger --weight-scale or a lower --lr, and check that the images "
    "differ.",
    "clustered": "Normal for a trained encoder, which maps similar images close together. "
    "Duplicates and several views of one image also form clusters.",
    "low rank": "Normal for a trained encoder. This is not dimensional collapse.",
    "shifted": "Normal for backbone features, and for the projections of uncropped images. "
    "Subtract the mean if your application needs centered embeddings.",
    "wrong tails": "Normal for a trained encoder.",
    "wrong scale": "Normal for a trained encoder. To test the shape alone, diagnose with --sigma "
    "set to the spread.",
}
DIMENSIONAL_COLLAPSE_ADVICE = (
    "This is dimensional collapse. Train with a larger --weight-scale or a lower --lr."
)
DIVERGENCE_ADVICE = "If these are a run's projections, it has diverged: train with a lower --lr."
OUTLIER_ADVICE = "Inspect the inputs that produced the extreme norms."
MAX_SCALE_RATIO = 30  # the largest among the healthy runs in runs/ is below 4


class Finding(NamedTuple):
    """One deviation from the prior: its name, its size and what to do about it."""

    verdict: str
    detail: str
    advice: str


def classify_deviations(
    z: Tensor,
    norms: Tensor,
    checks: dict[str, CheckResult],
    variances: Tensor,
    prior_sample: Tensor,
    alpha: float,
) -> list[Finding]:
    """Name the deviations from the prior that explain the failed checks.

    Args:
        z: A random subsample of the embeddings, of shape ``(n, d)``.
        norms: The norms of all the embeddings, of shape ``(total_count,)``.
        checks: The results of `run_checks`.
        variances: The covariance eigenvalues of ``z``, of shape ``(min(n - 1, d),)``.
        prior_sample: A sample of the prior, of shape ``(n, d)``.
        alpha: The significance level.

    Returns:
        The large deviations, causes before symptoms. If none is large, the most significant one.
    """
    failed = {name for name, check in checks.items() if check.pvalue <= alpha}
    if not failed:
        return [_create_finding(CONSISTENT, "no check distinguishes the embeddings from the prior")]
    if checks["scale"].ratio < COLLAPSE_THRESHOLD:
        return [_create_finding("collapsed", _describe_check("scale", checks, variances, norms))]

    def explain_check(name: str) -> Finding:
        detail = _describe_check(name, checks, variances, norms)
        finding = _create_finding(VERDICT_BY_CHECK[name], detail)
        if finding.verdict == "low rank" and _has_dimensional_collapse(variances):
            return finding._replace(advice=DIMENSIONAL_COLLAPSE_ADVICE)
        if name == "scale" and checks[name].ratio > MAX_SCALE_RATIO:
            return finding._replace(advice=DIVERGENCE_ADVICE)
        if name in ("longest row", "shortest row"):
            return finding._replace(advice=OUTLIER_ADVICE)
        return finding

    def deviates_by(name: str, factor: float) -> bool:
        return name in failed and not 1 / factor < checks[name].ratio < factor

    def is_outlier(name: str, factor: float) -> bool:
        """Return whether an extreme norm is still extreme after correcting for the median norm."""
        if name not in failed:
            return False
        check, scale = checks[name], norms.median() / prior_sample.norm(dim=1).median()
        excess = check.ratio / scale if name == "longest row" else check.ratio * scale
        return bool(excess > factor and check.score * excess.log() > 4 * math.log(check.ratio))

    # A few outliers also distort the mean, the scale and the spectrum, so report only them.
    squared_radii = (z - z.mean(0)).square().sum(1)
    outlier_count = 1 + len(z) // 200
    outlier_fraction = float(squared_radii.topk(outlier_count).values.sum() / squared_radii.sum())
    if "tails" in failed and outlier_fraction > 0.5:
        detail = (
            f"{outlier_fraction:.0%} of the variance lies in the farthest {outlier_count} of "
            f"{len(z)} rows; {explain_check('longest row').detail}"
        )
        return [Finding("wrong tails", detail, OUTLIER_ADVICE)]

    findings = _detect_clusters(z, variances)
    # Sampling error adds about d / n to the anisotropy, so the threshold applies to the excess.
    if "anisotropy" in failed and checks["anisotropy"].value - checks["anisotropy"].expected > 0.25:
        findings.append(explain_check("anisotropy"))
    radii_are_explained = bool(findings)  # clusters and low rank also change the radii
    if "shift" in failed and checks["shift"].value > 0.2:
        findings.append(explain_check("shift"))
    if is_outlier("longest row", 10):
        findings.append(explain_check("longest row"))
    elif not radii_are_explained:
        outliers = [name for name in ("longest row", "shortest row") if is_outlier(name, 1.5)]
        findings += map(explain_check, ["tails"] if deviates_by("tails", 1.3) else outliers[:1])
    if deviates_by("scale", 1.15):
        findings.append(explain_check("scale"))
    if findings:
        return findings

    # Prefer a check that is specific to one deviation. Skewed coordinates also make the unit
    # vectors anisotropic, so those checks indicate low rank only if the spectrum agrees.
    prior_variances = compute_spectrum(prior_sample)
    nonspecific = {"discrepancy", "longest row", "shortest row"}
    if variances[0] / variances.sum() < 1.1 * prior_variances[0] / prior_variances.sum():
        nonspecific |= {"anisotropy", "strongest direction"}
    candidates = sorted(failed - nonspecific) or sorted(failed)
    return [explain_check(max(candidates, key=lambda name: checks[name].score))]


def _create_finding(verdict: str, detail: str) -> Finding:
    return Finding(verdict, detail, ADVICE_BY_VERDICT[verdict])


def _has_dimensional_collapse(variances: Tensor) -> bool:
    """Return whether nearly all the variance lies in a few directions.

    Default runs have an effective rank of 15 or more, but the backbone features of a single class
    can have less than 3, so the thresholds are low.
    """
    quarter = len(variances) // 4
    return bool(
        compute_rank_from_spectrum(variances) < min(2, len(variances) / 2)
        or variances[: min(4, quarter)].sum() > 0.99 * variances.sum()
        or variances[quarter] < 1e-8 * variances[0]
    )


def _detect_clusters(z: Tensor, variances: Tensor) -> list[Finding]:
    """Return a "clustered" finding if either heuristic detects clusters, or else an empty list."""
    if find_bimodal_direction(z) is not None:
        return [_create_finding("clustered", "the embeddings are bimodal along one direction")]
    is_testable = len(z) >= 64 and compute_rank_from_spectrum(variances) > 3
    if is_testable and (ratio := compute_neighbor_distance_ratio(z)) < 0.7:
        detail = f"nearest neighbors are at {ratio:.0%} of their distance in an unclustered sample"
        return [_create_finding("clustered", detail)]
    return []


def _describe_check(
    name: str, checks: dict[str, CheckResult], variances: Tensor, norms: Tensor
) -> str:
    """Format the size of the deviation that the check ``name`` measured."""
    ratio = checks[name].ratio
    match name:
        case "shift":
            return f"the norm of the mean is {checks[name].value:.3g} times the RMS radius"
        case "scale":
            if ratio < 1e-6:
                return "the embeddings are nearly identical"
            return f"the standard deviation is {ratio:.3g} times the prior's"
        case "anisotropy" | "strongest direction":
            explained = variances.cumsum(0) / variances.sum()
            count = int((explained < 0.9).sum()) + 1
            return (
                f"the first principal axis has {explained[0]:.1%} of the variance, "
                f"and {count} of {len(variances)} axes have 90%"
            )
        case "weakest direction":
            fraction = variances[-1] / variances.mean()
            return f"the last principal axis has {fraction:.1%} of the mean variance"
        case "tails":
            comparison = "heavier" if ratio > 1 else "lighter"
            return (
                f"the radii vary {ratio:.2f} times as much as the prior's, "
                f"so the tails are {comparison}"
            )
        case "longest row" | "shortest row":
            index = int(norms.argmax() if name == "longest row" else norms.argmin())
            return (
                f"the {name} (row {index}, counting from 0) has norm {norms[index]:.3g}, "
                f"and the median is {norms.median():.3g}"
            )
        case "skewness":
            return "the distribution is skewed"
        case "worst projection":
            return "a projection has the wrong skewness or kurtosis"
    return f"the discrepancy is {ratio:.3g} times that of a prior sample"
