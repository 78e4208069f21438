"""Multinomial logistic regression, solved to convergence on the features' device."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Stop when, to first order, a step would lower the objective by less than _TOLERANCE * classes^2
# per sample, clipped to _TOLERANCE_RANGE. scikit-learn's default tolerance also loosens with the
# class count.
_TOLERANCE, _TOLERANCE_RANGE = 1e-9, (1e-7, 2e-4)
_MAX_ITERATIONS, _HISTORY_SIZE = 1000, 10
# Logits computed at once. On a CPU they then stay in the cache between the two matrix products.
_LOGITS_PER_BLOCK = {"cpu": 2**18, "cuda": 2**26}
_MIN_BLOCK_SIZE = 256
# Smaller probabilities would give denormal products, which are slow on a CPU.
_MIN_LOG_PROBABILITY = -30.0


def fit_logistic(x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Minimize ``sum_i cross_entropy(weights @ x_i + biases, labels_i) + |weights|^2 / 2``.

    Args:
        x: ``(n, d)`` features.
        labels: ``(n,)`` class indices. Every index below ``class_count`` must occur.

    Returns:
        The weights ``(class_count, d)`` and the biases ``(class_count,)``.
    """
    # Centring and rotating x leave the problem unchanged, and nearly diagonalize its Hessian.
    mean = x.mean(0)
    x = x - mean
    axes = _compute_principal_axes(x)
    solution = _minimize_objective(F.pad(x @ axes, (0, 1), value=1), labels)
    weights = solution[:, :-1] @ axes.T
    return weights, solution[:, -1] - weights @ mean


def _compute_principal_axes(x: Tensor) -> Tensor:
    """Return ``(d, min(n, d))`` orthonormal principal axes, whose span contains the solution."""
    if len(x) < x.shape[1]:
        basis = torch.linalg.qr(x.T.cpu()).Q.to(x)
        return basis @ _compute_principal_axes(x @ basis)
    return torch.linalg.eigh((x.T @ x).cpu().double()).eigenvectors.to(x)


def _minimize_objective(x: Tensor, labels: Tensor) -> Tensor:
    """Run L-BFGS on uncorrelated features whose last column is ones, for the biases.

    ``torch.optim.LBFGS`` takes no preconditioner, and a fixed one does not suit every class count:
    the curvature p (1 - p) falls by orders of magnitude as the classes separate.
    """
    class_count = int(labels.max()) + 1
    tolerance = len(x) * float(np.clip(_TOLERANCE * class_count**2, *_TOLERANCE_RANGE))
    penalty = F.pad(x.new_ones(x.shape[1] - 1), (0, 1))  # the biases are not penalized
    gram_diagonal = x.square().sum(0)
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_HISTORY_SIZE)

    weights = x.new_zeros(class_count, x.shape[1])
    loss, gradient, curvature = _evaluate_objective(weights, x, labels, penalty)
    for _ in range(_MAX_ITERATIONS):
        step = _compute_lbfgs_step(gradient, history, curvature * gram_diagonal + penalty)
        slope = float((gradient * step).sum())
        # A Newton step predicts a decrease of -slope / 2, which cannot exceed a nonnegative loss.
        if -slope / 2 > loss:
            step, slope = step * (2 * loss / -slope), -2 * loss
        while -slope >= tolerance:  # backtrack until Armijo's condition holds
            new_loss, new_gradient, curvature = _evaluate_objective(
                weights + step, x, labels, penalty
            )
            if new_loss <= loss + 1e-4 * slope:
                break
            step, slope = step / 4, slope / 4
        else:
            return weights
        weights += step
        gradient_change = new_gradient - gradient
        if (step * gradient_change).sum() > 0:
            history.append((step, gradient_change))
        loss, gradient = new_loss, new_gradient
    return weights


def _evaluate_objective(
    weights: Tensor, x: Tensor, labels: Tensor, penalty: Tensor
) -> tuple[float, Tensor, float]:
    """Return the objective, its gradient and the mean of p (1 - p) over samples and classes."""
    class_count = len(weights)
    logit_count = _LOGITS_PER_BLOCK.get(x.device.type, _LOGITS_PER_BLOCK["cpu"])
    block_size = max(logit_count // class_count, _MIN_BLOCK_SIZE)
    gradient = penalty * weights
    loss = (gradient * weights).sum(dtype=torch.float64) / 2
    sum_of_squares = torch.zeros_like(loss)
    for block, targets in zip(x.split(block_size), labels[None].split(block_size, 1), strict=True):
        log_p = (weights @ block.T).log_softmax(0)  # (class_count, block_size)
        target_log_p = log_p.gather(0, targets)
        loss -= target_log_p.sum(dtype=torch.float64)
        p = log_p.clamp_min_(_MIN_LOG_PROBABILITY).exp_()
        sum_of_squares += p.view(-1) @ p.view(-1)
        gradient.addmm_(p.scatter_(0, targets, target_log_p.expm1()), block)
    curvature = max(1 - float(sum_of_squares) / len(x), 1e-4) / class_count
    return float(loss), gradient, curvature


def _compute_lbfgs_step(
    gradient: Tensor, history: Sequence[tuple[Tensor, Tensor]], hessian_diagonal: Tensor
) -> Tensor:
    """Apply the two-loop recursion to ``history``, pairs of a step s and a gradient change y."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return a.view(-1) @ b.view(-1)

    step, alphas = -gradient, []
    for s, y in reversed(history):
        alphas.append(dot(s, step) / dot(s, y))
        step.addcmul_(y, alphas[-1], value=-1)
    step /= hessian_diagonal
    if history:
        s, y = history[-1]
        step *= dot(s, y) / dot(y, y / hessian_diagonal)
    for s, y in history:
        step.addcmul_(s, alphas.pop() - dot(y, step) / dot(s, y))
    return step
