"""The objective is ``alignment(z) + regularizer(z)``. This is its first term."""

import torch
from torch import Tensor

from kerjepa_core.engine.distributed import DistributedContext, Group
from kerjepa_core.engine.validation import as_float, as_mask, check_count


def alignment(
    z: Tensor,
    *,
    anchors: int | None = None,
    mask: Tensor | None = None,
    local: bool = False,
    group: Group = None,
) -> Tensor:
    """Compute the mean squared distance from each view to the mean view of its image.

    The mean is over every dimension, d included, as in LeJEPA. The paper's mean of
    |z^i - z^j|^2 over pairs of K views is 2 d K / (K - 1) times this.

    Args:
        z: Embeddings of shape ``(views, n, d)`` or ``(views, n, tokens, d)``.
        anchors: Average only the first ``anchors`` views, the global ones, into the mean view.
        mask: Broadcasts to ``z.shape[:-1]``; False excludes a sample.
        local: Ignore torch.distributed. By default the mean is over the images of all ranks.
        group: The process group that shares the batch; by default all ranks.

    Returns:
        A scalar.

    Example:
        >>> loss = kj.alignment(torch.randn(6, 256, 16), anchors=2)
    """
    z, ranks = as_float(z), DistributedContext.from_group(local, group)
    if z.ndim < 3 or len(z) < 2 or (z.numel() == 0 and ranks.size == 1):
        raise ValueError(
            f"Expected embeddings of shape (views, n, d) or (views, n, tokens, d) with at least 2 "
            f"views, got {tuple(z.shape)}. Stack the views: torch.stack([z1, z2])."
        )
    check_count("anchors", anchors, maximum=len(z))
    if mask is None:
        squares = (z - z[:anchors].mean(0)).square()
        if ranks.size == 1:
            return squares.mean()
        count = z.new_full((), z.numel())
    else:
        valid = as_mask(mask, z)[..., None]
        z, anchor_counts = z.where(valid, 0), valid[:anchors].sum(0)
        valid = valid & (anchor_counts > 0)  # a sample without a valid anchor has no target
        squares = (z - z[:anchors].sum(0) / anchor_counts.clamp_min(1)).where(valid, 0).square()
        count = valid.sum().to(z.dtype) * z.shape[-1]
    local_sum = squares.sum()
    total, count = ranks.all_reduce(torch.stack([local_sum.detach(), count]))
    # DDP averages gradients over ranks, so multiply by the world size.
    return (total + ranks.size * (local_sum - local_sum.detach())) / count.clamp_min(1)
