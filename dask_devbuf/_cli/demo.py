"""``dask devbuf demo``: load, standardise, rechunk, check and report."""

from __future__ import annotations

import math
from contextlib import closing
from pathlib import Path

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, futures_of, wait

import dask_devbuf.array as dba
from dask_devbuf._cli.connection import quiet
from dask_devbuf._cli.demo_check import Reference
from dask_devbuf._cli.demo_cluster import describe, open_cluster, room_for_a_chunk, say_traffic
from dask_devbuf._cli.demo_input import MadeUp, open_array
from dask_devbuf._cli.terminal import explained, failure, progress, say
from dask_devbuf._monitor.report import Report, report

CHUNKS_PER_WORKER = 4
LARGEST_CHUNK = 64 * 2**20


def run(
    path: Path | None, scheduler: str | None, protocol: str | None, options: dict[str, str]
) -> None:
    array = open_array(path) if path else MadeUp()
    with explained(f"cannot read {path}"):
        try:
            reference = Reference(array)
        except FloatingPointError:
            raise failure(f"{path} holds values so large that their squares overflow") from None
    size = format_bytes(math.prod(array.shape) * array.dtype.itemsize)
    shape = " x ".join(map(str, array.shape))
    say("Input", f"{path or 'generated data'}: {shape} {array.dtype.name}, {size}")

    with (
        quiet(),
        explained("the demo failed"),
        open_cluster(scheduler, protocol, options) as client,
    ):
        before = report(client)
        say("Cluster", describe(before))
        count = _chunk_count(client, before, array.shape)
        rows = -(-array.shape[0] // count)
        x = _step("Load", dba.asarray(array, chunks=(rows, *array.shape[1:])))
        x = _step("Standardise", standardise(x))
        x = _step("Rechunk", dba.rechunk(x, by_columns(x.shape, count)))
        # The check moves data too, which is no part of the job.
        after = report(client)
        worst = _check(x, reference)
        client.cancel(x)
    say("Result", f"matches NumPy (largest difference {worst:.1e})")
    say_traffic(before, after)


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
    """About *count* chunks that cut across the rows, as far as there are columns to cut."""
    chunks = list(shape)
    for axis in range(1, len(shape)):
        parts = min(shape[axis], count)
        chunks[axis], count = -(-shape[axis] // parts), count // parts
    # One part fewer than the input had, so that even a single column changes hands.
    chunks[0] = -(-shape[0] // max(1, count - 1))
    return tuple(chunks)


def _chunk_count(client: Client, figures: Report, shape: tuple[int, ...]) -> int:
    workers, largest = figures.to_dict(), min(LARGEST_CHUNK, room_for_a_chunk(client, figures))
    return max(CHUNKS_PER_WORKER * len(workers), math.ceil(8 * math.prod(shape) / largest))


def _step(label: str, x: da.Array) -> da.Array:
    x = x.persist()
    futures = futures_of(x)
    with closing(progress(label, futures, len(futures))) as chunks:
        for future in chunks:
            wait(future)
            if future.status != "finished":
                future.result()
    return x


def _check(x: da.Array, reference: Reference) -> float:
    worst = 0.0
    with closing(progress("Check", reference.slabs, len(reference.slabs))) as slabs:
        for slab in slabs:
            found = dba.to_host(x[slab]).compute()
            with explained("the result differs from NumPy's"):
                worst = max(worst, reference.compare(slab, found))
    return worst
