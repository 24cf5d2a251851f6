"""Chooses the tiles in which a chunk is swept."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dask_devbuf._device.device import Device
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.nodes import DType

#: A tile is at least this many halos wide, which bounds the work that is done twice.
HALOS_PER_TILE = 6
#: A tile is this many times as long on its last axis, along which the inner loop runs.
ELONGATION = 32
#: Short rows are slow, so they are at least this many times as many halos long.
ROW_HALOS = 8
#: Tiles take at most this share of the pool, and their halos about as much again.
POOL_SHARE = 0.125


def tile_cells(device: Device, dtypes: Sequence[DType], copies: int = 1) -> int:
    """The cells of all the tiles that are in use at a time, if there are so many *copies*."""
    room = int(device.pool.limit * POOL_SHARE) // (copies * max(x.itemsize for x in dtypes))
    return min(device.backend.tile_size, room)


def tile_shape(shape: Shape, halos: Sequence[int], whole: Sequence[bool], size: int) -> list[int]:
    """About *size* cells of a chunk of *shape*, with the *whole* axes from end to end."""
    last = len(shape) - 1
    tile = [length if is_whole else 1 for length, is_whole in zip(shape, whole, strict=True)]
    size //= math.prod(tile)
    free = [axis for axis in range(len(shape)) if not whole[axis]]
    # Axes without a halo come last, to take what is left: thin tiles cost them nothing.
    spread = sorted((axis for axis in free if halos[axis] or axis == last), key=shape.__getitem__)
    for done, axis in enumerate(spread):
        later = spread[done:]
        stretch = ELONGATION if last in later else 1
        side = (size / stretch) ** (1 / len(later)) * (stretch if axis == last else 1)
        least = HALOS_PER_TILE * halos[axis] * (ROW_HALOS if axis == last else 1)
        tile[axis] = min(shape[axis], max(math.ceil(side), least, 1))
        size //= tile[axis]
    for axis in reversed(free):
        if axis not in spread:
            tile[axis] = max(1, min(shape[axis], size))
            size //= tile[axis]
    return tile
