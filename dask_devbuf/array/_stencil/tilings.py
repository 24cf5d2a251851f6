"""Computes, for all the tiles of a chunk at once, which cells each step writes and reads.

The tiles of a plain `Tiling` are independent, so the cells where they overlap are computed twice.
In three dimensions that is much of the work. A `Wavefront` avoids it on one axis: its tiles are
single planes, each step runs one depth behind the step before, and scratch memory is a ring buffer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dask_devbuf._kernels.layout import Box, Shape
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf.array._chunks import shape_of, split
from dask_devbuf.array._stencil.schedule import Positions, TileBoxes, clipped
from dask_devbuf.array._stencil.tiles import Room, tile_shape

#: A wavefront needs a halo on this many axes, and this many cells in a plane of the chunk. Below
#: that, scheduling its many calls costs more time than it saves.
FEWEST_AXES = 3
SMALLEST_PLANE = 4096


class Tiling:
    #: The axis on which scratch memory is a ring.
    ring: int | None = None

    def __init__(self, scheme: Scheme, box: Box, steps: int, tiles: TileBoxes) -> None:
        self._scheme, self._box, self._steps, self._tiles = scheme, box, steps, tiles
        self._depths = np.array(scheme.depths, np.int64)
        #: The offset of a tile's first cell on each axis, per step that remains.
        self._lead = -self._depths
        self._reaches: dict[tuple[int, int], TileBoxes] = {}

    def reach(self, field: int, steps: int) -> TileBoxes:
        """Return the cells of *field* that each tile computes when *steps* more steps remain."""
        if (field, steps) not in self._reaches:
            own, (low, high) = self._scheme.fields[field], self._tiles
            low = (low + self._lead * steps) * own.spans
            high = np.where(own.spans, high + self._depths * steps, 1)
            limits = self._scheme.reach(own, self._box, steps)
            self._reaches[field, steps] = clipped(TileBoxes(low, high), limits)
        return self._reaches[field, steps]

    def cells_read(self, field: int, left: int) -> TileBoxes:
        """Return the cells that a step reads, boundary included, when *left* steps follow it."""
        low, high = self.reach(field, left)
        cells = self._depths * self._scheme.fields[field].spans
        return TileBoxes(low - cells, high + cells)

    def scratch(self, spans: Sequence[bool]) -> tuple[Positions, Positions]:
        """Return the scratch shape for a field with these *spans*, and its origin for each tile."""
        (low, high), cells = self._tiles, self._depths * self._steps * spans
        low, high = low - cells, high + cells
        for axis, (length, depth) in enumerate(zip(self._scheme.shape, self._depths, strict=True)):
            if not any(field.wraps(axis) for field in self._scheme.fields):
                # Nothing lies further out than the boundary.
                low[:, axis] = np.maximum(low[:, axis], -depth)
                high[:, axis] = np.minimum(high[:, axis], length + depth)
        return np.where(spans, (high - low).max(0), 1), low * spans


class Wavefront(Tiling):
    ring: int

    def __init__(self, scheme: Scheme, box: Box, steps: int, columns: TileBoxes, axis: int) -> None:
        """The *columns* run through the whole chunk on *axis*."""
        start, stop = box[axis]
        planes = np.arange(start - 2 * scheme.depths[axis] * steps, stop)
        low, high = (np.repeat(corner, len(planes), axis=0) for corner in columns)
        low[:, axis] = np.tile(planes, len(columns.low))
        high[:, axis] = low[:, axis] + 1
        super().__init__(scheme, box, steps, TileBoxes(low, high))
        self.ring = axis
        self._lead[axis] = scheme.depths[axis]

    def cells_read(self, field: int, left: int) -> TileBoxes:
        own, axis, depth = self._scheme.fields[field], self.ring, self._depths[self.ring]
        made, (low, high) = self.reach(field, left), super().cells_read(field, left)
        if own.spans[axis]:
            # After its first plane, a step reads only one new plane at a time.
            first, _ = self._scheme.reach(own, self._box, left)[axis]
            low[made.low[:, axis] > first, axis] += 2 * depth
            is_idle = made.low[:, axis] >= made.high[:, axis]
            high[is_idle, axis] = low[is_idle, axis]
        return TileBoxes(low, high)

    def scratch(self, spans: Sequence[bool]) -> tuple[Positions, Positions]:
        shape, origins = super().scratch(spans)
        # The ring spans from the plane being gathered to the earliest that the last step reads.
        shape[self.ring] = self._depths[self.ring] * (self._steps + 1) * spans[self.ring] + 1
        origins[:, self.ring] = 0
        return shape, origins


def tiling(
    scheme: Scheme,
    box: Box,
    steps: int,
    whole: Sequence[bool],
    room: Room,
    *,
    calls_are_cheap: bool,
) -> Tiling:
    """Choose a wavefront or plain tiles, such that each field's scratch memory fits *room*."""
    shape, halos = shape_of(box), [depth * steps for depth in scheme.depths]
    axes = [axis for axis, depth in enumerate(scheme.depths) if depth]
    if calls_are_cheap and len(axes) >= FEWEST_AXES and _suits_a_wavefront(scheme, shape, axes[0]):
        axis = axes[0]
        planes, halos[axis] = halos[axis] + scheme.depths[axis] + 1, 0
        tile = tile_shape((*shape[:axis], 1, *shape[axis + 1 :]), halos, whole, room.shared(planes))
        tile[axis] = shape[axis]
        return Wavefront(scheme, box, steps, _boxes(box, tile), axis)
    return Tiling(scheme, box, steps, _boxes(box, tile_shape(shape, halos, whole, room)))


def _suits_a_wavefront(scheme: Scheme, shape: Shape, axis: int) -> bool:
    # On a shorter axis, a boundary could need planes that are not in the ring at that time.
    is_long = scheme.shape[axis] > 2 * scheme.depths[axis]
    return is_long and math.prod(shape[axis + 1 :]) >= SMALLEST_PLANE


def _boxes(box: Box, tile: Sequence[int]) -> TileBoxes:
    tiles = list(split(box, tile))
    bounds = np.array(tiles, np.int64).reshape(len(tiles), len(box), 2)
    return TileBoxes(bounds[..., 0], bounds[..., 1])
