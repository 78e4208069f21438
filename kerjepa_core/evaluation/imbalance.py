"""Scores that put a top-1 accuracy in context when the classes differ in size."""

from torch import Tensor

# Classes are imbalanced if the size of the largest exceeds this multiple of the smallest.
IMBALANCE_RATIO = 1.5


def is_imbalanced(labels: Tensor) -> bool:
    """Return whether ``labels`` has one class, or counts that differ by over `IMBALANCE_RATIO`."""
    counts = labels.unique(return_counts=True)[1]
    return len(counts) == 1 or bool(counts.max() > IMBALANCE_RATIO * counts.min())


def compute_balanced_accuracy(correct: Tensor, labels: Tensor) -> float:
    """Return the mean recall over the classes in ``labels``, in percent.

    Args:
        correct: ``(n,)`` booleans, true where the prediction equals the label.
        labels: ``(n,)`` class indices.
    """
    _, class_indices, counts = labels.cpu().unique(return_inverse=True, return_counts=True)
    return 100 * float((class_indices.bincount(correct.cpu().double()) / counts).mean())


def compute_majority_baseline(labels: Tensor) -> float:
    """Return the top-1 accuracy, in percent, of always predicting the most frequent label."""
    return 100 * int(labels.unique(return_counts=True)[1].max()) / len(labels)
