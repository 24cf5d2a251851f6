"""NumPy's ufuncs on real numbers, written as nodes. Operands already have the loop's dtype."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_devbuf._kernels.nodes import BOOL, Node, select
from dask_devbuf._kernels.ops import FUNCTIONS, Op

#: Maps a ufunc's name and its operands' dtype kind to the function that builds its nodes.
UfuncTable = dict[tuple[str, str], Callable[..., Any]]


def entries(kinds: str, **functions: Callable[..., Any]) -> UfuncTable:
    return {(name, kind): func for name, func in functions.items() for kind in kinds}


def _operation(op: Op) -> Callable[..., Node]:
    return lambda first, *others: first.apply(op, *others)


def _same(a: Node) -> Node:
    return a


def minimum(a: Node, b: Node) -> Node:
    return select((a < b) | a.is_nan(), a, b)


def maximum(a: Node, b: Node) -> Node:
    return select((a > b) | a.is_nan(), a, b)


def fmin(a: Node, b: Node) -> Node:
    return select((a < b) | b.is_nan(), a, b)


def fmax(a: Node, b: Node) -> Node:
    return select((a > b) | b.is_nan(), a, b)


def clip(x: Node, low: Node, high: Node) -> Node:
    return minimum(maximum(x, low), high)


def clip_to_scalars(x: Node, low: Node, high: Node) -> Node:
    """Clip as NumPy's loop for scalar bounds does: a zero keeps its sign at a bound of zero."""
    raised = select((x < low) | low.is_nan(), low, x)
    return select((raised > high) | high.is_nan(), high, raised)


def _sign(a: Node) -> Node:
    zero_or_nan = select(a.is_nan(), a, 0)
    below = zero_or_nan if a.dtype.kind == "u" else select(a < 0, -1, zero_or_nan)
    return select(a > 0, 1, below)


def _truncated_division(a: Node, b: Node) -> tuple[Node, Node]:
    """Return the quotient, rounded towards zero, and the remainder. Both are 0 if *b* is."""
    by_zero = b.equals(0)
    if a.dtype.kind == "u":
        quotient = a.apply(Op.QUOTIENT, select(by_zero, 1, b)).warned_if(by_zero)
    else:
        # Dividing the lowest integer by -1 would trap.
        negates = b.equals(-1)
        quotient = select(negates, -a, a.apply(Op.QUOTIENT, select(by_zero | negates, 1, b)))
        quotient = quotient.warned_if(by_zero | (negates & a.equals(np.iinfo(a.dtype).min)))
    return select(by_zero, 0, quotient), select(by_zero, 0, a - quotient * b)


def _falls_short(remainder: Node, divisor: Node) -> Node:
    """Whether the quotient rounded towards zero differs from the quotient rounded down."""
    return ~remainder.equals(0) & ((remainder < 0) ^ (divisor < 0))


def _integer_floor_divide(a: Node, b: Node) -> Node:
    quotient, remainder = _truncated_division(a, b)
    return select(_falls_short(remainder, b), quotient - 1, quotient)


def _integer_remainder(a: Node, b: Node) -> Node:
    remainder = _truncated_division(a, b)[1]
    return select(_falls_short(remainder, b), remainder + b, remainder)


def _float_remainder(a: Node, b: Node) -> Node:
    remainder = a.apply(Op.FMOD, b)
    adjusted = select(_falls_short(remainder, b), remainder + b, remainder)
    return select(remainder.equals(0), a.like(0).apply(Op.COPYSIGN, b), adjusted)


def _float_floor_divide(a: Node, b: Node) -> Node:
    remainder, ratio = a.apply(Op.FMOD, b), a / b
    nearly = (a - remainder) / b
    nearly = select(_falls_short(remainder, b), nearly - 1, nearly)
    whole = nearly.apply(Op.FLOOR)
    whole = select(nearly - whole > 0.5, whole + 1, whole)
    whole = select(nearly.equals(0), a.like(0).apply(Op.COPYSIGN, ratio), whole)
    return select(b.equals(0), ratio, whole)


def _within_width(count: Node) -> Node:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def _left_shift(a: Node, count: Node) -> Node:
    within = _within_width(count)
    return select(within, a.apply(Op.SHIFT_LEFT, select(within, count, 0)), 0)


def _right_shift(a: Node, count: Node) -> Node:
    within = _within_width(count)
    beyond = select(a < 0, ~a.like(0), 0)
    return select(within, a.apply(Op.SHIFT_RIGHT, select(within, count, 0)), beyond)


def _to_radians(a: Node) -> Node:
    return a * float(a.dtype.type(np.pi) / 180)


def _to_degrees(a: Node) -> Node:
    return a * float(180 / a.dtype.type(np.pi))


def _heaviside(a: Node, at_zero: Node) -> Node:
    return select(a > 0, 1, select(a < 0, 0, select(a.equals(0), at_zero, a)))


def numpy_name(op: Op) -> str:
    """Return the name of the ufunc for one of C's maths functions."""
    return "power" if op is Op.POW else re.sub("^a", "arc", str(op))


_EXACT = (Op.SQRT, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT, Op.COPYSIGN, Op.FMOD)

REAL: UfuncTable = {
    **entries(
        "biuf",
        add=operator.add,
        multiply=operator.mul,
        absolute=abs,
        less=operator.lt,
        less_equal=operator.le,
        greater=operator.gt,
        greater_equal=operator.ge,
        equal=Node.equals,
        not_equal=lambda a, b: ~a.equals(b),
        logical_and=lambda a, b: a.cast(BOOL) & b.cast(BOOL),
        logical_or=lambda a, b: a.cast(BOOL) | b.cast(BOOL),
        logical_xor=lambda a, b: a.cast(BOOL) ^ b.cast(BOOL),
        logical_not=lambda a: ~a.cast(BOOL),
        minimum=minimum,
        maximum=maximum,
        fmin=fmin,
        fmax=fmax,
        clip=clip,
        clip_to_scalars=clip_to_scalars,
        isnan=Node.is_nan,
        isinf=Node.is_infinite,
        isfinite=Node.is_finite,
    ),
    **entries(
        "iuf",
        subtract=operator.sub,
        negative=operator.neg,
        positive=_same,
        conjugate=_same,
        square=lambda a: a * a,
        sign=_sign,
    ),
    **entries(
        "biu",
        bitwise_and=operator.and_,
        bitwise_or=operator.or_,
        bitwise_xor=operator.xor,
        invert=operator.invert,
        floor=_same,
        ceil=_same,
        trunc=_same,
    ),
    **entries(
        "iu",
        floor_divide=_integer_floor_divide,
        remainder=_integer_remainder,
        fmod=lambda a, b: _truncated_division(a, b)[1],
        left_shift=_left_shift,
        right_shift=_right_shift,
    ),
    **entries(
        "f",
        divide=operator.truediv,
        reciprocal=lambda a: a.like(1) / a,
        floor_divide=_float_floor_divide,
        remainder=_float_remainder,
        fabs=abs,
        signbit=lambda a: a.like(1).apply(Op.COPYSIGN, a) < 0,
        heaviside=_heaviside,
        deg2rad=_to_radians,
        radians=_to_radians,
        rad2deg=_to_degrees,
        degrees=_to_degrees,
        float_power=_operation(Op.POW),
        **{numpy_name(op): _operation(op) for op in (*_EXACT, *FUNCTIONS)},
    ),
}
