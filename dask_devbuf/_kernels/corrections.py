"""What is done to the result of a maths library's function, which may be a few ulp off.

An error of one ulp is enough to leave a function's range, or to miss the cube root of 27.
"""

from __future__ import annotations

import functools
import math

from dask_devbuf._kernels.nodes import DType, Node, select
from dask_devbuf._kernels.program import Routine, routine

#: An end at 0 is not listed, since no error in ulp can cross it.
_RANGES: dict[str, tuple[float, float | None]] = {
    **dict.fromkeys(("sin", "cos", "tanh"), (-1, 1)),
    **dict.fromkeys(("asin", "atan"), (-math.pi / 2, math.pi / 2)),
    **dict.fromkeys(("acos", "atan2"), (-math.pi, math.pi)),
    "cosh": (1, None),
    "expm1": (-1, None),
}


def _clamped(result: Node, low: float, high: float | None) -> Node:
    """NaN stays NaN. On x86-64 each end is one instruction."""
    result = select(result < low, low, result)
    return result if high is None else select(result > high, high, result)


def _closer_cube_root(root: Node, x: Node) -> Node:
    """A step of Newton's method, which gives NaN at zero and at infinity."""
    step = (x / (root * root) - root) * (1 / 3)
    return select(step.is_nan(), root, root + step)


@functools.lru_cache(maxsize=64)
def correction(name: str, dtype: DType) -> Routine | None:
    """It takes the result of the function *name* and then its operands, and gives a result."""
    result, x = (Node("argument", (), dtype, position) for position in range(2))
    if name == "cbrt":
        return routine([_closer_cube_root(result, x)])
    return routine([_clamped(result, *_RANGES[name])]) if name in _RANGES else None
