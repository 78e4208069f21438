"""Private torch APIs that have no public equivalent. Each has a test of the behaviour we need.

Training uses two more: torch's ``_foreach`` operations in Muon, and timm's ``_pos_embed``.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack


def sample_gamma_like(like: Tensor, shape: float, generator: torch.Generator | None) -> Tensor:
    """Sample Gamma(shape, 1) elementwise. torch.distributions.Gamma accepts no generator."""
    return torch._standard_gamma(torch.full_like(like, shape), generator)


def are_transforms_active() -> bool:
    """Return whether the caller runs inside a ``torch.func`` transform."""
    return torch._C._are_functorch_transforms_active()


def suspend_transforms() -> AbstractContextManager:
    """Create plain tensors inside a ``torch.func`` transform, which may then outlive it."""
    return temporarily_clear_interpreter_stack() if are_transforms_active() else nullcontext()


def enable_forward_ad() -> AbstractContextManager:
    """Enable forward-mode differentiation, which torch disables inside a custom ``jvp``."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(True)


def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Compute ``a @ b`` for float32 CPU matrices through oneDNN, which ``@`` cannot select."""
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")
