"""Corrects the results of a maths library's functions, which may be a few ulp off.

An error of one ulp is enough to leave a function's range, or to miss the cube root of 27.
"""

from __future__ import annotations

import functools
import math

from dask_devbuf._kernels.nodes import DType, Node, arguments, select
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.program import Routine, routine

#: A bound at 0 is not listed, since a relative error cannot cross it.
_RANGES: dict[Op, tuple[float, float | None]] = {
    **dict.fromkeys((Op.SIN, Op.COS, Op.TANH), (-1, 1)),
    **dict.fromkeys((Op.ASIN, Op.ATAN), (-math.pi / 2, math.pi / 2)),
    **dict.fromkeys((Op.ACOS, Op.ATAN2), (-math.pi, math.pi)),
    Op.COSH: (1, None),
    Op.EXPM1: (-1, None),
}


def _clamped(result: Node, low: float, high: float | None) -> Node:
    """Clamp *result* and keep NaN. On x86-64 each bound takes one instruction."""
    result = select(result < low, low, result)
    return result if high is None else select(result > high, high, result)


def _closer_cube_root(root: Node, x: Node) -> Node:
    """Apply one Newton iteration, except at zero and infinity, where it would give NaN."""
    change = (x / (root * root) - root) * (1 / 3)
    return select(change.is_nan(), root, root + change)


@functools.lru_cache(maxsize=64)
def correction(op: Op, dtype: DType) -> Routine | None:
    """Return the routine, if any, that corrects a result of *op*, given it and the operands."""
    result, x = arguments([dtype] * 2)
    if op is Op.CBRT:
        return routine([_closer_cube_root(result, x)])
    return routine([_clamped(result, *_RANGES[op])]) if op in _RANGES else None
