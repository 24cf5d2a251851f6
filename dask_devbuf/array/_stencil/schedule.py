"""Turns operations on a chunk's tiles, given in the whole array's positions, into kernel jobs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.protocol import Array
from dask_devbuf._kernels.jobs import Job, Operand, copying, filling
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.program import Program
from dask_devbuf._kernels.stencil.terms import Mapping, identity

#: A row for each tile, and a column for each axis.
Positions = NDArray[np.int64]


class TileBoxes(NamedTuple):
    """One box for each tile, as its low and high corners. Some boxes may be empty."""

    low: Positions
    high: Positions


def clipped(boxes: TileBoxes, box: Box) -> TileBoxes:
    low, high = np.array(box, np.int64).reshape(len(box), 2).T
    return TileBoxes(np.maximum(boxes.low, low), np.minimum(boxes.high, high))


@dataclass(frozen=True, eq=False)
class Window:
    array: Array
    #: The array's position in the whole array: a row per tile for scratch memory, else one row.
    origins: Positions
    is_scratch: bool = False


def window_at(array: Array, box: Box) -> Window:
    return Window(array, np.array([[start for start, _ in box]], np.int64))


#: A window, and the mapping from each cell of a box to the position that it reads or writes.
WindowAccess = tuple[Window, Mapping]


@functools.lru_cache(maxsize=1024)
def _as_columns(mapping: Mapping) -> tuple[Positions, Positions, Positions]:
    """Return arrays such that *mapping* takes *position* to ``position[axes] * steps + firsts``."""
    rows = [(along.axis or 0, along.step, along.start) for along in mapping]
    axes, steps, firsts = np.array(rows, np.int64).reshape(len(rows), 3).T
    return axes, steps, firsts


class _PendingJob(NamedTuple):
    program: Program
    scalars: tuple[np.generic, ...]
    accesses: tuple[WindowAccess, ...]
    #: For each `Schedule.add` of this job: the call's serial number, and its boxes.
    uses: list[tuple[int, TileBoxes]]


class Schedule:
    """Collects operations. All of them run on one tile, in the order added, before the next."""

    def __init__(self, ring: int | None) -> None:
        """On the axis *ring*, positions in scratch memory wrap round."""
        self._ring = ring
        self._work: dict[object, _PendingJob] = {}
        self._added = 0

    def add(
        self,
        program: Program,
        scalars: tuple[np.generic, ...],
        boxes: TileBoxes,
        inputs: Sequence[WindowAccess],
        outputs: Sequence[Window],
        *,
        kind: object = None,
    ) -> None:
        """Add *program* on *boxes*. Its calls of one *kind*, with similar boxes, share a job."""
        everything = identity(boxes.low.shape[1])
        accesses = (*inputs, *((window, everything) for window in outputs))
        key = id(program), tuple(x.tobytes() for x in scalars), accesses, kind
        work = self._work.setdefault(key, _PendingJob(program, scalars, accesses, []))
        work.uses.append((self._added, boxes))
        self._added += 1

    def copy(self, boxes: TileBoxes, source: WindowAccess, target: Window) -> None:
        self.add(copying(target.array.dtype), (), boxes, [source], [target])

    def fill(self, boxes: TileBoxes, value: Any, target: Window, axis: int) -> None:
        """Fill *boxes* with *value*. Fills that are thin on the same *axis* share a job."""
        dtype = target.array.dtype
        cell: Any = np.array(value if dtype.kind == "c" else np.real(value), dtype)[()]
        scalars = (cell.real, cell.imag) if dtype.kind == "c" else (cell,)
        self.add(filling(dtype), scalars, boxes, [], [target], kind=axis)

    def jobs(self) -> list[Job]:
        return [job for work in self._work.values() if (job := self._job(work))]

    def _job(self, work: _PendingJob) -> Job | None:
        low = np.stack([boxes.low for _, boxes in work.uses])
        shapes = np.stack([boxes.high for _, boxes in work.uses]) - low
        uses, tiles = np.nonzero((shapes > 0).all(axis=2))
        if not len(tiles):
            return None
        low, shapes, ring = low[uses, tiles], shapes[uses, tiles], self._ring
        turns = tiles * self._added + np.array([number for number, _ in work.uses])[uses]
        if ring is not None and (planes := shapes[:, ring]).max() > 1:
            # Split the boxes into single planes, since a box may wrap round the end of the ring.
            boxes = np.repeat(np.arange(len(planes)), planes)
            low, shapes, tiles, turns = low[boxes], shapes[boxes], tiles[boxes], turns[boxes]
            low[:, ring] += np.arange(len(boxes)) - (planes.cumsum() - planes)[boxes]
            shapes[:, ring] = 1
        operands, placed = [], dict[Window, Positions]()
        for window, mapping in work.accesses:
            if window not in placed:
                placed[window] = window.origins[tiles] if window.is_scratch else window.origins
            axes, steps, firsts = _as_columns(mapping)
            starts = low[:, axes] * steps + firsts - placed[window]
            if ring is not None and window.is_scratch:
                starts[:, ring] %= window.array.shape[ring]
            strides = [0] * low.shape[1]
            for along, stride in zip(mapping, window.array.strides, strict=True):
                strides[along.axis or 0] += along.step * stride
            operands.append(Operand(window.array, starts, tuple(strides), window.is_scratch))
        return Job(work.program, work.scalars, operands, shapes, turns)
