"""Puts a worker's results under the pool's budget, and takes them out again."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.spill import SpillBuffer

from dask_devbuf._cluster.dask_internals import evict_to_disk, replace_data, wrap
from dask_devbuf._cluster.pressure import Pressure
from dask_devbuf._cluster.store import DeviceStore
from dask_devbuf._comm.contents import device_parts, lease_behind, on_device
from dask_devbuf._device.scheduler import DeviceScheduler

#: How long a task's thread waits for the event loop to spill.
LOOP_TIMEOUT = 30.0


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
        *,
        enabled: bool,
    ) -> None:
        self._worker = worker
        self._scheduler = scheduler
        self._pressure = pressure
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._evicted_bytes = 0
        self._before: Any = worker.data
        self.store = None
        if not scheduler._backend.unified:
            self.store = self._install_store()
            self.store.busy = self._busy if enabled else None
        elif enabled and type(worker.data) is dict:
            self._move_results(worker.data, self._dask_spill_buffer())
        undo.callback(self._uninstall)
        if enabled:
            pressure.spillers.append(self._spill_from_any_thread)
            undo.callback(pressure.spillers.remove, self._spill_from_any_thread)
        wrap(undo, worker.monitor, "get_process_memory", self._process_memory)

    def counters(self) -> dict[str, int]:
        if self.store is None:
            return {"to_host": self._evicted_bytes, "to_device": 0}
        return {"to_host": self.store.spilled_bytes, "to_device": self.store.restored_bytes}

    def _dask_spill_buffer(self) -> SpillBuffer:
        manager = self._worker.memory_manager
        target = int((manager.memory_limit or 0) * manager.memory_target_fraction) or sys.maxsize
        folder = os.path.join(self._worker.local_directory, "devbuf-storage")
        return SpillBuffer(folder, target=target, max_spill=manager.max_spill)

    def _install_store(self) -> DeviceStore:
        data = self._before
        if isinstance(data, DeviceStore):
            # An earlier plugin left it, with results that wait on the host.
            self._before = data.host
            data.scheduler = self._scheduler
            data.spilled_bytes = data.restored_bytes = 0
            return data
        if hasattr(data, "device_buffer"):
            # dask-cuda's mapping: take over, so that there is one spiller.
            store = DeviceStore(self._dask_spill_buffer(), self._scheduler)
            for key in [key for key in self._worker.state.tasks if _holds(data, key)]:
                spilled = key in data.device_keys and key not in data.device
                (store.park if spilled else store.__setitem__)(key, data[key])
                del data[key]
        else:
            store = DeviceStore(data, self._scheduler)
            for key, value in list(getattr(data, "fast", data).items()):
                if device_parts(value, self._scheduler._backend):
                    store[key] = value
        replace_data(self._worker, store)
        return store

    def _move_results(self, source: Any, target: Any) -> None:
        for key in list(source):
            target[key] = source[key]
            del source[key]
        replace_data(self._worker, target)

    def _uninstall(self) -> None:
        store, current = self.store, self._worker.data
        if store is not None:
            store.busy = None
            if len(store.entries) > len(store.device):
                # Spilled results may not fit, so the store stays, to upload them on use.
                return
            self._move_results(store.device, store.host)
            current = store.host
        if current is not self._before:
            self._move_results(current, self._before)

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
        spill_one = self._evict_one if self.store is None else self.store.spill_one
        while spill_one():
            moved = True
            if pool.stats().in_use + nbytes <= pool.limit:
                break
        return moved

    def _evict_one(self) -> bool:
        """Have Dask move its least recently used result that is in the pool to disk."""
        data, busy = self._worker.data, self._busy()
        if not isinstance(data, SpillBuffer):
            return False
        idle = (key for key in data.fast.order if key not in busy)
        key = next((key for key in idle if self._in_pool(data.fast.d[key])), None)
        if key is None:
            return False
        weight = int(data.fast.weights[key])
        if moved := evict_to_disk(data, key):
            self._evicted_bytes += weight
        return moved

    def _in_pool(self, value: object) -> bool:
        memory = self._scheduler._memory
        parts = filter(on_device, device_parts(value, memory.backend))
        return any(memory.owns(lease_behind(part, memory)) for part in parts)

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
        memory.staging._trim_idle()
        if memory.backend.unified:
            memory.pool._trim_idle()
        memory.backend.trim_host()
        return measure()


def _holds(data: Any, key: Key) -> bool:
    """``key in data`` for dask-cuda's mapping, which would load the value to answer."""
    return key in data.device_keys or key in data.others or key in data.host_buffer
