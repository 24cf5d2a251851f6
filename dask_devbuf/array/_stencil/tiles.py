"""Chooses the tiles in which a chunk is swept."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_devbuf._device.device import Device
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.nodes import DType

#: A tile is at least this many halos wide, which bounds the work that is done twice.
HALOS_PER_TILE = 6
#: A tile is this many times as long on its last axis, along which the inner loop runs.
ELONGATION = 8
#: Short rows are slow, so those of a tile with a halo have at least this many cells.
SHORTEST_ROW = 256
#: All the tiles that are in use at a time take at most this share of the pool.
POOL_SHARE = 0.25


class Room(NamedTuple):
    """Limits on the size of a tile, in cells."""

    #: The size that is fastest on the processor, without the halo.
    best: int
    #: The largest size that the pool allows, with the halo.
    most: int

    @classmethod
    def on(cls, device: Device, dtypes: Sequence[DType], copies: int = 1) -> Room:
        """Find the limits for one tile on *device*, allowing for *copies* copies of the tile."""
        cell_bytes = copies * max(dtype.itemsize for dtype in dtypes)
        return cls(device.backend.tile_size, int(device.pool.limit * POOL_SHARE) // cell_bytes)

    def shared(self, count: int) -> Room:
        return Room(*(cells // max(count, 1) for cells in self))


def tile_shape(shape: Shape, halos: Sequence[int], whole: Sequence[bool], room: Room) -> list[int]:
    """Choose the tile for a chunk of *shape*. The *whole* axes are never cut."""
    free = [axis for axis in range(len(shape)) if not whole[axis]]
    tile = _fastest_tile(shape, halos, free, room.best)
    while math.prod(n + 2 * halo for n, halo in zip(tile, halos, strict=True)) > room.most:
        # Once a tile is mostly halo, a smaller one saves next to nothing.
        if not (wide := [axis for axis in free if tile[axis] > max(halos[axis], 1)]):
            break
        axis = max(wide, key=lambda axis: tile[axis] / (tile[axis] + 2 * halos[axis]))
        tile[axis] = -(-tile[axis] // 2)
    return tile


def _fastest_tile(shape: Shape, halos: Sequence[int], free: Sequence[int], size: int) -> list[int]:
    """Choose a tile of about *size* cells, cutting only the *free* axes."""
    last = len(shape) - 1
    tile = [1 if axis in free else length for axis, length in enumerate(shape)]
    size //= math.prod(tile)
    # Axes without a halo come last, to take what is left: thin tiles cost them nothing.
    spread = sorted((axis for axis in free if halos[axis] or axis == last), key=shape.__getitem__)
    for done, axis in enumerate(spread):
        later = spread[done:]
        stretch = ELONGATION if last in later else 1
        side = (size / stretch) ** (1 / len(later)) * (stretch if axis == last else 1)
        least = max(
            HALOS_PER_TILE * halos[axis], SHORTEST_ROW if axis == last and halos[axis] else 1
        )
        tile[axis] = min(shape[axis], max(math.ceil(side), least))
        size //= tile[axis]
    for axis in reversed(free):
        if axis not in spread:
            tile[axis] = max(1, min(shape[axis], size))
            size //= tile[axis]
    return tile
