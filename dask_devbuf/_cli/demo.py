"""Runs, times and checks either job of ``dask devbuf demo``, and prints the outcome."""

from __future__ import annotations

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import click
import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, Scheduler, futures_of, wait
from numpy.typing import NDArray

import dask_devbuf.array as dba
from dask_devbuf._backends.discovery import resolve_backend
from dask_devbuf._cli.connection import connect, plugin_on_workers, quiet
from dask_devbuf._cli.terminal import explained, failure, progress, say
from dask_devbuf._cli.watch import WatchedClient
from dask_devbuf._deploy.local import local_cluster
from dask_devbuf._monitor.figures import add_up
from dask_devbuf._monitor.report import report
from dask_devbuf._monitor.words import by_route
from dask_devbuf._options import Options
from dask_devbuf._scheduler.placement import Placement

T = TypeVar("T")

#: The share of the smallest pool that the chunks of one worker's running tasks may take,
#: before their temporaries.
POOL_SHARE = 1 / 16
#: The timed runs that follow the first, which also compiles.
LATER_RUNS = 3
WAIT_FOR_WORKERS_SECONDS = 20


class Timing(NamedTuple):
    first: float
    #: The median of the later runs.
    usual: float

    def __str__(self) -> str:
        return f"{self.usual:.2f} s a run (the first took {self.first:.2f} s)"


class Part(NamedTuple):
    """A part of a job's result that fits in the client's memory, and NumPy's values for it."""

    result: da.Array
    expected: NDArray[Any]
    #: Turns an index into the part into the words that name the element.
    locate: Callable[[tuple[int, ...]], object]


class Runner:
    """Does a job's steps on the cluster of *client*. A job gets one from `start`."""

    def __init__(self, client: Client) -> None:
        self.client = client
        #: The reports from before and after the job, whose difference is printed.
        self.before = self.after = report(client)
        self.workers = self.before.to_dict()
        self.backends = {status["backend"] for status in self.workers.values()}
        self.largest_difference = 0.0
        #: The job's own lines, by label. They are printed below the result.
        self.lines: dict[str, str] = {}

    def describe_cluster(self) -> str:
        backends = " and ".join(sorted(self.backends))
        protocols = " and ".join(sorted({address.partition("://")[0] for address in self.workers}))
        if len(self.workers) == 1:
            return f"1 worker, {backends} backend: with no other worker, no buffer will cross"
        return f"{len(self.workers)} workers over {protocols}, {backends} backend"

    def chunk_bytes(self, wanted: int) -> float:
        """Return *wanted*, or less if chunks of that size would crowd the smallest pool."""
        threads = self.client.nthreads()
        room: float = min(s["pool"]["limit"] / threads.get(a, 1) for a, s in self.workers.items())
        return min(wanted, room * POOL_SHARE)

    def step(self, label: str, x: da.Array) -> da.Array:
        """Persist *x* behind a progress bar."""
        x = x.persist()
        with closing(progress(label, futures_of(x))) as futures:
            for future in futures:
                _finish(future)
        return x

    def time(self, label: str, job: Callable[[Any], Any], x: da.Array) -> tuple[Timing, da.Array]:
        """Persist *x*, and time several runs of *job* on it. Also return the last run's result.

        The traffic and the kernels are counted afresh from here.
        """
        self.before, seconds = report(self.client), list[float]()
        x = _finish(x.persist())
        with closing(progress(label, range(1 + LATER_RUNS), unit="runs")) as numbers:
            for number in numbers:
                start = time.perf_counter()
                result = _finish(job(x).persist())
                seconds.append(time.perf_counter() - start)
                if number < LATER_RUNS:
                    self.forget(result)
        self.forget(x)
        return Timing(seconds[0], statistics.median(seconds[1:])), result

    def forget(self, x: da.Array) -> None:
        """Release *x* and wait until it is gone, or the next run would reuse its chunks."""
        futures = futures_of(x)
        for future in futures:
            future.release()
        # The client's own who_has refuses futures that were released.
        scheduler: Any = self.client.scheduler
        while any(self.client.sync(scheduler.who_has, keys=[f.key for f in futures]).values()):
            time.sleep(0.01)

    def check(
        self, result: da.Array, places: Sequence[T], part_at: Callable[[T], Part], **tolerance: Any
    ) -> None:
        """Compare the part at each of *places* with NumPy's values, and then release *result*."""
        # The check runs tasks and moves data too, which are no part of the job.
        self.after = report(self.client)
        with closing(progress("Check", places)) as remaining:
            self.largest_difference = max(_compare(part_at(p), **tolerance) for p in remaining)
        self.client.cancel(result)


