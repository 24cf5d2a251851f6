"""Every use of a private name of Dask's. tests/cluster/test_internals.py pins each."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import TracebackType
from typing import Any

import distributed.comm.tcp
import distributed.shuffle._core
import distributed.utils
import distributed.worker
from dask.sizeof import sizeof
from dask.task_spec import Task
from dask.typing import Key
from distributed import Client, Scheduler, Worker, WorkerPlugin
from distributed.core import Status
from distributed.scheduler import TaskState
from distributed.spill import HandledError, SpillBuffer

_ABSENT = object()
_TASK_RUNNERS = {
    distributed.worker._run_task_simple.__code__,
    distributed.worker._run_task_async.__code__,
}


class UnfusedTask(Task):
    """A task that optimisation leaves under its own key, where `placement` looks for it."""

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


def wrap(undo: ExitStack, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Until *undo* closes, make ``owner.name(...)`` call ``wrapper(original, ...)``."""
    original, own = getattr(owner, name), vars(owner).get(name, _ABSENT)
    # Only a function becomes a method of a class; a partial is quicker.
    bind = partial(wrapper, original)
    setattr(owner, name, (lambda *a, **kw: bind(*a, **kw)) if isinstance(owner, type) else bind)
    if own is _ABSENT:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, own)


def put(undo: ExitStack, mapping: dict[str, Any], key: str, value: object) -> None:
    """Set an entry, such as a handler, until *undo* closes."""
    if key in mapping:
        undo.callback(mapping.__setitem__, key, mapping[key])
    else:
        undo.callback(mapping.pop, key, None)
    mapping[key] = value


def put_metric(undo: ExitStack, worker: Worker, name: str, metric: Callable[..., Any]) -> None:
    """Add a metric to the worker's heartbeat until *undo* closes."""

    def remove() -> None:
        worker.metrics = {key: each for key, each in worker.metrics.items() if key != name}

    # A heartbeat awaits while it iterates over this dict, and closes the worker if it changes.
    worker.metrics = {**worker.metrics, name: metric}
    undo.callback(remove)


def wrap_fetch(undo: ExitStack, wrapper: Callable[..., Any]) -> None:
    """Intercept every request for data that this process makes of a worker."""
    wrap(undo, distributed.worker, "get_data_from_worker", wrapper)


def wrap_async_tasks(undo: ExitStack, wrapper: Callable[..., Any]) -> None:
    wrap(undo, distributed.worker, "_run_task_async", wrapper)


def let_p2p_measure_device_shards(undo: ExitStack) -> None:
    """P2P takes a memoryview of its shards to learn their size, which device arrays refuse."""

    def mean_size(measure: Callable[[Any], int], shards: Any) -> int:
        try:
            return measure(shards)
        except TypeError:
            return int(sizeof(shards)) // max(len(shards), 1)

    wrap(undo, distributed.shuffle._core, "_mean_shard_size", mean_size)


def wrap_tcp_allocator(undo: ExitStack, wrapper: Callable[..., Any]) -> None:
    wrap(undo, distributed.comm.tcp, "host_array", wrapper)


def replace_data(worker: Worker, data: Any) -> None:
    worker.memory_manager.data = worker.state.data = data


def evict_to_disk(data: SpillBuffer, key: Key) -> bool:
    """Move *key* to disk. If that fails, Dask logs why and keeps it in memory."""
    with suppress(HandledError), data._capture_metrics(), data._handle_errors(None):
        data.fast.evict(key)
        return True
    return False


def peek(data: Any, key: Key) -> object:
    """A result or None, from any thread, without counting as a use of it."""
    if not isinstance(data, SpillBuffer):
        return data.get(key)
    # A key is in the slow mapping before it leaves the fast one, and the reverse.
    for mapping in (data.fast.d, data.slow, data.fast.d):
        with suppress(KeyError, OSError):
            return mapping[key]
    return None


def forget_inputs(frames: TracebackType | None) -> None:
    """If these are a failed task's *frames*, empty the dict that Dask passed its inputs in."""
    if frames and frames.tb_frame.f_code in _TASK_RUNNERS:
        frames.tb_frame.f_locals.get("data", {}).clear()


def task_executors(worker: Worker) -> set[Executor]:
    """The executors that run tasks and actors in this process, by Dask's own test."""
    executors = set(worker.executors.values()) - {distributed.utils._offload_executor}
    return {each for each in executors if "ThreadPoolExecutor" in str(type(each))}


def wrap_client_calls(undo: ExitStack, wrapper: Callable[..., Any]) -> None:
    """Intercept every blocking call of a client in this process, such as a task's gather."""
    wrap(undo, Client, "sync", wrapper)


def add_startup_plugin(worker: Worker, plugin: WorkerPlugin) -> None:
    """From a preload: set *plugin* up after dask-cuda's own, and abort the start if it fails."""
    worker._pending_plugins = (*worker._pending_plugins, plugin)


def is_starting(worker: Worker) -> bool:
    """Whether the worker has yet to take its first message from the scheduler."""
    return not worker.periodic_callbacks["heartbeat"].is_running()


def hold_paused(undo: ExitStack, worker: Worker) -> None:
    """Keep the worker from starting tasks until *undo* closes."""

    def resume() -> None:
        if worker.status == Status.paused:
            worker.status = Status.running

    worker.status = Status.paused
    # The memory monitor resumes any paused worker that has room.
    wrap(undo, worker.memory_manager, "_maybe_pause_or_unpause", lambda *args: None)
    undo.callback(resume)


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
        # Otherwise it is listed again once its kind of task has a known duration.
        stealing.unknown_durations.get(task.prefix.name, set()).discard(task)
