"""Makes an array's ``meta``: of the chunks' own type, or NumPy's if this process lacks that."""

from __future__ import annotations

import time
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from distributed import Client

from dask_devbuf._backends.discovery import can_run
from dask_devbuf._compat.patches import Feature
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._device.thread import this_thread
from dask_devbuf._options import Options
from dask_devbuf._scheduler.snapshot import current_client, snapshot
from dask_devbuf.array._interop.adapters import adapt_libraries

#: How long a cluster's backend is remembered before the scheduler is asked again.
CACHE_SECONDS = 1.0

_cached_backends: WeakKeyDictionary[Client, tuple[str, float]] = WeakKeyDictionary()


def device_meta(ndim: int, dtype: np.dtype[Any]) -> Any:
    values = np.zeros((0,) * ndim, dtype)
    backend = chunk_backend()
    if backend == "host" or not can_run(backend):
        return values
    meta = current_device(backend).from_numpy(values)
    adapt_libraries(type(meta))
    return meta if Feature.METAS.is_on() else values


def chunk_backend() -> str:
    """The backend on which a graph that is built here and now would be computed."""
    if this_thread.scheduler:
        return this_thread.scheduler.context.backend
    client = current_client()
    if client and (backend := _backend_of_cluster(client)):
        return backend
    configured = Options.load().backend
    return DeviceContext().backend if configured == "auto" else configured


def _backend_of_cluster(client: Client) -> str | None:
    """Return the workers' backend, or None if no worker has the plugin."""
    known, asked = _cached_backends.get(client, (None, 0.0))
    if known and time.monotonic() - asked < CACHE_SECONDS:
        return known
    if not (backends := snapshot(client).backends):
        return None
    # In a mixed cluster, only a graph that is built for NumPy runs on every worker.
    backend = min(backends) if len(backends) == 1 else "host"
    _cached_backends[client] = backend, time.monotonic()
    return backend
