"""Detecting that training has ruined the encoder.

The loss cannot show it: in training mode, the projector's batch norm scales even the rounding noise
of a constant backbone to match the prior. So the encoder is examined in eval mode, on fixed images,
and compared with its initial state.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.diagnosis.spectrum import (
    COLLAPSE_THRESHOLD,
    compute_effective_rank,
    compute_rms_std,
)
from kerjepa_core.evaluation.features import extract_features
from kerjepa_core.run.scores import MAX_VAL_IMAGES, subsample_stratified, subsample_uniformly
from kerjepa_core.run.state import FeatureStatistics, Health, TrainingRun
from kerjepa_core.training.config import Config
from kerjepa_core.training.step import TrainingModel

# A run stops after this many consecutive failed checks, if they span this fraction of it.
MAX_FAILED_CHECKS, MAX_UNHEALTHY_PROGRESS = 5, 0.1
BATCH_NORM_WARMUP_STEPS = 200  # until then, running statistics still reflect their initial values
# A run is degraded if its linear probe falls by more than both of these.
DEGRADATION_POINTS, DEGRADATION_STANDARD_ERRORS = 10, 3


class UnhealthyRun(RuntimeWarning):
    """A run ended collapsed, exploded, degraded or with a dead backbone."""


def count_health_images(images: ImageLoader) -> int:
    """Return the number of training images that a health check encodes."""
    return min(max(len(images) // 16, 32), 128, len(images))


@torch.no_grad()
def compute_feature_statistics(model: TrainingModel, images: ImageLoader) -> FeatureStatistics:
    """Encode a fixed subset of ``images`` in eval mode, and summarize the features and weights."""
    indices = subsample_uniformly(torch.arange(len(images)), count_health_images(images))
    encoder = model.encoder.eval()
    features = extract_features(encoder.backbone, images, model.config, model.precision, indices)
    rms = _compute_rms(features)
    return FeatureStatistics(
        image_count=len(indices),
        rank=float(compute_effective_rank(features)),
        rms=rms,
        relative_std=float(compute_rms_std(features)) / (rms or 1),
        embedding_std=_compute_embedding_std(encoder.projector(features), model),
        weight_norms=torch.stack([p.norm() for p in encoder.backbone.parameters() if p.ndim > 1]),
    )


def detect_failure(current: FeatureStatistics, z: Tensor, run: TrainingRun) -> Health:
    """Classify the encoder without labels. ``z`` holds the last training batch's embeddings."""
    config, initial, model = run.config, run.initial_statistics, run.trainer.model
    z_std = _compute_embedding_std(z, model)
    if not math.isfinite(current.rms + current.embedding_std + z_std):
        return report_non_finite("The encoder's outputs are not finite", run)
    if current.rms > 50 * max(initial.rms, 1) or z_std > 30:
        finding = (
            f"The features have grown to an RMS of {current.rms:.3g}, the embeddings {z_std:.3g}"
        )
        return Health("exploded", f"{finding}. {_advise_lower_lr(config)}")

    norm_ratios = current.weight_norms / initial.weight_norms
    weight_growth = float(norm_ratios[initial.weight_norms > 0].median())
    has_decayed = weight_growth < 1 / 4
    has_drifted = has_decayed or weight_growth > 5
    advice = _advise_lower_lr(config)
    if has_decayed:
        advice = f"Lower weight_decay ({config.weight_decay:g})."
    # The rank also dips early in a healthy run, but then the weights are near their initial norm.
    if has_drifted and current.rank < min(0.6 * initial.rank, 5, config.dim / 2):
        finding = (
            f"The backbone's features have an effective rank of {current.rank:.1f}, down from "
            f"{initial.rank:.1f}, and its weights have {weight_growth:.2g} times their initial norm"
        )
        return Health("dead backbone", f"{finding}. {advice}")

    z_rank = compute_effective_rank(z)
    if z_std < COLLAPSE_THRESHOLD or (z_rank < 1.5 and min(z.shape) >= 8):
        finding = (
            f"The embeddings have a standard deviation of {z_std:.2g} and use "
            f"{z_rank:.1f} of their {config.dim} dimensions"
        )
        advice = advice if has_drifted else _advise_stronger_regularizer(model)
        return Health("collapsed", f"{finding}. {advice}")

    has_constant_features = current.relative_std < 0.1 * min(initial.relative_std, 0.5)
    has_constant_embeddings = (
        run.state.step >= BATCH_NORM_WARMUP_STEPS
        and current.image_count >= 32
        and current.embedding_std < COLLAPSE_THRESHOLD * min(z_std, 1)
    )
    if has_constant_features or has_constant_embeddings:
        finding = (
            f"Images get nearly the same features: they differ by {current.relative_std:.2%} of "
            f"their RMS, and their embeddings by {current.embedding_std:.2g}"
        )
        return Health("dead backbone", f"{finding}. {advice}")
    return Health()


