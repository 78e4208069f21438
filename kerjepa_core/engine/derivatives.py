"""The autograd nodes of an estimator that computes its own gradient.

    value  --derivative-->  the saved gradient  --derivative-->  a Hessian-vector product

Under ``torch.func``, each node runs its estimator on plain tensors, outside all transforms.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kerjepa_core.engine.private_torch import are_transforms_active, enable_forward_ad
from kerjepa_core.engine.random_state import preserve_random_state


@dataclass(slots=True)  # not a tuple, which torch.func would flatten
class EstimatorCall:
    """One call of a loss, on samples of shape ``(batches, n, width)``.

    Attributes:
        evaluate: Maps (samples, mask) to the value, the gradient and the blocks' sort keys.
        multiply_hessian: Maps (vector, samples, mask, sort keys) to the Hessian-vector product.
        generator: The source of the call's random numbers; None for torch's global one.
    """

    evaluate: Callable[..., tuple[Tensor, Tensor, Tensor | None]]
    multiply_hessian: Callable[..., Tensor]
    generator: torch.Generator | None


def apply_estimator(samples: Tensor, mask: Tensor | None, call: EstimatorCall) -> Tensor:
    """Return the value of ``call``, twice differentiable in ``samples``."""
    if are_transforms_active():
        return _TransformableValue.apply(samples, mask, call)[0]
    return _Value.apply(samples, mask, call)


def apply_chain_rule(grad: Tensor, grad_output: Tensor) -> Tensor:
    """Scale the saved gradient by ``grad_output``, a scalar or one value per batch."""
    return grad * (grad_output[:, None, None] if grad_output.ndim else grad_output)


class _Value(torch.autograd.Function):
    """The ordinary node. It has no ``setup_context``, which would slow down every call."""

    @staticmethod
    def forward(ctx: Any, samples: Tensor, mask: Tensor | None, call: EstimatorCall) -> Tensor:
        value, grad, sort_keys = call.evaluate(samples.detach(), mask)
        ctx.call = call
        ctx.save_for_backward(grad, samples, mask, sort_keys)
        return value

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        grad, *inputs = ctx.saved_tensors
        if torch.is_grad_enabled():
            grad = _Gradient.apply(grad, *inputs, ctx.call)
        return apply_chain_rule(grad, grad_output), None, None


class _TransformableValue(torch.autograd.Function):
    """``_Value`` for ``torch.func``, which can only save a node's inputs and outputs."""

    @staticmethod
    def forward(samples: Tensor, mask: Tensor | None, call: EstimatorCall) -> tuple[Tensor, ...]:
        value, grad, sort_keys = call.evaluate(samples.detach(), mask)
        return value, grad, grad.new_empty(0) if sort_keys is None else sort_keys

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        (samples, mask, ctx.call), (value, grad, sort_keys) = inputs, output
        ctx.is_scalar = value.ndim == 0
        ctx.mark_non_differentiable(grad, sort_keys)
        _save_tensors(ctx, grad, samples, mask, sort_keys if sort_keys.numel() else None)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: Any) -> tuple[Tensor, None, None]:
        grad = _Gradient.apply(*ctx.saved_tensors, ctx.call)
        return apply_chain_rule(grad, grad_output), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> tuple[Tensor, None, None]:
        grad, samples, *constants = ctx.saved_tensors
        with enable_forward_ad():  # or an outer jvp would silently see a constant
            grad = _Gradient.apply(grad, forward_ad.unpack_dual(samples)[0], *constants, ctx.call)
            return (grad * tangent).sum(None if ctx.is_scalar else (1, 2)), None, None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
        outputs = _apply_to_each(_TransformableValue, info, in_dims, args)
        return tuple(torch.stack(output) for output in zip(*outputs, strict=True)), (0, 0, 0)


class _Gradient(torch.autograd.Function):
    """Returns the saved gradient as a function of the samples. The Hessian is symmetric."""

    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, *_: Any) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        _, *tensors, ctx.call = inputs
        _save_tensors(ctx, *tensors)

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> tuple[Tensor | None, ...]:
        return None, _multiply_hessian(ctx, vector), None, None, None

    @staticmethod
    def jvp(ctx: Any, _: Any, vector: Tensor, *__: Any) -> Tensor:
        return _multiply_hessian(ctx, vector)


class _HessianProduct(torch.autograd.Function):
    """The Hessian times a vector. It is differentiable in the vector only."""

    @staticmethod
    def forward(vector: Tensor, samples: Tensor, *args: Any) -> Tensor:
        mask, sort_keys, call = args
        return call.multiply_hessian(vector.detach(), samples.detach(), mask, sort_keys)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        _, *tensors, ctx.call = inputs
        _save_tensors(ctx, *tensors)

    @staticmethod
    def backward(ctx: Any, vector: Tensor) -> tuple[Tensor | None, ...]:
        return _multiply_hessian(ctx, vector), None, None, None, None

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Tensor, int]:
        return torch.stack(_apply_to_each(_HessianProduct, info, in_dims, args)), 0


class _RejectDerivative(torch.autograd.Function):
    """The identity. It raises in a third derivative, which would otherwise silently be zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(samples: Tensor) -> Tensor:
        return samples.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        return

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError("KerJEPA's discrepancies have two derivatives, but no third.")

    jvp = backward


def _multiply_hessian(ctx: Any, vector: Tensor) -> Tensor:
    samples, *constants = ctx.saved_tensors
    return _HessianProduct.apply(vector, _RejectDerivative.apply(samples), *constants, ctx.call)


def _save_tensors(ctx: Any, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _apply_to_each(
    function: type[torch.autograd.Function], info: Any, in_dims: Sequence[Any], args: Sequence[Any]
) -> list[Any]:
    """Implement vmap as a loop, because an estimator's code path depends on its samples."""

    def apply_at(index: int) -> Any:
        pairs = zip(args, in_dims, strict=True)
        return function.apply(*(x.select(i, index) if isinstance(i, int) else x for x, i in pairs))

    outputs = []
    for index in range(info.batch_size):
        repeats_random_numbers = info.randomness == "same" and index < info.batch_size - 1
        with preserve_random_state(args[-1].generator, args[0].device, repeats_random_numbers):
            outputs.append(apply_at(index))
    return outputs
