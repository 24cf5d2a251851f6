"""A routine's steps as statements of CUDA C++."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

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
    lines = []
    # The two parts of a complex function are two steps, which share one call.
    calls: dict[str, str] = {}
    for position, step in enumerate(routine.steps):
        if step.op in ("input", "scalar", "argument"):
            expression = leaf(step)
        elif step.op == "complex":
            function, part = step.detail
            call = "complex_{}(v{}, v{})".format(function, *step.operands)
            if call not in calls:
                calls[call] = f"z{position}"
                lines.append(f"const Complex z{position} = {call};")
            expression = f"{calls[call]}.{'imag' if part else 'real'}"
        else:
            expression = _expression(step)
        lines.append(f"const {c_type(step.dtype)} v{position} = {expression};")
    return [*lines, f"return {{{', '.join(f'v{position}' for position in routine.results)}}};"]


def _expression(step: Step) -> str:
    op, dtype = step.op, step.dtype
    names = [f"v{position}" for position in step.operands]
    if op == "literal":
        return _literal(step.detail, dtype)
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
