"""The maximum mean discrepancy between two samples; Gretton et al. (2012), Section 2.2."""

from typing import Any

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_widest_dtype
from kerjepa_core.engine.autograd import Estimate
from kerjepa_core.engine.distributed import DistributedContext, EstimatorTask
from kerjepa_core.engine.pairs import PairFormula, reduce_weighted_pairs
from kerjepa_core.engine.validation import as_float
from kerjepa_core.losses.discrepancy import KernelDiscrepancy
from kerjepa_core.losses.kernels import Kernel


class TwoSampleMMD(KernelDiscrepancy):
    """The squared MMD between two samples, in O((n + m)^2 d) time and O((n + m) d) memory.

    It estimates::

        MMD^2 = mean_ij k(x_i, x_j) - 2 mean_ij k(x_i, y_j) + mean_ij k(y_i, y_j)

    Maps ``x`` of shape ``(..., n, d)`` and ``y`` of shape ``(..., m, d)`` to a scalar, with
    gradients for both. Any distribution that can be sampled can thus serve as a prior.

    Args:
        kernel: By default ``GaussianKernel()``. An omitted gamma is 1 / d, which suits unit
            variance; "median" uses the distances in x and y pooled.
        options: ``estimator``, ``local`` and ``group``, as in ``Discrepancy``. The U-statistic
            excludes i = j from the first and the last mean.

    Example:
        >>> x, y = torch.randn(256, 16, requires_grad=True), torch.rand(1000, 16)
        >>> kj.TwoSampleMMD(kernel=kj.EnergyKernel())(x, y).backward()
    """

    has_prior = False

    def __init__(self, *, kernel: Kernel | None = None, **options: Any) -> None:
        super().__init__(kernel=kernel, **options)
        self._validate_options()

    def forward(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        """Compute the loss of each pair of batches, and average over them.

        Args:
            x: Shape ``(..., n, d)``.
            y: Shape ``(..., m, d)``. The leading dimensions of x and y are broadcast.

        Returns:
            A scalar.
        """
        return super().forward(self._pool_samples(x, y))

    def values(self, x: Tensor, y: Tensor) -> Tensor:  # type: ignore[override]
        """Return the loss of each pair of batches, in the shape of the leading dimensions."""
        return super().values(self._pool_samples(x, y))

    def _pool_samples(self, x: Tensor, y: Tensor) -> Tensor:
        """Concatenate x and y, and append a column that is 1 for x and 0 for y."""
        x, y = as_float(x), as_float(y)
        shapes = f"got {tuple(x.shape)} and {tuple(y.shape)}"
        if min(x.ndim, y.ndim) < 2 or x.shape[-1] != y.shape[-1] or x.shape[-1] == 0:
            raise ValueError(f"Expected x and y of shapes (..., n, d) and (..., m, d), {shapes}.")
        min_count = 2 if self.estimator == "u" else 1
        is_sharded = DistributedContext.from_group(self.local, self.group).size > 1
        if min(x.shape[-2], y.shape[-2]) < min_count and not is_sharded:
            raise ValueError(f"estimator={self.estimator!r} needs n, m >= {min_count}, {shapes}.")
        sizes = zip(reversed(x.shape[:-2]), reversed(y.shape[:-2]), strict=False)
        if any(a != b and min(a, b) != 1 for a, b in sizes):
            raise ValueError(f"The leading dimensions of x and y must broadcast, {shapes}.")
        leading_shape = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
        labelled = [torch.nn.functional.pad(z, (0, 1), value=i) for z, i in ((x, 1.0), (y, 0.0))]
        return torch.cat([z.expand(*leading_shape, -1, -1) for z in labelled], dim=-2)

    def _get_dimension(self, samples: Tensor) -> int:
        return samples.shape[-1] - 1

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        d, is_x = self._get_dimension(samples), samples[..., -1].detach()
        kernel = self.kernel_at(d)
        formula = self._get_or_create_cached(
            d, lambda: PairFormula(lambda u, nx, ny: kernel.profile(u, 1), sharpness=kernel.slope)
        )
        groups = torch.stack([is_x, 1 - is_x], dim=-1).to(get_widest_dtype(samples))
        n, m = groups.sum(1).unbind(-1)
        # A pair has the weight 1 / n^2 in x, -1 / (n m) across, and 1 / m^2 in y.
        pair_counts = [task.count_pairs(n), -n * m, -n * m, task.count_pairs(m)]
        weights = torch.stack(pair_counts, dim=-1).reciprocal().view(-1, 2, 2)
        values, grad = reduce_weighted_pairs(formula, samples[..., :d], groups, weights, task)
        return values, torch.nn.functional.pad(grad, (0, 1))

    def _validate_options(self) -> None:
        if self.block_size is not None:
            raise ValueError(
                "TwoSampleMMD does not support `block_size`, because a random block could miss the "
                "smaller sample. Shuffle x and y, and reshape each to (blocks, samples, d)."
            )
        super()._validate_options()
