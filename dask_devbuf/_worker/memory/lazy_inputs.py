"""Lets a task of ours take its inputs in turn, when together they would crowd the pool.

So a graph that was planned for large pools, or for none, still runs on small ones.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Reschedule

from dask_devbuf._device.pool import current_payer
from dask_devbuf._device.queue import wait_for_all
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._timesheet import Cause, Spending
from dask_devbuf._worker.memory.holders import current_holder
from dask_devbuf._worker.memory.store import ResultStore, load

Function = TypeVar("Function", bound=Callable[..., Any])

_LAZY_FUNCTIONS: set[int] = set()


def loads_inputs_lazily(step: Function) -> Function:
    """Marks the function of a task that gets at its inputs only through `loaded` or `read_each`."""
    _LAZY_FUNCTIONS.add(id(step))
    return step


def can_load_lazily(spec: object) -> bool:
    return id(getattr(spec, "func", None)) in _LAZY_FUNCTIONS


class Deferred:
    """Stands for an input that stays where it is, in the pool or spilled. Make it on the loop."""

    def __init__(self, store: ResultStore, key: Key) -> None:
        self._store, self._key = store, key
        self._loop = asyncio.get_running_loop()

    def value(self) -> Any:
        """For the task's thread. A spilled input is loaded for this task alone."""
        is_spilled, found = asyncio.run_coroutine_threadsafe(self._find(), self._loop).result()
        if is_spilled:
            with Spending(Cause.SPILLING):
                return load(found)
        if holder := current_holder():
            holder.memory.has_borrowed = True
        return found

    async def _find(self) -> tuple[bool, Any]:
        """Only the event loop may have Dask's mapping read its disk."""
        store, key = self._store, self._key
        # What Dask reads back is a stored result again, and no memory of the task's.
        current_payer.set(None)
        with store.lock:
            if key not in store:
                # The task has been cancelled, and may yet be wanted again.
                raise Reschedule
            if not store.is_spilled(key):
                return False, store[key]
            store.restored_bytes += store.entries[key].footprint.nbytes
            return True, store.spilled_form(key)


@contextmanager
def loaded(inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """The values of *inputs*, for the length of the block."""
    values = [x.value() if type(x) is Deferred else x for x in inputs]
    try:
        yield values
    finally:
        if any(type(x) is Deferred for x in inputs):
            # Nothing else keeps their memory from being reused while work on it is queued.
            wait_for_all(current_device().pending_work())
        values.clear()


def read_each(inputs: Sequence[Any], read: Callable[[Sequence[int], list[Any]], None]) -> None:
    """Call *read* with positions and values: of all that are at hand, then of each other input."""
    present = [i for i, x in enumerate(inputs) if type(x) is not Deferred]
    others = ([i] for i, x in enumerate(inputs) if type(x) is Deferred)
    for positions in (present, *others):
        with loaded([inputs[i] for i in positions]) as values:
            read(positions, values)
