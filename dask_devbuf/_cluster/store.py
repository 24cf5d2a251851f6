"""A worker's results: on the device while there is room, else with Dask on the host."""

from __future__ import annotations

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import zict
from dask.sizeof import sizeof
from dask.typing import Key

from dask_devbuf._comm.contents import device_parts, lease_behind, on_device
from dask_devbuf._comm.parcel import Parcel, stand_ins
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.scheduler import DeviceScheduler

logger = logging.getLogger(__name__)

#: Above this share of the limit results are spilled early, so that tasks seldom wait.
SPILL_FROM = 0.8
#: Spilled results take no more than this share of the pinned memory; transfers need it.
PINNED_SPILL_SHARE = 0.75

#: True while a request for data is answered, which takes spilled results as they are.
serving: ContextVar[bool] = ContextVar("serving", default=False)


class Entry(NamedTuple):
    """What is known of a result that holds device data, wherever that is now."""

    nbytes: int
    #: The identities of its blocks, while it is on the device.
    blocks: frozenset[int] = frozenset()
    #: It holds a DeviceBuffer, which tasks may write to or consume.
    mutable: bool = False
    #: Its bytes in pageable memory, while it is on the host.
    pageable: int = 0


class DeviceStore(MutableMapping[Key, object]):
    """A device tier over Dask's own mapping, which never sees a device byte.

    Use it on the event loop only. A failed spill leaves the result where it was.
    """

    #: Dask's mapping. Device data is there in the form of parcels.
    host: Any
    device: zict.LRU[Key, object]
    entries: dict[Key, Entry]
    scheduler: DeviceScheduler
    #: Gives the keys that running tasks use; None while spilling is off.
    busy: Callable[[], Iterable[Key]] | None

    def __init__(self, host: MutableMapping[Key, object], scheduler: DeviceScheduler) -> None:
        self.host = host
        self.device = zict.LRU(math.inf, {}, on_evict=self._spill_value)
        self.entries = {}
        self.scheduler = scheduler
        self.busy = None
        self.spilled_bytes = self.restored_bytes = 0
        self._unspillable: set[Key] = set()
        self._early_spill_due = False

    def __getattr__(self, name: str) -> Any:
        # Dask's memory monitor and its metrics look for `fast`, `evict` and the like.
        return getattr(self.host, name)

    def __setitem__(self, key: Key, value: object) -> None:
        parts = device_parts(value, self.scheduler._backend)
        if key in self:
            del self[key]
        if any(isinstance(part, Parcel) for part in parts):
            stand_ins.difference_update(part for part in parts if isinstance(part, Parcel))
            self.park(key, value)
        elif parts := [part for part in parts if on_device(part)]:
            memory = self.scheduler._memory
            blocks = frozenset(id(lease_behind(part, memory) or part) for part in parts)
            mutable = any(isinstance(part, DeviceBuffer) for part in parts)
            self.entries[key] = Entry(sum(map(sizeof, parts)), blocks, mutable)
            self.device[key] = value
            self._plan_early_spill()
        else:
            self.host[key] = value

    def __getitem__(self, key: Key) -> object:
        if key in self.device:
            return self.device[key]
        value = self.host[key]
        if key in self.entries and not serving.get():
            return value.open(self.scheduler)
        return value

    def __delitem__(self, key: Key) -> None:
        del (self.device if key in self.device else self.host)[key]
        self.entries.pop(key, None)
        self._unspillable.discard(key)

    def __contains__(self, key: object) -> bool:
        return key in self.device or key in self.host

    def __iter__(self) -> Iterator[Key]:
        return itertools.chain(self.device, self.host)

    def __len__(self) -> int:
        return len(self.device) + len(self.host)

    def is_parked(self, key: Key) -> bool:
        """Whether *key* is device data that waits on the host or on disk."""
        return key in self.entries and key not in self.device

    def park(self, key: Key, value: object) -> Parcel:
        """Put *value* in the host tier."""
        scheduler, memory = self.scheduler, self.scheduler._memory
        parcel, pinned = Parcel.of(value, scheduler), memory.staging.stats()
        room = pinned.in_use + parcel.array_bytes <= pinned.limit * PINNED_SPILL_SHARE
        self.host[key] = parcel = parcel.to_host(scheduler, pinned=room)
        pageable = sum(frame.nbytes for frame in parcel.frames if not memory.is_pinned(frame))
        self.entries[key] = Entry(parcel.array_bytes, frozenset(), parcel.holds_buffer, pageable)
        return parcel

    def restore(self, key: Key, value: object) -> None:
        """Take *value*, which a task's thread has uploaded, in place of the parked one."""
        if self.is_parked(key):
            self.restored_bytes += self.entries[key].nbytes
            self[key] = value

    def pageable_bytes(self) -> int:
        """What parked results take of ordinary memory."""
        in_memory = getattr(self.host, "fast", self.host)
        return sum(entry.pageable for key, entry in self.entries.items() if key in in_memory)

    def spill_one(self, *, keep_newest: bool = False) -> bool:
        """Move the least recently used result that would free memory to the host."""
        if self.busy is None:
            return False
        used = {block for k in self.busy() if k in self.device for block in self.entries[k].blocks}
        while True:
            keys = itertools.islice(self.device.order, max(0, len(self.device) - keep_newest))
            spillable = (k for k in keys if k not in self._unspillable and self.entries[k].nbytes)
            key = next((k for k in spillable if not self.entries[k].blocks <= used), None)
            if key is None:
                return False
            try:
                self.device.evict(key)
            except Exception:
                logger.warning("%r cannot be spilled, and stays on the device", key, exc_info=True)
                self._unspillable.add(key)
            else:
                return True

    def _spill_value(self, key: Key, value: object) -> None:
        self.spilled_bytes += self.park(key, value).array_bytes

    def _crowded(self) -> bool:
        stats = self.scheduler.pool.stats()
        return stats.in_use > stats.limit * SPILL_FROM

    def _plan_early_spill(self) -> None:
        if self.busy and not self._early_spill_due and self._crowded():
            self._early_spill_due = True
            asyncio.get_running_loop().call_soon(self._spill_early)

    def _spill_early(self) -> None:
        """Spill one result, and let the loop do other work before the next."""
        self._early_spill_due = False
        if self._crowded() and self.spill_one(keep_newest=True):
            self._plan_early_spill()
