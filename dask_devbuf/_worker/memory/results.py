"""Installs a worker's `ResultStore` and `Spiller`, and removes them at teardown."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.spill import SpillBuffer

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._compat.distributed import is_closing, replace_data
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.memory.spiller import Spiller
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.process import Process


def manage_results(
    undo: ExitStack, worker: Worker, process: Process, *, spill: bool
) -> tuple[ResultStore, Spiller]:
    """Give the worker a store and a spiller until *undo* closes. Call this on its event loop."""
    data: Any = worker.data
    is_dask_cudas = not isinstance(data, ResultStore) and hasattr(data, "device_buffer")
    if isinstance(data, ResultStore):
        store = data  # An earlier plugin left it, with spilled results.
    else:
        store = ResultStore(_dask_spill_buffer(worker) if is_dask_cudas else data, data)
    spiller, arbiter = Spiller(worker, store, process.in_background, enabled=spill), process.arbiter

    def on_stored() -> None:
        arbiter.ring()
        spiller.spill_early()

    store.device, store.tier, store.surveys = process.device, process.tier, process.surveys
    store.on_stored, store.on_dropped, store.restored_bytes = on_stored, spiller.drop, 0
    store.when_idle(None)
    store.survey_again()
    if is_dask_cudas:
        _take_over(worker, data, store)
    replace_data(worker, store)
    arbiter.spillers.append(spiller)

    def stop() -> None:
        arbiter.spillers.remove(spiller)
        spiller.stop()
        if is_closing(worker):
            # A closed worker keeps its results, and others in its process need their room.
            store.clear()
        # Spilled results may not all fit, so the store stays until they are released.
        store.when_idle(partial(_retire, worker, store))

    undo.callback(stop)
    return store, spiller


def fit_under_limit(process: Process, spill_one: Callable[[], bool]) -> None:
    """Spill down to the limit, if an earlier plugin's was higher. Call this off the event loop."""
    pool = process.device.pool
    while pool.stats().in_use > pool.limit and spill_one():
        pass
    pool.reset(pool.limit)


def _dask_spill_buffer(worker: Worker) -> SpillBuffer:
    manager = worker.memory_manager
    target = int((manager.memory_limit or 0) * manager.memory_target_fraction) or sys.maxsize
    folder = tempfile.mkdtemp(prefix="devbuf-storage-", dir=worker.local_directory)
    return SpillBuffer(folder, target=target, max_spill=manager.max_spill)


def _take_over(worker: Worker, data: Any, store: ResultStore) -> None:
    """Empty dask-cuda's mapping into *store*, so that there is one spiller."""
    device = store.device
    for key in [key for key in worker.state.tasks if _holds(data, key)]:
        was_spilled = key in data.device_keys and key not in data.device
        value = data[key]
        if was_spilled:
            value = Parcel.pack(value, device).to_host(device, pinned=False)
        else:
            store.surveys.expect(key, value, Footprint.survey(value, device))
        store[key] = value
        del data[key]


def _holds(data: Any, key: Key) -> bool:
    """``key in data`` for dask-cuda's mapping, which would load the value to answer."""
    return key in data.device_keys or key in data.others or key in data.host_buffer


def _retire(worker: Worker, store: ResultStore) -> None:
    """Give the worker its own mapping back."""
    kept = store.detach()
    if store.host is not store.original:
        for key in list(store.host):
            store.original[key] = store.host[key]
            del store.host[key]
    store.original.update(kept)
    replace_data(worker, store.original)
