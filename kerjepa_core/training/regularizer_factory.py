"""From the ``regularizer`` setting to a callable: a built-in regularizer or a custom loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from kerjepa_core.losses.regularizers import regularizer
from kerjepa_core.training.user_code import call_reference, is_code_reference


class BuiltRegularizer(NamedTuple):
    function: Callable[[Tensor], Tensor]
    label: str
    scale: float
    """Multiplies the function's value. A built-in regularizer has it in its weight already."""
    source_digests: dict[str, str | None]
    """Identifies the source code of a custom loss; empty for a built-in regularizer."""


def build_regularizer(
    name: str, options: dict[str, Any], custom_args: dict[str, Any], weight_scale: float
) -> BuiltRegularizer:
    """Build the regularizer ``name``.

    Args:
        name: A name that ``kj.regularizer`` accepts, FILE.py:NAME or MODULE:NAME.
        options: Keyword arguments for ``kj.regularizer``; must be empty for a custom loss.
        custom_args: Keyword arguments for NAME; must be empty for a built-in regularizer.
        weight_scale: Multiplies the loss.
    """
    if not is_code_reference(name):
        if custom_args:
            raise ValueError(
                f"regularizer_args requires a custom loss (FILE.py:NAME), got regularizer={name!r}."
            )
        built_in = regularizer(name, **{"gamma_scale": 1.0, **options}, weight_scale=weight_scale)
        return BuiltRegularizer(built_in, built_in.label, 1.0, {})
    if options:
        raise ValueError(
            f"{next(iter(options))} requires a built-in regularizer, got the custom loss {name}. "
            "Pass its options as regularizer_args."
        )
    try:
        function, source_digests = call_reference(name, custom_args)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"Cannot build the loss {name}. {type(error).__name__}: {error}\n"
            "FILE.py:NAME and MODULE:NAME call NAME(), which returns a loss on (views, n, d)."
        ) from error
    if not callable(function):
        raise ValueError(f"{name} must return a loss to call, got {function!r}.")
    return BuiltRegularizer(function, name, weight_scale, source_digests)
