"""Runs jobs from a table of calls, since a call from Python costs as much as a tile's kernel."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.host.builder import Builder
from dask_devbuf._kernels.host.plan import Variant, plan
from dask_devbuf._kernels.host.processor import KERNEL_NAME, Kernel, this_processor
from dask_devbuf._kernels.jobs import Job, running_order
from dask_devbuf._kernels.target import Launch, Loop

SHORT_ROW = 64


def run_jobs(jobs: Sequence[Job], kernel_for: Callable[[Variant], Kernel]) -> None:
    # This list keeps the code and the arguments alive.
    tables = [_table(job, kernel_for) for job in jobs]
    functions = np.repeat([kernel.address for kernel, _ in tables], [len(t) for _, t in tables])
    arguments = [t.ctypes.data + t.strides[0] * np.arange(len(t)) for _, t in tables]
    calls = np.column_stack([functions, np.concatenate(arguments)])[running_order(jobs)]
    calls = np.ascontiguousarray(calls, np.int64)
    _driver()(struct.pack("2q", calls.ctypes.data, len(calls)))


def _table(job: Job, kernel_for: Callable[[Variant], Kernel]) -> tuple[Kernel, NDArray[np.int64]]:
    """Return the job's kernel, and a row of its arguments for each box."""
    job = _with_longer_rows(job)
    operands, shortest, longest = job.operands, job.shapes.min(0), job.shapes.max(0)
    # The shortest box sets the number of lanes, since no vector may be longer than its loop.
    loops = {
        axis: Loop(int(shortest[axis]), tuple(x.strides[axis] for x in operands), False)
        for axis in np.flatnonzero(longest > 1).tolist()
    }
    nest = tuple(loops.values()) or (Loop(1, (0,) * len(operands), False),)
    found = plan(Launch(job.program, (), job.scalars, (), nest, np.empty))
    row = found.arguments([0] * len(operands), [x.tobytes() for x in job.scalars], 0)
    table = np.tile(np.frombuffer(row, np.int64), (len(job.shapes), 1))
    for column, x in enumerate(operands):
        table[:, column] = x.array.ctypes.data + x.starts @ np.array(x.array.strides, np.int64)
    for axis, loop in loops.items():
        table[:, found.length_position(loop)] = job.shapes[:, axis]
    return kernel_for(_for_tiles(found.variant, job)), table


def _with_longer_rows(job: Job) -> Job:
    """Join a short last axis, such as the colours of an image, to the one before it."""
    shapes = job.shapes
    if shapes.shape[1] < 2 or not 1 < (count := int(shapes[0, -1])) < SHORT_ROW:
        return job
    if (shapes[:, -1] != count).any() or any(
        x.strides[-2] != count * x.strides[-1] for x in job.operands
    ):
        return job
    shapes = np.column_stack([shapes[:, :-2], shapes[:, -2] * count])
    operands = [x._replace(strides=(*x.strides[:-2], x.strides[-1])) for x in job.operands]
    return _with_longer_rows(job._replace(shapes=shapes, operands=operands))


def _for_tiles(variant: Variant, job: Job) -> Variant:
    if variant.inner or not variant.outer or variant.accesses[-1] != "contiguous":
        return variant
    pairs = enumerate(zip(job.operands, variant.accesses, strict=True))
    far = tuple(i for i, (x, access) in pairs if access == "contiguous" and not x.is_scratch)
    return variant._replace(next_rows=far)


@functools.cache
def _driver() -> Kernel:
    """Compile a loop over a table, given by address and length, of kernels and their arguments."""
    builder = Builder()
    first = builder.value("ptrtoint i8* %arguments to i64")
    table, count = (builder.load(builder.integer("add", first, at), "i64") for at in (0, 8))
    with builder.loop(0, count) as number:
        row = builder.moved(table, number, 16)
        builder.call_kernel(
            *(builder.load(builder.integer("add", row, at), "i64") for at in (0, 8))
        )
    return Kernel(builder.source(KERNEL_NAME), this_processor())
