"""Turns work on each tile of a chunk, given in the whole array's positions, into jobs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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


class Boxes(NamedTuple):
    """One for each tile. Some may be empty."""

    low: Positions
    high: Positions


def clipped(boxes: Boxes, box: Box) -> Boxes:
    low, high = np.array(box, np.int64).reshape(len(box), 2).T
    return Boxes(np.maximum(boxes.low, low), np.minimum(boxes.high, high))


class Window(NamedTuple):
    array: Array
    #: Where its first element lies while each tile has its turn; or one row, for all of them.
    origins: Positions


def window_at(array: Array, box: Box) -> Window:
    return Window(array, np.array([[start for start, _ in box]], np.int64))


@functools.lru_cache(maxsize=1024)
def _as_matrix(mapping: Mapping) -> tuple[Positions, Positions]:
    """The mapping leads from a *position* to ``position @ steps + starts``."""
    steps = np.zeros((len(mapping), len(mapping)), np.int64)
    for column, along in enumerate(mapping):
        if along.axis is not None:
            steps[along.axis, column] = along.step
    return steps, np.array([along.start for along in mapping], np.int64)


class Schedule:
    def __init__(self) -> None:
        self.jobs: list[Job] = []

    def add(
        self,
        program: Program,
        scalars: tuple[np.generic, ...],
        boxes: Boxes,
        inputs: Sequence[tuple[Window, Mapping]],
        outputs: Sequence[Window],
    ) -> None:
        shapes = boxes.high - boxes.low
        turns = np.flatnonzero((shapes > 0).all(axis=1))
        if not len(turns):
            return
        low, operands = boxes.low[turns], []
        everything = identity(low.shape[1])
        for (array, origins), mapping in (*inputs, *((each, everything) for each in outputs)):
            steps, starts = _as_matrix(mapping)
            starts = low @ steps + starts - (origins[turns] if len(origins) > 1 else origins)
            strides = steps @ np.array(array.strides, np.int64)
            operands.append(Operand(array, starts, tuple(strides.tolist())))
        self.jobs.append(Job(program, scalars, operands, shapes[turns], turns))

    def copy(self, boxes: Boxes, source: tuple[Window, Mapping], target: Window) -> None:
        self.add(copying(target.array.dtype), (), boxes, [source], [target])

    def fill(self, boxes: Boxes, value: Any, target: Window) -> None:
        dtype = target.array.dtype
        cell: Any = np.array(value).astype(dtype)[()]
        scalars = (cell.real, cell.imag) if dtype.kind == "c" else (cell,)
        self.add(filling(dtype), scalars, boxes, [], [target])
