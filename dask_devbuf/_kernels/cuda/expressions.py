"""Writes a routine's instructions as statements of CUDA C++."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_devbuf._kernels.corrections import correction
from dask_devbuf._kernels.cuda.exact import retry
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.ops import FUNCTIONS, ComplexPart, InputPart, Op
from dask_devbuf._kernels.program import Instruction, Routine

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_WRAPPING = {Op.ADD: "+", Op.SUBTRACT: "-", Op.MULTIPLY: "*", Op.SHIFT_LEFT: "<<"}
_OPERATORS = _WRAPPING | {Op.DIVIDE: "/", Op.QUOTIENT: "/", Op.SHIFT_RIGHT: ">>"}
_OPERATORS |= {Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_OPERATORS |= {Op.LESS: "<", Op.LESS_EQUAL: "<=", Op.EQUAL: "=="}
_EXACT = (Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.SQRT, Op.COPYSIGN, Op.FMOD, Op.FMIN, Op.FMAX)
#: The name of C's function for doubles.
_CALLS = {op: str(op) for op in (*FUNCTIONS, *_EXACT)}
_CALLS |= {Op.ABSOLUTE: "fabs", Op.MULTIPLY_ADD: "fma"}
_REINTERPRET = {
    "float": "__int_as_float",
    "double": "__longlong_as_double",
    "signed int": "__float_as_int",
    "signed long long": "__double_as_longlong",
}
#: Roughly how many machine instructions an operation takes, where that is more than a few.
_SIZES = dict.fromkeys([*FUNCTIONS, Op.FMOD], 60)
_SIZES |= {Op.COMPLEX: 300, Op.CUPY_COMPLEX: 300, Op.QUOTIENT: 30, Op.DIVIDE: 12, Op.SQRT: 12}


def c_type(dtype: DType) -> str:
    """Return the C++ type of a real *dtype*."""
    if dtype.kind == "b":
        return "bool"
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def code_size(routine: Routine) -> int:
    return sum(_SIZES.get(instruction.op, 1) for instruction in routine.instructions)


def statements(routine: Routine, given: Sequence[str], inputs: Sequence[list[str]]) -> list[str]:
    """Return a function's body. *given* names the scalars or arguments, and *inputs* the parts."""
    results = ", ".join(f"v{position}" for position in routine.results)
    return [*_definitions(routine, given, inputs, "v"), f"return {{{results}}};"]


def _definitions(
    routine: Routine, given: Sequence[str], inputs: Sequence[list[str]], prefix: str
) -> list[str]:
    """Define a variable for each instruction, named by *prefix* and the instruction's position."""
    lines = []
    # The two parts of a complex function are two instructions, which share one call.
    calls: dict[str, str] = {}
    for position, instruction in enumerate(routine.instructions):
        op, operands, dtype, detail = instruction
        names = [f"{prefix}{operand}" for operand in operands]
        match detail:
            case InputPart(array, part):
                expression = inputs[array][part]
            case int():
                expression = given[detail]
            case bytes():
                expression = _literal(detail, dtype)
            case ComplexPart(function, part):
                family = "complex_cupy" if op is Op.CUPY_COMPLEX else "complex"
                if (call := f"{family}_{function}({', '.join(names)})") not in calls:
                    calls[call] = f"z{position}"
                    lines.append(f"const Complex z{position} = {call};")
                expression = f"{calls[call]}.{'imag' if part else 'real'}"
            case None if op in FUNCTIONS:
                expression = f"f{position}"
                lines += _function(instruction, expression, names)
            case None:
                expression = _expression(instruction, names)
        lines.append(f"const {c_type(dtype)} {prefix}{position} = {expression};")
    return lines


def _function(instruction: Instruction, result: str, operands: list[str]) -> list[str]:
    """Define the variable *result* by a call of CUDA's maths function, and then correct it."""

    def inlined(routine: Routine, letter: str) -> tuple[list[str], str]:
        prefix = f"{result}_{letter}"
        lines = _definitions(routine, [result, *operands], (), prefix)
        return lines, f"{prefix}{routine.results[0]}"

    op, dtype = instruction.op, instruction.dtype
    lines = [f"{c_type(dtype)} {result} = {_expression(instruction, operands)};"]
    if routine := correction(op, dtype):
        body, corrected = inlined(routine, "c")
        lines += [*body, f"{result} = {corrected};"]
    if again := retry(op, dtype):
        (test, condition), (body, exact) = inlined(again.condition, "t"), inlined(again.result, "r")
        branch = (f"    {line}" for line in (*body, f"{result} = {exact};"))
        lines += [*test, f"if ({condition}) {{", *branch, "}"]
    return lines


def _expression(instruction: Instruction, names: list[str]) -> str:
    op, dtype = instruction.op, instruction.dtype
    if op is Op.BITS:
        return f"{_REINTERPRET[c_type(dtype)]}({names[0]})"
    if op is Op.WARNED:
        return names[0]
    if op is Op.CAST:
        return f"({c_type(dtype)}){names[0]}"
    if op is Op.SELECT:
        return "{} ? {} : {}".format(*names)
    if op is Op.NEGATIVE:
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
