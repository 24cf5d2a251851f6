"""Several steps of a stencil over one chunk, a tile at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._chunks import Box, check_dtype, checked, overlap, shape_of, split, within
from dask_devbuf.array._pieces import Pack, source_chunk, unpack

BOUNDARIES = ("reflect", "periodic", "nearest", "none")
#: A tile is at least this many halos wide, which bounds the work that is done twice.
HALOS_PER_TILE = 8
#: A tile is this many times as long on its last axis, where NumPy's inner loop runs.
ELONGATION = 8
#: NumPy copies strided operands whose rows are much shorter than its buffer, which by
#: default is every slice of a tile.
UFUNC_BUFFER = 512


@dataclass(frozen=True)
class Rule:
    """A stencil on a whole array. On a periodic axis, boxes may reach beyond the array."""

    func: Callable[[Any], Any]
    shape: tuple[int, ...]
    depths: tuple[int, ...]
    boundaries: tuple[Any, ...]
    cast: np.dtype[Any] | None

    @np.errstate()  # Restores the buffer size.
    def sweep(self, box: Box, steps: int, dtype: np.dtype[Any], chunk: Any, *halos: Pack) -> Array:
        """The chunk at *box*, *steps* steps later."""
        np.setbufsize(UFUNC_BUFFER)
        device = current_device()
        chunk = source_chunk(chunk, box)
        pieces = [(box, chunk), *self._surroundings(box, steps, chunk, halos)]
        out = device.empty(shape_of(box), dtype)
        for tile in split(box, self._tile(box, steps, device.backend.tile_size)):
            region = self._reach(tile, steps)
            # Always a copy, since the function may write to its argument.
            if overlap(region, box) == region:
                values = chunk[within(region, box)].copy()
            else:
                values = device.empty(shape_of(region), chunk.dtype)
                for outer, piece in pieces:
                    if common := overlap(outer, region):
                        values[within(common, region)] = piece[within(common, outer)]
            for left in reversed(range(steps)):
                target = self._reach(tile, left)
                values, region = self._step(values, region, target), target
            if values.dtype != dtype:
                check_dtype(values, dtype)
            out[within(tile, box)] = values
        return out

    def _reach(self, box: Box, steps: int) -> Box:
        """The cells on which *box* depends, *steps* steps earlier."""
        reach = []
        for (start, stop), depth, kind, length in zip(
            box, self.depths, self.boundaries, self.shape, strict=True
        ):
            start, stop = start - depth * steps, stop + depth * steps
            reach.append(
                (start, stop) if kind == "periodic" else (max(start, 0), min(stop, length))
            )
        return tuple(reach)

    def _surroundings(
        self, box: Box, steps: int, chunk: Array, halos: tuple[Pack, ...]
    ) -> Iterator[tuple[Box, Array]]:
        """The pieces around *box*, on the device, wrapped round the periodic axes."""
        region = self._reach(box, steps)
        laps = [
            range(start // length * length, stop, length)
            for (start, stop), length in zip(region, self.shape, strict=True)
        ]
        for shift in itertools.product(*laps):
            wanted = _moved(region, [-cells for cells in shift])
            if any(shift) and (common := overlap(box, wanted)):
                yield _moved(common, shift), chunk[within(common, box)]
            for halo in halos:
                if not overlap(halo[1].boxes[0], box):  # Else it is this chunk's own.
                    for common, piece in unpack(halo, wanted):
                        yield _moved(common, shift), piece

    def _tile(self, box: Box, steps: int, size: int) -> list[int]:
        shape = shape_of(box)
        tile = [1] * len(shape)
        # Axes without a halo come last, to take what is left: thin tiles cost them nothing.
        spread = [axis for axis, depth in enumerate(self.depths) if depth or axis == len(shape) - 1]
        spread.sort(key=shape.__getitem__)
        for done, axis in enumerate(spread):
            later = spread[done:]
            stretch = ELONGATION if len(shape) - 1 in later else 1
            side = (size / stretch) ** (1 / len(later)) * (stretch if axis == len(shape) - 1 else 1)
            least = HALOS_PER_TILE * self.depths[axis] * steps
            tile[axis] = min(shape[axis], max(math.ceil(side), least, 1))
            size //= tile[axis]
        for axis in reversed(range(len(shape))):
            if axis not in spread:
                tile[axis] = max(1, min(shape[axis], size))
                size //= tile[axis]
        return tile

    def _step(self, values: Array, region: Box, target: Box) -> Array:
        """One step, from the cells of *region* to those of *target*."""
        inner = []
        for axis, ((low, high), (start, stop)) in enumerate(zip(region, target, strict=True)):
            depth, kind = self.depths[axis], self.boundaries[axis]
            before, after = low - (start - depth), stop + depth - high
            if kind != "none" and (before or after):
                values = _pad(values, axis, before, after, kind)
                low -= before
            inner.append(slice(start - low, stop - low))
        result = checked(self.func(values), values.shape)[(*inner, ...)]
        return result if self.cast is None else result.astype(self.cast, copy=False)


def _moved(box: Box, shift: Any) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, shift, strict=True))


def _pad(values: Array, axis: int, before: int, after: int, kind: Any) -> Array:
    """Extend *values* beyond the array's edges, by the boundary *kind*."""

    def margin(source: Array, cells: int) -> Array:
        """What lies beyond the start of *source*, from the edge outwards."""
        shape = (*values.shape[:axis], cells, *values.shape[axis + 1 :])
        if kind not in ("reflect", "nearest"):
            return np.full_like(values, kind, shape=shape)
        return np.broadcast_to(source[(*lead, slice(cells if kind == "reflect" else 1))], shape)

    lead = (slice(None),) * axis
    backwards = (*lead, slice(None, None, -1))
    parts = [margin(values, before)[backwards]] if before else []
    parts += [values, margin(values[backwards], after)] if after else [values]
    return np.concatenate(parts, axis=axis)
