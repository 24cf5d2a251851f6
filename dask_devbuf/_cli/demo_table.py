"""The demo's job for an array: standardise its columns, and rechunk it from rows to columns."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

import dask_devbuf.array as dba
from dask_devbuf._cli import demo
from dask_devbuf._cli.demo_input import GeneratedTable, open_array
from dask_devbuf._cli.terminal import explained, failure

CHUNKS_PER_WORKER = 4
LARGEST_CHUNK = 64 * 2**20
#: The client reads the array, and checks the result, in slabs of rows of about this size.
SLAB_BYTES = 16 * 2**20
#: The results have a standard deviation of one, and differ only by the order of their sums.
TOLERANCE = 1e-8


def run(
    path: Path | None, scheduler: str | None, protocol: str | None, options: dict[str, str]
) -> None:
    array = open_array(path) if path else GeneratedTable()
    with explained(f"cannot read {path}"):
        try:
            reference = Reference(array)
        except FloatingPointError:
            raise failure(f"{path} holds values so large that their squares overflow") from None
    demo.say_input(path or "generated data", array)

    def part_at(slab: slice) -> demo.Part:
        return demo.Part(x[slab], reference.expected(slab), lambda i: (slab.start + i[0], *i[1:]))

    with demo.start(scheduler, protocol, options) as runner:
        fewest = math.ceil(8 * math.prod(array.shape) / runner.chunk_bytes(LARGEST_CHUNK))
        count = max(CHUNKS_PER_WORKER * len(runner.workers), fewest)
        rows = -(-array.shape[0] // count)
        x = runner.step("Load", dba.asarray(array, chunks=(rows, *array.shape[1:])))
        x = runner.step("Standardise", standardise(x))
        x = runner.step("Rechunk", dba.rechunk(x, by_columns(x.shape, count)))
        runner.check(x, reference.slabs, part_at, rtol=TOLERANCE, atol=TOLERANCE)


def standardise(x: da.Array) -> da.Array:
    """Give the finite values of each column mean 0 and, unless all are equal, deviation 1."""
    x = x.astype("f8")
    known = da.isfinite(x)
    count = da.maximum(known.sum(axis=0, keepdims=True), 1)
    # Measured from its least value a constant column is exactly zero, and not rounding noise.
    least = da.where(known, x, np.inf).min(axis=0, keepdims=True)
    x = x - da.where(da.isfinite(least), least, 0)
    x = x - da.where(known, x, 0).sum(axis=0, keepdims=True) / count
    spread = da.sqrt(da.where(known, x * x, 0).sum(axis=0, keepdims=True) / count)
    result: da.Array = x / da.where(spread > 0, spread, 1)
    return result


def by_columns(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Return a chunk shape for about *count* chunks, which splits the columns before the rows."""
    chunks = list(shape)
    for axis in range(1, len(shape)):
        parts = min(shape[axis], count)
        chunks[axis], count = -(-shape[axis] // parts), count // parts
    # One part fewer than the input had, so that even a single column moves between workers.
    chunks[0] = -(-shape[0] // max(1, count - 1))
    return tuple(chunks)


class Reference:
    """What `standardise` should give for *array*, worked out by NumPy a few rows at a time.

    The constructor reads the whole array, so a damaged file fails here and not on a worker.
    """

    def __init__(self, array: Any) -> None:
        self._array = array
        rows = max(1, SLAB_BYTES // (8 * math.prod(array.shape[1:])))
        self.slabs = [slice(start, start + rows) for start in range(0, array.shape[0], rows)]

        zeros = np.zeros(array.shape[1:])
        self._origin, self._mean, count, squares = zeros, zeros, zeros, zeros
        with np.errstate(over="raise"):
            for slab in self.slabs:
                values = np.asarray(array[slab], "f8")
                known = np.isfinite(values)
                # Each column is measured from one of its own values, which keeps every digit
                # of a column that hardly varies.
                first = np.where(known, values, np.inf).min(axis=0)
                self._origin = np.where((count == 0) & np.isfinite(first), first, self._origin)
                values = values - self._origin
                added = known.sum(axis=0)
                mean = values.sum(axis=0, where=known) / np.maximum(added, 1)
                gap, share = mean - self._mean, added / np.maximum(count + added, 1)
                squares = squares + np.square(values - mean).sum(axis=0, where=known)
                squares = squares + gap**2 * count * share
                self._mean, count = self._mean + gap * share, count + added
        spread = np.sqrt(squares / np.maximum(count, 1))
        self._scale = np.where(spread > 0, spread, 1)

    def expected(self, slab: slice) -> NDArray[np.float64]:
        values = np.asarray(self._array[slab], "f8")
        result: NDArray[np.float64] = (values - self._origin - self._mean) / self._scale
        return result
