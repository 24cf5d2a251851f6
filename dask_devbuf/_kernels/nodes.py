"""Expression graphs over single numbers, built with Python's operators from the `ops`.

>>> (x,) = arguments([FLOAT64])
>>> clipped = select(x < 0, 0, x * x)
>>> clipped.op.name, [operand.op.name for operand in clipped.operands]
('SELECT', ['LESS', 'LITERAL', 'MULTIPLY'])
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._kernels.ops import Detail, Op

DType = np.dtype[Any]
BOOL, INT64, FLOAT64 = np.dtype("?"), np.dtype("i8"), np.dtype("f8")
#: The dtypes that a kernel's arrays can have.
DTYPES = frozenset(map(np.dtype, "?bhilBHILfdFD"))


class TracedInput(NamedTuple):
    """The detail of an input node whose array has no position in a program yet."""

    #: What is read: a `tracer.Source`, or a stencil's `Read`.
    origin: object
    part: int


#: Until `program.lower` numbers it, a scalar node has its value as its detail.
NodeDetail = Detail | TracedInput | np.generic


class Node:
    """One operation and its operands. Its operators make a Python number a literal of its dtype."""

    __slots__ = ("detail", "dtype", "op", "operands")

    def __init__(
        self, op: Op, operands: tuple[Node, ...], dtype: DType, detail: NodeDetail = None
    ) -> None:
        self.op = op
        self.operands = operands
        self.dtype = dtype
        self.detail = detail

    def like(self, other: Node | float) -> Node:
        return other if isinstance(other, Node) else literal(other, self.dtype)

    def apply(self, op: Op, *others: Node | float) -> Node:
        return Node(op, (self, *map(self.like, others)), self.dtype)

    def _compare(self, op: Op, other: Node | float) -> Node:
        return Node(op, (self, self.like(other)), BOOL)

    def __add__(self, other: Node | float) -> Node:
        return self.apply(Op.OR if self.dtype == BOOL else Op.ADD, other)

    def __sub__(self, other: Node | float) -> Node:
        return self.apply(Op.SUBTRACT, other)

    def __mul__(self, other: Node | float) -> Node:
        return self.apply(Op.AND if self.dtype == BOOL else Op.MULTIPLY, other)

    def __truediv__(self, other: Node | float) -> Node:
        return self.apply(Op.DIVIDE, other)

    def __and__(self, other: Node | int) -> Node:
        return self.apply(Op.AND, other)

    def __or__(self, other: Node | int) -> Node:
        return self.apply(Op.OR, other)

    def __xor__(self, other: Node | int) -> Node:
        return self.apply(Op.XOR, other)

    def __invert__(self) -> Node:
        ones: int = (~self.dtype.type(0)).item()
        return self ^ ones

    def __neg__(self) -> Node:
        return self.apply(Op.NEGATIVE) if self.dtype.kind == "f" else self.like(0) - self

    def __abs__(self) -> Node:
        if self.dtype.kind == "f":
            return self.apply(Op.ABSOLUTE)
        return select(self < 0, -self, self) if self.dtype.kind == "i" else self

    def __lt__(self, other: Node | float) -> Node:
        return self._compare(Op.LESS, other)

    def __le__(self, other: Node | float) -> Node:
        return self._compare(Op.LESS_EQUAL, other)

    def __gt__(self, other: Node | float) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Node | float) -> Node:
        return self.like(other) <= self

    def equals(self, other: Node | float) -> Node:
        return self._compare(Op.EQUAL, other)

    def is_nan(self) -> Node:
        return ~self.equals(self) if self.dtype.kind == "f" else literal(False, BOOL)

    def is_infinite(self) -> Node:
        return abs(self).equals(np.inf) if self.dtype.kind == "f" else literal(False, BOOL)

    def is_finite(self) -> Node:
        return abs(self) < np.inf if self.dtype.kind == "f" else literal(True, BOOL)

    def multiply_add(self, factor: Node | float, term: Node | float) -> Node:
        return self.apply(Op.MULTIPLY_ADD, factor, term)

    def warned_if(self, condition: Node) -> Node:
        """Mark where NumPy warns although the result is no new NaN or infinity."""
        return Node(Op.WARNED, (self, condition), self.dtype)

    def bits(self) -> Node:
        """Return a float's bytes as a signed integer."""
        return Node(Op.BITS, (self,), np.dtype(f"i{self.dtype.itemsize}"))

    def from_bits(self) -> Node:
        return Node(Op.BITS, (self,), np.dtype(f"f{self.dtype.itemsize}"))

    def cast(self, dtype: DType) -> Node:
        return self if dtype == self.dtype else Node(Op.CAST, (self,), dtype)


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
    return Node(Op.LITERAL, (), dtype, dtype.type(value).tobytes())


def arguments(dtypes: Iterable[DType], first: int = 0) -> list[Node]:
    """Return the parameters of a routine, numbered from *first*."""
    return [Node(Op.ARGUMENT, (), dtype, position) for position, dtype in enumerate(dtypes, first)]


def traced_input(origin: object, dtype: DType) -> Element:
    if dtype.kind != "c":
        return Node(Op.INPUT, (), dtype, TracedInput(origin, 0))
    return Complex(*(Node(Op.INPUT, (), part_dtype(dtype), TracedInput(origin, i)) for i in (0, 1)))


def select(condition: Node, chosen: Node | float, other: Node | float) -> Node:
    """Return ``chosen if condition else other``. At least one of the two must be a node."""
    model = chosen if isinstance(chosen, Node) else other
    assert isinstance(model, Node)
    return Node(Op.SELECT, (condition, model.like(chosen), model.like(other)), model.dtype)


def part_dtype(dtype: DType) -> DType:
    """Return the dtype of a complex number's parts, or a real *dtype* unchanged."""
    return np.dtype(dtype.char.lower()) if dtype.kind == "c" else dtype


def part_dtypes(dtype: DType) -> tuple[DType, ...]:
    return (part_dtype(dtype),) * (2 if dtype.kind == "c" else 1)


def parts(element: Element) -> tuple[Node, ...]:
    return element if isinstance(element, Complex) else (element,)


def from_parts(nodes: list[Node]) -> Element:
    return nodes[0] if len(nodes) == 1 else Complex(*nodes)


def constant(value: complex, dtype: DType) -> Element:
    """Return a literal of any dtype, real or complex."""
    if dtype.kind == "c":
        return Complex(*(literal(part, part_dtype(dtype)) for part in (value.real, value.imag)))
    return literal(value.real, dtype)


def choose(condition: Node, chosen: Element, other: Element) -> Element:
    pairs = zip(parts(chosen), parts(other), strict=True)
    return from_parts([select(condition, *pair) for pair in pairs])


def convert(element: Element, dtype: DType) -> Element:
    """Convert an element as ``astype`` does."""
    if dtype.kind == "c":
        real, *imag = (part.cast(part_dtype(dtype)) for part in parts(element))
        return Complex(real, imag[0] if imag else real.like(0))
    if isinstance(element, Complex) and dtype == BOOL:
        return element.real.cast(BOOL) | element.imag.cast(BOOL)
    return parts(element)[0].cast(dtype)
