"""A worker's preload that counts device memory beneath the pools, without their help."""

import threading

from dask_devbuf._device import kinds
from dask_devbuf._worker.agent import agents

_lock = threading.Lock()
#: For each backend's name, the size of each live allocation by its address.
_live = {}
_create_backend = kinds.create_backend
_excess = 0


def take_excess():
    """The most by which this process has exceeded its worker's limit since the last call."""
    global _excess
    assert kinds.create_backend is _metered_backend, "the meter was not preloaded"
    excess, _excess = _excess, 0
    return excess


def _metered_backend(name, device_id):
    backend, live = _create_backend(name, device_id), _live.setdefault(name, {})
    allocate, free = backend.allocate, backend.free

    def metered_allocate(nbytes):
        global _excess
        ptr = allocate(nbytes)
        with _lock:
            live[ptr] = nbytes
            for agent in list(agents.values()):
                if agent.device.context.backend == name:
                    _excess = max(_excess, sum(live.values()) - agent.device.pool.limit)
        return ptr

    def metered_free(ptr, nbytes):
        with _lock:
            del live[ptr]
        free(ptr, nbytes)

    backend.allocate, backend.free = metered_allocate, metered_free
    return backend


def dask_setup(worker):
    kinds.create_backend = _metered_backend