def detect_degradation(run: TrainingRun, scores: dict[str, float]) -> Health:
    """Return "degraded" if the linear probe fell far below its start; else the run's health."""
    if run.val is None or run.state.health.state != "ok":
        return run.state.health
    indices = subsample_stratified(run.val.labels, MAX_VAL_IMAGES, every_class=True)
    class_counts = run.val.labels[indices].unique(return_counts=True)[1]
    comparisons = [("top-1", scores["start_linear"], scores["top1_linear"], len(indices))]
    if "balanced_linear" in scores:
        effective_count = len(class_counts) ** 2 / float((1 / class_counts).sum())
        balanced = scores["start_balanced_linear"], scores["balanced_linear"]
        comparisons.append(("balanced", *balanced, round(effective_count)))
    for metric, start, end, image_count in comparisons:
        mean = (start + end) / 2
        standard_error = math.sqrt(2 * mean * (100 - mean) / image_count)
        if start - end > max(DEGRADATION_POINTS, DEGRADATION_STANDARD_ERRORS * standard_error):
            finding = f"The linear probe's {metric} accuracy fell from {start:.1f}% to {end:.1f}%"
            return Health("degraded", f"{finding}. {_advise_lower_lr(run.config)}")
    return Health()


def report_non_finite(finding: str, run: TrainingRun) -> Health:
    """Return the health of a run in which ``finding`` describes a NaN or an infinity."""
    return Health("exploded", f"{finding}. {_advise_lower_lr(run.config)}", is_finite=False)


def should_stop_early(unhealthy: list[float]) -> bool:
    """Return whether to stop, given the progress at each of the latest failed checks."""
    return (
        len(unhealthy) >= MAX_FAILED_CHECKS
        and unhealthy[-1] - unhealthy[0] >= MAX_UNHEALTHY_PROGRESS
    )


def format_health_message(summary: dict[str, Any]) -> str:
    """Return the warning for an unhealthy run's ``summary``, with its cause."""
    stopped = ", so it was stopped early" if summary["stopped_early"] else ""
    return f"The run is unhealthy ({summary['health']}){stopped}. {summary['cause']}"


def _advise_lower_lr(config: Config) -> str:
    weight = f" or weight_scale ({config.weight_scale:g})" if config.weight_scale > 1 else ""
    return f"Lower lr ({config.lr:g}){weight}."


def _advise_stronger_regularizer(model: TrainingModel) -> str:
    if not model.loss.adds_alignment:  # weight_scale would scale all terms of the loss alike
        return "Give more weight to the part of your loss that keeps images apart."
    gamma = " or, for a KSD, gamma_scale" if model.loss.is_built_in else ""
    return f"Raise weight_scale ({model.config.weight_scale:g}){gamma}."


def _compute_embedding_std(z: Tensor, model: TrainingModel) -> float:
    """Return the standard deviation of ``z``; relative to its RMS under a scale-invariant loss."""
    unit = _compute_rms(z) if model.loss.is_scale_invariant(z) else 1
    return float(compute_rms_std(z)) / (unit or 1)


def _compute_rms(x: Tensor) -> float:
    return float(x.double().square().mean().sqrt())
