"""Checks a program against the signatures in `ops`. Each target does so before it compiles one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_devbuf._kernels.errors import InvalidProgram
from dask_devbuf._kernels.nodes import BOOL, DTYPES, DType, part_dtypes
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS, ComplexPart, InputPart, Op, TargetName
from dask_devbuf._kernels.program import Instruction, Program, Routine

#: The dtype of each input, scalar or argument that a routine may read, by operation and detail.
Leaves = dict[tuple[Op, object], DType]
_COMPLEX_PARTS = {ComplexPart(function, part) for function in COMPLEX_FUNCTIONS for part in (0, 1)}


def verify(program: Program, target: TargetName) -> None:
    """Raise `InvalidProgram` for the first rule that *program* breaks."""
    for dtype in (*program.inputs, *program.scalars, *program.outputs):
        if dtype not in DTYPES:
            raise InvalidProgram(f"the program has a parameter of dtype {dtype}")
    leaves = _numbered(Op.SCALAR, program.scalars)
    for array, dtype in enumerate(program.inputs):
        leaves |= {(Op.INPUT, InputPart(array, i)): d for i, d in enumerate(part_dtypes(dtype))}
    outputs = tuple(part for dtype in program.outputs for part in part_dtypes(dtype))
    reduction = program.reduction
    values = _check("body", program.body, target, leaves, None if reduction else outputs)
    if reduction:
        state = _check("empty", reduction.empty, target, {}, None)
        _check("add", reduction.add, target, _numbered(Op.ARGUMENT, state + values), state)
        _check("merge", reduction.merge, target, _numbered(Op.ARGUMENT, state + state), state)
        _check("finish", reduction.finish, target, _numbered(Op.ARGUMENT, state), outputs)


def _numbered(op: Op, dtypes: Sequence[DType]) -> Leaves:
    return {(op, position): dtype for position, dtype in enumerate(dtypes)}


def _check(
    name: str, routine: Routine, target: TargetName, leaves: Leaves, due: tuple[DType, ...] | None
) -> tuple[DType, ...]:
    """Check a routine, and return its results' dtypes, which must equal *due* if that is given."""
    earlier: list[Instruction] = []
    for each in routine.instructions:
        if fault := _form_fault(each, len(earlier), target) or _value_fault(each, earlier, leaves):
            raise InvalidProgram(f"instruction {len(earlier)} of {name}, `{each}`, {fault}")
        earlier.append(each)
    if not all(0 <= position < len(earlier) for position in routine.results):
        raise InvalidProgram(f"{name} returns {routine.results} of {len(earlier)} instructions")
    if due is not None and routine.result_dtypes != due:
        raise InvalidProgram(f"{name} returns {routine.result_dtypes} in place of {due}")
    return routine.result_dtypes


def _form_fault(instruction: Instruction, position: int, target: TargetName) -> str | None:
    """Say what is wrong with the instruction's fields, if anything is."""
    op, operands, dtype, detail = instruction
    if type(op) is not Op or target not in op.value.targets:
        return f"is not an operation of the {target} target"
    if len(operands) != len(op.value.operands):
        return f"must have {len(op.value.operands)} operands"
    if not all(0 <= operand < position for operand in operands):
        return "uses an operand before it is defined"
    if type(detail) is not op.value.detail:
        return f"must have a detail of type {op.value.detail.__name__}"
    if dtype not in DTYPES or dtype.kind == "c":
        return "must have a real dtype that kernels support"
    return None


def _value_fault(
    instruction: Instruction, earlier: Sequence[Instruction], leaves: Leaves
) -> str | None:
    """Say what is wrong with a well-formed instruction's dtypes or constants, if anything is."""
    op, positions, dtype, detail = instruction
    signature, operands = op.value, [earlier[position] for position in positions]
    found = [*(operand.dtype for operand in operands), dtype]
    letters = signature.operands + signature.result
    shared = found[letters.index("T")] if "T" in letters else BOOL
    due = [{"T": shared, "?": BOOL, "U": dtype}[letter] for letter in letters]
    if found != due or shared.kind not in signature.kinds:
        rule = f"{signature.operands}->{signature.result} with T in {signature.kinds!r}"
        return f"has the dtypes {', '.join(map(str, found))}, which do not fit {rule}"
    if isinstance(detail, bytes):
        return None if len(detail) == dtype.itemsize else f"must have {dtype.itemsize} bytes"
    if not operands and ((op, detail) not in leaves or leaves[op, detail] != dtype):
        return "reads a value that the routine is not given"
    if type(detail) is ComplexPart and detail not in _COMPLEX_PARTS:
        return "names no part of a complex function"
    if op is Op.BITS and (shared.itemsize, {shared.kind, dtype.kind}) != (dtype.itemsize, {*"if"}):
        return "must be between a float and a signed integer of one size"
    # The values of other operands are not known until the kernel runs.
    if operands and isinstance(data := operands[-1].detail, bytes):
        last = np.frombuffer(data, operands[-1].dtype).item()
        if op is Op.QUOTIENT and last in (0, -1):
            return f"divides by {last}"
        if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) and not 0 <= last < 8 * dtype.itemsize:
            return f"shifts by {last} bits"
    return None
