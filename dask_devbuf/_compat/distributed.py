"""The plugin's uses of Dask's private names, other than patches. tests/compat pins each."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from typing import Any

import distributed.scheduler
import distributed.utils
import distributed.worker
from dask.sizeof import sizeof
from dask.task_spec import List, Task
from distributed import Scheduler, Worker, WorkerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState

from dask_devbuf._compat.patches import Feature, Patch

#: The node that builds a dict inside a task, and the base class of all such nodes. If Dask has
#: renamed one, fewer steps are recognised, and those run as Dask made them.
DictNode: Any = getattr(sys.modules[List.__module__], "Dict", None)
NestedContainer: Any = getattr(sys.modules[List.__module__], "NestedContainer", List)


class UnfusedTask(Task):
    """A task that optimisation leaves under its own key, where the placement looks for it."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def put_metric(undo: ExitStack, worker: Worker, name: str, metric: Callable[..., Any]) -> None:
    """Add a metric to the worker's heartbeat until *undo* closes."""

    def remove() -> None:
        worker.metrics = {k: each for k, each in worker.metrics.items() if k != name}

    # A heartbeat awaits while it iterates over this dict, and closes the worker if it changes.
    worker.metrics = {**worker.metrics, name: metric}
    undo.callback(remove)


def heartbeat_seconds(workers: int) -> float:
    """The time between heartbeats in a cluster of so many *workers*; 5 s if Dask does not say."""
    return float(getattr(distributed.scheduler, "heartbeat_interval", lambda _: 5)(workers))


def mean_shard_size(measure: Callable[[Any], int], shards: Any) -> int:
    try:
        return measure(shards)
    except TypeError:
        return int(sizeof(shards)) // max(len(shards), 1)


def replace_data(worker: Worker, data: Any) -> None:
    Patch.MANAGED_RESULTS.set(data, worker)
    Patch.STATE_RESULTS.set(data, worker)


def runs_in_a_thread(executor: Executor | None) -> bool:
    """Whether *executor* runs tasks in this process, by Dask's own test."""
    is_offload = executor is distributed.utils._offload_executor
    return not is_offload and "ThreadPoolExecutor" in str(type(executor))


def add_startup_plugin(worker: Worker, plugin: WorkerPlugin) -> None:
    """From a preload: set *plugin* up after dask-cuda's own, and abort the start if it fails."""
    if Feature.PRELOAD.is_on(worker):
        Patch.STARTUP_PLUGINS.set((*Patch.STARTUP_PLUGINS.get(worker), plugin), worker)


def is_starting(worker: Worker) -> bool:
    """Whether the worker has yet to take its first message from the scheduler."""
    return not worker.periodic_callbacks["heartbeat"].is_running()


def is_closing(worker: Worker) -> bool:
    return worker.status in (Status.closing, Status.closed)


def has_workers() -> bool:
    """Whether this is a worker's process, and not only a scheduler's or a client's."""
    return any(worker.status != Status.closed for worker in Worker._instances)


def open_workers() -> list[Worker]:
    """The workers of this process that can be sent data."""
    states = Status.running, Status.paused, Status.closing_gracefully
    return [worker for worker in Worker._instances if worker.status in states]


def hold_paused(undo: ExitStack, worker: Worker) -> None:
    """Keep the worker from starting tasks until *undo* closes."""

    def resume() -> None:
        if worker.status == Status.paused:
            worker.status = Status.running

    worker.status = Status.paused
    # The memory monitor resumes any paused worker that has room.
    Patch.PAUSE_FRACTION.replace(undo, False, worker)
    undo.callback(resume)


def warn_clients(server: Worker | Scheduler, message: str) -> None:
    """Warn every client. ``distributed.warn`` would also warn here, where that may raise."""
    event = {"message": pickle.dumps(message), "category": pickle.dumps(RuntimeWarning)}
    server.log_event("warn", event)


async def run_on_scheduler(scheduler: Any, func: Callable[..., Any], *args: Any) -> Any:
    """Like ``Client.run_on_scheduler``, but through any connection to the *scheduler*."""
    answer = await scheduler.run_function(function=pickle.dumps(func), args=pickle.dumps(args))
    if answer["status"] != "OK":
        raise RuntimeError(answer["exception_text"])
    return answer["result"]


@contextmanager
def as_worker(worker: Worker) -> Iterator[None]:
    """Make ``get_worker()`` give *worker*."""
    token = distributed.worker._worker_cvar.set(worker)
    try:
        yield
    finally:
        distributed.worker._worker_cvar.reset(token)


def forbid_stealing(scheduler: Scheduler, task: TaskState) -> None:
    if stealing := scheduler.extensions.get("stealing"):
        stealing.remove_key_from_stealable(task)
        # Otherwise the task becomes stealable again once its prefix has a known duration.
        stealing.unknown_durations.get(task.prefix.name, set()).discard(task)


def mark_as_leaving(scheduler: Scheduler, address: str) -> None:
    """Start to retire a worker: it gets no more tasks or data, and its spare copies go first."""
    status, stimulus = Status.closing_gracefully, f"devbuf-leaving-{address}"
    scheduler.handle_worker_status_change(status, address, stimulus)
    message = {"op": "worker-status-change", "status": status.name, "stimulus_id": stimulus}
    scheduler.stream_comms[address].send(message)


def workers_in_shuffles(scheduler: Scheduler) -> set[str]:
    """The workers that take part in a P2P shuffle, which starts again if one of them leaves."""
    shuffles = getattr(scheduler.plugins.get("shuffle"), "active_shuffles", {}).values()
    return {address for shuffle in shuffles for address in shuffle.participating_workers}
