"""Describes runs of a few programs over very many boxes, such as the tiles of a chunk."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.nodes import DType, part_dtypes
from dask_devbuf._kernels.ops import InputPart, Op
from dask_devbuf._kernels.program import Program, passing


class Operand(NamedTuple):
    array: Any
    #: For each box, the array's index at the box's first cell.
    starts: NDArray[np.int64]
    #: In bytes, along each axis of the boxes.
    strides: Shape
    #: Whether the array is scratch memory, which is reused so often that it stays in the cache.
    is_scratch: bool


class Job(NamedTuple):
    """A program and its boxes. No box is empty, and the job writes no cell that it reads."""

    program: Program
    scalars: tuple[np.generic, ...]
    #: The inputs, and then the outputs.
    operands: Sequence[Operand]
    shapes: NDArray[np.int64]
    #: The boxes of all the jobs run in the order of these numbers.
    turns: NDArray[np.int64]

    @property
    def gathers(self) -> bool:
        """Whether the job reads memory other than scratch. Such a job is always a plain copy."""
        return any(not x.is_scratch for x in self.operands[: len(self.program.inputs)])


def running_order(jobs: Sequence[Job]) -> NDArray[np.int64]:
    """Return the order in which to run the boxes, which are numbered one job after another."""
    return np.argsort(np.concatenate([job.turns for job in jobs]))


def boxes_in_order(jobs: Sequence[Job]) -> Iterator[tuple[Job, int]]:
    boxes = [(job, box) for job in jobs for box in range(len(job.turns))]
    return map(boxes.__getitem__, running_order(jobs))


@functools.cache
def copying(dtype: DType) -> Program:
    parts = part_dtypes(dtype)
    body = passing(Op.INPUT, parts, [InputPart(0, part) for part in range(len(parts))])
    return Program((dtype,), (), (dtype,), body, None)


@functools.cache
def filling(dtype: DType) -> Program:
    """Return a program that writes one value everywhere. Its scalars are the value's parts."""
    parts = part_dtypes(dtype)
    return Program((), parts, (dtype,), passing(Op.SCALAR, parts, range(len(parts))), None)
