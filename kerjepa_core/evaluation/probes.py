"""Linear and kNN classifiers on frozen features.

Each probe runs on the device of ``train``, is deterministic, and fits nothing to ``val``.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from kerjepa_core.evaluation.logistic import fit_logistic

_SIMILARITIES_PER_BLOCK = 2**24


def linear_probe(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """Score logistic regression on standardized features, with scikit-learn's objective at C = 1.

    Args:
        train: ``(n, d)`` features to fit on.
        train_labels: ``(n,)`` integer labels.
        val: ``(m, d)`` features to score.
        val_labels: ``(m,)`` integer labels.

    Returns:
        The top-1 accuracy in percent.
    """
    return compute_accuracy(compute_linear_correctness(train, train_labels, val, val_labels))


def few_label_probe(
    train: Tensor,
    train_labels: Tensor,
    val: Tensor,
    val_labels: Tensor,
    *,
    shots: int,
    draws: int = 10,
) -> list[float]:
    """Score the linear probe when it is fitted on a few random samples of each class.

    Args:
        train: ``(n, d)`` features. All are used for standardization, which needs no labels.
        train_labels: ``(n,)`` integer labels.
        val: ``(m, d)`` features to score.
        val_labels: ``(m,)`` integer labels.
        shots: Training samples per class. A smaller class contributes all of its samples.
        draws: The number of random subsets, seeded 0, 1, ...

    Returns:
        The top-1 accuracy in percent for each subset.
    """
    if shots < 1 or draws < 1:
        raise ValueError(f"shots and draws must be at least 1, got {shots} and {draws}.")
    train, train_labels, val, val_labels = _prepare_inputs(train, train_labels, val, val_labels)
    train, val = _standardize_features(train, val)
    accuracies = []
    for seed in range(draws):
        subset = _sample_per_class(train_labels.cpu(), shots, seed).to(train.device)
        predictions = _predict_linear(train[subset], train_labels[subset], val)
        accuracies.append(compute_accuracy(predictions == val_labels))
    return accuracies


def knn_probe(
    train: Tensor,
    train_labels: Tensor,
    val: Tensor,
    val_labels: Tensor,
    *,
    k: int = 20,
    temperature: float = 0.07,
) -> float:
    """Score DINO's weighted k-nearest-neighbour classifier.

    Args:
        train: ``(n, d)`` features to search.
        train_labels: ``(n,)`` integer labels.
        val: ``(m, d)`` features to score.
        val_labels: ``(m,)`` integer labels.
        k: The number of neighbours, by cosine similarity.
        temperature: Each neighbour votes with weight ``exp(similarity / temperature)``.

    Returns:
        The top-1 accuracy in percent.
    """
    train, train_labels, val, val_labels = _prepare_inputs(train, train_labels, val, val_labels)
    predictions = []
    for similarities, indices in find_nearest_neighbours(val, train, k):
        labels, weights = train_labels[indices], (similarities / temperature).softmax(1)  # (m, k)
        # Sum the votes for each neighbour's class. scatter_add is not deterministic on CUDA.
        votes = ((labels[:, :, None] == labels[:, None, :]) * weights[:, None, :]).sum(2)
        predictions.append(labels.gather(1, votes.argmax(1, keepdim=True))[:, 0])
    return compute_accuracy(torch.cat(predictions) == val_labels)


def compute_linear_correctness(
    train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor
) -> Tensor:
    """Fit `linear_probe`, with the same arguments. Return ``(m,)``: is each prediction correct?"""
    train, train_labels, val, val_labels = _prepare_inputs(train, train_labels, val, val_labels)
    train, val = _standardize_features(train, val)
    return _predict_linear(train, train_labels, val) == val_labels


def compute_accuracy(correct: Tensor) -> float:
    """Return the percentage of the ``(n,)`` booleans ``correct`` that are true."""
    return 100 * int(correct.sum()) / len(correct)


def find_nearest_neighbours(
    queries: Tensor, bank: Tensor, k: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Search ``bank`` by cosine similarity, one block of queries at a time.

    Args:
        queries: ``(m, d)`` features.
        bank: ``(n, d)`` features.
        k: The number of neighbours; at most ``n`` are returned.

    Yields:
        Similarities and indices into ``bank``, both ``(block_size, k)``, nearest first.
    """
    bank, k = F.normalize(bank, dim=1), min(k, len(bank))
    for block in queries.split(max(1, _SIMILARITIES_PER_BLOCK // max(len(bank), k * k))):
        with torch.autocast(bank.device.type, enabled=False):
            similarities, indices = (F.normalize(block, dim=1) @ bank.T).topk(k)
        yield similarities, indices


def _sample_per_class(labels: Tensor, count: int, seed: int) -> Tensor:
    """Return the indices of up to ``count`` random samples of each class."""
    permutation = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    sorted_labels, order = labels[permutation].sort(stable=True)
    rank_in_class = torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels)
    return permutation[order[rank_in_class < count]]


def _predict_linear(train: Tensor, train_labels: Tensor, val: Tensor) -> Tensor:
    """Fit logistic regression on ``train`` and return its predicted labels for ``val``."""
    classes, class_indices = train_labels.unique(return_inverse=True)
    with torch.autocast(train.device.type, enabled=False):
        weights, biases = fit_logistic(train, class_indices)
        return classes[F.linear(val, weights, biases).argmax(1)]


def _standardize_features(train: Tensor, val: Tensor) -> tuple[Tensor, Tensor]:
    std, mean = torch.std_mean(train, dim=0, correction=0)
    # Zero a feature that is constant up to rounding, instead of amplifying the rounding error.
    scale = torch.where(std > 1e-6 * mean.abs(), 1 / std, 0)
    return (train - mean) * scale, (val - mean) * scale


def _prepare_inputs(
    train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Validate shapes and values; return the inputs on the device of ``train``, in float32."""
    for name, features, labels in (("train", train, train_labels), ("val", val, val_labels)):
        if features.ndim != 2 or not len(features) or labels.shape != features.shape[:1]:
            raise ValueError(
                f"Expected {name} features (n, d) and labels (n,) with n >= 1, "
                f"got {tuple(features.shape)} and {tuple(labels.shape)}."
            )
        if features.shape[1] != train.shape[1]:
            raise ValueError(f"train has {train.shape[1]} features and val {features.shape[1]}.")
        if not features.isfinite().all():
            raise ValueError(f"The {name} features hold NaN or infinity: the encoder has diverged.")
    device = train.device
    return (
        train.detach().float(),
        train_labels.to(device),
        val.detach().to(device, torch.float32),
        val_labels.to(device),
    )
