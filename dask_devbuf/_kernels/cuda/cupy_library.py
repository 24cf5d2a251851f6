"""The ufuncs and functions whose results in CuPy 14.3 differ from NumPy's, as kernels must too.

CuPy lets the compiler contract a product into the sum that follows it. Where one of its functions
has both, `multiply_add` stands for the pair that NVRTC contracts.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from dask_devbuf._kernels import layout as layouts
from dask_devbuf._kernels.complex_ufuncs import complex_functions
from dask_devbuf._kernels.library import NUMPY, Library
from dask_devbuf._kernels.nodes import BOOL, FLOAT64, Complex, Node, part_dtype, select
from dask_devbuf._kernels.ops import Op
from dask_devbuf._kernels.tracer import Trace, Value
from dask_devbuf._kernels.ufuncs import UfuncTable, entries

#: The highest power of ten that a double holds exactly.
EXACT_DECIMALS = 22


def _floor_divide(a: Node, b: Node) -> Node:
    return (a / b).apply(Op.FLOOR)


def _remainder(a: Node, b: Node) -> Node:
    return (-_floor_divide(a, b)).apply(Op.MULTIPLY_ADD, b, a)


def _integer_fmod(a: Node, b: Node) -> Node:
    """Compute in doubles as CuPy does, which rounds the largest 64-bit integers."""
    remainder = a.cast(FLOAT64).apply(Op.FMOD, b.cast(FLOAT64))
    return select(b.equals(0), 0, remainder).cast(a.dtype)


def _keeping_nan(op: Op) -> Callable[[Node, Node], Node]:
    return lambda a, b: select(a.is_nan() | b.is_nan(), np.nan, a.apply(op, b))


def _clip_element(x: Node, low: Node, high: Node) -> Node:
    """Clip as CuPy does: a bound that is NaN has no effect."""
    return select(low > high, high, select(x < low, low, select(x > high, high, x)))


def _complex_divide(a: Complex, b: Complex) -> Complex:
    """Scale both by the divisor's size, and multiply by its conjugate. Infinities give NaN."""
    one = a.real.like(1)
    shrink = one / (abs(b.real) + abs(b.imag))
    p, q, r, s = (part * shrink for part in (*a, *b))
    scale = one / r.apply(Op.MULTIPLY_ADD, r, s * s)
    real, imag = p.apply(Op.MULTIPLY_ADD, r, q * s), q.apply(Op.MULTIPLY_ADD, r, -(p * s))
    return Complex(real * scale, imag * scale)


def _to_radians(a: Node) -> Node:
    return a * (math.pi / 180)


def _to_degrees(a: Node) -> Node:
    return a * (180 / math.pi)


_UFUNCS: UfuncTable = {
    **entries("biuf", clip=_clip_element),
    **entries("iu", fmod=_integer_fmod),
    **entries("c", divide=_complex_divide),
    **complex_functions(Op.CUPY_COMPLEX),
    **entries(
        "f",
        floor_divide=_floor_divide,
        remainder=_remainder,
        minimum=_keeping_nan(Op.FMIN),
        maximum=_keeping_nan(Op.FMAX),
        fmin=lambda a, b: a.apply(Op.FMIN, b),
        fmax=lambda a, b: a.apply(Op.FMAX, b),
        exp2=lambda a: a.like(2).apply(Op.POW, a),
        deg2rad=_to_radians,
        radians=_to_radians,
        rad2deg=_to_degrees,
        degrees=_to_degrees,
    ),
}


def _power_operator(trace: Trace, base: Value, exponent: Any) -> Any:
    """Trace ``**``, which in CuPy has short cuts that ``**=`` and ``power`` lack."""
    if type(exponent) in (int, float) and exponent in (2, 0.5):
        dtype = np.result_type(base.dtype, exponent)
        return trace.apply("square" if exponent == 2 else "sqrt", [base], [dtype] * 2)
    return np.power(base, exponent)


def _power_in_place(trace: Trace, base: Any, exponent: Any) -> Any:
    return np.power(base, exponent, out=base)


