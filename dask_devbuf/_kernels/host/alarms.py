"""Finds out whether NumPy would have warned, where a filter makes that warning an error.

The kernel then checks each operation. If one gave a new NaN or infinity, the caller runs the steps
again with NumPy. NumPy alone decides what is raised, so a false alarm only costs time.

The processor's floating-point flags cannot serve. The series set them for ordinary operands and not
for ``log(0)``, and LLVM may mask an operation whose result ``where`` does not choose.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from dask_devbuf._kernels.errors import CannotFuseNow
from dask_devbuf._kernels.nodes import BOOL, Node
from dask_devbuf._kernels.ops import FUNCTIONS, Op
from dask_devbuf._kernels.program import Program, Reduction, Routine, routine
from dask_devbuf._kernels.warning_filters import WARNING_IS_ERROR

#: The operations that can overflow, divide by zero or be invalid.
_ARITHMETIC = {Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.MULTIPLY_ADD, Op.DIVIDE, Op.SQRT, Op.FMOD}
_ARITHMETIC |= {Op.CAST, Op.COMPLEX, *FUNCTIONS}


@contextmanager
def alarm() -> Iterator[np.generic]:
    """Yield a flag's address, the extra last scalar of `watched` programs. Raise if it gets set."""
    raised = np.zeros(1, "u1")
    yield np.uint64(raised.ctypes.data)
    if raised[0]:
        raise CannotFuseNow(WARNING_IS_ERROR)


@functools.lru_cache(maxsize=256)
def watched(program: Program) -> Program:
    """Return *program* with `Op.ALARM` instructions that set the flag where NumPy might warn."""
    reduction = program.reduction and Reduction(*map(_watched, program.reduction))
    return program._replace(body=_watched(program.body), reduction=reduction)


def _watched(original: Routine) -> Routine:
    nodes: list[Node] = []
    for op, operands, dtype, detail in original.instructions:
        nodes.append(Node(op, tuple(nodes[position] for position in operands), dtype, detail))
    conditions = [each for each in map(_may_warn, nodes) if each is not None]
    if not conditions:
        return original
    anywhere = Node(Op.ALARM, (functools.reduce(operator.or_, conditions),), BOOL)
    checked = routine([*(nodes[position] for position in original.results), anywhere])
    return checked._replace(results=checked.results[:-1])


def _may_warn(node: Node) -> Node | None:
    """Return the condition under which NumPy might warn of this operation, if it ever does."""
    if node.op is Op.WARNED:
        return node.operands[1]
    if node.op not in _ARITHMETIC or node.operands[0].dtype.kind != "f" or node.dtype == BOOL:
        return None
    if node.dtype.kind != "f":
        (x,), limits = node.operands, np.iinfo(node.dtype)
        return ~((x >= float(limits.min)) & (x < float(limits.max + 1)))
    had_nan = functools.reduce(operator.or_, (x.is_nan() for x in node.operands))
    was_finite = functools.reduce(operator.and_, (x.is_finite() for x in node.operands))
    if node.op is Op.POW:
        # NumPy warns of 0 ** -inf too.
        was_finite = node.operands[0].is_finite()
    if node.op is Op.COMPLEX:
        # C's complex functions may signal an invalid value for a NaN in either part.
        return had_nan | node.is_nan() | (was_finite & ~node.is_finite())
    return (node.is_nan() & ~had_nan) | (was_finite & ~node.is_finite())
