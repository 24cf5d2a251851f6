"""Inline versions of the functions at which glibc's vector maths is slow or inexact.

Each returns an `Estimate`, and rejects a few rare operands, which take a slower path. The
polynomials are derived from Taylor series. They need a ``multiply_add`` that rounds once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from dask_devbuf._kernels import roots
from dask_devbuf._kernels.nodes import BOOL, FLOAT64, DType, Node, arguments, literal, select
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.program import Routine, routine

_HALF_PI = Fraction(Decimal("1.570796326794896619231321691639751442098584699687552910487472"))
_LOG_2 = Fraction(Decimal("0.693147180559945309417232121458176568075500134360255254120680"))
_LOG_10 = Fraction(Decimal("2.302585092994045684017991454684364207601101488628772976033328"))
#: Adding this to a small double rounds it to an integer, which the sum's lowest bits then hold.
_ROUNDER = 1.5 * 2**52
_SIGN_BIT = -(2**63)

#: Beyond this, three pieces of pi are not enough to find an angle's place in its period.
_LARGEST_ANGLE = 2.0**30
#: A power multiplies the error of its logarithm by the exponent.
_LARGEST_EXPONENT = 64

#: A result, and whether the operands are rejected, in which case the result must not be used.
Estimate = tuple[Node, Node]


_fused = Node.multiply_add


def _pieces(number: Fraction, count: int) -> list[float]:
    """Return *count* doubles that add up to *number*, the largest first."""
    first = float(number)
    return [first, *_pieces(number - Fraction(first), count - 1)] if count else []


def _nearest_multiple(x: Node, period: Fraction) -> tuple[Node, Node]:
    """Return ``round(x / period)`` twice: as a double, and in the low bits of an integer."""
    rounded = _fused(x, float(1 / period), _ROUNDER)
    return rounded - _ROUNDER, rounded.bits()


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Evaluate a polynomial, given lowest power first. Even and odd terms run side by side."""
    square = x * x

    def horner(terms: Sequence[float]) -> Node:
        total = x.like(terms[-1])
        for term in reversed(terms[:-1]):
            total = _fused(total, square, term)
        return total

    return _fused(horner(coefficients[1::2]), x, horner(coefficients[::2]))


def _shortened(coefficients: list[float], terms: int, low: float, high: float) -> list[float]:
    """Shorten a series to *terms* on the range *low* to *high*, by Chebyshev economisation."""
    dropped = Polynomial([0] * terms + coefficients[terms:])
    folded = dropped.convert(kind=Chebyshev, domain=(low, high)).truncate(terms)
    additions: list[float] = np.asarray(folded.convert(kind=Polynomial).coef).tolist()
    return [kept + added for kept, added in zip(coefficients[:terms], additions, strict=True)]


