"""Sweeps a chunk by calling the function itself, on each tile at each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.stencil.refusals import DependsOnTile
from dask_devbuf._kernels.stencil.scheme import Field, Scheme
from dask_devbuf._kernels.stencil.uses_random import reseed
from dask_devbuf.array._chunks import check_dtype, checked, overlap, shape_of, split, within
from dask_devbuf.array._stencil.halos import Placed
from dask_devbuf.array._stencil.outcomes import check_on_worker
from dask_devbuf.array._stencil.tiles import Room, tile_shape

#: The size for NumPy's ufunc buffer. NumPy copies strided operands whose rows are much shorter than
#: the buffer, and at the default size that includes every slice of a tile.
UFUNC_BUFFER = 512
#: The function is expected to hold about this many arrays for each that it is given.
TEMPORARIES = 4


@np.errstate()  # Restores the buffer size.
def sweep_uncompiled(
    device: Device,
    scheme: Scheme,
    box: Box,
    steps: int,
    changing: Sequence[int],
    pieces: Sequence[Sequence[Placed]],
) -> dict[int, Array]:
    np.setbufsize(UFUNC_BUFFER)
    fields, halos = scheme.fields, [depth * steps for depth in scheme.depths]
    room = Room.on(device, [own[0][1].dtype for own in pieces], TEMPORARIES)
    room = room.shared(sum(all(field.spans) for field in fields))
    outputs: dict[int, Array] = {}
    is_checked = scheme.is_checked or check_on_worker(device, scheme, box, steps, pieces)
    if scheme.seed:
        reseed(scheme.func, (*scheme.seed, *(start for start, _ in box)))
    shape = tile_shape(shape_of(box), halos, scheme.whole, room)
    # `split` may make a tile half as long as it is asked to.
    for tile in split(box, [max(n, 2 * scheme.edge_cells(axis)) for axis, n in enumerate(shape)]):
        regions = (scheme.reach(field, tile, steps) for field in fields)
        state = [_gathered(device, *each) for each in zip(regions, pieces, strict=True)]
        for left in reversed(range(steps)):
            _step(scheme, state, changing, tile, left)
        # Raise only after stepping, so that a function that always fails raises its own error.
        if not is_checked and shape_of(tile) != scheme.shape:
            raise DependsOnTile("fails unless its tile has a certain shape")
        for i in changing:
            own, values = fields[i].part(box), state[i][1]
            if i not in outputs:
                outputs[i] = device.empty(shape_of(own), values.dtype)
            check_dtype(values, outputs[i].dtype)
            outputs[i][within(fields[i].part(tile), own)] = values[_part(scheme, i, state, tile)]
    return outputs


def _part(scheme: Scheme, position: int, state: list[Placed], tile: Box) -> Any:
    return within(scheme.fields[position].part(tile), state[position][0])


def _gathered(device: Device, region: Box, pieces: Sequence[Placed]) -> Placed:
    """Copy *region* out of *pieces*. It is never a view, since the function may write to it."""
    values = device.empty(shape_of(region), pieces[0][1].dtype)
    copies = [
        (values[within(common, region)], piece[within(common, outer)])
        for outer, piece in pieces
        if (common := overlap(outer, region)) is not None
    ]
    device.backend.kernels.copy_all(copies)
    return region, values


def _step(
    scheme: Scheme, state: list[Placed], changing: Sequence[int], tile: Box, left: int
) -> None:
    """Advance *state* one step, keeping the cells that *tile* needs for the *left* later steps."""
    padded = []
    for field, (outer, values) in zip(scheme.fields, state, strict=True):
        region = scheme.reach(field, tile, left + 1)
        values = values[within(region, outer)]
        # Fields can share memory, and a field that the function does not return must not change.
        values = values.copy() if len(state) > 1 else values
        padded.append(_padded(scheme, field, region, values, scheme.reach(field, tile, left)))
    tiles = [field.as_given(x) for field, (_, x) in zip(scheme.fields, padded, strict=True)]
    for i, result in scheme.by_position(scheme.call(tiles), changing).items():
        field, target = scheme.fields[i], scheme.reach(scheme.fields[i], tile, left)
        result = checked(result, tiles[i].shape)[(*[None] * (len(tile) - field.ndim), ...)]
        result = result[within(target, padded[i][0])]
        state[i] = target, result if field.cast is None else result.astype(field.cast, copy=False)


def _padded(scheme: Scheme, field: Field, region: Box, values: Array, target: Box) -> Placed:
    """Pad *values*, which lie at *region*, with the boundary needed to compute *target*."""
    box = []
    for axis, ((low, high), (start, stop)) in enumerate(zip(region, target, strict=True)):
        depth, sides = scheme.depths[axis] * field.spans[axis], field.boundaries[axis]
        before = 0 if sides[0] == "none" else low - (start - depth)
        after = 0 if sides[1] == "none" else stop + depth - high
        if before or after:
            backwards = (*[slice(None)] * axis, slice(None, None, -1))
            first = [x[backwards] for x in _margin(values, axis, before, sides[0])]
            last = _margin(values[backwards], axis, after, sides[1])
            values = np.concatenate([*reversed(first), values, *last], axis=axis)
        box.append((low - before, high + after))
    return tuple(box), values


def _margin(source: Array, axis: int, cells: int, kind: Any) -> list[Array]:
    """Return the boundary cells before the start of *source*, in pieces from the edge outwards."""
    if not cells:
        return []
    lead, shape = (slice(None),) * axis, (*source.shape[:axis], cells, *source.shape[axis + 1 :])
    if kind == "nearest":
        return [np.broadcast_to(source[(*lead, slice(1))], shape)]
    if kind != "reflect":
        return [np.full_like(source, kind, shape=shape)]
    # Beyond one length of the axis, the mirror image is mirrored again.
    images = (source, source[(*lead, slice(None, None, -1))])
    starts = range(0, cells, source.shape[axis])
    return [images[lap % 2][(*lead, slice(cells - start))] for lap, start in enumerate(starts)]
