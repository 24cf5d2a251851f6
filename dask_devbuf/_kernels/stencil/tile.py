"""A traced array with a shape, views and assignment, which records NumPy calls as terms."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np

from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.nodes import DType, constant
from dask_devbuf._kernels.stencil.masked import Masked
from dask_devbuf._kernels.stencil.refusals import OverAxis
from dask_devbuf._kernels.stencil.terms import (
    Along,
    Mapped,
    Mapping,
    Numbers,
    Patched,
    Term,
    Viewed,
    broadcasting,
    composed,
    fixed,
    identity,
    one_cell,
)
from dask_devbuf._kernels.tracer import FUNCTIONS, StandIn, Trace, Value, method_for

#: The functions that move cells or make arrays, by name. The module `moves` registers them.
MOVES: dict[str, Callable[..., Any]] = {}
#: The most elements of a NumPy array among the operands, or of an axis that is reduced.
MOST_NUMBERS = 32


class Storage:
    """The current contents of a tile, which its views share."""

    def __init__(self, term: Term) -> None:
        self.term = term
        #: False where a write would not do what NumPy's does.
        self.writable = True


class Tile(StandIn):
    __slots__ = ("mapping", "shape", "storage", "trace")

    def __init__(self, trace: Trace, storage: Storage, shape: Shape, mapping: Mapping) -> None:
        self.trace = trace
        self.storage = storage
        self.shape = shape
        #: Where each of the tile's cells is in the storage.
        self.mapping = mapping

    @classmethod
    def of(cls, trace: Trace, term: Term) -> Tile:
        trace.require(term.dtype)
        return cls(trace, Storage(term), term.shape, identity(len(term.shape)))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make a function that supports NumPy and CuPy take NumPy's branch, which is traced."""
        return np.ndarray

    @property
    def dtype(self) -> DType:
        return self.storage.term.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def term(self) -> Term:
        """The tile's current contents. Later writes do not change this term."""
        base = self.storage.term
        if self.shape == base.shape and self.mapping == identity(self.ndim):
            return base
        return Viewed(self.shape, base.dtype, base, self.mapping)

    def view(self, shape: Shape, mapping: Mapping) -> Tile:
        return Tile(self.trace, self.storage, shape, composed(self.mapping, mapping))

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Tile]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Tile:
        if type(index) is Tile and index.dtype == bool and index.shape == self.shape:
            return cast(Tile, Masked(self.copy(), index.term))
        items = index if type(index) is tuple else (index,)
        if any(type(item) in (list, np.ndarray) and np.ndim(item) for item in items):
            return cast(Tile, self.call("listed", (self, items), {}))
        part = self._part(items)
        if part.ndim or any(item is ... for item in items):
            return part
        return _scalar(Tile.of(self.trace, part.term))

    def __setitem__(self, index: Any, value: Any) -> None:
        if type(index) is Tile and index.dtype == bool and type(value) is not Tile:
            is_picked = type(value) is Masked and value.mask is index.term
            if index.shape != self.shape or not (is_picked or np.ndim(value) == 0):
                self.trace.refuse("this assignment through a mask")
            cells = value.values.astype(self.dtype) if is_picked else self._fitted(value)
            self.assign(self.call("where", (index, cells, self), {}))
        else:
            self._part(index if type(index) is tuple else (index,)).assign(value)

    def _part(self, items: tuple[Any, ...]) -> Tile:
        named = sum(item is not None and item is not ... for item in items)
        rest = [slice(None)] * (self.ndim - named)
        gap = next((i for i, item in enumerate(items) if item is ...), len(items))
        shape: list[int] = []
        mapping: list[Along] = []
        for item in (*items[:gap], *rest, *items[gap + 1 :]):
            if item is None:
                shape.append(1)
            elif type(item) is slice:
                cells = self._cells(item, self.shape[len(mapping)])
                mapping.append(Along(len(shape), cells.start, cells.step))
                shape.append(len(cells))
            elif isinstance(item, int | np.integer) and type(item) is not bool:
                mapping.append(fixed(range(self.shape[len(mapping)])[item]))
            else:
                self.trace.refuse("indexing with an array")
        return self.view(tuple(shape), tuple(mapping))

    def _cells(self, item: slice, length: int) -> range:
        # NumPy would clip such a slice on this tile, but not on a larger one.
        if any(bound is not None and abs(bound) > length for bound in (item.start, item.stop)):
            self.trace.refusal = self.trace.refusal or "a slice that reaches beyond its axis"
            raise OverAxis(self.trace.refusal, length)
        return range(length)[item]

    def _fitted(self, value: Any) -> Any:
        """Convert *value* to this tile's dtype, by the casting rules of assignment."""
        cells = np.empty(np.shape(value), self.dtype)
        cells[...] = value
        return cells

    def assign(self, value: Any) -> None:
        if not self.storage.writable:
            self.trace.refuse("writing to a scalar, or to a view of this kind")
        value = as_tile(self.trace, value if type(value) is Tile else self._fitted(value))
        while value.ndim > self.ndim and len(value) == 1:
            value = value[0, ...]
        if np.broadcast_shapes(value.shape, self.shape) != self.shape:
            raise ValueError(f"cannot broadcast {value.shape} to {self.shape}")
        if not self.size:
            return
        box, inverse = [], [fixed(0)] * self.ndim
        for position, along in enumerate(self.mapping):
            length = 1 if along.axis is None else self.shape[along.axis]
            low, high = sorted((along.start, along.at(length - 1)))
            if high - low + 1 != length:
                self.trace.refuse("assignment to every second cell, or fewer")
            if along.axis is not None and length > 1:
                inverse[along.axis] = Along(position, -along.start * along.step, along.step)
            box.append((low, high + 1))
        base, term = self.storage.term, value.astype(self.dtype, copy=False).term
        mapping = composed(broadcasting(term.shape, self.shape), tuple(inverse))
        patch = Viewed(base.shape, base.dtype, term, mapping)
        self.storage.term = Patched(base.shape, base.dtype, base, tuple(box), patch)

    def _function(self, name: str) -> Callable[..., Any] | None:
        if name in MOVES or name not in FUNCTIONS:
            return MOVES.get(name)
        return lambda trace, /, *args, **kwargs: elementwise(trace, name, *args, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return self.call("transpose", (self, axes[0] if len(axes) == 1 else axes or None), {})

    swapaxes = method_for("swapaxes")
    sum, prod, mean = method_for("sum"), method_for("prod"), method_for("mean")
    min, max = method_for("min"), method_for("max")
    any, all = method_for("any"), method_for("all")
    fill = assign
    T = property(transpose)


def _scalar(tile: Tile) -> Tile:
    """Make *tile* read-only, as NumPy's scalars are: their in-place operators make new ones."""
    tile.storage.writable = False
    return tile


def as_tile(trace: Trace, value: Any) -> Tile:
    if type(value) is Tile:
        return value
    if type(value) is not np.ndarray:
        trace.kind(value)
    values = np.array(value)
    if values.size > MOST_NUMBERS:
        trace.refuse(f"an array of over {MOST_NUMBERS} elements that is not a field")
    return Tile.of(trace, Numbers(values.shape, values.dtype, values))


def _into(out: Tile, result: Tile) -> Tile:
    if type(out) is not Tile or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError("NumPy would refuse this output, or write to a real array")
    out.assign(result)
    return out


def elementwise(trace: Trace, name: str, /, *args: Any, out: Any = None, **kwargs: Any) -> Tile:
    """Record a call of one of `FUNCTIONS`. It is traced on single cells for each formula."""
    operands: list[Term] = []

    def getter(arg: Any) -> Any:
        if type(arg) not in (Tile, np.ndarray):
            return arg
        if type(arg) is np.ndarray and not arg.ndim:
            return arg[()]
        operands.append(as_tile(trace, arg).term)
        return operator.itemgetter(len(operands) - 1)

    if name == "clip" and len(args) > 3:
        args, out = args[:3], args[3]
    given = [list(map(getter, arg)) if type(arg) in (list, tuple) else getter(arg) for arg in args]
    func = partial(_on_cells, trace, name, given, {k: getter(v) for k, v in kwargs.items()})
    dtype = func(*(one_cell(trace, constant(0, x.dtype), x.dtype) for x in operands)).dtype
    shapes = {operand.shape for operand in operands}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    result = Tile.of(trace, Mapped(shape, dtype, func, operands))
    if out is not None:
        return _into(out[0] if type(out) is tuple else out, result)
    return result if shape else _scalar(result)


def _on_cells(
    trace: Trace, name: str, given: list[Any], named: dict[str, Any], *values: Value
) -> Value:
    def filled(arg: Any) -> Any:
        return arg(values) if type(arg) is operator.itemgetter else arg

    args = [list(map(filled, arg)) if type(arg) is list else filled(arg) for arg in given]
    result: Value = FUNCTIONS[name](trace, *args, **{k: filled(v) for k, v in named.items()})
    return result
