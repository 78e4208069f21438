"""cos(omega t) and sin(omega t) for a chunk of projections t, and their weighted sums."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from kerjepa_core.engine.arithmetic import get_thread_count, write_cos_sin


def allocate_feature_buffer(
    omega: Tensor, projection_count: int, n: int, previous_buffer: Tensor | None = None
) -> tuple[Tensor, int]:
    """Allocate the cos/sin buffer for ``projection_count`` projections of ``n`` samples each.

    Args:
        omega: Frequencies of shape ``(k, slices)`` or ``(k, 1)``.
        projection_count: The largest chunk that ``FourierFeatures`` will hold.
        n: The number of samples.
        previous_buffer: An earlier buffer of the same dtype, reused if its shape matches.

    Returns:
        The buffer, ``(2, k, projection_count + 1, n)``, and the number of leading zero
        frequencies (0 or 1), whose constant features are already filled in.
    """
    # One projection of padding avoids a power-of-two stride, which causes cache conflicts.
    buffer, shape = previous_buffer, (2, len(omega), projection_count + 1, n)
    if buffer is None or buffer.shape != shape:
        with torch.inference_mode(False):  # a later call may write to it outside inference mode
            buffer = torch.empty(shape, dtype=omega.dtype, device=omega.device)
    # On a GPU, reading omega would synchronize the device.
    zero_frequency_count = int(omega.is_cpu and not omega[0].any())
    buffer[0, :zero_frequency_count], buffer[1, :zero_frequency_count] = 1, 0
    return buffer, zero_frequency_count


class FourierFeatures:
    """The cos and sin features of ``projection_count`` projections at k frequencies.

    A cache-sized chunk takes so little time that creating views would be a noticeable overhead,
    so all views of ``buffer`` are created here, once.
    """

    def __init__(self, buffer: Tensor, zero_frequency_count: int, projection_count: int) -> None:
        _, k, self.capacity, self.n = buffer.shape
        self.zero_frequency_count = zero_frequency_count
        self.features, self.buffer_rows = buffer[:, :, :projection_count], buffer.view(-1, self.n)
        self.nonconstant_features = self.features[:, zero_frequency_count:].unbind()
        self.by_projection = self.features.flatten(0, 1).permute(1, 2, 0)  # (projections, n, 2 k)
        self.sums = buffer.new_zeros(4, k, projection_count)
        self.plain_sums = self.sums[:2]
        self.score_sums = self.sums[2:].view(2 * k, projection_count)
        self.means, self.ones = self.sums.unbind(), buffer.new_ones(self.n)
        # For small n, NumPy's matmul is faster than single-threaded torch matmul or sum.
        self.use_numpy = buffer.is_cpu and get_thread_count() == 1 and self.n <= 512

    def compute_means(self, omega: Tensor, t: Tensor, s: Tensor | None) -> tuple[Tensor, ...]:
        """Fill the buffer with the features of ``t``, and average them over the samples.

        Args:
            omega: Frequencies of shape ``(k, projections)`` or ``(k, 1)``.
            t: Projections of shape ``(projections, n)``.
            s: The score at ``t``, or None to leave the last two means at zero.

        Returns:
            The means of cos, sin, s cos and s sin, each of shape ``(k, projections)``.
        """
        write_cos_sin(omega[self.zero_frequency_count :, :, None], t, *self.nonconstant_features)
        self.plain_sums.copy_(
            self._matmul(self.features, self.ones) if self.use_numpy else self.features.sum(-1)
        )
        if s is not None:
            self.score_sums.copy_(self._matmul(s[:, None], self.by_projection)[:, 0].T)
        self.sums.div_(self.n)
        return self.means

    def compute_weighted_sum(self, amplitudes: Tensor) -> tuple[Tensor, ...]:
        """Compute sum_k A_k cos(omega_k t) + B_k sin(omega_k t) from the stored features.

        Args:
            amplitudes: m consecutive pairs (A, B), of shape ``(2 m, k, projections)``.

        Returns:
            m tensors of shape ``(projections, n)``.
        """
        amplitude_count, k, projection_count = amplitudes.shape
        weights = amplitudes.view(-1, projection_count).T.contiguous()
        if not (weights.is_cpu and weights.dtype == torch.float32):
            return (weights.view(projection_count, -1, 2 * k) @ self.by_projection.mT).unbind(1)
        # embedding_bag is several times as fast as a batch of such small matrix products.
        bags = _get_bag_indices(projection_count, amplitude_count // 2, 2 * k, self.capacity)
        sums = torch.embedding_bag(self.buffer_rows, *bags, per_sample_weights=weights.view(-1))[0]
        return sums.view(projection_count, -1, self.n).unbind(1)

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not self.use_numpy:
            return a @ b
        with np.errstate(all="ignore"):
            return torch.from_numpy(a.numpy() @ b.numpy())


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def _get_bag_indices(
    projection_count: int, sum_count: int, feature_count: int, capacity: int
) -> tuple[Tensor, Tensor]:
    """Return ``embedding_bag``'s indices and offsets: one bag for each projection and sum."""
    projection = torch.arange(projection_count, dtype=torch.int32, device="cpu")
    feature = torch.arange(feature_count, dtype=torch.int32, device="cpu")
    indices = projection[:, None, None] + feature * capacity
    indices = indices.expand(projection_count, sum_count, feature_count).flatten()
    return indices, torch.arange(0, len(indices), feature_count, dtype=torch.int32, device="cpu")
