"""Runs the sides of each case in turns, each turn in a process and a cluster of its own.

A stock turn never imports dask_devbuf, whose serializers would otherwise serve it too.
UCX reads its settings once in a process, and idle stock UCX spins a core: two more
reasons why no two clusters are alive at once.
"""

from __future__ import annotations

import gc
import importlib
import json
import logging
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client, LocalCluster

ROOT = Path(__file__).parent.parent
#: The GPU memory that the stock side's RMM pools share, as ours do by default.
STOCK_POOL_SHARE = 0.85


@dataclass(frozen=True)
class Settings:
    backend: str = "host"
    protocol: str = "tcp"
    workers: int = 2
    threads: int = 1
    #: The arrays are size x size float64. Other sizes are in proportion, from 12000.
    size: int = 12000
    chunk: int = 2000
    #: Timed runs in each turn, after one that warms up.
    repeats: int = 2


@dataclass
class Trial:
    """One side, ready to be timed."""

    run: Callable[[], Any]
    #: Turns what `run` gave into numbers to compare between sides. Not timed.
    check: Callable[[Any], Any] = lambda result: result
    #: If `run` times itself, picks the seconds from what it gave.
    seconds: Callable[[Any], float] | None = None


@dataclass(frozen=True)
class Side:
    label: str
    prepare: Callable[[Client, Settings], Trial]
    stock: bool = True
    #: In place of the protocol of the settings.
    protocol: str | None = None
    #: How many times as fast as this side ours should be: the floor, and the goal.
    target: tuple[float, ...] = ()
    #: The backends on which the side can run; all if empty.
    backends: tuple[str, ...] = ()


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    ours: Side
    others: Sequence[Side]


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)
    checks: list[Any] = field(default_factory=list)
    #: The workers' peak resident bytes, added up.
    peak_rss: int = 0
    errors: list[str] = field(default_factory=list)


@contextmanager
def open_client(settings: Settings, *, stock: bool, protocol: str) -> Iterator[Client]:
    options = {
        "n_workers": settings.workers,
        "threads_per_worker": settings.threads,
        "protocol": protocol,
        "dashboard_address": None,
        "silence_logs": logging.ERROR,
    }
    if settings.backend == "cuda":
        # Equal clusters: on both sides, the workers share the first card.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = first
    if stock:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        cluster = LocalCluster(**options)
    else:
        import dask_devbuf

        cluster = dask_devbuf.local_cluster(backend=settings.backend, **options)
    with cluster, Client(cluster) as client:
        if stock and settings.backend == "cuda":
            client.run(_use_rmm_pool, STOCK_POOL_SHARE / settings.workers)
        yield client


def _use_rmm_pool(share: float) -> None:
    import cupy
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    size = int(rmm.mr.available_device_memory()[1] * share) // 256 * 256
    rmm.reinitialize(pool_allocator=True, initial_pool_size=size)
    cupy.cuda.set_allocator(rmm_cupy_allocator)


def _peak_rss(reset: bool) -> int:
    if reset:
        Path("/proc/self/clear_refs").write_text("5")
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _wait_until_only(client: Client, keys: set[Any]) -> None:
    """Let the cluster forget all else, so that no run can reuse the last one's results."""
    deadline = time.monotonic() + 30
    while True:
        gc.collect()
        known = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
        held = [key for found in client.run(_held_keys).values() for key in found]
        if keys.issuperset([*known, *held]):
            return
        if time.monotonic() > deadline:
            raise RuntimeError(f"results outlived their run: {set(known) - keys}")
        time.sleep(0.05)


def _trim_pools() -> None:
    """What an earlier case left cached would count towards this one's peak."""
    scheduler = importlib.import_module("dask_devbuf").get_device_scheduler()
    scheduler.pool.trim()
    scheduler._memory.staging.trim()


def _held_keys(dask_worker: Any) -> list[Any]:
    return list(dask_worker.data)


