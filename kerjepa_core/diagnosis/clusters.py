"""Heuristics that detect clusters. They classify a rejection and do not affect its p-value."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from kerjepa_core.diagnosis.spectrum import compute_principal_axes

BIN_COUNT = 48


def find_bimodal_direction(z: Tensor) -> Tensor | None:
    """Find a principal or coordinate axis along which the embeddings have separate modes.

    Args:
        z: Embeddings of shape ``(n, d)``.

    Returns:
        A unit vector of shape ``(d,)``, or None if no axis has a significant histogram dip.
    """
    axes = compute_principal_axes(z)[:, :8]
    depths = _compute_dip_depths(z @ axes)
    if depths.max() > 0:
        return axes[:, depths.argmax()]
    # Testing all d coordinates needs a stricter threshold. Dips in most of them indicate
    # quantization, as in binary codes, rather than clusters.
    depths = _compute_dip_depths(z)
    if depths.max() > 5.5 and depths.median() == 0:
        return (torch.arange(z.shape[1]) == depths.argmax()).to(z)
    return None


def compute_neighbor_distance_ratio(z: Tensor) -> float:
    """Compare the median nearest-neighbor distance with that of an unclustered surrogate sample.

    The surrogate has the same radii and about the same covariance, so neither low rank nor heavy
    tails lower the ratio. Duplicates and many small clusters, which no projection shows, do.

    Args:
        z: Embeddings of shape ``(n, d)``, of which the first 1024 are used.

    Returns:
        The embeddings' distance divided by the surrogate's, about 1 without clusters.
    """
    z = z[:1024] - z[:1024].mean(0)
    radii = z.norm(dim=1, keepdim=True)
    mixing = torch.randn(len(z), len(z), generator=torch.Generator().manual_seed(0)).to(z)
    surrogate = radii * normalize(mixing @ normalize(z))
    distance, surrogate_distance = (
        torch.cdist(x, x).fill_diagonal_(torch.inf).amin(1).median() for x in (z, surrogate)
    )
    eps = 1e-6 * radii.median()
    return float((distance + eps) / (surrogate_distance + eps))


def _compute_dip_depths(projections: Tensor) -> Tensor:
    """Return each column's deepest histogram dip in standard errors, or 0 if not significant."""
    n, column_count = projections.shape
    low, high = (projections.kthvalue(k, 0).values for k in (1 + n // 200, n - n // 200))
    position = ((projections - low) / (high - low)).nan_to_num(0).clamp(-1, 2)
    in_range = ((position >= 0) & (position <= 1)).to(projections)
    bin_index = (position * BIN_COUNT).long().clamp(0, BIN_COUNT - 1)
    histogram = projections.new_zeros(BIN_COUNT, column_count).scatter_add(0, bin_index, in_range)
    depths = []
    for width in (3, 8, 14):  # sliding windows detect a dip wherever the bin edges fall
        counts = histogram.unfold(0, width, 1).sum(-1)
        peaks = counts.cummax(0).values.minimum(counts.flip(0).cummax(0).values.flip(0))
        depth = (peaks - counts) / (peaks + counts).clamp_min(1).sqrt()
        depths.append(depth.where((depth > 4) & (counts < 0.7 * peaks), 0).amax(0))
    return torch.stack(depths).amax(0)
