"""NumPy's ufuncs on complex numbers, in terms of their parts."""

from __future__ import annotations

from functools import partial

from dask_devbuf._kernels.nodes import Complex, Element, Node, choose, select
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS, ComplexPart, Op
from dask_devbuf._kernels.ufuncs import UfuncTable, entries


def multiply(a: Complex, b: Complex) -> Complex:
    """Multiply as NumPy does: each part's first product is fused, if the hardware can do that."""
    return Complex(
        a.real.apply(Op.MULTIPLY_ADD, b.real, -(a.imag * b.imag)),
        a.real.apply(Op.MULTIPLY_ADD, b.imag, a.imag * b.real),
    )


def _divide(a: Complex, b: Complex) -> Element:
    """Divide by Smith's method, which scales by the divisor's larger part and seldom overflows."""
    wide = abs(b.real) >= abs(b.imag)
    larger, smaller = select(wide, b.real, b.imag), select(wide, b.imag, b.real)
    # NumPy warns of an invalid value when it compares the parts and one is NaN.
    ratio = (smaller / larger).warned_if(b.is_nan())
    scale = ratio.like(1) / (larger + smaller * ratio)
    real = select(wide, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = select(wide, a.imag - a.real * ratio, a.imag * ratio - a.real)
    by_zero = Complex(a.real / abs(larger), a.imag / abs(larger))
    return choose(wide & larger.equals(0), by_zero, Complex(real * scale, imag * scale))


def _equal(a: Complex, b: Complex) -> Node:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


def _function(op: Op, function: Op, a: Complex) -> Complex:
    return Complex(*(Node(op, (*a,), a.real.dtype, ComplexPart(function, i)) for i in (0, 1)))


def complex_functions(op: Op) -> UfuncTable:
    """Return the ufuncs of `COMPLEX_FUNCTIONS`. *op* chooses NumPy's results or CuPy's."""
    return {(str(each), "c"): partial(_function, op, each) for each in COMPLEX_FUNCTIONS}


COMPLEX: UfuncTable = complex_functions(Op.COMPLEX) | entries(
    "c",
    add=lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    subtract=lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    multiply=multiply,
    divide=_divide,
    square=lambda a: multiply(a, a),
    negative=lambda a: Complex(-a.real, -a.imag),
    positive=lambda a: a,
    conjugate=lambda a: Complex(a.real, -a.imag),
    absolute=lambda a: a.real.apply(Op.HYPOT, a.imag),
    rint=lambda a: Complex(a.real.apply(Op.RINT), a.imag.apply(Op.RINT)),
    equal=_equal,
    not_equal=lambda a, b: ~_equal(a, b),
    isnan=Complex.is_nan,
    isinf=Complex.is_infinite,
    isfinite=Complex.is_finite,
)
