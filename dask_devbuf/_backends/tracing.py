"""Turns a NumPy-style function into a list of typed steps that one kernel can run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

#: The C type of every dtype that a kernel can hold.
C_TYPES = {
    np.dtype(code): name
    for code, name in {
        "?": "bool",
        "i1": "signed char",
        "i2": "short",
        "i4": "int",
        "i8": "long long",
        "u1": "unsigned char",
        "u2": "unsigned short",
        "u4": "unsigned int",
        "u8": "unsigned long long",
        "f4": "float",
        "f8": "double",
    }.items()
}

_SAME_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh rint fabs"
_INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
    "not_equal": "!=",
    "logical_and": "&&",
    "logical_or": "||",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}

#: NumPy's integers wrap round. In C only unsigned ones do, and a compiler may rely on that.
_WRAPPING = "(unsigned long long){0}"

#: C for each ufunc. A key ``name:kinds`` applies to operands of those dtype kinds only.
EXPRESSIONS = {
    **{f"{n}:iu": f"{_WRAPPING} {_INFIX[n]} {{1}}" for n in ("add", "subtract", "multiply")},
    "square:iu": f"{_WRAPPING} * {{0}}",
    "negative:iu": f"-{_WRAPPING}",
    **{f"{name}:iub": "{0}" for name in ("floor", "ceil", "trunc")},
    **{name: f"{name}({{0}})" for name in _SAME_NAME.split()},
    **{f"arc{n}": f"a{n}({{0}})" for n in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in _INFIX.items()},
    **{f"{name}:f": f"{name}({{0}})" for name in ("floor", "ceil", "trunc")},
    "arctan2": "atan2({0}, {1})",
    "hypot": "hypot({0}, {1})",
    "copysign": "copysign({0}, {1})",
    "negative": "-{0}",
    "positive": "{0}",
    "conjugate": "{0}",
    "square": "{0} * {0}",
    "reciprocal:f": "1 / {0}",
    "absolute:f": "fabs({0})",
    "absolute:i": f"{{0}} < 0 ? -{_WRAPPING} : {{0}}",
    "absolute:ub": "{0}",
    "sign": "{0} != {0} ? {0} : ({0} > 0) - ({0} < 0)",
    "power:f": "pow({0}, {1})",
    "remainder:f": "float_remainder({0}, {1})",
    "remainder:iu": "int_remainder({0}, {1})",
    "floor_divide:iu": "int_floor_divide({0}, {1})",
    "minimum": "{0} != {0} || {0} < {1} ? {0} : {1}",
    "maximum": "{0} != {0} || {0} > {1} ? {0} : {1}",
    "fmin": "{1} != {1} || {0} < {1} ? {0} : {1}",
    "fmax": "{1} != {1} || {0} > {1} ? {0} : {1}",
    "isnan": "{0} != {0}",
    "isinf": "{0} == {0} && {0} - {0} != 0",
    "isfinite": "{0} - {0} == 0",
    "logical_not": "!{0}",
    "logical_xor": "!{0} != !{1}",
    "invert:b": "!{0}",
    "invert:iu": "~{0}",
}


class CannotFuse(TypeError):
    """The function does something that a fused kernel cannot."""


class Step(NamedTuple):
    """One value: an ``input``, a ``constant``, a ``cast``, a ``where`` or a ufunc's result."""

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype[Any]
    expression: str = ""


class Program(NamedTuple):
    """Steps in order; the last is the result. Constants are arguments, not source."""

    steps: tuple[Step, ...]
    constants: tuple[np.generic, ...]

    def evaluate(self, inputs: Sequence[Any]) -> Any:
        """Run the steps with NumPy."""
        given = {"input": iter(inputs), "constant": iter(self.constants)}
        values: list[Any] = []
        for step in self.steps:
            operands = [values[index] for index in step.operands]
            if step.name in given:
                values.append(next(given[step.name]))
            elif step.name == "cast":
                values.append(operands[0].astype(step.dtype))
            else:
                values.append(getattr(np, step.name)(*operands))
        return values[-1]


class _Trace:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.constants: list[np.generic] = []

    def add(self, step: Step) -> Value:
        if step.dtype not in C_TYPES:
            raise CannotFuse(f"it computes in {step.dtype}")
        self.steps.append(step)
        return Value(self, len(self.steps) - 1, step.dtype)

    def cast(self, operand: Any, dtype: np.dtype[Any]) -> Value:
        if isinstance(operand, Value):
            if operand.dtype == dtype:
                # A new stand-in, so that changing one in place leaves the other alone.
                return Value(self, operand.index, dtype)
            return self.add(Step("cast", (operand.index,), dtype, "{0}"))
        _kind_of(operand)
        self.constants.append(dtype.type(operand))
        return self.add(Step("constant", (), dtype))


