"""Selects the dtype and the routine that suit a tensor's device."""

import math

import numpy as np
import torch
from torch import Tensor

from kerjepa_core.engine.private_torch import onednn_matmul

_HAS_AVX512 = (
    torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)
_HALF, _ONE = (torch.tensor(x, dtype=torch.float32, device="cpu") for x in (0.5, 1.0))


def get_widest_dtype(z: Tensor) -> torch.dtype:
    """Return float64, or float32 if the device of ``z`` lacks it."""
    return torch.float32 if z.is_mps else torch.float64


def get_thread_count() -> int:
    """Return the CPU thread count that blocks are sized for, capped to bound their memory."""
    return min(torch.get_num_threads(), 8)


def has_full_precision_matmul(z: Tensor) -> bool:
    """Return False if float32 matmul may round to TF32 or bfloat16 on the device of ``z``."""
    backend = torch.backends.cuda if z.is_cuda else torch.backends.mkldnn
    return backend.matmul.fp32_precision in ("none", "ieee")


def get_phase_dtype(z: Tensor, frequencies: Tensor) -> torch.dtype:
    """Select the dtype of the projections of ``z``, so that the phases omega * t stay accurate.

    Args:
        z: Samples of shape ``(batches, n, d)``.
        frequencies: Non-negative frequencies, of any shape.

    Returns:
        The dtype of ``z``, or a wider one if matmul rounds or the phases are large.
    """
    if not has_full_precision_matmul(z):
        return get_widest_dtype(z)
    # float32 rounds a phase of 1000 radians by 1e-4. On a GPU, this check would synchronize.
    large_phases = (
        z.is_cpu and max(abs(float(x)) for x in z.aminmax()) * float(frequencies.mean()) > 1e3
    )
    return torch.float64 if large_phases else z.dtype


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply matrices, through oneDNN where it is faster: on AMD CPUs, MKL does not use AVX-512.

    Args:
        a: Shape ``(..., rows, inner)``.
        b: Shape ``(..., inner, columns)``, with the same leading dimensions.

    Returns:
        ``a @ b``.
    """
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    is_single_large = a.numel() == rows * inner and min(rows, inner, columns) >= 32
    if not (_HAS_AVX512 and is_single_large and a.is_cpu and a.dtype == torch.float32):
        return a @ b
    result = onednn_matmul(a.reshape(rows, inner), b.reshape(inner, columns))
    return result.view(*a.shape[:-1], columns)


def compute_root_and_inverse(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return sqrt(x) and its reciprocal, which is 0 at x = 0. Their derivatives are finite."""
    min_x = torch.finfo(x.dtype).tiny ** 0.35  # the reciprocal's fifth power cannot overflow
    inverse = torch.where(x == 0, math.inf, x).clamp_min(min_x).rsqrt()
    return x * inverse, inverse


def write_cos_sin(omega: Tensor | float, t: Tensor, cos: Tensor, sin: Tensor) -> None:
    """Compute cos(omega t) and sin(omega t) in place, through NumPy if torch has few threads.

    Args:
        omega: Frequencies that broadcast against ``t``.
        t: Projections.
        cos, sin: Outputs, with the broadcast shape.
    """
    is_cpu_float32 = t.is_cpu and t.dtype == torch.float32
    with np.errstate(invalid="ignore"):
        if is_cpu_float32 and _HAS_AVX512 and get_thread_count() <= 4:
            # With x = tan(phase / 2), sin = 2 x / (1 + x^2) and cos = 1 - x sin.
            x = torch.mul(t, omega / 2, out=cos)
            np.tan(half_phase := x.numpy(), out=half_phase)
            torch.div(x, torch.addcmul(_HALF, x, x, value=0.5, out=sin), out=sin)
            torch.addcmul(_ONE, x, sin, value=-1, out=cos)
        elif is_cpu_float32 and get_thread_count() == 1:
            phase = torch.mul(t, omega, out=sin).numpy()
            np.cos(phase, out=cos.numpy())
            np.sin(phase, out=phase)
        else:
            torch.cos(torch.mul(t, omega, out=sin), out=cos)
            sin.sin_()
