"""``dask devbuf demo``: load, standardise, rechunk, check and report."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import click
import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, Scheduler, as_completed, futures_of

import dask_devbuf.array as dba
from dask_devbuf._backends.discovery import resolve_backend
from dask_devbuf._cli.connection import connect, plugin_on_workers, quiet
from dask_devbuf._cli.demo_check import Reference
from dask_devbuf._cli.demo_input import MadeUp, open_array, to_workers
from dask_devbuf._cli.terminal import explained, failure, progress, say
from dask_devbuf._cluster.local import local_cluster
from dask_devbuf._cluster.placement import Placement
from dask_devbuf._cluster.report import Report, report
from dask_devbuf._options import Options

CHUNKS_PER_WORKER = 4
LARGEST_CHUNK = 64 * 2**20
#: The share of the smallest pool that the chunks of one worker's running tasks may take,
#: before their temporaries.
POOL_SHARE = 1 / 16
WAIT_FOR_WORKERS_SECONDS = 20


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

    with quiet(), explained("the demo failed"), _cluster(scheduler, protocol, options) as client:
        before = report(client)
        say("Cluster", _describe(before))
        count = _chunk_count(client, before, array.shape)
        x = _step("Load", to_workers(client, array, path, -(-array.shape[0] // count)))
        x = _step("Standardise", standardise(x))
        x = _step("Rechunk", dba.rechunk(x, by_columns(x.shape, count)))
        # The check moves data too, which is no part of the job.
        after = report(client)
        worst = _check(x, reference)
        client.cancel(x)
    say("Result", f"matches NumPy (largest difference {worst:.1e})")
    direct, staged = (_sent(after, r) - _sent(before, r) for r in ("direct", "staged"))
    say("Moved", f"{format_bytes(direct)} direct, {format_bytes(staged)} staged")
    click.echo(f"\n{after}")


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


@contextmanager
def _cluster(
    address: str | None, protocol: str | None, options: dict[str, str]
) -> Iterator[Client]:
    with ExitStack() as stack:
        if address is None:
            with explained("cannot start a local cluster"):
                cluster = stack.enter_context(local_cluster(**_local_options(protocol, options)))
                client = stack.enter_context(Client(cluster))
        else:
            with explained(f"cannot connect to {address}"):
                client = stack.enter_context(connect(address))
                stack.enter_context(client.as_current())
            with explained(f"no worker has joined {address}"):
                client.wait_for_workers(1, timeout=WAIT_FOR_WORKERS_SECONDS)
            with explained("the workers cannot run dask-devbuf"):
                stack.enter_context(plugin_on_workers(client, options))
            with explained("the scheduler cannot run dask-devbuf"):
                # rechunk gives the scheduler a plugin of its own.
                if not client.run_on_scheduler(_has_placement):
                    stack.callback(client.run_on_scheduler, _remove_placement)
        yield client


def _has_placement(dask_scheduler: Scheduler) -> bool:
    return Placement.name in dask_scheduler.plugins


def _remove_placement(dask_scheduler: Scheduler) -> None:
    if _has_placement(dask_scheduler):
        dask_scheduler.remove_plugin(Placement.name)


def _local_options(protocol: str | None, options: dict[str, str]) -> dict[str, Any]:
    backend = resolve_backend(Options.load(options).backend)
    return {
        **({} if backend == "cuda" else {"n_workers": 2}),
        **options,
        "backend": backend,
        "protocol": protocol or "tcp",
        "silence_logs": logging.CRITICAL,
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }


def _describe(figures: Report) -> str:
    workers = figures.to_dict()
    backends = " and ".join(sorted({status["backend"] for status in workers.values()}))
    protocols = " and ".join(sorted({address.partition("://")[0] for address in workers}))
    if len(workers) == 1:
        return f"1 worker, {backends} backend: with no other worker, no buffer will cross"
    return f"{len(workers)} workers over {protocols}, {backends} backend"


def _chunk_count(client: Client, figures: Report, shape: tuple[int, ...]) -> int:
    workers, threads = figures.to_dict(), client.nthreads()
    room = min(s["pool"]["limit"] / threads.get(address, 1) for address, s in workers.items())
    largest = min(LARGEST_CHUNK, room * POOL_SHARE)
    return max(CHUNKS_PER_WORKER * len(workers), math.ceil(8 * math.prod(shape) / largest))


def _step(label: str, x: da.Array) -> da.Array:
    x = x.persist()
    futures = futures_of(x)
    with closing(progress(label, as_completed(futures), len(futures))) as finished:
        for future in finished:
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


def _sent(figures: Report, route: str) -> int:
    return sum(status["sent"][route] for status in figures.to_dict().values())
