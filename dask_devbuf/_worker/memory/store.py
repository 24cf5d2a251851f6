"""A worker's results: on the device while there is room, else with Dask on the host."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

import zict
from dask.typing import Key
from distributed.sizeof import safe_sizeof

from dask_devbuf._comm.find import device_parts, on_device
from dask_devbuf._comm.parcel import Parcel, stand_ins
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._worker.memory.footprint import Entry

logger = logging.getLogger(__name__)

#: Above this share of the limit results are spilled early, so that tasks seldom wait.
SPILL_FROM = 0.8
#: Spilled results take no more than this share of the pinned memory; transfers need it.
PINNED_SPILL_SHARE = 0.75
#: A result on the device with this many host bytes beside it is spilled for their sake too.
HOST_HEAVY_FROM = 2**20

#: True while a request for data is answered, which takes spilled results as they are.
serving: ContextVar[bool] = ContextVar("serving", default=False)


class DeviceStore(MutableMapping[Key, object]):
    """A device tier over Dask's own mapping, which never sees a device byte.

    Change it on the event loop only. A failed spill leaves the result where it was.
    """

    #: Dask's mapping. Device data is there in the form of parcels.
    host: Any
    #: The mapping that the worker had before. It is `host`, except under dask-cuda.
    original: Any
    device: zict.LRU[Key, object]
    entries: dict[Key, Entry]
    scheduler: DeviceScheduler
    #: Gives the keys that running tasks use; None while spilling is off.
    busy: Callable[[], Iterable[Key]] | None
    #: Called when a key is deleted and no device data waits on the host any more.
    on_drained: Callable[[], None] | None

    def __init__(
        self, host: MutableMapping[Key, object], original: object, scheduler: DeviceScheduler
    ) -> None:
        self.host = host
        self.original = original
        self.device = zict.LRU(math.inf, {}, on_evict=self._spill_value)
        self.entries = {}
        self.scheduler = scheduler
        self.busy = self.on_drained = None
        self.spilled_bytes = self.restored_bytes = 0
        self._loop = asyncio.get_running_loop()
        self._unspillable: set[Key] = set()
        self._host_heavy: set[Key] = set()
        # What Dask has on disk already may turn out to be device data when it is read.
        self._unseen: set[Key] = set(getattr(host, "slow", ()))
        self._early_spill_due = self._spilling = False

    def __getattr__(self, name: str) -> Any:
        # Dask's memory monitor and its metrics look for `fast`, `evict` and the like.
        return getattr(self.host, name)

    def __setitem__(self, key: Key, value: object) -> None:
        parts = device_parts(value, self.scheduler._backend)
        if key in self:
            self._discard(key)
        if handles := [part for part in parts if isinstance(part, Parcel)]:
            self.park(key, value)
            stand_ins.difference_update(handles)
        elif any(map(on_device, parts)):
            self.entries[key] = entry = Entry.of(parts, self.scheduler._memory)
            self.device[key] = value
            if parts[0] is not value and safe_sizeof(value) - entry.nbytes >= HOST_HEAVY_FROM:
                self._host_heavy.add(key)
            self._plan_early_spill()
        else:
            self.host[key] = value

    def __getitem__(self, key: Key) -> object:
        if key in self.device:
            return self.device[key]
        value = self.host[key]
        if key in self._unseen:
            self._unseen.discard(key)
            if device_parts(value, self.scheduler._backend):
                self[key] = value
                return self[key]
        if key in self.entries and not serving.get():
            return value.open(self.scheduler)
        return value

    def __delitem__(self, key: Key) -> None:
        self._discard(key)
        if self.on_drained and not self.has_parked():
            self.on_drained()

    def _discard(self, key: Key) -> None:
        del (self.device if key in self.device else self.host)[key]
        self.entries.pop(key, None)
        for keys in (self._unspillable, self._host_heavy, self._unseen):
            keys.discard(key)

    def __contains__(self, key: object) -> bool:
        return key in self.device or key in self.host

    def __iter__(self) -> Iterator[Key]:
        return itertools.chain(self.device, self.host)

    def __len__(self) -> int:
        return len(self.device) + len(self.host)

    def clear(self) -> None:
        # The inherited method would upload each result just to drop it.
        for key in list(self):
            self._discard(key)

    def is_parked(self, key: Key) -> bool:
        """Whether *key* is device data that waits on the host or on disk."""
        return key in self.entries and key not in self.device

    def has_parked(self) -> bool:
        return len(self.entries) > len(self.device)

    def park(self, key: Key, value: object) -> None:
        """Put *value* in the host tier."""
        scheduler, memory = self.scheduler, self.scheduler._memory
        entry = Entry.of(device_parts(value, memory.backend), memory)
        parcel, pinned = Parcel.of(value, scheduler), memory.staging.stats()
        room = pinned.in_use + parcel.array_bytes <= pinned.limit * PINNED_SPILL_SHARE
        self.host[key] = parcel.to_host(scheduler, pinned=room)
        self.entries[key] = entry._replace(blocks=frozenset())
        self._host_heavy.discard(key)

    def restore(self, key: Key, value: object) -> None:
        """Take *value*, which a task's thread has uploaded, in place of the parked one."""
        if self.is_parked(key):
            self.restored_bytes += self.entries[key].nbytes
            self[key] = value

    def pageable_bytes(self) -> int:
        """What parked results take of ordinary memory."""
        # Through items(), so that looking does not count as use.
        in_memory = getattr(self.host, "fast", self.host).items()
        frames = (f for key, parcel in in_memory if key in self.entries for f in parcel.frames)
        return sum(f.nbytes for f in frames if not self.scheduler._memory.is_pinned(f))

    def spill_one(self, *, keep_newest: bool = False) -> bool:
        """Move the least recently used result that would free memory to the host."""
        count = max(0, len(self.device) - keep_newest)
        return self._spill_first(lambda: itertools.islice(self.device.order, count))

    def spill_host_heavy(self) -> bool:
        """Hand Dask a result whose host part it could not otherwise write to disk."""
        return self._spill_first(lambda: self._host_heavy)

    def _spill_first(self, keys: Callable[[], Iterable[Key]]) -> bool:
        # A serializer that allocates comes back here through the pool.
        if self.busy is None or self._spilling:
            return False
        entries = self.entries
        used = {block for k in self.busy() if k in self.device for block in entries[k].blocks}
        while True:
            spillable = (k for k in keys() if k not in self._unspillable and entries[k].nbytes)
            key = next((k for k in spillable if not entries[k].blocks <= used), None)
            if key is None:
                return False
            self._spilling = True
            try:
                self.device.evict(key)
            except Exception as error:
                # As text: a log record would keep the frames, and so the result.
                logger.warning("%r cannot be spilled, so it stays: %s", key, repr(error))
                self._unspillable.add(key)
            else:
                return True
            finally:
                self._spilling = False

    def _spill_value(self, key: Key, value: object) -> None:
        self.park(key, value)
        self.spilled_bytes += self.entries[key].nbytes

    def _crowded(self) -> bool:
        stats = self.scheduler.pool.stats()
        return stats.in_use > stats.limit * SPILL_FROM

    def _plan_early_spill(self) -> None:
        if self.busy and not self._early_spill_due and self._crowded():
            self._early_spill_due = True
            self._loop.call_soon_threadsafe(self._spill_early)

    def _spill_early(self) -> None:
        """Spill one result, and let the loop do other work before the next."""
        self._early_spill_due = False
        if self._crowded() and self.spill_one(keep_newest=True):
            self._plan_early_spill()
