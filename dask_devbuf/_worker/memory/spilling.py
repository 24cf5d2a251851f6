"""Puts a worker's results under the pool's budget, and takes them out again."""

from __future__ import annotations

import asyncio
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.core import Status
from distributed.spill import SpillBuffer

from dask_devbuf._comm.find import device_parts
from dask_devbuf._compat.distributed import evict_to_disk, replace_data, wrap
from dask_devbuf._device.pool import NOTHING_TO_SPILL, Obstacle, RecyclingPool
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._worker.memory.arbiter import Pressure
from dask_devbuf._worker.memory.footprint import uses_pool
from dask_devbuf._worker.memory.handles import EmbeddedData
from dask_devbuf._worker.memory.store import DeviceStore

#: How long a task's thread waits for the event loop to spill.
LOOP_TIMEOUT = 30.0
#: After a write to disk has failed, none is tried for so many seconds.
DISK_REST = 0.25

SPILL_IS_OFF = Obstacle("spilling is off", "Set spill=True")
DISK_REFUSES = Obstacle(
    "results cannot be written to disk", "Free space in the worker's local_directory"
)


class Spilling:
    """Spills a worker's results when the pool asks: to the host, or from a host device to disk."""

    #: None on the host backend, whose results stay in Dask's own mapping.
    store: DeviceStore | None

    def __init__(
        self,
        undo: ExitStack,
        worker: Worker,
        scheduler: DeviceScheduler,
        pressure: Pressure,
        results: RecyclingPool,
        *,
        enabled: bool,
    ) -> None:
        self._worker = worker
        self._scheduler = scheduler
        self._pressure = pressure
        self._results = results
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._embedded = EmbeddedData(worker, scheduler)
        self._evicted_bytes = 0
        self._disk_rests_until = 0.0
        self._pool_is_host_memory = scheduler._backend.identity() is None
        self.store = None
        pool, data = scheduler.pool, worker.data
        if not scheduler._backend.unified:
            self.store = self._install_store()
            self.store.busy = self._busy if enabled else None
            undo.callback(_retire, worker, self.store)
        elif enabled and type(data) is dict:
            buffer = self._dask_spill_buffer()
            _move_results(worker, data, buffer)
            undo.callback(_move_results, worker, buffer, data)
        else:
            undo.callback(_drop_if_closing, worker)
        pool._obstacle = NOTHING_TO_SPILL if enabled else SPILL_IS_OFF
        if enabled:
            pressure.spillers.append(self._spill_from_any_thread)
            undo.callback(pressure.spillers.remove, self._spill_from_any_thread)
            # An earlier plugin may have had a higher limit.
            if pool.stats().in_use > pool.limit and self._spill(0):
                pool._reset(pool.limit)
        wrap(undo, worker.monitor, "get_process_memory", self._process_memory)

    def counters(self) -> dict[str, int]:
        store, spilled = self.store, self._evicted_bytes + self._embedded.spilled_bytes
        if store is None:
            return {"to_host": spilled, "to_device": 0}
        return {"to_host": spilled + store.spilled_bytes, "to_device": store.restored_bytes}

    def _dask_spill_buffer(self) -> SpillBuffer:
        manager = self._worker.memory_manager
        target = int((manager.memory_limit or 0) * manager.memory_target_fraction) or sys.maxsize
        folder = tempfile.mkdtemp(prefix="devbuf-storage-", dir=self._worker.local_directory)
        return SpillBuffer(folder, target=target, max_spill=manager.max_spill)

    def _install_store(self) -> DeviceStore:
        data: Any = self._worker.data
        if isinstance(data, DeviceStore):
            # An earlier plugin left it, with results that wait on the host.
            data.scheduler, data.on_drained = self._scheduler, None
            data.spilled_bytes = data.restored_bytes = 0
            return data
        if hasattr(data, "device_buffer"):
            # dask-cuda's mapping: take over, so that there is one spiller.
            store = DeviceStore(self._dask_spill_buffer(), data, self._scheduler)
            for key in [key for key in self._worker.state.tasks if _holds(data, key)]:
                spilled = key in data.device_keys and key not in data.device
                (store.park if spilled else store.__setitem__)(key, data[key])
                del data[key]
        else:
            store = DeviceStore(data, data, self._scheduler)
            for key, value in list(getattr(data, "fast", data).items()):
                if device_parts(value, self._scheduler._backend):
                    store[key] = value
        replace_data(self._worker, store)
        return store

    def _busy(self) -> set[Key]:
        return {dep.key for claim in self._pressure.claims for dep in claim.task.dependencies}

    def _spill_from_any_thread(self, nbytes: int) -> bool:
        if threading.get_ident() == self._loop_thread:
            return self._spill(nbytes)
        answer: Future[bool] = Future()

        def spill() -> None:
            try:
                answer.set_result(self._spill(nbytes))
            except Exception as error:
                answer.set_exception(error)

        try:
            self._loop.call_soon_threadsafe(spill)
        except RuntimeError:  # The loop has closed.
            return False
        try:
            return answer.result(LOOP_TIMEOUT)
        except TimeoutError:
            return False

    def _spill(self, nbytes: int) -> bool:
        """Spill at least one result, and more until *nbytes* fit."""
        pool, moved = self._scheduler.pool, False
        for _ in self._evictions() if self.store is None else iter(self.store.spill_one, False):
            moved = True
            if pool.stats().in_use + nbytes <= pool.limit:
                return True
        return self._embedded.spill({claim.task.key for claim in self._pressure.claims}) or moved

    def _evictions(self) -> Iterator[None]:
        """At each step, have Dask move its least recently used pooled result to disk."""
        data, memory = self._worker.data, self._scheduler._memory
        data = data.host if isinstance(data, DeviceStore) else data
        if not isinstance(data, SpillBuffer) or time.monotonic() < self._disk_rests_until:
            return
        busy = self._busy()
        for key in list(data.fast.order):
            if key in busy or key in data.logged_pickle_errors:
                continue
            if not uses_pool(device_parts(data.fast.d.get(key), memory.backend), memory):
                continue
            weight = int(data.fast.weights[key])
            if evict_to_disk(data, key):
                memory.pool._obstacle = NOTHING_TO_SPILL
                self._evicted_bytes += weight
                yield
            elif key not in data.logged_pickle_errors:
                memory.pool._obstacle = DISK_REFUSES
                self._disk_rests_until = time.monotonic() + DISK_REST
                return

    def _process_memory(self, measure: Callable[[], int]) -> int:
        """Give idle memory back before Dask would spill or pause on account of it."""
        used = measure()
        manager, memory = self._worker.memory_manager, self._scheduler._memory
        shares = (
            manager.memory_target_fraction,
            manager.memory_spill_fraction,
            manager.memory_pause_fraction,
        )
        if not manager.memory_limit or used <= manager.memory_limit * min(s or 1 for s in shares):
            return used
        if self.store is not None and threading.get_ident() == self._loop_thread:
            self.store.spill_host_heavy()
        memory.staging._trim_idle()
        self._results.trim()
        if self._pool_is_host_memory:
            memory.pool._trim_idle()
        memory.backend.trim_host()
        return measure()


