"""A worker preload that counts device allocations below the pools, so as to check their limits."""

import gc
import threading
from collections import Counter

import tests.strict_kernels  # noqa: F401
from dask_devbuf._device.device import Device
from dask_devbuf._worker.agent import agents

_lock = threading.Lock()
#: The bytes that are allocated now, by backend.
_held = Counter()
_create_device = Device.__init__
_excess = 0


def take_excess():
    """The most by which this process has exceeded its worker's limit since the last call."""
    global _excess
    assert Device.__init__ is _create_metered_device, "the meter was not preloaded"
    excess, _excess = _excess, 0
    return excess


def _create_metered_device(device, context, backend):
    def allocate(nbytes):
        global _excess
        ptr = backend.allocate(nbytes)
        with _lock:
            _held[context.backend] += nbytes
            for agent in list(agents.values()):
                if agent.device.context.backend == context.backend:
                    _excess = max(_excess, _held[context.backend] - agent.device.pool.limit)
        return ptr

    def free(ptr, nbytes):
        with _lock:
            _held[context.backend] -= nbytes
        backend.free(ptr, nbytes)

    _create_device(device, context, backend)
    device.pool.upstream = device.pool.upstream._replace(allocate=allocate, free=free)


def dask_setup(worker):
    Device.__init__ = _create_metered_device
    # With no collector, a reference cycle that holds device memory fails its test every time.
    gc.disable()
    # CuPy runs a full collection as each thread with an FFT plan cache ends. Keep those short.
    gc.freeze()
