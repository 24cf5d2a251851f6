"""The NumPy functions of a tile that move its cells, fold a short axis or make an array.

Each takes the trace and then NumPy's arguments, as those of `functions` do.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from dask_devbuf._kernels.stencil.terms import Along, Reduced, Unset, broadcasting
from dask_devbuf._kernels.stencil.tile import MOST_NUMBERS, MOVES, Tile, as_tile, elementwise
from dask_devbuf._kernels.tracer import Trace, register

_traced = register(MOVES)


def _on(axis: int, item: Any) -> tuple[Any, ...]:
    """Return the index that applies *item* to one axis."""
    return (*[slice(None)] * axis, item, ...)


def _cut(x: Tile, axis: int, start: int | None, stop: int | None = None) -> Tile:
    return x[_on(axis, slice(start, stop))]


MOVES["shape"] = lambda trace, x: x.shape
MOVES["ndim"] = lambda trace, x: x.ndim
MOVES["size"] = lambda trace, x: x.size


@_traced
def _copy(trace: Trace, x: Tile, order: str = "K") -> Tile:
    return Tile.of(trace, x.term)


@_traced
def _copyto(trace: Trace, dst: Tile, src: Tile) -> None:
    if not np.can_cast(src.dtype, dst.dtype, "same_kind"):
        raise TypeError("NumPy refuses this cast")
    dst.assign(src)


@_traced
def _astype(trace: Trace, x: Tile, dtype: Any, *, copy: bool = True, **options: Any) -> Tile:
    if np.dtype(dtype) == x.dtype and options and not copy:
        raise TypeError("whether NumPy copies depends on the order in memory")
    if np.dtype(dtype) == x.dtype:
        return _copy(trace, x) if copy else x
    return elementwise(trace, "astype", x, dtype, **options)


def _part(name: str, trace: Trace, x: Tile) -> Tile:
    if name == "real" and x.dtype.kind != "c":
        return x
    part = elementwise(trace, name, x)
    # In NumPy the two would share their memory.
    part.storage.writable = x.storage.writable = False
    return part


MOVES.update({name: functools.partial(_part, name) for name in ("real", "imag")})


@_traced
def _power_in_place(trace: Trace, base: Tile, exponent: Any) -> Tile:
    _copyto(trace, base, base**exponent)
    return base


@_traced
def _conjugate_method(trace: Trace, x: Tile) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


@_traced
def _empty_like(trace: Trace, x: Tile, dtype: Any = None, *, shape: Any = None) -> Tile:
    shape = x.shape if shape is None else np.broadcast_shapes(shape)
    return Tile.of(trace, Unset(shape, x.dtype if dtype is None else np.dtype(dtype)))


MOVES["zeros_like"] = _empty_like


@_traced
def _ones_like(trace: Trace, x: Tile, dtype: Any = None, *, shape: Any = None) -> Tile:
    return _full_like(trace, x, 1, dtype, shape=shape)


@_traced
def _full_like(
    trace: Trace, x: Tile, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Tile:
    result = _empty_like(trace, x, dtype, shape=shape)
    result.assign(fill_value)
    return result


@_traced
def _broadcast_to(trace: Trace, x: Tile, shape: Any) -> Tile:
    shape = np.broadcast_shapes(shape)
    if np.broadcast_shapes(x.shape, shape) != shape:
        raise ValueError("NumPy cannot broadcast these")
    # NumPy's view is read-only, and this view shares its storage, so both become read-only.
    x.storage.writable = False
    return x.view(shape, broadcasting(x.shape, shape))


@_traced
def _transpose(trace: Trace, x: Tile, axes: Any = None) -> Tile:
    order = range(x.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    mapping = tuple(Along(order.index(axis)) for axis in range(x.ndim))
    return x.view(tuple(x.shape[axis] for axis in order), mapping)


def _reordering(func: Callable[..., Any], trace: Trace, x: Tile, *args: Any, **kwargs: Any) -> Tile:
    """Find the new order of the axes by calling *func* on an array of shape (0, 1, 2, ...)."""
    return _transpose(trace, x, func(np.empty(range(x.ndim)), *args, **kwargs).shape)


MOVES["moveaxis"] = functools.partial(_reordering, np.moveaxis)
MOVES["swapaxes"] = functools.partial(_reordering, np.swapaxes)


@_traced
def _flip(trace: Trace, x: Tile, axis: Any = None) -> Tile:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim))]


@_traced
def _expand_dims(trace: Trace, x: Tile, axis: int) -> Tile:
    return x[_on(normalize_axis_index(axis, x.ndim + 1), None)]


@_traced
def _concatenate(trace: Trace, arrays: Sequence[Any], axis: int = 0) -> Tile:
    tiles = [as_tile(trace, x) for x in arrays]
    axis = normalize_axis_index(axis, tiles[0].ndim)
    ((before, after),) = {(x.shape[:axis], x.shape[axis + 1 :]) for x in tiles}
    shape = (*before, sum(x.shape[axis] for x in tiles), *after)
    result, done = Tile.of(trace, Unset(shape, np.result_type(*(x.dtype for x in tiles)))), 0
    for x in tiles:
        _cut(result, axis, done, done := done + x.shape[axis]).assign(x)
    return result


@_traced
def _stack(trace: Trace, arrays: Sequence[Any], axis: int = 0) -> Tile:
    return _concatenate(trace, [_expand_dims(trace, as_tile(trace, x), axis) for x in arrays], axis)


@_traced
def _listed(trace: Trace, x: Tile, items: tuple[Any, ...]) -> Tile:
    """Index with one short list of positions, and otherwise only slices."""
    at, *others = (i for i, item in enumerate(items) if type(item) is not slice and item is not ...)
    positions = np.array(items[at])
    is_short = positions.ndim == 1 and positions.size <= MOST_NUMBERS
    if others or positions.dtype.kind not in "iu" or not is_short:
        trace.refuse("indexing with an array")
    axis = at - len(items) if any(item is ... for item in items[:at]) else at
    parts = [x[(*items[:at], i, *items[at + 1 :])] for i in positions.tolist()]
    return _stack(trace, parts, axis)


@_traced
def _roll(trace: Trace, x: Tile, shift: Any, axis: Any = None) -> Tile:
    if axis is None and x.ndim > 1:
        trace.refuse("np.roll with no axis")
    shifts, axes = np.broadcast_arrays(np.ravel(shift), 0 if axis is None else axis)
    x = _copy(trace, x)
    for cells, each in zip(shifts.tolist(), axes.tolist(), strict=True):
        each = normalize_axis_index(each, x.ndim)
        if cut := -cells % max(x.shape[each], 1):
            x = _concatenate(trace, [_cut(x, each, cut), _cut(x, each, 0, cut)], each)
    return x


@_traced
def _pad(
    trace: Trace, x: Tile, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tile:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    fills = np.broadcast_to(constant_values, (x.ndim, 2))
    x = _copy(trace, x)
    for axis, (before, after) in enumerate(widths):
        if min(before, after) < 0:
            raise ValueError("NumPy refuses a negative width")
        if before or after:
            low = _margin(trace, _flip(trace, x, axis), axis, before, mode, fills[axis, 0])
            high = _margin(trace, x, axis, after, mode, fills[axis, 1])
            x = _concatenate(trace, [_flip(trace, low, axis), x, high], axis)
    return x


def _margin(trace: Trace, x: Tile, axis: int, cells: int, mode: str, fill: Any) -> Tile:
    """Return the *cells* of padding that follow the end of *axis*."""
    shape = (*x.shape[:axis], cells, *x.shape[axis + 1 :])
    if mode in ("constant", "edge"):
        return _full_like(trace, x, fill if mode == "constant" else _cut(x, axis, -1), shape=shape)
    start = {"wrap": 0, "symmetric": 0, "reflect": 1}[mode]
    if start + cells > x.shape[axis]:
        raise ValueError("NumPy repeats the array")
    return _cut(x if mode == "wrap" else _flip(trace, x, axis), axis, start, start + cells)


@_traced
def _diff(trace: Trace, x: Tile, n: int = 1, axis: int = -1, **ends: Any) -> Any:
    if n < 1 or ends.keys() - {"prepend", "append"}:
        raise ValueError("NumPy has other rules for these")
    axis = normalize_axis_index(axis, x.ndim)
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    tiles = [
        as_tile(trace, each)
        for each in (ends.get("prepend"), x, ends.get("append"))
        if each is not None
    ]
    if ends:
        tiles = [
            each if each.ndim else _broadcast_to(trace, _copy(trace, each), edge) for each in tiles
        ]
        x = _concatenate(trace, tiles, axis)
    difference: Any = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = difference(_cut(x, axis, 1), _cut(x, axis, 0, -1))
    return x


@_traced
def _gradient(trace: Trace, x: Tile, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if x.dtype == bool or edge_order not in (1, 2) or any(map(np.ndim, spacings)):
        raise TypeError("only numbers with even spacings are traced")
    x = x if x.dtype.kind in "fc" else _astype(trace, x, float)
    spacings = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    slopes = [_slope(trace, x, *each, edge_order) for each in zip(axes, spacings, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(trace: Trace, x: Tile, axis: int, spacing: Any, edge_order: int) -> Tile:
    """Return central differences along *axis*, and one-sided ones at its two ends."""
    result = _empty_like(trace, x)
    _cut(result, axis, 1, -1).assign((_cut(x, axis, 2) - _cut(x, axis, 0, -2)) / (2.0 * spacing))
    for end, weights in ((0, (-1.5, 2.0, -0.5)), (-1, (0.5, -2.0, 1.5))):
        cells = [x[_on(axis, end * (edge_order + 1) + i)] for i in range(edge_order + 1)]
        if edge_order == 1:
            result[_on(axis, end)] = (cells[1] - cells[0]) / spacing
        else:
            a, b, c = (w / spacing * cell for w, cell in zip(weights, cells, strict=True))
            result[_on(axis, end)] = a + b + c
    return result


def _fold(
    name: str, ufunc: Any, trace: Trace, x: Tile, axis: Any = None, *, keepdims: bool = False
) -> Tile:
    """Reduce one short axis cell by cell, in order. Any other reduction has no formula."""
    axes = normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)
    dtype = getattr(np, name)(np.ones(1, x.dtype)).dtype
    cells = math.prod(x.shape[each] for each in axes)
    if axis is None or len(axes) != 1 or cells > MOST_NUMBERS:
        shape = tuple(
            1 if i in axes else n for i, n in enumerate(x.shape) if keepdims or i not in axes
        )
        return Tile.of(trace, Reduced(shape, dtype, name, cells))
    (axis,), x = axes, _astype(trace, x, dtype)
    result: Tile = functools.reduce(ufunc, [x[_on(axis, i)] for i in range(x.shape[axis])])
    if name == "mean":
        result = result / x.shape[axis]
    return _expand_dims(trace, result, axis) if keepdims else result


_FOLDS = {
    "sum": np.add,
    "mean": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "any": np.logical_or,
    "all": np.logical_and,
}
MOVES.update({name: functools.partial(_fold, name, ufunc) for name, ufunc in _FOLDS.items()})