def _clip(
    trace: Trace,
    x: Any,
    a_min: Any = None,
    a_max: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    """Clip as CuPy does: a missing bound is the dtype's limit, even if the other is beyond it."""
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(x) is not Value:
        raise TypeError("CuPy clips only arrays")
    if x.dtype.kind == "f":
        lowest, highest = x.dtype.type(-np.inf), x.dtype.type(np.inf)
    elif low is None or high is None:
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    operands = [x, lowest if low is None else low, highest if high is None else high]
    return trace.apply("clip", operands, [trace.common_dtype(*operands)] * 4)


def _round(trace: Trace, x: Value, decimals: int = 0) -> Value:
    """Round as CuPy does: by scaling in double precision, whatever the dtype."""
    decimals = operator.index(decimals)
    if not isinstance(x.element, Node) or x.dtype.kind != "f" or abs(decimals) > EXACT_DECIMALS:
        raise TypeError("CuPy has other rules for these")
    if decimals == 0:
        return trace.apply("rint", [x], [x.dtype] * 2)
    wide, scale = x.element.cast(FLOAT64), _real(trace, float(10 ** abs(decimals)), FLOAT64)
    if decimals > 0:
        rounded = (wide * scale).apply(Op.RINT) / scale
    else:
        rounded = (wide / scale).apply(Op.RINT) * scale
    return trace.result(rounded.cast(x.dtype), x.dtype, [x])


def _real(trace: Trace, operand: Any, dtype: Any) -> Node:
    element = trace.element(operand, dtype)
    if not isinstance(element, Node):
        raise TypeError("only real numbers are traced here")
    return element


def _isclose(
    trace: Trace, a: Any, b: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> Value:
    """Compare as CuPy does: both operands become arrays, so a Python number is not weak."""
    if {type(rtol), type(atol)} != {float} or type(equal_nan) is not bool:
        raise TypeError("only Python's floats are traced as tolerances")
    dtypes = [np.dtype(trace.kind(operand)) for operand in (a, b)]
    dtype = np.result_type(*dtypes)
    dtype = FLOAT64 if dtype.kind in "biu" else dtype
    x, y, relative, absolute = (_real(trace, each, dtype) for each in (a, b, rtol, atol))
    within = abs(x - y) <= relative.apply(Op.MULTIPLY_ADD, abs(y), absolute)
    same = x.equals(y) | (x.is_nan() & y.is_nan()) if equal_nan else x.equals(y)
    return trace.result(select(x.is_finite() & y.is_finite(), within, same), BOOL, [a, b])


def _angle(trace: Trace, z: Value, deg: bool = False) -> Value:
    """Return CuPy's angle, which for a real -0.0 is 0, and for a real NaN is half a turn."""
    if isinstance(z.element, Complex):
        dtype = part_dtype(z.dtype)
        radians = z.element.imag.apply(Op.ATAN2, z.element.real)
        angle = _to_degrees(radians.cast(FLOAT64)).cast(dtype) if deg else radians
        return trace.result(angle, dtype, [z])
    if z.dtype.kind != "f":
        raise TypeError("CuPy has other dtypes for these")
    half_turn = z.element.like(180 if deg else math.pi)
    return trace.result(select(z.element >= 0, 0, half_turn), z.dtype, [z])


def _copy(trace: Trace, x: Value) -> Value:
    return Value(trace, x.element, x.dtype, layouts.c_layout(x.layout.shape))


CUPY = Library(
    NUMPY.ufuncs | _UFUNCS,
    keeps_order=False,
    half_power_is_root=False,
    # CuPy skips only the part that is NaN, and adds up the other.
    skips_complex_nans=False,
    nan_ties_with_infinity=False,
    functions={
        "power_operator": _power_operator,
        "power_in_place": _power_in_place,
        "clip": _clip,
        "round": _round,
        "around": _round,
        "isclose": _isclose,
        "angle": _angle,
        "copy": _copy,
    },
    flushes_denormals=True,
)
