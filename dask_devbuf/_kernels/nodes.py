"""Expressions over single real numbers, in the few operations that every target has.

All that NumPy's functions promise beyond these, complex numbers included, is spelled out in
terms of them, once for all targets. The operands of an operation have one dtype.

==============================  ================================================================
add subtract multiply           Integers wrap round. Floats are rounded, and never contracted.
divide negative absolute        Floats only, as are the next two lines.
sqrt floor ceil trunc rint
copysign fmod multiply_add      ``multiply_add`` rounds once or twice, whichever is quicker.
quotient                        Integers, towards zero. The divisor is neither 0 nor -1.
and or xor                      Integers and booleans.
shift_left shift_right          Integers. The count is within the width.
less less_equal equal           Any dtype. False if an operand is NaN.
select                          A boolean, then the value if it is true, then the other.
cast                            To the node's dtype, as C would; to a boolean, whether nonzero.
warned                          A value, which it gives, then where NumPy would warn of it.
bits                            The same bytes, read as the node's dtype.
`FUNCTIONS`                     C's functions of those names, within 4 ulp and their ranges.
complex                         Of a real and an imaginary part. Its detail is one of
                                `COMPLEX_FUNCTIONS`, and 0 or 1 for a part of the result.
==============================  ================================================================

The leaves are ``input`` (an element of an array), ``scalar`` (an argument of the kernel),
``literal`` (part of its code) and ``argument`` (of a reduction's routine).
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
BOOL, INT64, FLOAT64 = np.dtype("?"), np.dtype("i8"), np.dtype("f8")
#: Those that an array in a kernel can have.
DTYPES = frozenset(map(np.dtype, "?bhilBHILfdFD"))

_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
FUNCTIONS = frozenset(
    {*_TRIGONOMETRIC, *(f"a{name}" for name in _TRIGONOMETRIC), "atan2", "hypot", "pow", "cbrt"}
    | {"exp", "exp2", "expm1", "log", "log2", "log10", "log1p"}
)
COMPLEX_FUNCTIONS = frozenset({*_TRIGONOMETRIC, "exp", "log", "sqrt"})


class Node:
    """One operation. In its operators, a Python number is a literal of the node's dtype."""

    __slots__ = ("detail", "dtype", "op", "operands")

    def __init__(
        self, op: str, operands: tuple[Node, ...], dtype: DType, detail: Any = None
    ) -> None:
        self.op = op
        self.operands = operands
        self.dtype = dtype
        self.detail = detail

    def like(self, other: Node | float) -> Node:
        return other if isinstance(other, Node) else literal(other, self.dtype)

    def apply(self, op: str, *others: Node | float) -> Node:
        return Node(op, (self, *map(self.like, others)), self.dtype)

    def _compare(self, op: str, other: Node | float) -> Node:
        return Node(op, (self, self.like(other)), BOOL)

    def __add__(self, other: Node | float) -> Node:
        return self.apply("or" if self.dtype == BOOL else "add", other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply("subtract", other)

    def __mul__(self, other: Node | float) -> Node:
        return self.apply("and" if self.dtype == BOOL else "multiply", other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply("divide", other)

    def __and__(self, other: Node | int) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Node | int) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Node | int) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        ones: int = (~self.dtype.type(0)).item()
        return self ^ ones

    def __neg__(self) -> Node:
        return self.apply("negative") if self.dtype.kind == "f" else self.like(0) - self

    def __abs__(self) -> Node:
        if self.dtype.kind == "f":
            return self.apply("absolute")
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __lt__(self, other: Node | float) -> Node:
        return self._compare("less", other)

    def __le__(self, other: Node | float) -> Node:
        return self._compare("less_equal", other)

    def __gt__(self, other: Node | float) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Node | float) -> Node:
        return self.like(other) <= self

    def equals(self, other: Node | float) -> Node:
        return self._compare("equal", other)

    def is_nan(self) -> Node:
        return ~self.equals(self) if self.dtype.kind == "f" else literal(False, BOOL)

    def is_infinite(self) -> Node:
        return abs(self).equals(np.inf) if self.dtype.kind == "f" else literal(False, BOOL)

    def is_finite(self) -> Node:
        return abs(self) < np.inf if self.dtype.kind == "f" else literal(True, BOOL)

    def multiply_add(self, factor: Node | float, term: Node | float) -> Node:
        return self.apply("multiply_add", factor, term)

    def warned_if(self, condition: Node) -> Node:
        """For a warning of NumPy's that no new NaN or infinity gives away."""
        return Node("warned", (self, condition), self.dtype)

    def bits(self) -> Node:
        """A float's bytes as a signed integer."""
        return Node("bits", (self,), np.dtype(f"i{self.dtype.itemsize}"))

    def from_bits(self) -> Node:
        return Node("bits", (self,), np.dtype(f"f{self.dtype.itemsize}"))

    def cast(self, dtype: DType) -> Node:
        return self if dtype == self.dtype else Node("cast", (self,), dtype)


class Complex(NamedTuple):
    real: Node
    imag: Node

    def is_nan(self) -> Node:
        return self.real.is_nan() | self.imag.is_nan()

    def is_infinite(self) -> Node:
        return self.real.is_infinite() | self.imag.is_infinite()

    def is_finite(self) -> Node:
        return self.real.is_finite() & self.imag.is_finite()


#: One element of an array of any dtype.
Element = Node | Complex


def literal(value: float, dtype: DType) -> Node:
    """Its detail is the value's bytes, which tell -0.0 from 0.0 and make NaN equal itself."""
    return Node("literal", (), dtype, dtype.type(value).tobytes())


def select(condition: Node, chosen: Node | float, other: Node | float) -> Node:
    """At least one of *chosen* and *other* is a node."""
    model = chosen if isinstance(chosen, Node) else other
    assert isinstance(model, Node)
    return Node("select", (condition, model.like(chosen), model.like(other)), model.dtype)


def part_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other is its own."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def parts(element: Element) -> tuple[Node, ...]:
    return element if isinstance(element, Complex) else (element,)


def from_parts(nodes: list[Node]) -> Element:
    return nodes[0] if len(nodes) == 1 else Complex(*nodes)


def constant(value: complex, dtype: DType) -> Element:
    """A literal of any dtype."""
    if dtype.kind == "c":
        return Complex(*(literal(part, part_dtype(dtype)) for part in (value.real, value.imag)))
    return literal(value.real, dtype)


def choose(condition: Node, chosen: Element, other: Element) -> Element:
    pairs = zip(parts(chosen), parts(other), strict=True)
    return from_parts([select(condition, *pair) for pair in pairs])


def convert(element: Element, dtype: DType) -> Element:
    """What ``astype`` makes of an element."""
    if dtype.kind == "c":
        real, *imag = (part.cast(part_dtype(dtype)) for part in parts(element))
        return Complex(real, imag[0] if imag else real.like(0))
    if isinstance(element, Complex) and dtype == BOOL:
        return element.real.cast(BOOL) | element.imag.cast(BOOL)
    return parts(element)[0].cast(dtype)