@contextmanager
def start(scheduler: str | None, protocol: str | None, options: dict[str, str]) -> Iterator[Runner]:
    """Start or join a cluster for the length of a ``with`` block, and then print the outcome."""
    with quiet(), explained("the demo failed"), ExitStack() as stack:
        if scheduler is None:
            runner = Runner(_start_cluster(stack, protocol, options))
        else:
            runner = Runner(_join_cluster(stack, scheduler, options))
        say("Cluster", runner.describe_cluster())
        yield runner
    say("Result", f"matches NumPy (largest difference {runner.largest_difference:.1e})")
    for label, text in runner.lines.items():
        say(label, text)
    old, new = (add_up([*r.to_dict().values()])["sent"] for r in (runner.before, runner.after))
    say("Moved", by_route({route: new[route] - old[route] for route in new}))
    click.echo(f"\n{runner.after}")


def _start_cluster(stack: ExitStack, protocol: str | None, options: dict[str, str]) -> Client:
    with explained("cannot start a local cluster"):
        backend = resolve_backend(Options.load(options).backend)
        settings: dict[str, Any] = {
            **({} if backend == "cuda" else {"n_workers": 2}),
            **options,
            "backend": backend,
            "protocol": protocol or "tcp",
            "silence_logs": logging.CRITICAL,
            "dashboard_address": "127.0.0.1:0",
            "scheduler_kwargs": {"dashboard": False},
        }
        cluster = stack.enter_context(local_cluster(**settings))
        kind: type[WatchedClient] = WatchedClient
        client: WatchedClient = stack.enter_context(kind(cluster))
    client.needs_all_workers = True
    return client


def _join_cluster(stack: ExitStack, address: str, options: dict[str, str]) -> Client:
    """Closing *stack* leaves the cluster as it was found."""
    with explained(f"cannot connect to {address}"):
        client: Client = stack.enter_context(watched := connect(address))
        stack.enter_context(client.as_current())
    watched.needs_all_workers = True
    with explained(f"no worker has joined {address}"):
        client.wait_for_workers(1, timeout=WAIT_FOR_WORKERS_SECONDS)
    with explained("the workers cannot run dask-devbuf"):
        stack.enter_context(plugin_on_workers(client, options))
    with explained("the scheduler cannot run dask-devbuf"):
        # rechunk will register this scheduler plugin, which must not outlast the demo.
        if not client.run_on_scheduler(_has_placement):
            stack.callback(client.run_on_scheduler, _remove_placement)
    return client


def _has_placement(dask_scheduler: Scheduler) -> bool:
    return Placement.name in dask_scheduler.plugins


def _remove_placement(dask_scheduler: Scheduler) -> None:
    if _has_placement(dask_scheduler):
        dask_scheduler.remove_plugin(Placement.name)


def say_input(name: object, array: Any) -> None:
    size = format_bytes(math.prod(array.shape) * array.dtype.itemsize)
    say("Input", f"{name}: {' x '.join(map(str, array.shape))} {array.dtype.name}, {size}")


def _finish(work: T) -> T:
    """Wait for a future or a persisted collection, and raise its error if it has one."""
    for future in wait(work).done:
        if future.status != "finished":
            future.result()
    return work


def _compare(part: Part, rtol: float, atol: float) -> float:
    """Return the largest difference from NumPy's values, or raise if one is out of tolerance."""
    found, expected = dba.to_host(part.result).compute(), part.expected
    if found.shape != expected.shape:
        raise failure(f"the result differs from NumPy's: shape {found.shape}, not {expected.shape}")
    close = np.isclose(found, expected, rtol, atol, equal_nan=True)
    if not close.all():
        at = tuple(map(int, np.unravel_index(close.argmin(), close.shape)))
        raise failure(
            f"the result differs from NumPy's: element {part.locate(at)} is {found[at]}, "
            f"and NumPy gives {expected[at]}"
        )
    finite = np.isfinite(expected)
    return float(np.abs(found[finite] - expected[finite]).max(initial=0))
