"""The NumPy functions and methods that a traced value supports.

Each takes the trace and then NumPy's arguments. An argument that it does not support raises a
TypeError, which the tracer turns into `CannotFuse`.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dask_devbuf._kernels import layout as layouts
from dask_devbuf._kernels.nodes import (
    BOOL,
    Complex,
    DType,
    Node,
    choose,
    from_parts,
    part_dtype,
    parts,
    select,
)
from dask_devbuf._kernels.tracer import FUNCTIONS, Trace, Value, register
from dask_devbuf._kernels.warning_filters import WARNING_IS_ERROR, may_be_error, reports_errors

#: Up to this power, multiplying is within 2 ulp, and much quicker than ``pow``.
HIGHEST_PRODUCT = 4

_traced = register(FUNCTIONS)


def _into(out: Any, result: Value) -> Value:
    if out is None:
        return result
    (out,) = out if type(out) is tuple else (out,)
    if type(out) is not Value or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError("NumPy would refuse this output, or write to a real array")
    return out.overwrite(result)


@_traced
def _ufunc(trace: Trace, ufunc: np.ufunc, *args: Any, out: Any = None) -> Value:
    if reports_errors():
        trace.refuse("np.seterr")
    loop = ufunc.resolve_dtypes((*map(trace.kind, args), None))
    if ufunc is np.power and type(args[1]) is not Value:
        return _into(out, _power(trace, args[0], args[1], loop[-1], _ufunc_takes_roots()))
    return _into(out, trace.apply(ufunc.__name__, args, loop))


@functools.cache
def _ufunc_takes_roots() -> bool:
    """Whether ``np.power(x, 0.5)`` is a square root, as it is from NumPy 2.2 on."""
    return bool(np.signbit(np.power(np.full(2, -0.0), 0.5)).all())


@_traced
def _power_operator(trace: Trace, base: Value, exponent: Any) -> Value:
    if type(exponent) is int and exponent == 2:
        return _ufunc(trace, np.square, base)
    is_half = type(exponent) is float and exponent == 0.5
    if is_half and base.dtype.kind in "fc" and trace.library.half_power_is_root:
        return _ufunc(trace, np.sqrt, base)
    return _ufunc(trace, np.power, base, exponent)


@_traced
def _power_in_place(trace: Trace, base: Value, exponent: Any) -> Value:
    return _into(base, base**exponent)


def _power(trace: Trace, base: Value, exponent: Any, dtype: DType, takes_roots: bool) -> Value:
    """Trace a power with a scalar exponent. A small whole exponent becomes multiplications."""
    element, number = trace.element(base, dtype), dtype.type(exponent).item()
    if isinstance(element, Node):
        if dtype.kind in "iu" and number >= 0:
            return trace.result(_product(element, number), dtype, [base])
        if dtype.kind == "f" and number in range(HIGHEST_PRODUCT + 1):
            return trace.result(_product(element, int(number)), dtype, [base])
        if dtype.kind == "f" and number == -1:
            return trace.apply("reciprocal", [base], [dtype] * 2)
        if number == 0.5 and takes_roots and trace.library.half_power_is_root:
            return trace.apply("sqrt", [base], [dtype] * 2)
    return trace.apply("power", [base, exponent], [dtype] * 3)


def _product(base: Node, count: int) -> Node:
    if count <= 1:
        return base if count else base.like(1)
    half = _product(base, count // 2)
    return half * half * base if count % 2 else half * half


@_traced
def _where(trace: Trace, condition: Any, chosen: Any, other: Any, /) -> Value:
    dtype = trace.common_dtype(chosen, other)
    (test,) = parts(trace.element(condition, BOOL))
    element = choose(test, trace.element(chosen, dtype), trace.element(other, dtype))
    return trace.result(element, dtype, [condition, chosen, other])


@_traced
def _select(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    if any(trace.kind(condition) != BOOL for condition in condlist):
        raise TypeError("NumPy takes only booleans as conditions")
    dtype = trace.common_dtype(*choicelist, default)
    element = trace.element(default, dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        (test,) = parts(trace.element(condition, BOOL))
        element = choose(test, trace.element(choice, dtype), element)
    shape = trace.result(element, dtype, [*condlist, *choicelist, default]).layout.shape
    return Value(trace, element, dtype, layouts.c_layout(shape))


@_traced
def _setitem(trace: Trace, x: Value, index: Any, value: Any) -> None:
    everything = index is ... or (type(index) is slice and index == slice(None))
    masked = type(index) is Value and index.dtype == BOOL and type(value) is not Value
    if not (everything or masked):
        trace.refuse("indexing")
    if type(value) is not Value:
        # Assignment has its own casting rules, so let NumPy convert the scalar.
        cell = np.empty((), x.dtype)
        trace.kind(value)
        cell[()] = value
        value = cell
    element = trace.element(value, x.dtype)
    element = choose(index.element, element, x.element) if masked else element
    x.overwrite(Value(trace, element, x.dtype, x.layout))


@_traced
def _clip(
    trace: Trace,
    x: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Value:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if type(x) is not Value:
        raise TypeError("NumPy makes an array of this first, which changes its promotion")
    if low is None and high is None:
        return _ufunc(trace, np.positive, x, out=out)
    if low is None or high is None:
        ufunc, bound = (np.minimum, high) if low is None else (np.maximum, low)
        return _ufunc(trace, ufunc, x, bound, out=out)
    name = "clip" if Value in (type(low), type(high)) else "clip_to_scalars"
    return _into(out, trace.apply(name, [x, low, high], [trace.common_dtype(x, low, high)] * 4))


@_traced
def _astype(
    trace: Trace, x: Value, dtype: Any, *, copy: bool = True, casting: Any = "unsafe"
) -> Value:
    dtype = np.dtype(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError("NumPy refuses this cast")
    drops_a_part = x.dtype.kind == "c" and dtype.kind not in "bc"
    if drops_a_part and may_be_error(np.exceptions.ComplexWarning):
        trace.refuse(WARNING_IS_ERROR)
    if not copy and dtype == x.dtype:
        return x
    return Value(trace, trace.element(x, dtype), dtype, layouts.of_copy(x.layout))


@_traced
def _copy(trace: Trace, x: Value) -> Value:
    return _astype(trace, x, x.dtype)


def _part(trace: Trace, x: Value, position: int) -> Value:
    part = Value(trace, parts(x.element)[position], part_dtype(x.dtype), x.layout)
    part.shares_memory = x.shares_memory = True
    return part


@_traced
def _real(trace: Trace, x: Value) -> Value:
    return _part(trace, x, 0) if x.dtype.kind == "c" else x


@_traced
def _imag(trace: Trace, x: Value) -> Value:
    return _part(trace, x, 1) if x.dtype.kind == "c" else _zeros_like(trace, x)


@_traced
def _conjugate_method(trace: Trace, x: Value) -> Value:
    return _ufunc(trace, np.conjugate, x) if x.dtype.kind == "c" else x


@_traced
def _angle(trace: Trace, z: Value, deg: bool = False) -> Any:
    imag, real = (_imag(trace, z), _real(trace, z)) if isinstance(z.element, Complex) else (0, z)
    radians = _ufunc(trace, np.arctan2, imag, real)
    return radians * (180 / np.pi) if deg else radians


@_traced
def _zeros_like(trace: Trace, x: Value, dtype: Any = None) -> Value:
    return _full_like(trace, x, 0, dtype)


@_traced
def _ones_like(trace: Trace, x: Value, dtype: Any = None) -> Value:
    return _full_like(trace, x, 1, dtype)


@_traced
def _full_like(trace: Trace, x: Value, fill_value: Any, dtype: Any = None) -> Value:
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    return Value(trace, trace.element(fill_value, dtype), dtype, layouts.of_copy(x.layout))


@_traced
def _round(trace: Trace, x: Value, decimals: int = 0) -> Any:
    """Round as NumPy does: by scaling with a power of ten, which is exact up to 10 ** 22."""
    if x.dtype.kind != "f" or abs(decimals) > 22 or not x.layout.in_c_order:
        raise TypeError("NumPy has other rules for these")
    scale = float(10 ** abs(int(decimals.__index__())))
    if decimals == 0:
        return np.rint(x)
    return np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale


FUNCTIONS["around"] = _round


@_traced
def _nan_to_num(
    trace: Trace,
    x: Value,
    copy: bool = True,
    nan: Any = 0.0,
    posinf: Any = None,
    neginf: Any = None,
) -> Value:
    if not copy or Value in map(type, (nan, posinf, neginf)):
        raise TypeError("only a copy with scalars for its special values is traced")
    result = _copy(trace, x)
    if x.dtype.kind in "fc":
        dtype = part_dtype(x.dtype)
        limits = np.finfo(dtype)
        posinf = limits.max if posinf is None else posinf
        numbers = nan, posinf, limits.min if neginf is None else neginf
        for_nan, high, low = (parts(trace.element(number, dtype))[0] for number in numbers)
        replaced = [
            select(p.is_nan(), for_nan, select(p.is_infinite(), select(p > 0, high, low), p))
            for p in parts(x.element)
        ]
        result.element = from_parts(replaced)
    return result


@_traced
def _isclose(
    trace: Trace, a: Any, b: Any, rtol: float = 1e-05, atol: float = 1e-08, equal_nan: bool = False
) -> Any:
    if type(a) is not Value or {type(rtol), type(atol)} - {int, float}:
        raise TypeError("only an array with Python's numbers as its tolerances is traced")
    if type(b) is Value:
        b = _astype(trace, b, np.result_type(b.dtype, 1.0), copy=False)
    elif type(b) in (int, float):
        b = float(b)
    else:
        raise TypeError("NumPy makes an array of this first")
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    if equal_nan:
        close |= np.isnan(a) & np.isnan(b)
    return close
