"""Cube roots and hypotenuses that are exact wherever the true result is a float.

Each ends with one Newton iteration. They need a ``multiply_add`` that rounds once.
"""

from __future__ import annotations

import numpy as np

from dask_devbuf._kernels.nodes import FLOAT64, Node, select
from dask_devbuf._kernels.ops import Op


def _safe_exponent(x: Node) -> int:
    """Return n such that squares and their rounding errors are normal from 2 ** -n to 2 ** n."""
    return 480 if x.dtype == FLOAT64 else 48


def _is_extreme(size: Node) -> Node:
    limit = 2.0 ** _safe_exponent(size)
    return (size > limit) | ((size > 0) & (size < 1 / limit))


def _scale(size: Node, doublings: int) -> Node:
    """Return the factor that takes an extreme *size* so many *doublings* towards 1, else 1."""
    limit = 2.0 ** _safe_exponent(size)
    upwards = select(size < 1 / limit, 2.0**doublings, size.like(1))
    return select(size > limit, 2.0**-doublings, upwards)


def _rescaling(x: Node) -> int:
    """Return enough doublings to bring any extreme number into the safe range: a multiple of 3."""
    return 600 if x.dtype == FLOAT64 else 102


def cbrt(x: Node) -> tuple[Node, Node]:
    """Return the cube root, and whether *x* is too large or too small for this method."""
    size, limits, half = abs(x), np.finfo(x.dtype), 4 * x.dtype.itemsize
    # A float's bits are nearly its logarithm, so this is within 4% of size ** (-1/3).
    third = size.bits().apply(Op.SHIFT_RIGHT, half) * (2**half // 3)
    start = round(4 / 3 * (limits.maxexp - 1.05) * 2**limits.nmant)
    inverse = (third.like(start) - third).from_bits()
    for _ in range(2 if x.dtype == FLOAT64 else 1):
        error = (-size * inverse).multiply_add(inverse * inverse, 1)
        growth = error.multiply_add(14 / 81, 2 / 9).multiply_add(error, 1 / 3)
        inverse = (inverse * error).multiply_add(growth, inverse)
    square = inverse * inverse
    root = x * square
    excess = (root * root).multiply_add(root, -x)
    return excess.multiply_add(square * (-1 / 3), root), _is_extreme(size)


def cbrt_of_any(x: Node) -> Node:
    root, _ = cbrt(x * _scale(abs(x), _rescaling(x)))
    return select(x.is_infinite(), x, root * _scale(abs(x), -_rescaling(x) // 3))


def _by_size(a: Node, b: Node) -> tuple[Node, Node]:
    """Return the two magnitudes, the larger first. If *a* or *b* is NaN, so is one of them."""
    a, b = abs(a), abs(b)
    return select(a > b, a, b), select(b < a, b, a)


def hypot(a: Node, b: Node) -> tuple[Node, Node]:
    """Return the hypotenuse, and whether the sides are too large or too small for this method."""
    long, short = _by_size(a, b)
    root = long.multiply_add(long, short * short).apply(Op.SQRT)
    # This difference is exact, and the largest squares cancel without being computed.
    gap = root - long
    lack = (gap * -2).multiply_add(long, short.multiply_add(short, -(gap * gap)))
    # Within 6% of 1 / (2 * root), which is enough for a correction of about an ulp.
    limits, bits = np.finfo(a.dtype), root.bits()
    factor = (bits.like(round((2 * limits.maxexp - 3.1) * 2**limits.nmant)) - bits).from_bits()
    return lack.multiply_add(factor, root), _is_extreme(long) | short.is_infinite()


def hypot_of_any(a: Node, b: Node) -> Node:
    long, _ = _by_size(a, b)
    scale = _scale(long, _rescaling(a))
    root, _ = hypot(a * scale, b * scale)
    return select(a.is_infinite() | b.is_infinite(), np.inf, root * _scale(long, -_rescaling(a)))
