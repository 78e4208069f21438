"""Muon: momentum whose matrix is made nearly orthogonal before it is applied.

This is ``torch.optim.Muon(adjust_lr_fn="match_rms_adamw")``, with the same state. It also takes
convolutions, treats all weights of one shape at once, and multiplies in a configurable dtype.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
UPDATE_RMS = 0.2  # about AdamW's, so that the two optimizers can share a learning rate


class Muon(torch.optim.Optimizer):
    """The Muon optimizer. A weight is flattened to a matrix of shape (out_channels, -1).

    ``dtype`` should be float32 where the hardware lacks bf16: emulating it is many times slower.
    A step never waits for the device, so with a tensor ``lr`` a CUDA graph can record it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        *,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        ns_steps: int = 5,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        settings = {"weight_decay": weight_decay, "momentum": momentum, "ns_steps": ns_steps}
        super().__init__(params, {"lr": lr, **settings})
        self.dtype = dtype  # not in the state: a run may resume on other hardware
        for group in self.param_groups:
            if invalid_shapes := [tuple(p.shape) for p in group["params"] if p.ndim < 2]:
                raise ValueError(
                    f"Muon needs weights of two or more axes, got shape {invalid_shapes[0]}. "
                    "Give biases and gains to AdamW."
                )

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        """Update all weights that have a gradient, in one batch per shape."""
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for weights in weights_by_shape.values():
                self._update_batch(weights, group)

    def _update_batch(self, weights: list[Any], group: dict[str, Any]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        grads = [weight.grad for weight in weights]
        momentum_buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_lerp_(momentum_buffers, grads, 1 - group["momentum"])
        nesterov_updates = torch._foreach_lerp(grads, momentum_buffers, group["momentum"])

        # The column order does not affect the result, and this one is contiguous for channels-last.
        stack = torch.stack([update.movedim(1, -1) for update in nesterov_updates])
        matrices = orthogonalize(stack.flatten(2).to(self.dtype), group["ns_steps"])
        step_size = group["lr"] * UPDATE_RMS * math.sqrt(max(matrices.shape[1:]))
        stack.copy_(matrices.unflatten(2, stack.shape[2:])).mul_(step_size)
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_sub_(weights, stack.movedim(-1, 2).unbind())


def orthogonalize(x: Tensor, steps: int) -> Tensor:
    """Move the singular values of ``(n, rows, columns)`` matrices to about 1, by Newton-Schulz."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT, steps).mT
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_min(1e-7)
    for _ in range(steps):
        # X <- a X + (b G + c G^2) X, with G = X X^T
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