def _kind_of(operand: object) -> Any:
    """What NumPy's promotion sees: Python's numbers are weak, and stay types."""
    if isinstance(operand, Value | np.generic):
        return operand.dtype
    if type(operand) is np.ndarray and not operand.ndim:
        # NumPy's scalars turn into these when they are compared.
        return operand.dtype
    if type(operand) is bool:
        return np.dtype(bool)
    if type(operand) in (int, float):
        return type(operand)
    raise CannotFuse(f"it uses a {type(operand).__name__} that is not one of its arguments")


class Value(NDArrayOperatorsMixin):
    """Stands for one element while the function is traced."""

    def __init__(self, trace: _Trace, index: int, dtype: np.dtype[Any]) -> None:
        self._trace = trace
        self.index = index
        self.dtype = dtype

    def astype(self, dtype: Any, copy: bool = True) -> Value:
        same = not copy and self.dtype == np.dtype(dtype)
        return self if same else self._trace.cast(self, np.dtype(dtype))

    def copy(self) -> Value:
        return self.astype(self.dtype)

    def clip(self, low: Any = None, high: Any = None) -> Any:
        raised = self.copy() if low is None else np.maximum(self, low)
        return raised if high is None else np.minimum(raised, high)

    def __bool__(self) -> bool:
        raise CannotFuse("it branches on the data")

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        raise CannotFuse("it converts its argument to an array")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Value:
        (out,) = kwargs.pop("out", (None,))
        name = ufunc.__name__
        if method != "__call__" or kwargs or ufunc.nout != 1:
            raise CannotFuse(f"it calls numpy.{name} in a way that has no kernel")
        *loop, dtype = ufunc.resolve_dtypes((*map(_kind_of, args), None))
        if name == "power" and type(args[1]) is int and 1 <= args[1] <= 4:
            result: Any = self._trace.cast(args[0], dtype)
            for _ in range(args[1] - 1):
                result = np.multiply(result, args[0])
        elif name == "power" and type(args[1]) is float and args[1] == 0.5:
            result = np.sqrt(self._trace.cast(args[0], dtype))
        else:
            operands = tuple(self._trace.cast(a, t).index for a, t in zip(args, loop, strict=True))
            result = self._trace.add(Step(name, operands, dtype, expression_of(name, loop)))
        if out is None:
            return result  # type: ignore[no-any-return]
        out.index = self._trace.cast(result, out.dtype).index
        return out  # type: ignore[no-any-return]

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Any:
        if func is np.clip and not kwargs:
            return args[0].clip(*args[1:])
        if func is not np.where or len(args) != 3:
            raise CannotFuse(f"it calls numpy.{func.__name__}")
        dtype = np.result_type(*(_kind_of(a) if isinstance(a, Value) else a for a in args[1:]))
        casts = zip(args, (np.dtype(bool), dtype, dtype), strict=True)
        operands = tuple(self._trace.cast(a, t).index for a, t in casts)
        return self._trace.add(Step("where", operands, dtype, "{0} ? {1} : {2}"))

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy's hook, through which ``cupy.exp`` and its like are traced too."""
        if not kernel.name.startswith("cupy_"):
            raise CannotFuse(f"it calls the kernel {kernel.name}")
        return getattr(np, kernel.name.removeprefix("cupy_"))(*args, **kwargs)


def expression_of(name: str, loop: list[np.dtype[Any]]) -> str:
    """C for the ufunc *name*, on operands of the dtypes *loop*."""
    if len(set(loop)) == 1:
        for key, expression in EXPRESSIONS.items():
            ufunc, _, kinds = key.partition(":")
            if ufunc == name and (not kinds or loop[0].kind in kinds):
                return expression
    raise CannotFuse(f"it calls numpy.{name} on {' and '.join(map(str, loop))}")


def trace(func: Callable[..., Any], args: Sequence[Any], dtype: np.dtype[Any]) -> Program:
    """The steps of ``func(*args)`` cast to *dtype*. A dtype among *args* stands for an array."""
    record = _Trace()
    values = [record.add(Step("input", (), a)) if isinstance(a, np.dtype) else a for a in args]
    try:
        result = func(*values)
    except CannotFuse:
        raise
    except Exception as error:
        raise CannotFuse(f"tracing it raised {error!r}") from error
    if not isinstance(result, Value):
        raise CannotFuse(f"it returns a {type(result).__name__}")
    record.add(Step("cast", (result.index,), dtype, "{0}"))
    return Program(tuple(record.steps), tuple(record.constants))
