"""The scale and covariance spectrum of embeddings, cheap enough to compute after every epoch."""

import torch
from torch import Tensor

# Embeddings have collapsed if their standard deviation is below this fraction of the prior's.
COLLAPSE_THRESHOLD = 0.05


def compute_spectrum(z: Tensor) -> Tensor:
    """Compute the eigenvalues of the sample covariance.

    Args:
        z: Embeddings of shape ``(..., n, d)``.

    Returns:
        The float64 eigenvalues in descending order, of shape ``(..., min(n - 1, d))``.
    """
    n, d = z.shape[-2:]
    z = z.detach().double()
    z = z - z.mean(-2, keepdim=True)
    gram = z.mT @ z if n > d else z @ z.mT  # the smaller matrix has the same nonzero eigenvalues
    return torch.linalg.eigvalsh(gram).flip(-1)[..., : n - 1].clamp_min(0) / (n - 1)


def compute_principal_axes(z: Tensor) -> Tensor:
    """Compute the principal axes whose variance exceeds rounding error.

    Args:
        z: Embeddings of shape ``(n, d)``.

    Returns:
        Unit columns of shape ``(d, rank)``, in descending order of variance.
    """
    z = z - z.mean(0)
    is_wide = len(z) <= z.shape[1]
    variances, axes = torch.linalg.eigh(z @ z.T if is_wide else z.T @ z)
    axes = axes[:, variances >= 1e-10 * variances[-1]].flip(1)
    return torch.nn.functional.normalize(z.T @ axes, dim=0) if is_wide else axes


def compute_rank_from_spectrum(variances: Tensor) -> Tensor:
    """Compute the effective rank, exp(entropy of the normalized eigenvalues).

    Args:
        variances: Covariance eigenvalues of shape ``(..., k)``.

    Returns:
        A tensor of shape ``(...)``: k if the eigenvalues are equal, and 0 if all are zero.
    """
    total = variances.sum(-1, keepdim=True)
    rank = torch.special.entr(variances / total).sum(-1).exp()
    return rank.where(total.squeeze(-1) != 0, 0)


def compute_effective_rank(z: Tensor) -> Tensor:
    """Compute the effective rank of the embeddings' covariance, which ignores their scale.

    Args:
        z: Embeddings of shape ``(..., n, d)``.

    Returns:
        A float64 tensor of shape ``(...)``, NaN if ``z`` is not finite.
    """
    if not z.isfinite().all():
        return z.new_full(z.shape[:-2], torch.nan, dtype=torch.float64)
    return compute_rank_from_spectrum(compute_spectrum(z))


def compute_rms_std(z: Tensor) -> Tensor:
    """Compute the root mean square of the per-coordinate standard deviations.

    Args:
        z: Embeddings of shape ``(..., n, d)``.

    Returns:
        A float64 tensor of shape ``(...)``.
    """
    return z.detach().double().var(-2).mean(-1).sqrt()
