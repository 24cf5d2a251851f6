"""Lets a task's own client gather results straight from its worker's store."""

from __future__ import annotations

from dask.typing import Key

from dask_devbuf._worker.memory.holders import current_holder
from dask_devbuf._worker.memory.store import ResultStore


class Loans:
    """Takes the place of the worker's data in ``Client.gather``, which reads it on the loop.

    A spilled result counts as absent. The client then fetches it as it would from another
    worker, and loads it on a thread that may wait.
    """

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._found: dict[Key, object] = {}

    def __contains__(self, key: Key) -> bool:
        # Take the value now, since another thread may spill it before `__getitem__` is called.
        with self._store.lock:
            if key not in self._store or self._store.is_spilled(key):
                return False
            self._found[key] = self._store[key]
            if key in self._store.entries and (holder := current_holder()):
                holder.memory.has_borrowed = True
        return True

    def __getitem__(self, key: Key) -> object:
        return self._found.pop(key)
