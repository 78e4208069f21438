"""One block of ``reduce_projections`` as a Triton kernel, which keeps cos and sin in registers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from kerjepa_core.engine.cuda.trace import translate_to_triton


class FusedProjectionReduction:
    """Evaluates a projection formula and its gradient, with one program for each projection.

    Args:
        term: Maps the five means, omega, psi and 1 / (n - 1) to a value and five half-derivatives.
        score: Maps t to s(t) and s'(t), or is None.
        like: Gives the device and the dtype.
    """

    def __init__(
        self,
        term: Callable[..., Sequence[Any]],
        score: Callable[[Tensor], Sequence[Any]] | None,
        like: Tensor,
    ) -> None:
        self.has_score = score is not None
        self.term, self.term_constants = translate_to_triton(term, 8, like)
        self.score, self.score_constants = translate_to_triton(
            score or (lambda t: (0.0, 0.0)), 1, like
        )

    def __call__(self, t: Tensor, spectrum: Tensor, unbiased: bool, gradient: bool) -> Tensor:
        """Return the value of each projection in ``t``, and overwrite ``t`` with its gradient.

        ``unbiased`` is unused: ``term`` already contains the U-statistic's correction.
        """
        (projection_count, n), k = t.shape, spectrum.shape[1]
        values = self.term_constants.new_empty(projection_count)
        spectrum = spectrum.expand(3, k, projection_count)
        with torch.cuda.device_of(t):
            _reduce_projection[(projection_count,)](
                *(t, spectrum, values, self.term_constants, self.score_constants),
                *(*spectrum.stride(), n, k, int(gradient), 1 / n, 1 / (n - 1)),
                term=self.term,
                score=self.score,
                has_score=self.has_score,
                padded_k=triton.next_power_of_2(k),
                block_size=64,
                num_warps=2,
            )
        return values


@triton.jit
def _compute_cos_sin(omega: tl.tensor, t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Use the hardware approximations, whose error is about that of a float32 phase."""
    phase = omega[:, None] * t[None, :]
    return libdevice.fast_cosf(phase), libdevice.fast_sinf(phase)


# Sizes and strides are not specialized, so a new batch size does not trigger a recompilation.
@triton.jit(
    do_not_specialize=[
        "plane_stride",
        "frequency_stride",
        "projection_stride",
        "n",
        "k",
        "gradient",
    ],
    do_not_specialize_on_alignment=["spectrum"],
)
def _reduce_projection(
    projection: tl.tensor,
    spectrum: tl.tensor,
    values: tl.tensor,
    term_constants: tl.tensor,
    score_constants: tl.tensor,
    plane_stride: tl.tensor,
    frequency_stride: tl.tensor,
    projection_stride: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    gradient: tl.tensor,
    inverse_n: tl.tensor,
    u_correction: tl.tensor,
    term: tl.constexpr,
    score: tl.constexpr,
    has_score: tl.constexpr,
    padded_k: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Reduce one projection. The first loop computes the means, the second the gradient."""
    projection += tl.program_id(0).to(tl.int64) * n
    frequency_index = tl.arange(0, padded_k)
    spectrum += tl.program_id(0) * projection_stride + frequency_index * frequency_stride
    omega = tl.load(spectrum, frequency_index < k, 0.0).to(tl.float32)
    a = tl.load(spectrum + plane_stride, frequency_index < k, 0.0).to(tl.float32)
    psi = tl.load(spectrum + 2 * plane_stride, frequency_index < k, 0.0).to(tl.float32)

    zeros = tl.zeros([padded_k, block_size], tl.float32)
    sum_cos, sum_sin, sum_s_cos, sum_s_sin = zeros, zeros, zeros, zeros
    sum_s_s = tl.zeros([block_size], tl.float32)
    for start in range(0, n, block_size):
        i = start + tl.arange(0, block_size)
        t = tl.load(projection + i, i < n, 0.0).to(tl.float32)
        cos, sin = _compute_cos_sin(omega, t)
        in_bounds = (i < n).to(tl.float32)[None, :]
        sum_cos += in_bounds * cos
        sum_sin += in_bounds * sin
        if has_score:
            s, slope = score(score_constants, t)
            s = tl.where(i < n, s, 0.0)
            sum_s_cos += s[None, :] * cos
            sum_s_sin += s[None, :] * sin
            sum_s_s += s * s
    value, grad_cos, grad_sin, grad_s_cos, grad_s_sin, grad_s_s = term(
        term_constants,
        tl.sum(sum_cos, 1) * inverse_n,
        tl.sum(sum_sin, 1) * inverse_n,
        tl.sum(sum_s_cos, 1) * inverse_n,
        tl.sum(sum_s_sin, 1) * inverse_n,
        tl.zeros_like(a) + tl.sum(sum_s_s) * inverse_n,
        omega,
        psi,
        tl.zeros_like(a) + u_correction,
    )
    tl.store(values + tl.program_id(0), tl.sum(a * value))

    a *= 2 * inverse_n
    cos_weight, sin_weight = (a * omega * grad_sin)[:, None], (-a * omega * grad_cos)[:, None]
    s_cos_weight, s_sin_weight = (a * grad_s_cos)[:, None], (a * grad_s_sin)[:, None]
    s_s_weight = tl.sum(a * grad_s_s)
    for start in range(0, n * gradient, block_size):
        i = start + tl.arange(0, block_size)
        t = tl.load(projection + i, i < n, 0.0).to(tl.float32)
        cos, sin = _compute_cos_sin(omega, t)
        grad_terms = cos_weight * cos + sin_weight * sin
        if has_score:
            s, slope = score(score_constants, t)
            slope += tl.zeros_like(t)
            grad_terms += (s[None, :] * omega[:, None]) * (s_sin_weight * cos - s_cos_weight * sin)
            grad_terms += slope[None, :] * (s_cos_weight * cos + s_sin_weight * sin)
            grad = tl.sum(grad_terms, 0) + 2 * s_s_weight * s * slope
        else:
            grad = tl.sum(grad_terms, 0)
        tl.debug_barrier()  # all threads must finish reading before the overwrite
        tl.store(projection + i, grad, i < n)