def _alternating(first_power: int, terms: int) -> list[float]:
    """Return the series of sin or cos from *first_power* on, in x * x for abs(x) <= pi / 4."""
    powers = range(first_power, 24, 2)
    taylor = [(-1) ** (power // 2) / math.factorial(power) for power in powers]
    return _shortened(taylor, terms, 0, 0.617)


def _sine(x: Node, quarter_turns: int) -> Node:
    """Return the bits of ``sin(abs(x) + quarter_turns * pi / 2)``."""
    rest = abs(x)
    multiple, quadrant = _nearest_multiple(rest, _HALF_PI)
    for piece in _pieces(_HALF_PI, 3):
        rest = _fused(multiple, -piece, rest)
    quadrant, square = quadrant + quarter_turns, rest * rest
    sine = _fused(_polynomial(square, _alternating(3, 6)), square * rest, rest)
    cosine = _fused(_polynomial(square, _alternating(2, 7)), square, 1)
    value = select((quadrant & 1).equals(0), sine, cosine)
    return value.bits() ^ (quadrant.apply(Op.SHIFT_LEFT, 62) & _SIGN_BIT)


def _sin(x: Node) -> Estimate:
    return (_sine(x, 0) ^ (x.bits() & _SIGN_BIT)).from_bits(), abs(x) > _LARGEST_ANGLE


def _cos(x: Node) -> Estimate:
    return _sine(x, 1).from_bits(), abs(x) > _LARGEST_ANGLE


def _power_of_two(exponent: Node) -> Node:
    return (exponent + 1023).apply(Op.SHIFT_LEFT, 52).from_bits()


def _without_doublings(x: Node, limit: float = 750) -> tuple[Node, Node, Node]:
    """Split *x* into ``n * log(2)`` and a rest. Return n, and the rest in two pieces."""
    # Beyond the limit an exponential is 0 or infinite in any case.
    x = select(x < -limit, -limit, x)
    x = select(x > limit, limit, x)
    multiple, doublings = _nearest_multiple(x, _LOG_2)
    high, low = _pieces(_LOG_2, 2)
    return doublings, _fused(multiple, -high, x), multiple * -low


def _exp_tail(x: Node, start: Node) -> Node:
    """Return ``start + exp(x) - 1 - x`` for a small *x*."""
    taylor = [1 / math.factorial(power) for power in range(2, 18)]
    return _fused(_polynomial(x, _shortened(taylor, 10, -0.347, 0.347)), x * x, start)


def _doubled(value: Node, doublings: Node) -> Node:
    """Return ``value * 2 ** doublings`` in two halves, as the whole power may be out of range."""
    half = doublings.apply(Op.SHIFT_RIGHT, 1)
    return value * _power_of_two(half) * _power_of_two(doublings - half)


def _exp(x: Node) -> Estimate:
    """Reject any *x* whose result may not be normal, so that its power of two is a double."""
    multiple, doublings = _nearest_multiple(x, _LOG_2)
    rest = x
    for piece in _pieces(_LOG_2, 2):
        rest = _fused(multiple, -piece, rest)
    return (_exp_tail(rest, rest) + 1) * _power_of_two(doublings), abs(x) > 708


def _exp_of_any(x: Node) -> Node:
    doublings, high, low = _without_doublings(x)
    rest = high + low
    return _doubled(_exp_tail(rest, rest) + 1, doublings)


def _exp_minus_one(x: Node) -> Node:
    """Return ``exp(x) - 1`` for *x* from 0 to 708."""
    doublings, high, low = _without_doublings(x)
    rest, scale = high + low, _power_of_two(doublings)
    return _fused(_exp_tail(rest, rest), scale, scale - 1)


def _sinh(x: Node) -> Estimate:
    excess = _exp_minus_one(abs(x))
    return ((excess + excess / (excess + 1)) * 0.5).apply(Op.COPYSIGN, x), abs(x) > 708


def _tanh(x: Node) -> Estimate:
    # From 20 on, the result is 1.
    excess = _exp_minus_one(select(abs(x) > 20, 20, abs(x)) * 2)
    ratio = excess / (excess + 2)
    # Rounding can make the ratio larger than a tiny operand.
    return select(ratio > abs(x), abs(x), ratio).apply(Op.COPYSIGN, x), literal(False, BOOL)


def _split(x: Node) -> tuple[Node, Node]:
    """Split a positive, normal *x* into a mantissa within a factor sqrt(2) of 1 and an exponent."""
    integer, shift = np.dtype(f"i{x.dtype.itemsize}"), np.finfo(x.dtype).nmant
    lowest = x.dtype.type(0.5**0.5).view(integer).item()
    exponent = (x.bits() - lowest).apply(Op.SHIFT_RIGHT, shift)
    mantissa = (x.bits() - exponent.apply(Op.SHIFT_LEFT, shift)).from_bits()
    return mantissa, exponent.cast(np.dtype("i4")).cast(x.dtype)


def _log_tail(ratio: Node, terms: int) -> Node:
    """Return t such that ``log(m) == ratio * (2 + t)``, where *ratio* is (m - 1) / (m + 1)."""
    square = ratio * ratio
    return square * _polynomial(square, [2 / (2 * term + 3) for term in range(terms)])


def _is_normal_and_positive(x: Node) -> Node:
    return (x >= float(np.finfo(x.dtype).tiny)) & (x < math.inf)


def _log(x: Node, log_of_base: Fraction = Fraction(1)) -> Estimate:
    mantissa, exponent = _split(x)
    excess = mantissa - 1
    ratio = excess / (mantissa + 1)
    tail = _log_tail(ratio, 10 if x.dtype == FLOAT64 else 4)
    # Twice the ratio is excess - ratio * excess, in which the ratio's error counts for little.
    of_mantissa = _fused(ratio, tail - excess, excess)
    of_two = _LOG_2 / log_of_base
    high = float(x.dtype.type(float(of_two)))
    small = _fused(of_mantissa, float(1 / log_of_base), exponent * float(of_two - Fraction(high)))
    special = select(x.equals(0), -math.inf, select(x < 0, math.nan, x))
    result = select(_is_normal_and_positive(x), _fused(exponent, high, small), special)
    return result, (x > 0) & (x < float(np.finfo(x.dtype).tiny))


def _exact_sum(larger: Node, smaller: Node) -> tuple[Node, Node]:
    total = larger + smaller
    return total, (larger - total) + smaller


def _long_log(x: Node) -> tuple[Node, Node]:
    """Return ``log(x)`` as the sum of two doubles, which has more bits than one."""
    mantissa, exponent = _split(x)
    excess = mantissa - 1
    divisor, divisor_error = _exact_sum(excess.like(2), excess)
    inverse = divisor.like(1) / divisor
    ratio = excess * inverse
    ratio_error = _fused(-ratio, divisor_error, _fused(-ratio, divisor, excess)) * inverse
    # An exponent times this is exact.
    coarse = float(round(_LOG_2 * 2**40) / 2**40)
    total, error = _exact_sum(exponent * coarse, ratio * 2)
    error = _fused(exponent, float(_LOG_2 - Fraction(coarse)), error)
    error = _fused(ratio_error, _fused(ratio * 2, ratio, 2), error)
    return _exact_sum(total, _fused(ratio, _log_tail(ratio, 11), error))


def _power_of_doubles(x: Node, y: Node) -> Node:
    """Return ``x ** y`` to nearly half an ulp, so that a power such as 10 ** 2 is exact."""
    log, log_error = _long_log(x)
    product = y * log
    doublings, rest, low = _without_doublings(product)
    low = low + _fused(y, log_error, _fused(y, log, -product))
    leading, error = _exact_sum(rest.like(1), rest)
    tail = _exp_tail(rest, error)
    return _doubled(leading + _fused(low, leading + tail, tail), doublings)


def _power_of_floats(x: Node, y: Node) -> Node:
    """Return ``x ** y`` for float32. It is computed in doubles, with only the terms it needs."""
    mantissa, exponent = (part.cast(FLOAT64) for part in _split(x))
    ratio = (mantissa - 1) / (mantissa + 1)
    log = _fused(ratio, _log_tail(ratio, 5) + 2, exponent * float(_LOG_2))
    doublings, rest, _ = _without_doublings(y.cast(FLOAT64) * log, limit=150)
    near_one = _polynomial(rest, [1 / math.factorial(power) for power in range(9)])
    return (near_one * _power_of_two(doublings)).cast(x.dtype)


def _pow(x: Node, y: Node) -> Estimate:
    power = (_power_of_doubles if x.dtype == FLOAT64 else _power_of_floats)(x, y)
    ordinary = _is_normal_and_positive(x)
    is_plus_zero = x.bits().equals(0)
    # Zeros and NaNs are common in real data, and for both the result is x itself.
    own_power = (is_plus_zero & (y > 0)) | (x.is_nan() & ~y.equals(0))
    handled = (ordinary & (abs(y) <= _LARGEST_EXPONENT)) | own_power
    return select(ordinary, power, x), ~handled


def _fmod(a: Node, b: Node) -> Estimate:
    """Return the exact remainder. The rounded quotient is either right or one too large."""
    quotient = (abs(a) / abs(b)).apply(Op.TRUNC)
    rest = _fused(-quotient, abs(b), abs(a))
    result = select(rest < 0, rest + abs(b), rest).apply(Op.COPYSIGN, a)
    return result, (quotient >= 2.0 ** np.finfo(a.dtype).nmant) | b.is_infinite()


_SERIES: dict[Op, Callable[..., Estimate]] = {
    Op.SIN: _sin,
    Op.COS: _cos,
    Op.EXP: _exp,
    Op.SINH: _sinh,
    Op.TANH: _tanh,
    Op.LOG: _log,
    # glibc's log10 is quick, but misses the whole number at some powers of ten.
    Op.LOG10: functools.partial(_log, log_of_base=_LOG_10),
    Op.POW: _pow,
    Op.FMOD: _fmod,
    Op.CBRT: roots.cbrt,
    Op.HYPOT: roots.hypot,
}
#: glibc's float32 versions of these are quick enough.
_ONLY_DOUBLES = (Op.SIN, Op.COS, Op.EXP, Op.SINH, Op.TANH)
#: These take the operands that a series rejects. Underflow is common, and glibc is slow at it.
_SLOW_PATHS: dict[Op, Callable[..., Node]] = {
    Op.EXP: _exp_of_any,
    Op.CBRT: roots.cbrt_of_any,
    Op.HYPOT: roots.hypot_of_any,
}


def estimate(op: Op, *operands: Node) -> Estimate:
    return _SERIES[op](*operands)


@functools.lru_cache(maxsize=64)
def series(op: Op, dtype: DType) -> tuple[Routine, Routine | None] | None:
    """Return the routine for an `Estimate` of *op*, if there is one, and that of any slow path."""
    if op not in _SERIES or (op in _ONLY_DOUBLES and dtype != FLOAT64):
        return None
    operands, slow = arguments([dtype] * len(op.value.operands)), _SLOW_PATHS.get(op)
    return routine(estimate(op, *operands)), routine([slow(*operands)]) if slow else None
