"""Times one side, on a cluster that is already up or on none."""

from __future__ import annotations

import gc
import importlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

from benchmarks import lag
from benchmarks.harness import Measurement, Settings, Side, Trial

#: Once the checks of a side have taken this long, only its last run is still checked.
CHECK_SECONDS = 0.3
FORGET_SECONDS = 30


class Bench:
    """A cluster on which sides are measured one after another."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._settings = settings
        self._inputs_maker: Any = None
        self._inputs: Sequence[Any] = ()
        self._input_keys: set[Any] = set()

    def measure(self, side: Side) -> Measurement:
        """Run *side* once to warm up, and then time it."""
        trial, found, checking = self._prepare(side), Measurement(), 0.0
        kept, repeats = self._known_keys(), self._settings.repeats
        self._run(side, trial, kept, Measurement(kernels=found.kernels))
        for repeat in range(1, repeats + 1):
            result = self._run(side, trial, kept, found)
            if checking < CHECK_SECONDS or repeat == repeats:
                start = time.perf_counter()
                found.checks.append(_numbers(trial, result))
                checking += time.perf_counter() - start
            del result
        return found

    def measure_first_run(self, side: Side) -> Measurement:
        """Time *side* once, with nothing before it but the making of its inputs."""
        trial, found = self._prepare(side), Measurement()
        if not side.stock and self._kernel_counts().tasks:
            raise RuntimeError("the cluster has run a kernel already, so this run is not its first")
        result = self._run(side, trial, self._known_keys(), found)
        found.checks.append(_numbers(trial, result))
        return found

    def _prepare(self, side: Side) -> Trial:
        client = self._client
        if side.needs:
            importlib.import_module(side.needs)
        if side.inputs != self._inputs_maker:
            self._inputs_maker, self._inputs, self._input_keys = None, (), set()
        self._wait_until_only(self._input_keys)
        if not side.stock:
            client.run(_trim_pools)
        if side.inputs and not self._inputs_maker:
            self._inputs = side.inputs(client, self._settings)
            self._inputs_maker, self._input_keys = side.inputs, self._known_keys()
        return side.prepare(client, self._settings, *self._inputs)

    def _run(self, side: Side, trial: Trial, kept: set[Any], found: Measurement) -> Any:
        self._wait_until_only(kept)
        before = None if side.stock else self._kernel_counts()
        self._client.run(_peak_rss, True)
        if side.watch_lag:
            self._client.run(lag.longest_stall)
        result, seconds = _timed(trial)
        if side.watch_lag:
            found.lag = max(found.lag or 0, *self._client.run(lag.longest_stall).values())
            self._client.run(lag.stop_watching)
        found.seconds.append(seconds)
        found.peak_rss = max(found.peak_rss, sum(self._client.run(_peak_rss, False).values()))
        if not side.stock:
            added = vars(self._kernel_counts() - before)
            found.kernels.setdefault("first", added)
            found.kernels["last"] = added
        return result

    def _kernel_counts(self) -> Any:
        # Imported late, so that a stock turn never loads the package.
        from dask_devbuf import report
        from dask_devbuf._monitor.kernel_counts import KernelCounts

        return KernelCounts.total(report(self._client).to_dict().values())

    def _known_keys(self) -> set[Any]:
        return set(self._client.run_on_scheduler(_scheduler_keys))

    def _wait_until_only(self, keys: set[Any]) -> None:
        """Let the cluster forget all else, so that no run can reuse the last one's results."""
        deadline = time.monotonic() + FORGET_SECONDS
        while time.monotonic() < deadline:
            # A collection takes much longer than a look at the cluster.
            gc.collect()
            for _ in range(20):
                held = [key for found in self._client.run(_held_keys).values() for key in found]
                if not (left := self._known_keys().union(held) - keys):
                    return
                time.sleep(0.01)
        raise RuntimeError(f"results outlived their run: {left}")


def measure_alone(side: Side, settings: Settings) -> Measurement:
    """Warm *side* up and time it, in this process."""
    trial, found = side.prepare(None, settings), Measurement()
    trial.run()
    for _ in range(settings.repeats):
        result, seconds = _timed(trial)
        found.seconds.append(seconds)
    found.checks.append(_numbers(trial, result))
    return found


def _timed(trial: Trial) -> tuple[Any, float]:
    start = time.perf_counter()
    result = trial.run()
    return result, trial.seconds(result) if trial.seconds else time.perf_counter() - start


def _numbers(trial: Trial, result: Any) -> list[float]:
    return np.asarray(trial.check(result), float).ravel().tolist()


def _peak_rss(reset: bool) -> int:
    """0 in a sandbox whose kernel does not keep that figure."""
    try:
        if reset:
            Path("/proc/self/clear_refs").write_text("5")
        lines = Path("/proc/self/status").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM"))


def _trim_pools(dask_worker: Any) -> None:
    """What an earlier case left cached would count towards this one's peak."""
    agent = importlib.import_module("dask_devbuf._worker.agent").agents[dask_worker.address]
    for pool in (agent.device.pool, agent.device.staging, agent.results.pool):
        pool.trim()
    importlib.import_module("dask_devbuf._backends.malloc").trim()


def _scheduler_keys(dask_scheduler: Any) -> list[Any]:
    return list(dask_scheduler.tasks)


def _held_keys(dask_worker: Any) -> list[Any]:
    return list(dask_worker.data)