def _retire(worker: Worker, store: DeviceStore) -> None:
    """Give the worker its own mapping back, as soon as no result waits on the host."""
    store.busy = store.on_drained = None
    if _is_closing(worker):
        store.clear()
    if store.has_parked():
        # They may not all fit, so the store stays, to upload each on use.
        store.on_drained = partial(_retire, worker, store)
        return
    store.entries.clear()
    if store.host is not store.original:
        _move_results(worker, store.host, store.original)
    _move_results(worker, store.device, store.original)


def _drop_if_closing(worker: Worker) -> None:
    """A closed worker keeps its results, and other workers in its process need their room."""
    if _is_closing(worker):
        for key in list(getattr(worker.data, "fast", worker.data)):
            del worker.data[key]


def _is_closing(worker: Worker) -> bool:
    return worker.status in (Status.closing, Status.closed)


def _move_results(worker: Worker, source: Any, target: Any) -> None:
    # A closing worker is about to drop its results, so they are not worth reading back.
    closing = _is_closing(worker)
    for key in list(source):
        if not closing:
            target[key] = source[key]
        del source[key]
    replace_data(worker, target)


def _holds(data: Any, key: Key) -> bool:
    """``key in data`` for dask-cuda's mapping, which would load the value to answer."""
    return key in data.device_keys or key in data.others or key in data.host_buffer
