"""Lets the plugin's own tasks load inputs one at a time, when together they would crowd the pool.

A graph that was planned for large pools, or with no cluster, then still runs on small ones.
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
    """Mark a task's function as reading its inputs only through `loaded` or `read_each`."""
    _LAZY_FUNCTIONS.add(id(step))
    return step


def can_load_lazily(spec: object) -> bool:
    return id(getattr(spec, "func", None)) in _LAZY_FUNCTIONS


class Deferred:
    """A placeholder for an input that is left in the store. Create it on the event loop."""

    def __init__(self, store: ResultStore, key: Key) -> None:
        self._store, self._key = store, key
        self._loop = asyncio.get_running_loop()

    def value(self) -> Any:
        """Fetch the input, on the task's thread. A spilled one is loaded for this task alone."""
        is_spilled, found = asyncio.run_coroutine_threadsafe(self._find(), self._loop).result()
        if is_spilled:
            with Spending(Cause.SPILLING):
                return load(found)
        if holder := current_holder():
            holder.memory.has_borrowed = True
        return found

    async def _find(self) -> tuple[bool, Any]:
        """Whether the input is spilled, and its stored form. Only the loop may read Dask's disk."""
        store, key = self._store, self._key
        # What Dask reads back becomes a stored result again, so do not charge it to the task.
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
    """Load the values of *inputs* for the length of a ``with`` block."""
    values = [x.value() if type(x) is Deferred else x for x in inputs]
    try:
        yield values
    finally:
        if any(type(x) is Deferred for x in inputs):
            # Nothing else keeps their memory from being reused while work on it is queued.
            wait_for_all(current_device().pending_work())
        values.clear()


def read_each(inputs: Sequence[Any], read: Callable[[Sequence[int], list[Any]], None]) -> None:
    """Call ``read(positions, values)`` for all ordinary inputs, then for each deferred one."""
    present = [i for i, x in enumerate(inputs) if type(x) is not Deferred]
    others = ([i] for i, x in enumerate(inputs) if type(x) is Deferred)
    for positions in (present, *others):
        with loaded([inputs[i] for i in positions]) as values:
            read(positions, values)
