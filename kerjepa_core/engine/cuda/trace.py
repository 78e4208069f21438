"""Translates an elementwise torch formula to a Triton function, so that it is written only once.

torch.compile could fuse these formulas too, but compiles about ten times as slowly. Constants are
loaded from a buffer, so new values do not trigger a recompilation. The tracer supports a short
list of operations, and rejects any other.
"""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from functools import cache, partial, partialmethod
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl
from torch import Tensor

# The Triton expression of each operation. The only supported keywords are `alpha` and `value`.
_TEMPLATES = {
    "add": "{0} + {alpha} * {1}",
    "sub": "{0} - {alpha} * {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "square": "{0} * {0}",
    "addcmul": "{0} + {value} * {1} * {2}",
    "reciprocal": "1 / {0}",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "exp": "tl.exp({0})",
    "exp2": "tl.exp2({0})",
    "log": "tl.log({0})",
    "log2": "tl.log2({0})",
    "sigmoid": "1 / (1 + tl.exp(-{0}))",
    "sign": "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)",
    "clamp_min": "tl.where({0} < {1}, {1}, {0})",
    "clamp_max": "tl.where({0} > {1}, {1}, {0})",
    "eq": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    "int": "{0}.to(tl.int32)",
}


class UntraceableError(Exception):
    """The formula uses an operation that the tracer does not support."""


def translate_to_triton(
    formula: Callable[..., Sequence[Any]], input_count: int, like: Tensor
) -> tuple[triton.JITFunction, Tensor]:
    """Trace ``formula`` and generate an equivalent Triton function.

    Args:
        formula: An elementwise torch function that returns a sequence.
        input_count: The number of its arguments.
        like: Gives the device and the dtype of the constants.

    Returns:
        A Triton function of ``(constants, *inputs)``, and the ``constants`` tensor to pass to it.
    """
    program, names = _TritonProgram(like), [f"input{i}" for i in range(input_count)]
    inputs = [_TracedValue(program, name) for name in names]
    try:
        outputs = [program.get_expression(x) for x in formula(*inputs)]
    except Exception as error:  # the eager path raises again if the formula itself is wrong
        raise UntraceableError(str(error)) from error
    statements = [
        f"(constants, {', '.join(names)}):",
        *program.statements,
        f"return {', '.join(outputs)}",
    ]
    return _define_jit_function("\n    ".join(statements)), torch.cat(program.constants)


class _TritonProgram:
    """The Triton statements and constants that have been recorded so far."""

    def __init__(self, like: Tensor) -> None:
        self.like, self.statements, self.constants = like, list[str](), [like.new_zeros(1)]

    def get_expression(self, argument: Any) -> str:
        """Return the Triton expression for a traced value or a scalar."""
        if isinstance(argument, _TracedValue) and argument.kind != "bool":
            return argument.name
        if type(argument) is int:
            return f"({argument})"
        if isinstance(argument, float) or (isinstance(argument, Tensor) and argument.ndim == 0):
            return f"tl.load({self.store_constants(argument)})"
        raise UntraceableError(f"{argument!r} is not a number")

    def store_constants(self, values: Tensor | float) -> str:
        """Append ``values`` to the constants, and return the expression for their pointer."""
        start, like = sum(map(len, self.constants)), self.like
        self.constants.append(
            torch.as_tensor(values, dtype=like.dtype, device=like.device).flatten()
        )
        return f"constants + {start}"

    def record_assignment(self, expression: str, kind: str = "float") -> "_TracedValue":
        """Record an assignment to a new variable, and return that variable."""
        self.statements.append(f"x{len(self.statements)} = {expression}")
        return _TracedValue(self, f"x{len(self.statements) - 1}", kind)

    def record_operation(self, operation: str, *args: Any, **options: Any) -> "_TracedValue":
        """Record one torch operation."""
        first = args[0]
        if operation.endswith("_"):  # in place: every alias must see the update
            if not isinstance(first, _TracedValue) or first.kind != "float":
                raise UntraceableError(f"{operation} would change a constant")
            first.name = self.record_operation(operation[:-1], *args, **options).name
            return first
        if not options and (operation, len(args)) in (("flatten", 1), ("view_as", 2)):
            return first
        if not options and operation == "index_select" and first.ndim == 1:
            return self.record_assignment(
                f"tl.load({self.store_constants(first)} + {self.get_expression(args[2])})"
            )
        if not options and operation == "pow":
            return self.record_power(*args)
        template = _TEMPLATES[operation]
        if any(f"{{{field}}}" not in template for field in [len(args) - 1, *options]):
            raise UntraceableError(f"{operation} has unknown arguments")
        has_condition = operation == "where" and first.kind == "bool"
        expressions = [
            x.name if has_condition and i == 0 else self.get_expression(x)
            for i, x in enumerate(args)
        ]
        factors = {"alpha": "1", "value": "1"}
        factors |= {name: self.get_expression(x) for name, x in options.items()}
        kind = {"eq": "bool", "int": "int"}.get(operation, "float")
        return self.record_assignment(template.format(*expressions, **factors), kind)

    def record_power(self, base: "_TracedValue", exponent: float) -> "_TracedValue":
        x = self.get_expression(base)
        if not float(exponent).is_integer():  # NaN for a negative base, as in torch
            return self.record_assignment(
                f"tl.exp({self.get_expression(float(exponent))} * tl.log({x}))"
            )
        if not 1 <= abs(exponent) <= 16:
            raise UntraceableError(
                f"the power {exponent} is outside the supported range of 1 to 16"
            )
        factors = " * ".join([x] * int(abs(exponent)))
        return self.record_assignment(factors if exponent > 0 else f"1 / ({factors})")


class _TracedValue:
    """A symbolic tensor: the name of the Triton variable that holds its current value."""

    def __init__(self, program: _TritonProgram, name: str, kind: str = "float") -> None:
        self.program, self.name, self.kind = program, name, kind
        self.device, self.dtype = program.like.device, program.like.dtype

    def __getattr__(self, operation: str) -> Callable[..., "_TracedValue"]:
        if operation.removesuffix("_") not in (*_TEMPLATES, "flatten", "view_as", "pow"):
            raise AttributeError(operation)
        return partial(self.program.record_operation, operation, self)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        program = next(x.program for x in args if isinstance(x, _TracedValue))
        return program.record_operation(function.__name__, *args, **(kwargs or {}))

    def __bool__(self) -> NoReturn:
        raise UntraceableError("the formula branches on a value")

    def _operator(self, operation: str, *others: Any, swap: bool = False) -> "_TracedValue":
        return self.program.record_operation(
            operation, *((*others, self) if swap else (self, *others))
        )


for _operator in "add", "sub", "mul", "truediv", "pow", "neg", "eq":
    _name = _operator.removeprefix("true")
    setattr(_TracedValue, f"__{_operator}__", partialmethod(_TracedValue._operator, _name))
    setattr(
        _TracedValue, f"__r{_operator}__", partialmethod(_TracedValue._operator, _name, swap=True)
    )
    setattr(_TracedValue, f"__i{_operator}__", partialmethod(_TracedValue._operator, f"{_name}_"))


@cache
def _define_jit_function(body: str) -> triton.JITFunction:
    """Define a Triton function from ``body``, the source text that follows its name."""
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, file = f"def {name}{body}\n", f"<{name}>"
    linecache.cache[file] = len(source), None, source.splitlines(True), file  # Triton reads it back
    namespace = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), namespace)
    return triton.jit(namespace[name])
