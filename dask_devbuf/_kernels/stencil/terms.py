"""Terms: expressions for whole arrays, from which the formula of a single cell can be derived.

Rolling, padding and assignment give different cells different formulas. So a `Query` is about a box
of the result's cells, and raises `Seam` if they do not all have the same formula.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dask_devbuf._kernels.layout import Box, Layout, Shape
from dask_devbuf._kernels.nodes import DType, Element, constant, traced_input
from dask_devbuf._kernels.stencil.refusals import OverAxis
from dask_devbuf._kernels.tracer import Trace, Value

_ONE_CELL = Layout((), ())


class Along(NamedTuple):
    """A position ``start + step * i`` on one axis, where *i* indexes another array's *axis*."""

    axis: int | None
    start: int = 0
    step: int = 1

    def at(self, i: int) -> int:
        return self.start + self.step * i


#: Where an array is read, with an entry for each of its axes.
Mapping = tuple[Along, ...]


def fixed(position: int) -> Along:
    return Along(None, position, 0)


def identity(ndim: int) -> Mapping:
    return tuple(map(Along, range(ndim)))


def composed(inner: Mapping, outer: Mapping) -> Mapping:
    """Compose two mappings: *inner* follows the axes of an array that is read at *outer*."""
    found = []
    for along in inner:
        if along.axis is not None:
            axis, start, step = outer[along.axis]
            along = Along(axis, along.at(start), along.step * step)
        found.append(along)
    return tuple(found)


def broadcasting(shape: Shape, to: Shape) -> Mapping:
    """Return the mapping that reads an array of *shape* as if it were broadcast to *to*."""
    missing = len(to) - len(shape)
    return tuple(
        Along(axis) if length == to[axis] else fixed(0)
        for axis, length in enumerate(shape, missing)
    )


class Seam(Exception):
    """The cells before *position* on the result's *axis* have another formula than the rest."""

    def __init__(self, axis: int, position: int) -> None:
        self.axis = axis
        self.position = position


class Read(NamedTuple):
    """The origin of a stencil's input node: a field, and where it is read."""

    field: int
    mapping: Mapping


def one_cell(trace: Trace, element: Element, dtype: DType) -> Value:
    return Value(trace, element, dtype, _ONE_CELL)


class Query:
    """Derives and caches the formulas of terms, for one box of a result's *cells*."""

    def __init__(self, trace: Trace, cells: Box) -> None:
        self.trace = trace
        self.cells = cells
        self._formulas: dict[tuple[Term, Mapping], Value] = {}

    def formula_of(self, term: Term, mapping: Mapping) -> Value:
        if (found := self._formulas.get((term, mapping))) is None:
            found = self._formulas[term, mapping] = term.formula(self, mapping)
        return found

    def span(self, along: Along) -> tuple[int, int]:
        """Return the positions that *along* gives the first and the last of the cells."""
        start, stop = (0, 1) if along.axis is None else self.cells[along.axis]
        return along.at(start), along.at(stop - 1)

    def seam(self, along: Along, edge: int) -> Seam:
        """Return the seam at which *along* passes between ``edge - 1`` and *edge*."""
        assert along.axis is not None
        if along.step > 0:
            return Seam(along.axis, -((along.start - edge) // along.step))
        return Seam(along.axis, (along.start - edge) // -along.step + 1)


@dataclass(frozen=True, eq=False)
class Term(ABC):
    shape: Shape
    dtype: DType

    @abstractmethod
    def formula(self, query: Query, mapping: Mapping) -> Value: ...


@dataclass(frozen=True, eq=False)
class Given(Term):
    """A field, as the function was given it."""

    trace: Trace
    field: int

    def formula(self, query: Query, mapping: Mapping) -> Value:
        if self.trace is not query.trace:
            raise ValueError("func must not keep its arguments from one call to the next")
        return one_cell(self.trace, traced_input(Read(self.field, mapping), self.dtype), self.dtype)


@dataclass(frozen=True, eq=False)
class Unset(Term):
    def formula(self, query: Query, mapping: Mapping) -> Value:
        return one_cell(query.trace, constant(0, self.dtype), self.dtype)


@dataclass(frozen=True, eq=False)
class Reduced(Term):
    """A reduction over *cells* cells. It has no formula, which matters only if it is used."""

    name: str
    cells: int

    def formula(self, query: Query, mapping: Mapping) -> Value:
        raise OverAxis(f"{self.name} over a long axis or several axes", self.cells)


@dataclass(frozen=True, eq=False)
class Numbers(Term):
    """A small NumPy array, each element of which is a scalar of the cells that read it."""

    values: NDArray[Any]

    def formula(self, query: Query, mapping: Mapping) -> Value:
        index = []
        for along in mapping:
            low, high = sorted(query.span(along))
            if low != high:
                raise query.seam(along, low + 1)
            index.append(low)
        element = query.trace.element(self.values[tuple(index)], self.dtype)
        return one_cell(query.trace, element, self.dtype)


@dataclass(frozen=True, eq=False)
class Viewed(Term):
    base: Term
    mapping: Mapping

    def formula(self, query: Query, mapping: Mapping) -> Value:
        return query.formula_of(self.base, composed(self.mapping, mapping))


@dataclass(frozen=True, eq=False)
class Mapped(Term):
    """An elementwise *func* of *operands*, which are broadcast."""

    func: Callable[..., Value]
    operands: Sequence[Term]

    def formula(self, query: Query, mapping: Mapping) -> Value:
        values = []
        for operand in self.operands:
            is_alike = operand.shape == self.shape
            own = (
                mapping if is_alike else composed(broadcasting(operand.shape, self.shape), mapping)
            )
            values.append(query.formula_of(operand, own))
        return self.func(*values)


@dataclass(frozen=True, eq=False)
class Patched(Term):
    """The *base* with *box* replaced by the *patch*, which is read at the base's own positions."""

    base: Term
    box: Box
    patch: Term

    def formula(self, query: Query, mapping: Mapping) -> Value:
        crossed = None
        for along, (start, stop) in zip(mapping, self.box, strict=True):
            low, high = sorted(query.span(along))
            if high < start or low >= stop:
                return query.formula_of(self.base, mapping)
            if low < start or high >= stop:
                crossed = crossed or (along, start if low < start else stop)
        if crossed:
            raise query.seam(*crossed)
        return query.formula_of(self.patch, mapping)
