"""The accuracy of a run's encoder: during training, and with its initial and final weights."""

import hashlib
from statistics import fmean

import torch
from torch import Tensor, nn

from kerjepa_core.data.batches import ImageLoader
from kerjepa_core.evaluation import imbalance, probes
from kerjepa_core.evaluation.features import extract_features
from kerjepa_core.run.state import TrainingRun
from kerjepa_core.storage import records

# Larger sets are subsampled, so that the evaluation cannot outlast the training.
MAX_TRAIN_IMAGES, MAX_VAL_IMAGES = 50_000, 10_000
FEW_LABEL_SHOTS = (1, 5, 10)

# Besides the weights and the images, these settings determine a backbone's scores.
_SCORE_SETTINGS = {"backbone", "backbone_args", "holdout", "stored_size", "mean", "std"}
_initial_score_cache: dict[str, dict[str, float]] = {}

ProbeInputs = tuple[Tensor, Tensor, Tensor, Tensor]
"""Training features, training labels, validation features and validation labels."""


def evaluate_online_probe(run: TrainingRun) -> float:
    """Return the online probe's top-1 accuracy on up to ``curve_images`` validation images."""
    assert run.val is not None
    indices = subsample_stratified(run.val.labels, run.config.curve_images)
    features = _extract(run.trainer.model.encoder.backbone, run, run.val, indices)
    return probes.compute_accuracy(_predict_online(run, features) == run.val.labels[indices])


def evaluate_probes(run: TrainingRun) -> dict[str, float]:
    """Score the initial and final weights, and write which images the final probes got right.

    Returns:
        The summary's scores in percent; nothing if the run has no validation images.
    """
    if run.val is None:
        return {}
    inputs = _extract_probe_inputs(run.trainer.model.encoder.backbone, run)
    val_features, val_labels = inputs[2:]
    correct = {
        "online": _predict_online(run, val_features) == val_labels,
        "linear": probes.compute_linear_correctness(*inputs),
    }
    records.write_answers(run.directory, {name: c.cpu().numpy() for name, c in correct.items()})

    fitted = _score_fitted_probes(inputs, correct["linear"])
    initial = _score_initial_backbone(run) if run.state.rows else fitted
    scores = {
        "top1_online": probes.compute_accuracy(correct["online"]),
        "top1_linear": fitted["linear"],
        "top1_knn": fitted["knn"],
        "start_linear": initial["linear"],
        "start_knn": initial["knn"],
    }
    if imbalance.is_imbalanced(val_labels):
        scores["balanced_linear"] = fitted["balanced"]
        scores["start_balanced_linear"] = initial["balanced"]
        scores["majority_baseline"] = imbalance.compute_majority_baseline(val_labels)
    if draws := run.config.few_label_draws:
        for shots in FEW_LABEL_SHOTS:
            accuracies = probes.few_label_probe(*inputs, shots=shots, draws=draws)
            scores[f"top1_{shots}_shot"] = fmean(accuracies)
    return {name: round(value, 3) for name, value in scores.items()}


def subsample_uniformly(indices: Tensor, max_count: int) -> Tensor:
    """Return at most ``max_count`` evenly spaced elements of ``indices``."""
    if len(indices) <= max_count:
        return indices
    return indices[torch.arange(max_count) * len(indices) // max_count]


def subsample_stratified(labels: Tensor, max_count: int, *, every_class: bool = False) -> Tensor:
    """Return the sorted indices of up to ``max_count`` labelled samples, in class proportions.

    With ``every_class``, a class too small to get a sample gets one, beyond ``max_count``.
    """
    labels = labels.cpu()
    by_class = labels.argsort(stable=True)[int((labels < 0).sum()) :]
    indices = subsample_uniformly(by_class, max_count)
    if every_class:
        classes, counts = labels[by_class].unique_consecutive(return_counts=True)
        first_of_class = by_class[counts.cumsum(0) - counts]
        indices = torch.cat([indices, first_of_class[~torch.isin(classes, labels[indices])]])
    return indices.sort().values


def _score_fitted_probes(inputs: ProbeInputs, linear_correct: Tensor) -> dict[str, float]:
    return {
        "linear": probes.compute_accuracy(linear_correct),
        "balanced": imbalance.compute_balanced_accuracy(linear_correct, inputs[3]),
        "knn": probes.knn_probe(*inputs),
    }


def _score_initial_backbone(run: TrainingRun) -> dict[str, float]:
    """Fit the probes on the initial weights. The result is cached: a sweep's runs share them."""
    config, device = run.config, run.context.device
    settings = config.model_dump(include=_SCORE_SETTINGS), config.scored_size
    conditions = run.data_fingerprint, settings, run.trainer.model.precision, device
    digest = hashlib.sha256(repr(conditions).encode())
    for tensor in run.initial_backbone.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    if (key := digest.hexdigest()) not in _initial_score_cache:
        inputs = _extract_probe_inputs(run.initial_backbone.to(device), run)
        correct = probes.compute_linear_correctness(*inputs)
        _initial_score_cache[key] = _score_fitted_probes(inputs, correct)
    return _initial_score_cache[key]


def _extract_probe_inputs(backbone: nn.Module, run: TrainingRun) -> ProbeInputs:
    def extract_subsample(images: ImageLoader, max_count: int) -> tuple[Tensor, Tensor]:
        indices = subsample_stratified(images.labels, max_count, every_class=True)
        return _extract(backbone, run, images, indices), images.labels[indices]

    assert run.val is not None
    train = extract_subsample(run.sampler.images, MAX_TRAIN_IMAGES)
    return *train, *extract_subsample(run.val, MAX_VAL_IMAGES)


def _extract(backbone: nn.Module, run: TrainingRun, images: ImageLoader, indices: Tensor) -> Tensor:
    return extract_features(backbone, images, run.config, run.trainer.model.precision, indices)


@torch.no_grad()
def _predict_online(run: TrainingRun, features: Tensor) -> Tensor:
    return run.trainer.model.probe(features).argmax(1)
