"""Connects estimators with hand-written gradients to autograd, torch.compile and other ranks.

An estimator returns its gradient together with its value, so the backward pass is one
multiplication and saves nothing larger than the input. A second derivative is the forward-mode
derivative of that gradient, so it needs no formula of its own and takes linear memory too.
"""

import itertools
import math
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kerjepa_core.engine.arithmetic import get_widest_dtype
from kerjepa_core.engine.cuda.graphs import CUDAGraphCache
from kerjepa_core.engine.derivatives import EstimatorCall, apply_chain_rule, apply_estimator
from kerjepa_core.engine.distributed import DistributedContext, EstimatorTask, Group
from kerjepa_core.engine.private_torch import are_transforms_active, suspend_transforms
from kerjepa_core.engine.random_blocks import count_blocks, sample_sort_keys
from kerjepa_core.engine.validation import as_float, as_mask

T = TypeVar("T")
Estimate = tuple[Tensor, Tensor]
"""One value per batch, and its gradient. The gradient is undefined unless it was requested."""

# A compiled graph cannot hold a Python object, so it holds a module's key in this registry.
_MODULE_REGISTRY = weakref.WeakValueDictionary[str, "EstimatorModule"]()
_KEY_COUNTER = itertools.count()


class EstimatorModule(nn.Module):
    """Base class of the losses that compute their own gradient. Subclasses implement _estimate."""

    estimator: str
    local: bool
    group: Group
    generator: torch.Generator | None
    block_size: int | None

    def __init__(self) -> None:
        super().__init__()
        self._reset_cache()

    def forward(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the loss of each batch, and average over the batches.

        Args:
            z: Samples of shape ``(..., n, d)``. Each index of the leading dimensions is one batch.
            mask: Broadcasts to ``(..., n)``; False excludes a sample. A batch with fewer than two
                valid samples is excluded from the mean.

        Returns:
            A scalar.
        """
        return self._compute_loss(z, mask, mean=True)

    def values(self, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the loss of each batch, without averaging.

        Args:
            z, mask: As in ``forward``.

        Returns:
            Shape ``z.shape[:-2]``. A batch with fewer than two valid samples has the value 0.
        """
        return self._compute_loss(z, mask, mean=False).view(z.shape[:-2])

    def _prepare_samples(self, z: Tensor) -> Tensor:
        """Map each sample to the estimator's input. Autograd differentiates this step."""
        return z

    def _estimate(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        """Return this rank's part of the values and gradients. Samples are (batches, n, width)."""
        raise NotImplementedError

    def _estimate_batches(self, samples: Tensor, task: EstimatorTask) -> Estimate:
        """Call ``_estimate``. A subclass may first adapt its options to each batch."""
        return self._estimate(samples, task)

    def _is_pairwise(self) -> bool:
        """Return False if the estimator sums over sampled slices or features, not over pairs."""
        return True

    def _can_replay(self) -> bool:
        """Return whether a replayed CUDA graph of ``_estimate_batches`` equals a new call."""
        return self.generator is None

    def _get_weight(self, samples: Tensor) -> float:
        return 1.0

    def _is_squared_norm(self) -> bool:
        """Return whether a negative value can only be rounding error."""
        return self.estimator == "v"

    def _get_or_create_cached(self, key: Hashable, build: Callable[[], T]) -> T:
        """Cache ``build()`` under ``key``. CUDA graphs need constants at fixed addresses."""
        if key not in self._cache:
            with suspend_transforms():
                self._cache[key] = build()
        return self._cache[key]

    def _compute_loss(self, z: Tensor, mask: Tensor | None, mean: bool) -> Tensor:
        """Validate the input, and run ``_evaluate`` as a single autograd node."""
        z = as_float(z)
        if z.ndim < 2 or z.shape[-1] == 0 or 0 in z.shape[:-2]:
            raise ValueError(
                f"Expected embeddings of shape (..., n, d), got {tuple(z.shape)}. "
                "For n scalars, pass z[:, None]."
            )
        batch_count = math.prod(z.shape[:-2])
        if mask is not None:
            mask = as_mask(mask, z)
            z, mask = _replace_masked(z, mask), mask.reshape(batch_count, z.shape[-2])
        with _disable_autocast(z):
            samples = self._prepare_samples(z)
            if samples.ndim != 3:
                samples = samples.reshape(batch_count, *samples.shape[-2:])
            gradient = torch.is_grad_enabled() and samples.requires_grad
            if torch.compiler.is_compiling():
                # The empty tensor stops the compiler from merging two calls that sample.
                key, token = self._registry_key, torch.empty(0, device=samples.device)
                return _estimate_custom_op(samples, mask, key, gradient, mean, token)[0]
            # Under vmap and jvp, requires_grad does not show whether the gradient is needed.
            evaluate = partial(self._evaluate, gradient or are_transforms_active(), mean)
            multiply_hessian = partial(self._multiply_hessian, self._get_version(samples), mean)
            call = EstimatorCall(evaluate, multiply_hessian, self.generator)
            return apply_estimator(samples, mask, call)

    def _get_version(self, samples: Tensor) -> Hashable:
        """Return a value that changes whenever an option is assigned."""
        return self._get_or_create_cached("version", object), self._get_weight(samples)

    def _evaluate(
        self, gradient: bool, mean: bool, samples: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the value, the gradient and the sort keys of the blocks, over all ranks."""
        ranks = DistributedContext.from_group(self.local, self.group)
        gathered, mask, local_slice = _gather_samples(ranks, samples, mask)
        weight, sort_keys = self._get_weight(samples), None
        if count_blocks(gathered.shape[1], self.block_size) > 1:
            sort_keys = ranks.broadcast(sample_sort_keys(gathered, self.generator))
        task = EstimatorTask(self.estimator == "u", gradient, ranks, sort_keys)

        def compute(gathered: Tensor) -> Estimate:
            values, grad, batch_count = self._estimate_masked(gathered, mask, task)
            values, grad = ranks.all_reduce(values), grad.to(samples.dtype)
            scale = weight / (batch_count if mean else 1)
            # DDP averages gradients over ranks, so multiply by the world size.
            if gradient:
                grad = ranks.all_reduce(grad)[:, local_slice].mul_(scale * ranks.size)
            else:
                grad = grad[:, local_slice]
            if self._is_squared_norm():
                values = values.clamp_min(0)
            return ((values.sum() if mean else values) * scale).to(samples.dtype), grad.contiguous()

        has_one_input = ranks.size == 1 and mask is None and sort_keys is None
        if samples.is_cuda and has_one_input and self._can_replay():
            graphs = self._get_or_create_cached("graphs", CUDAGraphCache)
            return *graphs(compute, gathered, (gradient, mean, weight)), None
        return *compute(gathered), sort_keys

    def _multiply_hessian(
        self,
        version: Hashable,
        mean: bool,
        vector: Tensor,
        samples: Tensor,
        mask: Tensor | None,
        sort_keys: Tensor | None,
    ) -> Tensor:
        """Differentiate the gradient of ``_evaluate`` along ``vector``, by forward-mode AD."""
        if not self._is_pairwise():
            raise RuntimeError(
                "Finite slices and Fourier features have no second derivative, only a gradient. "
                "Use MMD, KSD or a sliced discrepancy without `slices`."
            )
        if version != self._get_version(samples):
            raise RuntimeError("An option of this loss changed before its second derivative.")
        ranks = DistributedContext.from_group(self.local, self.group)
        both = torch.cat([samples, vector], dim=-1).to(get_widest_dtype(samples))
        both, mask, local_slice = _gather_samples(ranks, both, mask)
        task = EstimatorTask(self.estimator == "u", True, ranks, sort_keys)

        def compute_gradient(gathered: Tensor) -> Tensor:
            _, grad, batch_count = self._estimate_masked(gathered, mask, task)
            return grad / (batch_count if mean else 1)

        gathered, tangent = (half.clone() for half in both.chunk(2, dim=-1))
        with _disable_autocast(samples), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*torch.jit.script")  # from torch's own first jvp
            product = torch.func.jvp(compute_gradient, (gathered,), (tangent,))[1]
        product = ranks.all_reduce(product.contiguous())[:, local_slice]
        return (product * (self._get_weight(samples) * ranks.size)).to(samples.dtype)

    def _estimate_masked(
        self, samples: Tensor, mask: Tensor | None, task: EstimatorTask
    ) -> tuple[Tensor, Tensor, int]:
        """Return values, gradients and the valid batch count, grouping batches by sample count."""
        if mask is None:
            _check_sample_count(samples.shape[1])
            return *self._estimate_batches(samples.contiguous(), task), len(samples)
        counts = mask.sum(1)
        _check_sample_count(int(counts.max()))
        values = samples.new_zeros(len(samples), dtype=get_widest_dtype(samples))
        grad = samples.new_zeros(samples.shape)
        for n in counts[counts >= 2].unique().tolist():
            selected = mask & (counts == n)[:, None]
            group = samples[selected].view(-1, n, samples.shape[-1])
            sort_keys = None if task.sort_keys is None else task.sort_keys[selected].view(-1, n)
            group_values, group_grad = self._estimate_batches(
                group, task._replace(sort_keys=sort_keys)
            )
            values[counts == n] = group_values.to(values)
            grad[selected] = group_grad.flatten(0, 1).to(grad)
        return values, grad, int((counts >= 2).sum())

    def _reset_cache(self) -> None:
        """Empty the cache, and register this module under a new key."""
        self._registry_key, self._cache = str(next(_KEY_COUNTER)), dict[Hashable, Any]()
        _MODULE_REGISTRY[self._registry_key] = self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_cache()


def _gather_samples(
    ranks: DistributedContext, samples: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor | None, slice]:
    """Return the samples and the mask of all ranks, and this rank's slice of them."""
    if mask is None:
        gathered, local_slice = ranks.all_gather_samples(samples)
        return gathered, None, local_slice
    gathered, local_slice = ranks.all_gather_samples(torch.cat([samples, mask[..., None]], dim=-1))
    return gathered[..., :-1], gathered[..., -1] > 0, local_slice


def _check_sample_count(n: int) -> None:
    if n < 2:
        raise ValueError(
            f"Expected embeddings of shape (..., n, d) with n >= 2 unmasked samples, got n = {n}. "
            "A discrepancy compares pairs of samples: pass a whole batch."
        )


def _replace_masked(z: Tensor, mask: Tensor) -> Tensor:
    """Replace masked samples with a valid one, so that no NaN reaches ``_prepare_samples``."""
    if z.shape[-2] == 0:
        return z
    first_valid = mask.flatten().int().argmax()[None]
    replacement = z.detach().flatten(0, -2).index_select(0, first_valid).nan_to_num()
    return z.where(mask[..., None], replacement)


def _disable_autocast(z: Tensor) -> AbstractContextManager:
    if torch.is_autocast_enabled(z.device.type):
        return torch.autocast(z.device.type, enabled=False)
    return nullcontext()


@torch.library.custom_op(
    "kerjepa::estimate",
    mutates_args=(),
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
def _estimate_custom_op(
    samples: Tensor, mask: Tensor | None, registry_key: str, gradient: bool, mean: bool, _: Tensor
) -> Estimate:
    """Run ``_evaluate`` as one operator under torch.compile, which would unroll the tile loops."""
    with _disable_autocast(samples):
        return _MODULE_REGISTRY[registry_key]._evaluate(gradient, mean, samples.detach(), mask)[:2]


@_estimate_custom_op.register_fake
def _(
    samples: Tensor, mask: Any, registry_key: str, gradient: bool, mean: bool, _: Tensor
) -> Estimate:
    return samples.new_empty(() if mean else samples.shape[:1]), samples.new_empty(samples.shape)


_estimate_custom_op.register_autograd(
    lambda ctx, grad_output, _: (apply_chain_rule(ctx.saved_tensors[0], grad_output), *[None] * 5),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)