def measure(client: Client, side: Side, settings: Settings) -> Measurement:
    _wait_until_only(client, set())
    if not side.stock:
        client.run(_trim_pools)
    trial, found = side.prepare(client, settings), Measurement()
    inputs = set(client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks)))
    for repeat in range(settings.repeats + 1):
        _wait_until_only(client, inputs)
        client.run(_peak_rss, True)
        start = time.perf_counter()
        result = trial.run()
        seconds = trial.seconds(result) if trial.seconds else time.perf_counter() - start
        if repeat:
            found.seconds.append(seconds)
            found.peak_rss = max(found.peak_rss, sum(client.run(_peak_rss, False).values()))
            found.checks.append(np.asarray(trial.check(result), float).ravel().tolist())
        del result
    return found


def _turn(order: dict[str, Any]) -> None:
    """In the turn's own process: measure, writing a line as each side finishes."""
    settings = Settings(**order["settings"])
    cases = {case.name: case for case in importlib.import_module(order["module"]).CASES}
    with open_client(settings, stock=order["stock"], protocol=order["protocol"]) as client:
        for name, label in order["sides"]:
            side = next(s for s in (cases[name].ours, *cases[name].others) if s.label == label)
            try:
                found = measure(client, side, settings)
            except Exception as error:
                found = Measurement(errors=[repr(error)])
            with open(order["output"], "a") as output:
                print(json.dumps([name, label, asdict(found)]), file=output)


def run_cases(
    module: str,
    cases: Sequence[Case],
    settings: Settings,
    rounds: int,
    timeout: float | None = None,
) -> list[dict[str, Any]]:
    """Measure *cases*, which are among the ``CASES`` of *module*. *timeout* is for each turn."""
    turns = defaultdict(list)
    for case in cases:
        for side in (*case.others, case.ours):
            if not side.backends or settings.backend in side.backends:
                turns[side.stock, side.protocol or settings.protocol].append(
                    (case.name, side.label)
                )
    found: dict[tuple[str, str], Measurement] = defaultdict(Measurement)
    for _ in range(rounds):
        for (stock, protocol), sides in turns.items():
            order = {"module": module, "settings": asdict(settings), "sides": sides}
            lines = _run_turn({**order, "stock": stock, "protocol": protocol}, timeout)
            for key in sides:
                new = lines.get(key, Measurement(errors=["the turn crashed or timed out"]))
                found[key].seconds += new.seconds
                found[key].checks += new.checks
                found[key].errors += new.errors
                found[key].peak_rss = max(found[key].peak_rss, new.peak_rss)
    return [_summarise(case, found) for case in cases]


def _run_turn(order: dict[str, Any], timeout: float | None) -> dict[tuple[str, str], Measurement]:
    with tempfile.NamedTemporaryFile("r") as output:
        command = [
            sys.executable,
            "-m",
            __spec__.name,
            json.dumps({**order, "output": output.name}),
        ]
        with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as process:
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return {(name, label): Measurement(**f) for name, label, f in map(json.loads, output)}


def _summarise(case: Case, found: dict[tuple[str, str], Measurement]) -> dict[str, Any]:
    ours = found[case.name, case.ours.label]
    sides = []
    for side in (case.ours, *case.others):
        if (measured := found.get((case.name, side.label))) is None:
            continue
        entry = {"label": side.label, "target": side.target, **asdict(measured)}
        if measured.seconds:
            entry["median"] = statistics.median(measured.seconds)
        if measured.seconds and ours.seconds:
            entry["ratio"] = entry["median"] / statistics.median(ours.seconds)
            entry["agrees"] = all(
                np.allclose(c, ours.checks[0], rtol=1e-9) for c in measured.checks
            )
        sides.append(entry)
    return {"name": case.name, "title": case.title, "sides": sides}


def succeeded(results: list[dict[str, Any]]) -> bool:
    """Whether every side ran and gave the same values. Speed is for the reader to judge."""
    return all(not s["errors"] and s.get("agrees") for case in results for s in case["sides"])


if __name__ == "__main__":
    # Under its real name, so that workers can import the functions that they are sent.
    importlib.import_module(__spec__.name)._turn(json.loads(sys.argv[1]))
