"""NumPy's ufuncs on complex numbers, in terms of their parts."""

from __future__ import annotations

from collections.abc import Callable

from dask_devbuf._kernels.nodes import COMPLEX_FUNCTIONS, Complex, Element, Node, choose, select
from dask_devbuf._kernels.ufuncs import Table, entries


def multiply(a: Complex, b: Complex) -> Complex:
    """As in NumPy, the first product of each part is not rounded where hardware can do that."""
    return Complex(
        a.real.apply("multiply_add", b.real, -(a.imag * b.imag)),
        a.real.apply("multiply_add", b.imag, a.imag * b.real),
    )


def _divide(a: Complex, b: Complex) -> Element:
    """Smith's method, which divides by the divisor's larger part and so seldom overflows."""
    wide = abs(b.real) >= abs(b.imag)
    larger, smaller = select(wide, b.real, b.imag), select(wide, b.imag, b.real)
    # To NumPy, comparing the parts is invalid if one is NaN.
    ratio = (smaller / larger).warned_if(b.is_nan())
    scale = ratio.like(1) / (larger + smaller * ratio)
    real = select(wide, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = select(wide, a.imag - a.real * ratio, a.imag * ratio - a.real)
    by_zero = Complex(a.real / abs(larger), a.imag / abs(larger))
    return choose(wide & larger.equals(0), by_zero, Complex(real * scale, imag * scale))


def _equal(a: Complex, b: Complex) -> Node:
    return a.real.equals(b.real) & a.imag.equals(b.imag)


def _function(name: str) -> Callable[[Complex], Complex]:
    return lambda a: Complex(*(Node("complex", (*a,), a.real.dtype, (name, i)) for i in (0, 1)))


COMPLEX: Table = entries(
    "c",
    add=lambda a, b: Complex(a.real + b.real, a.imag + b.imag),
    subtract=lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    multiply=multiply,
    divide=_divide,
    square=lambda a: multiply(a, a),
    negative=lambda a: Complex(-a.real, -a.imag),
    positive=lambda a: a,
    conjugate=lambda a: Complex(a.real, -a.imag),
    absolute=lambda a: a.real.apply("hypot", a.imag),
    rint=lambda a: Complex(a.real.apply("rint"), a.imag.apply("rint")),
    equal=_equal,
    not_equal=lambda a, b: ~_equal(a, b),
    isnan=Complex.is_nan,
    isinf=Complex.is_infinite,
    isfinite=Complex.is_finite,
    **{name: _function(name) for name in COMPLEX_FUNCTIONS},
)
