"""Runs the sides of each case in turns, each turn in a process and a cluster of its own.

A stock turn never imports dask_devbuf, whose serializers would otherwise serve it too.
UCX reads its settings once in a process, and idle stock UCX spins a core: two more
reasons why no two clusters are alive at once.
"""

from __future__ import annotations

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.config

from benchmarks.clusters import open_client
from benchmarks.harness import ROOT, Case, Measurement, Place, Settings, Side
from benchmarks.timing import Bench, measure_alone

POLL_SECONDS = 0.5
#: Kernels that CuPy and the driver kept on disk would spare a new cluster its compiling.
NO_DISK_CACHE = {"CUPY_CACHE_IN_MEMORY": "1", "CUDA_CACHE_DISABLE": "1"}

#: The name of a case, and the label of its side.
Key = tuple[str, str]


class Turn(NamedTuple):
    """What the sides that share a process have in common."""

    place: Place
    stock: bool
    protocol: str
    fuse: bool
    dask_cuda: bool


def run_cases(
    module: str, cases: Sequence[Case], settings: Settings, rounds: int
) -> Iterator[tuple[Key, Measurement]]:
    """Measure *cases*, which are among the ``CASES`` of *module*.

    Each time that a side finishes, this yields all that has been measured of it.
    """
    turns: defaultdict[Turn, list[Key]] = defaultdict(list)
    for case in cases:
        for side in (*case.others, case.ours):
            if not side.runs_on(settings.backend):
                continue
            if reason := side.reason_to_skip():
                yield (case.name, side.label), Measurement(skipped=reason)
                continue
            protocol = side.protocol or settings.protocol
            dask_cuda = side.dask_cuda and settings.backend == "cuda"
            turn = Turn(side.place, side.stock, protocol, side.fuse, dask_cuda)
            turns[turn].append((case.name, side.label))
    found: defaultdict[Key, Measurement] = defaultdict(Measurement)
    for _ in range(rounds):
        for turn, sides in turns.items():
            order = {"module": module, "settings": asdict(settings), "turn": turn, "sides": sides}
            with closing(_run_turn(turn, order)) as measurements:
                for key in sides:
                    found[key].add(next(measurements, Measurement(errors=["the turn crashed"])))
                    yield key, found[key]
                # Let the turn close its cluster before the next one starts.
                next(measurements, None)


def _run_turn(turn: Turn, order: dict[str, Any]) -> Iterator[Measurement]:
    """Yield each side's measurement as the turn's process reports it."""
    environment = os.environ | (NO_DISK_CACHE if turn.place == "new cluster" else {})
    # Libraries size their thread pools as they load, so the process is pinned from its start.
    pin = partial(os.sched_setaffinity, 0, {max(os.sched_getaffinity(0))})
    with tempfile.NamedTemporaryFile() as output:
        argument = json.dumps({**order, "output": output.name})
        with subprocess.Popen(
            [sys.executable, "-m", __spec__.name, argument],
            cwd=ROOT,
            env=environment,
            start_new_session=True,
            preexec_fn=pin if turn.place == "one core" else None,
        ) as process:
            try:
                yield from _follow(Path(output.name), process)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def _follow(output: Path, process: subprocess.Popen[bytes]) -> Iterator[Measurement]:
    unread = ""
    with output.open() as stream:
        while True:
            ended = process.poll() is not None
            *lines, unread = (unread + stream.read()).split("\n")
            yield from (Measurement(**json.loads(line)) for line in lines)
            if ended:
                return
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)


def _take_turn(order: dict[str, Any]) -> None:
    """In the turn's own process: measure, writing a line as each side finishes."""
    settings, turn = Settings(**order["settings"]), Turn(*order["turn"])
    cases = importlib.import_module(order["module"]).CASES
    known = {(case.name, side.label): side for case in cases for side in case.sides}
    with ExitStack() as stack:
        measure = _measurer(stack, turn, settings)
        for name, label in order["sides"]:
            try:
                found = measure(known[name, label])
            except Exception as error:
                found = Measurement(errors=[repr(error)])
                # The client keeps a task's error, whose frames would keep the side's futures.
                traceback.clear_frames(error.__traceback__)
            with open(order["output"], "a") as output:
                print(json.dumps(vars(found)), file=output)


def _measurer(stack: ExitStack, turn: Turn, settings: Settings) -> Callable[[Side], Measurement]:
    options = {name: value for name, value in turn._asdict().items() if name != "place"}

    def on_new_clusters(side: Side) -> Measurement:
        found = Measurement()
        for _ in range(settings.repeats):
            with open_client(settings, **options) as client:
                found.add(Bench(client, settings).measure_first_run(side))
        return found

    if turn.place == "one core":
        stack.enter_context(dask.config.set({"devbuf.backend": settings.backend}))
        return partial(measure_alone, settings=settings)
    if turn.place == "new cluster":
        return on_new_clusters
    if turn.place == "one worker":
        settings = replace(settings, workers=1)
    return Bench(stack.enter_context(open_client(settings, **options)), settings).measure


if __name__ == "__main__":
    _take_turn(json.loads(sys.argv[1]))
