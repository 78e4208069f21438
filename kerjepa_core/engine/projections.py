"""The mean of a formula over one-dimensional projections of a batch, with its gradient.

A projection is one batch projected on one direction, t_i = theta . z_i. At each frequency omega,
the formula receives a few means over the n samples. This module computes those means, and
backpropagates the formula's derivatives in them to the samples.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_thread_count, get_widest_dtype, matmul
from kerjepa_core.engine.blocks import get_direction_block_size
from kerjepa_core.engine.cuda import get_fused_reduction
from kerjepa_core.engine.distributed import EstimatorTask
from kerjepa_core.engine.fourier_features import FourierFeatures, allocate_feature_buffer

PHASES_PER_THREAD = 2**19  # phases omega * t in one block, which then fits the CPU cache
_MAX_FUSED_FREQUENCIES = 16  # the Triton kernel holds all frequencies in registers


class ProjectionMeans(NamedTuple):
    """Sample means of cos(omega t), sin(omega t), s(t) times each of them, and s(t)^2."""

    cos: Any
    sin: Any
    s_cos: Any = 0.0
    s_sin: Any = 0.0
    s_s: Any = 0.0


@dataclass
class ProjectionFormula:
    """sum_k a_k F(means at omega_k). Both functions are elementwise.

    Attributes:
        term: Maps ``(means, omega, psi, 1 / (n - 1))`` to F and half of its derivative in each
            mean. psi is a constant for each frequency.
        score: Maps t to s(t) and s'(t). If None, only the cos and sin means are computed.
        fused_cache: The Triton kernels built from this formula.
        feature_buffers: CPU memory that consecutive calls reuse.
    """

    term: Callable[[ProjectionMeans, Tensor, Tensor, Any], tuple[Tensor, ProjectionMeans]]
    score: Callable[[Tensor], Sequence[Any]] | None = None
    fused_cache: dict[Any, Any] = field(default_factory=dict, init=False)
    feature_buffers: dict[torch.dtype, Tensor] = field(default_factory=dict, init=False)

    def compute_flat_term(self, *inputs: Tensor) -> tuple[Any, ...]:
        """Call ``term`` with the means and their derivatives as separate values, for Triton."""
        value, grad_means = self.term(ProjectionMeans(*inputs[:5]), *inputs[5:])
        return value, *grad_means


def reduce_projections(
    formula: ProjectionFormula, z: Tensor, directions: Tensor, spectrum: Tensor, task: EstimatorTask
) -> tuple[Tensor, Tensor]:
    """Average ``formula`` over the projections of each batch, in the dtype of ``directions``.

    Args:
        formula: The value of one projection.
        z: Samples of shape ``(batches, n, d)``.
        directions: Shape ``(slices, d)``.
        spectrum: omega, a and psi at k frequencies. Shape ``(3, k, slices)``, or ``(3, k, 1)`` if
            all slices share them.
        task: The estimator, and this rank's shard of the directions.

    Returns:
        This rank's part of the values, ``(batches,)``, and of their gradient, ``(batches, n, d)``.
    """
    (batch_count, n, d), slices = z.shape, len(directions)
    samples = z.flatten(0, 1).to(directions.dtype)
    block_size = min(slices, get_direction_block_size(z))
    values = z.new_zeros(batch_count, dtype=get_widest_dtype(z))
    grad = samples.new_zeros(d, batch_count * n)
    with _select_reduction(formula, z, spectrum, block_size * batch_count) as reduce:
        for block in task.get_local_blocks(slices, block_size):
            t = matmul(directions[block], samples.T)
            block_spectrum = spectrum
            if spectrum.shape[2] > 1:
                block_spectrum = spectrum[..., block, None].expand(-1, -1, -1, batch_count)
                block_spectrum = block_spectrum.flatten(2)
            block_values = reduce(t.view(-1, n), block_spectrum, task.unbiased, task.gradient)
            values += block_values.view(-1, batch_count).sum(0, dtype=values.dtype)
            if task.gradient:  # reduce() has overwritten t with its gradient
                grad.add_(matmul(directions[block].T, t), alpha=1 / slices)
            del t  # so that the next block reuses its memory
    return values / slices, grad.T.contiguous().view_as(z)


@contextmanager
def _select_reduction(
    formula: ProjectionFormula, z: Tensor, spectrum: Tensor, projection_count: int
) -> Iterator[Callable[[Tensor, Tensor, bool, bool], Tensor]]:
    """Yield the Triton kernel if one applies, else the eager reduction with a reused buffer."""
    if z.dtype == torch.float32 and spectrum.shape[1] <= _MAX_FUSED_FREQUENCIES:
        functions = formula.compute_flat_term, formula.score
        if fused := get_fused_reduction("projections", functions, z, formula.fused_cache):
            yield fused
            return
    # The buffer leaves the cache while it is in use, so concurrent calls never share it.
    previous_buffer = formula.feature_buffers.pop(spectrum.dtype, None) if z.is_cpu else None
    reduction = _EagerReduction(formula, spectrum[0], projection_count, z.shape[1], previous_buffer)
    yield reduction
    if z.is_cpu:  # CUDA's caching allocator already reuses memory
        formula.feature_buffers[spectrum.dtype] = reduction.buffer


class _EagerReduction:
    """Reduces projections with torch operations, in chunks whose features fit the cache."""

    def __init__(
        self,
        formula: ProjectionFormula,
        omega: Tensor,
        projection_count: int,
        n: int,
        previous_buffer: Tensor | None,
    ) -> None:
        max_phases = PHASES_PER_THREAD * get_thread_count() if omega.is_cpu else 2**24
        chunk_count = math.ceil(projection_count / max(1, max_phases // (n * len(omega))))
        self.formula, self.chunk_size = formula, math.ceil(projection_count / chunk_count)
        self.buffer, self.zero_frequency_count = allocate_feature_buffer(
            omega, self.chunk_size, n, previous_buffer
        )

    def __call__(self, t: Tensor, spectrum: Tensor, unbiased: bool, gradient: bool) -> Tensor:
        """Return the value of each projection in ``t``, and overwrite ``t`` with its gradient."""
        chunks = t.split(self.chunk_size)
        shared = spectrum.shape[2] == 1
        spectra = [spectrum] * len(chunks) if shared else spectrum.split(self.chunk_size, -1)
        features = {
            size: FourierFeatures(self.buffer, self.zero_frequency_count, size)
            for size in {len(chunks[0]), len(chunks[-1])}
        }
        values = [
            self._reduce_chunk(features[len(chunk)], chunk, chunk_spectrum, unbiased, gradient)
            for chunk, chunk_spectrum in zip(chunks, spectra, strict=True)
        ]
        return torch.cat(values)

    def _reduce_chunk(
        self, features: FourierFeatures, t: Tensor, spectrum: Tensor, unbiased: bool, gradient: bool
    ) -> Tensor:
        (omega, a, psi), n, score = spectrum.unbind(), t.shape[1], self.formula.score
        s, s_slope = score(t) if score else (None, 0.0)
        s_s = s.square().mean(1) if s is not None and unbiased else 0.0
        cos, sin, s_cos, s_sin = features.compute_means(omega, t, s)
        means = ProjectionMeans(cos, sin, s_cos, s_sin, s_s)
        term, grad = self.formula.term(means, omega, psi, 1 / (n - 1))
        values = (a * term).sum(0)
        if not gradient:
            return values

        # sin' = omega cos and cos' = -omega sin
        weight = a * (2 / n)
        if s is None:
            amplitudes = torch.stack([grad.sin, -grad.cos]).mul_(weight * omega)
            t.copy_(features.compute_weighted_sum(amplitudes)[0])
            return values

        # (s cos)' = s cos' + s' cos, so the gradient is base + s times_s + s' times_slope.
        amplitudes = torch.stack(
            [grad.sin, -grad.cos, grad.s_sin, -grad.s_cos, grad.s_cos, grad.s_sin]
        )
        amplitudes[:4].mul_(weight * omega)
        slope_amplitudes = amplitudes[4:].mul_(weight)
        if isinstance(s_slope, float):
            amplitudes[:2].add_(slope_amplitudes, alpha=s_slope)
            base, times_s = features.compute_weighted_sum(amplitudes[:4])
        else:
            base, times_s, times_slope = features.compute_weighted_sum(amplitudes)
            base.addcmul_(times_slope, s_slope)
        if unbiased:  # (s^2)' = 2 s s'
            times_s += (a * grad.s_s).sum(0)[:, None] * (4 / n) * s_slope
        torch.addcmul(base, times_s, s, out=t)
        return values
