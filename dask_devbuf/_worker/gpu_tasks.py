"""Runs users' code on a GPU, where it could bypass the memory budget and the task's stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from dask.task_spec import Alias, DataNode, GraphNode, TaskRef

from dask_devbuf._backends.protocol import Gpu
from dask_devbuf._fallback.authors import Author, author_of
from dask_devbuf._steps.calls import contents, record_of_task
from dask_devbuf._steps.recognition import recognise
from dask_devbuf._steps.record import Effect, Kind
from dask_devbuf._worker.process import off_loop

T = TypeVar("T")

#: Past this many values, waiting for the device is cheaper than looking further.
MOST_VALUES = 1000


def run_task(gpu: Gpu, run: Callable[[Any, Any], T], task: Any, data: Mapping[Any, Any]) -> T:
    """Call ``run(task, data)``, and wait for any streams that the user's code has made."""
    result = _call(gpu, run, task, data)
    # The task's kernels are running meanwhile, so this search costs no time.
    if holds_users_code(task, data):
        gpu.synchronize()
    return result


def run_method(gpu: Gpu, method: Callable[[], T]) -> T:
    """Like `run_task` for a method of an actor, which is always a user's code."""
    result = _call(gpu, method)
    gpu.synchronize()
    return result


async def run_async_task(gpu: Gpu, task: Any, data: Mapping[Any, Any]) -> Any:
    """Like `run_task` for a coroutine, which is always a user's code."""
    gpu.check_budget()
    try:
        result = await task(data)
    except Exception:
        with suppress(Exception):
            await off_loop(gpu.synchronize)
        raise
    await off_loop(gpu.synchronize)
    return result


def _call(gpu: Gpu, func: Callable[..., T], *args: Any) -> T:
    gpu.check_budget()
    try:
        return func(*args)
    except BaseException:
        # The task's arrays are about to be reused. Its own error matters more than the device's.
        with suppress(Exception):
            gpu.synchronize()
        raise


def holds_users_code(task: Any, data: Mapping[Any, Any]) -> bool:
    """False only if no step, argument or input of *task* leads to a user's code."""
    if isinstance(task, DataNode | Alias):
        return False
    if not (nodes := list(contents(task))):
        return True
    values, objects = list(data.values()), []
    for node in nodes:
        if isinstance(node, DataNode):
            values.append(node.value)
            continue
        # Our steps trace the function that they are given, or consume its results themselves.
        if (record := record_of_task(node)).kind is Kind.OWN:
            continue
        if record.effect is Effect.UNKNOWN:
            objects.append(node.func)
        values += [arg for arg in node.args if not isinstance(arg, GraphNode)]
        values += node.kwargs.values()
    for _ in range(MOST_VALUES):
        if not values:
            return author_of(objects) > Author.DEVICE_LIBRARY
        value = values.pop()
        if type(value) in (list, tuple, dict):
            if len(value) > MOST_VALUES:
                break
            values += value.values() if type(value) is dict else value
        elif not (isinstance(value, TaskRef | Alias) or recognise(value, 0, {}).kind is Kind.OWN):
            objects.append(value)
    return True
