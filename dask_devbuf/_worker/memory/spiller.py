"""Moves a worker's results out of the pool, on whichever thread needs the room."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Worker

from dask_devbuf._comm.parcel import MOST_SMALL_FRAMES, Parcel
from dask_devbuf._device.pool import Obstacle
from dask_devbuf._device.thread import Effort, thread_state
from dask_devbuf._errors import OutOfDeviceMemory
from dask_devbuf._worker.memory.disk import SpillFile, write_parcel
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.memory.holders import Blocks
from dask_devbuf._worker.memory.store import ResultStore

logger = logging.getLogger(__name__)

SPILL_IS_OFF = Obstacle("spilling is off", "Set spill=True")
DISK_REFUSES = Obstacle(
    "results cannot be written to disk", "Free space in the worker's local_directory"
)


class DiskError(OSError):
    """A write to disk failed. The result is not at fault, so it stays spillable."""


class Spiller:
    """Spills results. Thread-safe. A spill is void if it fails, or the result is used meanwhile."""

    def __init__(
        self,
        worker: Worker,
        store: ResultStore,
        in_background: Callable[[Callable[[], object]], object],
        *,
        enabled: bool,
    ) -> None:
        self.enabled = enabled
        self.spilled_bytes = 0
        self._store = store
        self._in_background = in_background
        self._folder = worker.local_directory
        self._memory_manager = worker.memory_manager
        self._lock = threading.Lock()
        self._disk_refuses = self._is_scheduled = False

    @property
    def obstacle(self) -> Obstacle | None:
        if not self.enabled:
            return SPILL_IS_OFF
        return DISK_REFUSES if self._disk_refuses else None

    def spill_one(self) -> bool:
        """Spill the least recently used result that would free memory. False if there is none."""
        return self._spill_first(lambda: self._store.spillable)

    def spill_early(self) -> None:
        """Have a thread spill all but the newest result, while the pool is above `spill_from`."""
        if self.enabled and not self._is_scheduled and self._is_crowded():
            self._is_scheduled = True
            self._in_background(self._spill_while_crowded)

    def spill_host_heavy(self) -> None:
        """Have a thread spill a result whose host part Dask cannot otherwise write to disk."""
        store = self._store
        if store.host_heavy and not self._lock.locked():
            heavy = partial(filter, store.spillable.__contains__, store.host_heavy)
            self._in_background(partial(self._spill_first, heavy))

    def stop(self) -> None:
        """Spill no more, and drop any spill that is under way."""
        with self._store.lock:
            self.enabled = False

    def drop(self, value: object, footprint: Footprint) -> None:
        """Free a value that has many parts on a background thread, since that takes long."""
        if footprint.parts > MOST_SMALL_FRAMES:
            last = [value]

            def let_go() -> None:
                # Wait for the store to release its lock, by when it has dropped its reference.
                with self._store.lock:
                    pass
                last.clear()

            self._in_background(let_go)

    def _is_crowded(self) -> bool:
        stats = self._store.device.pool.stats()
        return stats.in_use > stats.limit * self._store.tier.spill_from

    def _spill_while_crowded(self) -> None:
        def all_but_newest() -> Iterable[Key]:
            keys = self._store.spillable
            return (key for key in keys if key != next(reversed(keys)))

        try:
            while self._is_crowded() and self._spill_first(all_but_newest):
                pass
        finally:
            self._is_scheduled = False

    def _spill_first(self, candidates: Callable[[], Iterable[Key]]) -> bool:
        # FREE_ONLY keeps a serializer that allocates from starting a spill within this one.
        with self._lock, thread_state(effort=Effort.FREE_ONLY, waits_for_buffers=False):
            try:
                return self.enabled and self._spill(candidates)
            except DiskError:
                return False

    def _spill(self, candidates: Callable[[], Iterable[Key]]) -> bool:
        store = self._store
        with store.lock:
            pinned = [e.footprint.blocks for key in store.pins if (e := store.entries.get(key))]
            key = next((key for key in candidates() if self._frees(key, pinned)), None)
            if key is None:
                return False
            entry, value = store.entries[key], store.peek(key)
            uses = entry.uses
        in_use = store.device.pool.stats().in_use
        try:
            spilled, nbytes = store.tier.spill(value, self)
        except DiskError:
            raise
        except OutOfDeviceMemory:
            # Skip this result until there is more room: retries would count as progress for ever.
            entry.too_full_at = in_use
            return True
        except Exception as error:
            with store.lock:
                if store.entries.get(key) is entry:
                    store.spillable.pop(key, None)
            # A buffer that a task has consumed holds nothing any more.
            if (footprint := Footprint.survey(value, store.device)) and footprint.blocks:
                # Log the error as text: a record would keep its frames, and so the result.
                logger.warning("%r cannot be spilled, so it stays: %s", key, repr(error))
            return True
        with store.lock:
            if self.enabled and store.entries.get(key) is entry and entry.uses == uses:
                store.commit_spill(key, spilled, nbytes)
                self.spilled_bytes += nbytes
        return True

    def _frees(self, key: Key, pinned: list[Blocks]) -> bool:
        store, entry = self._store, self._store.entries[key]
        if entry.too_full_at is not None and store.device.pool.stats().in_use >= entry.too_full_at:
            return False
        is_free = (all(ptr not in others for others in pinned) for ptr in entry.footprint.blocks)
        return key not in store.pins and any(is_free)

    # The `Destination` protocol, through which a tier stores a spilled result.

    def has_host_room(self, nbytes: int) -> bool:
        memory: Any = getattr(self._store.host, "fast", None)
        return not hasattr(memory, "n") or memory.total_weight + nbytes <= memory.n

    def write(self, parcel: Parcel) -> SpillFile:
        limit = self._memory_manager.max_spill
        room = False if limit is False else limit - self._store.spilled_total.disk
        try:
            file = write_parcel(parcel, self._folder, room)
        except OSError as error:
            if not self._disk_refuses:
                logger.error("A result cannot be written to disk, so it stays: %s", repr(error))
            self._disk_refuses = True
            raise DiskError from None
        self._disk_refuses = False
        return file
