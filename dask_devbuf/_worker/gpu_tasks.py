"""What a task needs on a GPU, where its code can get around the budget and the task's stream."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from dask.task_spec import Alias, DataNode, GraphNode, TaskRef

from dask_devbuf._backends.protocol import Gpu
from dask_devbuf._fallback.authors import Author, author_of
from dask_devbuf._steps import known
from dask_devbuf._steps.calls import contents, name_of
from dask_devbuf._worker.process import off_loop

T = TypeVar("T")

_KNOWN = known.COMPILED | known.MOVES
#: Past this many values, waiting for the device is cheaper than looking further.
MOST_VALUES = 1000


def run_task(gpu: Gpu, run: Callable[[Any, Any], T], task: Any, data: Mapping[Any, Any]) -> T:
    """``run(task, data)``, which returns only once any streams of the user's own are idle."""
    result = _call(gpu, run, task, data)
    # The task's kernels are running meanwhile, so this look takes none of their time.
    if holds_users_code(task, data):
        gpu.synchronize()
    return result


def run_method(gpu: Gpu, method: Callable[[], T]) -> T:
    """The same for a method of an actor, which is always a user's."""
    result = _call(gpu, method)
    gpu.synchronize()
    return result


async def run_async_task(gpu: Gpu, task: Any, data: Mapping[Any, Any]) -> Any:
    """The same for a coroutine, which is always a user's too."""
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
        # Its arrays are about to be reused. Its own error comes before that of its queued work.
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
        # Our steps trace the function that they are given, or use up its results themselves.
        if known.is_ours(node.func):
            continue
        if name_of(node) not in _KNOWN:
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
        elif not (isinstance(value, TaskRef | Alias) or known.is_ours(value)):
            objects.append(value)
    return True
