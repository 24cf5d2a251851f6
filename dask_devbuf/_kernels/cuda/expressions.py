"""A routine's steps as statements of CUDA C++."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dask_devbuf._kernels.corrections import correction
from dask_devbuf._kernels.cuda.exact import retry
from dask_devbuf._kernels.nodes import FUNCTIONS, DType
from dask_devbuf._kernels.program import Routine, Step

#: Beside those of `nodes`, these operations are the card's own minimum and maximum of floats. They
#: skip a NaN and put -0.0 below 0.0. Only CuPy's library uses them.
SMALLER, LARGER = "fmin", "fmax"

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*", "shift_left": "<<"}
_OPERATORS = _WRAPPING | {
    "divide": "/",
    "quotient": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shift_right": ">>",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
}
_ROUNDINGS = ("floor", "ceil", "trunc", "rint")
#: By the operation, the name of C's function for doubles.
_CALLS = {op: op for op in (*FUNCTIONS, *_ROUNDINGS, "sqrt", "copysign", "fmod", SMALLER, LARGER)}
_CALLS |= {"absolute": "fabs", "multiply_add": "fma"}
_REINTERPRET = {
    "float": "__int_as_float",
    "double": "__longlong_as_double",
    "signed int": "__float_as_int",
    "signed long long": "__double_as_longlong",
}
#: Roughly how many instructions an operation is, where that is more than a few.
_SIZES = dict.fromkeys([*FUNCTIONS, "fmod"], 60) | {
    "complex": 300,
    "quotient": 30,
    "divide": 12,
    "sqrt": 12,
}


def c_type(dtype: DType) -> str:
    """The type of a real number."""
    if dtype.kind == "b":
        return "bool"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def code_size(routine: Routine) -> int:
    return sum(_SIZES.get(step.op, 1) for step in routine.steps)


def statements(routine: Routine, leaf: Callable[[Step], str]) -> list[str]:
    """The body of a function that returns the results. *leaf* names what the routine is given."""
    results = ", ".join(f"v{position}" for position in routine.results)
    return [*_definitions(routine, leaf, "v"), f"return {{{results}}};"]


def _definitions(routine: Routine, leaf: Callable[[Step], str], prefix: str) -> list[str]:
    """A variable for each step, whose name is the *prefix* and the step's position."""
    lines = []
    # The two parts of a complex function are two steps, which share one call.
    calls: dict[str, str] = {}
    for position, step in enumerate(routine.steps):
        names = [f"{prefix}{operand}" for operand in step.operands]
        if step.op in ("input", "scalar", "argument"):
            expression = leaf(step)
        elif step.op == "complex":
            function, part = step.detail
            call = f"complex_{function}({', '.join(names)})"
            if call not in calls:
                calls[call] = f"z{position}"
                lines.append(f"const Complex z{position} = {call};")
            expression = f"{calls[call]}.{'imag' if part else 'real'}"
        elif step.op in FUNCTIONS:
            expression = f"f{position}"
            lines += _function(step, expression, names)
        else:
            expression = _expression(step, names)
        lines.append(f"const {c_type(step.dtype)} {prefix}{position} = {expression};")
    return lines


def _function(step: Step, result: str, operands: list[str]) -> list[str]:
    """Defines *result* as that of the card's function, and then mends it."""

    def inlined(routine: Routine, prefix: str) -> tuple[list[str], str]:
        given, prefix = [result, *operands], f"{result}_{prefix}"
        lines = _definitions(routine, lambda argument: given[argument.detail], prefix)
        return lines, f"{prefix}{routine.results[0]}"

    lines = [f"{c_type(step.dtype)} {result} = {_expression(step, operands)};"]
    if routine := correction(step.op, step.dtype):
        steps, corrected = inlined(routine, "c")
        lines += [*steps, f"{result} = {corrected};"]
    if again := retry(step.op, step.dtype):
        (test, condition), (steps, exact) = (
            inlined(again.condition, "t"),
            inlined(again.result, "r"),
        )
        branch = (f"    {line}" for line in (*steps, f"{result} = {exact};"))
        lines += [*test, f"if ({condition}) {{", *branch, "}"]
    return lines


def _expression(step: Step, names: list[str]) -> str:
    op, dtype = step.op, step.dtype
    if op == "literal":
        return _literal(step.detail, dtype)
    if op == "bits":
        return f"{_REINTERPRET[c_type(dtype)]}({names[0]})"
    if op == "warned":
        return names[0]
    if op == "cast":
        return f"({c_type(dtype)}){names[0]}"
    if op == "select":
        return "{} ? {} : {}".format(*names)
    if op == "negative":
        return f"-{names[0]}"
    if op in _CALLS:
        return f"{_CALLS[op]}{'f' if dtype.itemsize == 4 else ''}({', '.join(names)})"
    if op in _WRAPPING and dtype.kind in "iu":
        # Signed overflow is undefined, and anything narrower than an int is promoted to one.
        unsigned = "unsigned long long" if dtype.itemsize == 8 else "unsigned"
        names = [f"({unsigned}){name}" for name in names]
    return f" {_OPERATORS[op]} ".join(names)


def _literal(data: bytes, dtype: DType) -> str:
    bits = int.from_bytes(data, "little")
    if dtype.kind != "f":
        return f"({c_type(dtype)}){bits}ull"
    value = float(np.frombuffer(data, dtype)[0])
    single = dtype.itemsize == 4
    if np.isfinite(value):
        return value.hex() + ("f" if single else "")
    return f"__int_as_float({bits:#x}u)" if single else f"__longlong_as_double({bits:#x}ull)"
