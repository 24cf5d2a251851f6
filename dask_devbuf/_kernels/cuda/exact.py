"""Recomputes exact results that CUDA's maths functions may miss, such as ``10.0 ** 2``.

CUDA promises its functions only to within some ulp. Where the operands suggest an exact result, a
kernel branches and computes it again. Few other operands take that branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dask_devbuf._kernels import roots
from dask_devbuf._kernels.nodes import BOOL, DType, Node, arguments, literal, select
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.program import Routine, routine
from dask_devbuf._kernels.series import estimate


class Retry(NamedTuple):
    """When and how to recompute. Both routines take CUDA's result and then the operands."""

    condition: Routine
    result: Routine


def _is_whole(x: Node) -> Node:
    return x.equals(x.apply(Op.RINT))


def _ends_in_zeros(x: Node, count: int) -> Node:
    return (x.bits() & ((1 << count) - 1)).equals(0)


def _is_round(x: Node) -> Node:
    """Whether *x* is a whole number, or uses only the first half of its mantissa."""
    return _is_whole(x) | _ends_in_zeros(x, np.finfo(x.dtype).nmant // 2)


def _is_normal_power_of_two(x: Node) -> Node:
    return _ends_in_zeros(x, np.finfo(x.dtype).nmant) & (x > 0) & x.is_finite()


def _log2(found: Node, x: Node, _: Node) -> tuple[Node, Node]:
    bits = x.bits()
    return _is_normal_power_of_two(x) | (bits & (bits - 1)).equals(0), found.apply(Op.RINT)


def _log10(found: Node, x: Node, _: Node) -> tuple[Node, Node]:
    is_near = abs(found - found.apply(Op.RINT)) < abs(found) * float(8 * np.finfo(x.dtype).eps)
    result, rejected = estimate(Op.LOG10, x)
    return is_near, select(rejected, found, result)


def _exp2(found: Node, x: Node, _: Node) -> tuple[Node, Node]:
    """Build 2 ** x from two halves, which are normal even where the power is denormal."""
    limits, count = np.finfo(x.dtype), x.cast(x.bits().dtype)
    half = count.apply(Op.SHIFT_RIGHT, 1)
    one, other = (
        (each + (limits.maxexp - 1)).apply(Op.SHIFT_LEFT, limits.nmant).from_bits()
        for each in (half, count - half)
    )
    return _is_whole(x) & (abs(x) < limits.maxexp + 2 * limits.nmant), one * other


def _pow(found: Node, x: Node, y: Node) -> tuple[Node, Node]:
    """Recompute the magnitude. CUDA's result supplies the sign, and NaN for a negative's root."""
    result, rejected = estimate(Op.POW, abs(x), y)
    # The logarithm of a power of two has no error that a large exponent would magnify.
    rejected &= ~(_is_normal_power_of_two(abs(x)) & (abs(y) < 2048))
    result = select(rejected | found.is_nan(), found, result.apply(Op.COPYSIGN, found))
    return _is_round(x) & _is_whole(y * 4), result


def _hypot(found: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """Always recompute, since no cheaper test tells which sides have an exact hypotenuse."""
    return literal(True, BOOL), roots.hypot_of_any(a, b)


_RETRIES: dict[Op, Callable[[Node, Node, Node], tuple[Node, Node]]] = {
    Op.LOG2: _log2,
    Op.LOG10: _log10,
    Op.EXP2: _exp2,
    Op.POW: _pow,
    Op.HYPOT: _hypot,
}


@functools.lru_cache(maxsize=64)
def retry(op: Op, dtype: DType) -> Retry | None:
    if op not in _RETRIES:
        return None
    nodes = _RETRIES[op](*arguments([dtype] * 3))
    return Retry(*(routine([node]) for node in nodes))
