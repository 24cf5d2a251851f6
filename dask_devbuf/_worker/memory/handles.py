"""Device data inside tasks and messages, where it must not block the pool or reach a user.

A device array that is embedded in a graph is uploaded when its task reaches the worker,
long before it runs. With no room it arrives as a handle.
"""

from __future__ import annotations

import io
import logging
import pickle
from typing import Any, TypeVar

import cloudpickle
import numpy as np
from dask.typing import Key
from distributed import Worker

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._comm.find import device_parts
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.scheduler import DeviceScheduler, scheduler_for
from dask_devbuf._device.storage import BufferBase
from dask_devbuf._worker.memory.footprint import uses_pool

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ParkedTask:
    """Takes the place of a task whose embedded device data was spilled."""

    def __init__(self, task: Any, scheduler: DeviceScheduler) -> None:
        self.is_coro = task.is_coro
        self.parcel = Parcel.of(task, scheduler).to_host(scheduler, pinned=False)
        self._scheduler = scheduler

    def open(self) -> Any:
        return self.parcel.open(self._scheduler)

    def __call__(self, inputs: Any) -> Any:
        # Only reached once the plugin has gone.
        return self.open()(inputs)


class EmbeddedData:
    """Spills the device data in a worker's tasks. Use it on the event loop only."""

    def __init__(self, worker: Worker, scheduler: DeviceScheduler) -> None:
        self.spilled_bytes = 0
        self._worker = worker
        self._scheduler = scheduler
        self._seen: dict[Key, int] = {}

    def spill(self, running: set[Key]) -> bool:
        """Spill that of every task but the *running* ones. Whether there was any."""
        seen, self._seen, before = self._seen, {}, self.spilled_bytes
        for key, task in self._worker.state.tasks.items():
            spec = task.run_spec
            if spec is None or key in running:
                continue
            self._seen[key] = task.run_id
            if seen.get(key) != task.run_id and (parked := self._park(key, spec)):
                task.run_spec = parked  # type: ignore[assignment]
                self.spilled_bytes += parked.parcel.array_bytes
        return self.spilled_bytes > before

    def _park(self, key: Key, spec: Any) -> ParkedTask | None:
        memory = self._scheduler._memory
        if type(spec) is ParkedTask or not uses_pool(device_parts(spec, memory.backend), memory):
            return None
        try:
            return ParkedTask(spec, self._scheduler)
        except Exception as error:
            logger.warning("The device data in task %r cannot be spilled: %s", key, repr(error))
            return None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sets handles aside, and the arrays and buffers that need no copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.aside: dict[int, object] = {}

    def persistent_id(self, value: object) -> int | None:
        plain = type(value) is np.ndarray and not value.dtype.hasobject
        if plain or isinstance(value, Parcel | BufferBase) or backend_of(value):
            self.aside[id(value)] = value
            return id(value)
        return None


class _Unpickler(pickle.Unpickler):
    aside: dict[int, object]

    def persistent_load(self, identity: int) -> object:
        return self.aside[identity]


def revive(value: T) -> T:
    """*value*, or a copy of it with device data in place of each handle. May wait for room."""
    if isinstance(value, ParkedTask):
        opened: T = value.open()
        return opened
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
    except Exception:
        return value  # It never went through a deserializer, so it has no handles.
    aside = pickler.aside
    handles = {key: item for key, item in aside.items() if isinstance(item, Parcel)}
    if not handles:
        return value
    unpickler = _Unpickler(io.BytesIO(file.getvalue()))
    unpickler.aside = aside | {k: h.open(scheduler_for(h.backend)) for k, h in handles.items()}
    revived: T = unpickler.load()
    return revived
