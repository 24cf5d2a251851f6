"""The mapping that replaces ``Worker.data``: Dask's own, plus a record of results with device data.

With a store that `results.manage_results` has set up::

    store["x"] = device_array  # Tracked in `entries`, and listed in `spillable`.
    spiller.spill_one()        # Now a parcel on the host, or a file: store.is_spilled("x").
    store["x"]                 # Loads a copy. Only `restore` stores it on the device again.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

from dask.typing import Key
from distributed.spill import SpilledSize

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.device import Device
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.memory import policy
from dask_devbuf._worker.memory.disk import SpillFile
from dask_devbuf._worker.memory.footprint import Footprint, Surveys
from dask_devbuf._worker.memory.levels import HostLevels
from dask_devbuf._worker.memory.tiers import Spilled, Tier

#: True while a request for data is answered. The store then returns spilled results unloaded.
serving: ContextVar[bool] = ContextVar("serving", default=False)
#: Inputs that Dask is given as None, because the plugin hands them to the task itself.
withheld: ContextVar[Container[Key]] = ContextVar("withheld", default=())


@dataclass(slots=True, eq=False)
class Entry:
    footprint: Footprint
    is_spilled: bool = False
    #: Counts the reads by callers that may write to the value. One during a spill voids the spill.
    uses: int = 0
    #: The pool's bytes in use when the result's serializer last had no room to spill it.
    too_full_at: int | None = None


class ResultStore(MutableMapping[Key, object]):
    """A worker's results. Thread-safe, but only the event loop may make Dask's mapping use disk."""

    device: Device
    tier: Tier
    surveys: Surveys
    #: Called after a result with device memory has been stored.
    on_stored: Callable[[], None]
    #: Called with a value that is no longer stored, and its footprint.
    on_dropped: Callable[[object, Footprint], None]
    #: Called on the loop when no result is spilled any more, and nobody is using the store.
    on_idle: Callable[[], None] | None

    def __init__(self, host: Any, original: Any) -> None:
        #: Dask's mapping. Spilled device data is there in the form of parcels.
        self.host = host
        #: The mapping that the worker had before. It is `host`, except under dask-cuda.
        self.original = original
        #: Results kept out of Dask's mapping: device data, buffers in use, and the plugin's files.
        self.kept: dict[Key, object] = {}
        self.entries: dict[Key, Entry] = {}
        #: The results that hold blocks, least recently used first.
        self.spillable: OrderedDict[Key, None] = OrderedDict()
        #: How many running tasks read each key.
        self.pins: Counter[Key] = Counter()
        self.lock = threading.RLock()
        self.restored_bytes = 0
        self.on_idle = None
        self.own_disk = SpilledSize(0, 0)
        self.on_host = HostLevels()
        #: The keys in `kept` whose values have much host data beside their device data.
        self.host_heavy: set[Key] = set()
        self._users = self._spilled = 0
        # The keys on Dask's disk, which may turn out to hold device data when they are read.
        self._unsurveyed: set[Key] = set(getattr(host, "slow", ()))
        self._eviction_callbacks = getattr(host, "fast_to_slow_callbacks", [])
        self._eviction_callbacks.append(self._note_eviction)
        self._return_callbacks = getattr(host, "slow_to_fast_callbacks", [])
        self._return_callbacks.append(self._note_return)

    def __getattr__(self, name: str) -> Any:
        # Dask's memory monitor and its metrics look for `fast`, `evict` and the like.
        return getattr(self.host, name)

    @property
    def spilled_total(self) -> SpilledSize:
        """What Dask's dashboard shows as being on disk."""
        total: SpilledSize = getattr(self.host, "spilled_total", SpilledSize(0, 0)) + self.own_disk
        return total

    # The mapping

    def __setitem__(self, key: Key, value: object) -> None:
        if type(value) is Parcel:
            self._place(key, value, Entry(Footprint(value.__sizeof__(), {}), is_spilled=True))
        elif footprint := self.surveys.take(key, value):
            self._place(key, value, Entry(footprint))
        else:
            with self.lock:
                if key in self.entries or key in self._unsurveyed:
                    self._discard(key)
                self.host[key] = value

    def __getitem__(self, key: Key) -> object:
        if key in withheld.get():
            return None
        if key in self._unsurveyed:
            return self._read_and_survey(key)
        if key not in self.entries:
            return self.host[key]
        with self.lock:
            entry = self.entries[key]
            value: Any = self.kept[key] if key in self.kept else self.host[key]
            if key in self.spillable:
                self.spillable.move_to_end(key)
            if serving.get():
                return value
            entry.uses += 1
            if not entry.is_spilled:
                return value
        return load(value)

    def __delitem__(self, key: Key) -> None:
        with self.lock:
            self._discard(key)
        self._check_idle()

    def __contains__(self, key: object) -> bool:
        return key in self.entries or key in self.host

    def __iter__(self) -> Iterator[Key]:
        with self.lock:
            return iter(list(itertools.chain(self.kept, self.host)))

    def __len__(self) -> int:
        with self.lock:
            return len(self.kept) + len(self.host)

    def clear(self) -> None:
        # The inherited method would load each result just to drop it.
        with self.lock:
            for key in self:
                self._discard(key)

    def _place(self, key: Key, value: object, entry: Entry, *, may_write: bool = True) -> None:
        """Store *value*. Unless *may_write*, Dask evicts nothing to disk until its next write."""
        footprint = entry.footprint
        with self.lock:
            # The new entry replaces the old in one step, since readers look without the lock.
            self._drop_value(key)
            self.entries[key] = entry
            self._spilled += entry.is_spilled
            if footprint.blocks:
                self.spillable[key] = None
            if type(value) is Parcel:
                self.on_host.add(key, value, self.device)
            if type(value) is SpillFile:
                self.kept[key] = value
                self.own_disk += value.size
            elif not entry.is_spilled and self._must_keep(key, footprint):
                self.kept[key] = value
                if footprint.blocks and footprint.host_bytes >= policy.HOST_HEAVY_FROM:
                    self.host_heavy.add(key)
            else:
                self._give_to_dask(key, value, may_write)
        if footprint.blocks:
            self.on_stored()

    def _must_keep(self, key: Key, footprint: Footprint) -> bool:
        # On Dask's disk, a buffer would miss what a running task writes to it.
        return self.tier.keeps_from_dask(footprint) or (footprint.mutable and key in self.pins)

    def _give_to_dask(self, key: Key, value: object, may_write: bool) -> None:
        try:
            if may_write or not hasattr(self.host, "set_noevict"):
                self.host[key] = value
            else:
                self.host.set_noevict(key, value)
        except BaseException:
            self._discard(key)
            raise

    def _discard(self, key: Key) -> None:
        if key not in self:
            raise KeyError(key)
        self._drop_value(key)
        self.entries.pop(key, None)

    def _drop_value(self, key: Key) -> None:
        self._unsurveyed.discard(key)
        if entry := self.entries.get(key):
            self.spillable.pop(key, None)
            self.host_heavy.discard(key)
            self.on_host.discard(key)
            self._spilled -= entry.is_spilled
            self.on_dropped(self.peek(key), entry.footprint)
        if key in self.kept:
            if type(value := self.kept.pop(key)) is SpillFile:
                self.own_disk -= value.size
        elif key in self.host:
            del self.host[key]

    def peek(self, key: Key) -> object:
        """A result that is in memory, or None. This does not count as a use. Needs the lock."""
        if key in self.kept:
            return self.kept[key]
        return (self.host.fast.d if hasattr(self.host, "fast") else self.host).get(key)

    def _note_eviction(self, key: Key, value: object) -> None:
        with self.lock:
            self.on_host.discard(key)
            entry = self.entries.get(key)
            if entry and not entry.is_spilled and key not in self.kept:
                self._unsurveyed.add(key)
                self.spillable.pop(key, None)
                del self.entries[key]

    def _note_return(self, key: Key, value: object) -> None:
        with self.lock:
            # Dask leaves a result on its disk if that alone is above its target.
            if type(value) is Parcel and self.is_spilled(key) and self.peek(key) is value:
                self.on_host.add(key, value, self.device)

    def _read_and_survey(self, key: Key) -> object:
        value = self.host[key]
        self._unsurveyed.discard(key)
        if footprint := Footprint.survey(value, self.device):
            self._place(key, value, Entry(footprint))
        return value

    def survey_again(self) -> None:
        """Measure the footprints of the results in memory again, for a new device or tier."""
        with self.lock:
            for key in [*self.kept, *getattr(self.host, "fast", self.host)]:
                if not self.is_spilled(key) and (value := self.peek(key)) is not None:
                    footprint = Footprint.survey(value, self.device)
                    if footprint or key in self.entries:
                        self._place(key, value, Entry(footprint or Footprint(0, {})))

    # Tasks

    def device_bytes(self, keys: Iterable[Key]) -> dict[Key, int]:
        """The size on the device of each of *keys* that holds device data, or may."""
        entries, unsurveyed = self.entries, self._unsurveyed
        if not (entries or unsurveyed):
            return {}
        found = ((key, entries.get(key)) for key in keys)
        return {k: e.footprint.nbytes if e else 0 for k, e in found if e or k in unsurveyed}

    def recount(self, keys: Iterable[Key]) -> None:
        """Forget the blocks of buffers among *keys* that a task has closed or consumed."""
        for key in keys:
            with self.lock:
                entry, value = self.entries.get(key), self.peek(key)
            if entry and entry.footprint.mutable:
                now, blocks = Footprint.survey(value, self.device), entry.footprint.blocks
                with self.lock:
                    # Change the dict in place: the holders of all tasks that read the key share it.
                    for ptr in blocks.keys() - (now.blocks if now else {}):
                        del blocks[ptr]

    def pin(self, keys: Iterable[Key]) -> None:
        """Keep *keys* from being spilled, and the store from being removed, until `unpin`."""
        self._users += 1
        for key in keys:
            with self.lock:
                self.pins[key] += 1
                if (entry := self.entries.get(key)) and not entry.is_spilled:
                    entry.uses += 1
                    if entry.footprint.mutable and key not in self.kept:
                        self._place(key, self.host[key], entry)

    def unpin(self, keys: Iterable[Key]) -> None:
        self._users -= 1
        for key in keys:
            with self.lock:
                self.pins[key] -= 1
                if self.pins[key]:
                    continue
                del self.pins[key]
                entry = self.entries.get(key)
                is_kept = entry and not entry.is_spilled and key in self.kept
                if entry and is_kept and not self._must_keep(key, entry.footprint):
                    self._place(key, self.kept[key], entry, may_write=False)
        self._check_idle()

    # Spilled results

    def is_spilled(self, key: Key) -> bool:
        return (entry := self.entries.get(key)) is not None and entry.is_spilled

    def spilled_form(self, key: Key) -> Spilled:
        with self.lock:
            return cast(Spilled, self.kept[key] if key in self.kept else self.host[key])

    def commit_spill(self, key: Key, spilled: Spilled, nbytes: int) -> None:
        entry = Entry(Footprint(nbytes, {}), is_spilled=True)
        self._place(key, spilled, entry, may_write=False)

    def restore(self, key: Key, spilled: Spilled) -> None:
        """Load a spilled result and store it, on a thread that may wait for room."""
        if not self.is_spilled(key):
            return
        value = load(spilled)
        footprint = Footprint.survey(value, self.device) or Footprint(0, {})
        with self.lock:
            # Another task may have been quicker, or the key may have been released.
            if self.is_spilled(key):
                self.restored_bytes += self.entries[key].footprint.nbytes
                self._place(key, value, Entry(footprint), may_write=False)

    def levels(self) -> dict[str, int]:
        """The report's ``spilled_now``."""
        on_host, on_disk = self.on_host, self.spilled_total.disk
        return {"pinned": on_host.pinned, "host": on_host.pageable, "disk": on_disk}

    # Teardown

    def _check_idle(self) -> None:
        if self.on_idle and not (self._spilled or self._users):
            self.on_idle()

    def when_idle(self, callback: Callable[[], None] | None) -> None:
        self.on_idle = callback
        self._check_idle()

    def detach(self) -> dict[Key, object]:
        """Stop watching Dask's mapping, and return the results that were kept out of it."""
        with self.lock:
            self._eviction_callbacks.remove(self._note_eviction)
            self._return_callbacks.remove(self._note_return)
            kept, self.kept, self.on_idle = self.kept, {}, None
            self.entries.clear()
            self.spillable.clear()
            self.host_heavy.clear()
            return kept


def load(spilled: Spilled) -> Any:
    parcel = spilled.read() if isinstance(spilled, SpillFile) else spilled
    return parcel.unpack(current_device(parcel.backend))
