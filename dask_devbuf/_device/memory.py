"""A backend with its two pools, and the sizes that the options give them."""

from __future__ import annotations

import logging
import math
import weakref
from typing import Any

import numpy as np
from dask.utils import format_bytes
from numpy.typing import NDArray

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._backends.hostmem import BYTE, host_bytes, host_owner
from dask_devbuf._backends.protocol import Array, Backend, Shape, Stream
from dask_devbuf._device.block import Block, ForeignBlock, block_of
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.pool import GRANULE, RecyclingPool, Source
from dask_devbuf._device.queue import DeviceQueue
from dask_devbuf._options import Options, to_bytes

logger = logging.getLogger(__name__)

AUTO_GPU_SHARE = 0.85
AUTO_HOST_SHARE = 0.60
AUTO_STAGING_SHARE = 0.10
#: What an automatic limit takes of the memory that other processes have left.
AUTO_FREE_SHARE = 0.90


def choose_limits(
    options: Options, capacity: tuple[int, int] | None, host_memory: int, sharers: int = 1
) -> tuple[int, int]:
    """The pool's and the staging limit, for one of *sharers* processes on a device."""
    host = "the worker's memory limit"
    wanted = options.pool_limit
    if capacity is None:
        pool = to_bytes("pool_limit", wanted or AUTO_HOST_SHARE, host_memory, host)
    elif wanted is not None:
        pool = to_bytes("pool_limit", wanted, capacity[1], "the GPU's memory")
    else:
        available, total = capacity
        pool = int(total * AUTO_GPU_SHARE / sharers)
        if pool > available:
            pool = int(available * AUTO_FREE_SHARE)
            logger.warning(
                "Other processes hold much of the GPU, so pool_limit is only %s", format_bytes(pool)
            )
    staging = AUTO_STAGING_SHARE if options.staging_limit is None else options.staging_limit
    return pool // GRANULE * GRANULE, to_bytes("staging_limit", staging, host_memory, host)


class Memory:
    """One device's memory. The workers of a process share it. Thread-safe."""

    backend: Backend
    pool: RecyclingPool
    #: Pinned host memory.
    staging: RecyclingPool

    def __init__(self, context: DeviceContext) -> None:
        self.backend = backend = create_backend(context.backend, context.device_id)
        name = f"{backend.name}:{backend.device_id}"
        self.pool = RecyclingPool(
            Source(name, backend.allocate, backend.free, backend.foreign_bytes, backend.poison), 0
        )
        self.staging = RecyclingPool(
            Source("pinned", backend.allocate_pinned, backend.free_pinned, poison=backend.poison), 0
        )
        self._queues: weakref.WeakValueDictionary[int, DeviceQueue] = weakref.WeakValueDictionary()
        self._first_queue = self.current_queue()
        backend.connect(self._allocate_temporary, self.pool._make_room)

    def set_limits(self, pool: int, staging: int) -> None:
        self.pool._reset(pool)
        self.staging._reset(staging)

    def add_queue(self, name: str, stream: Stream | None = None) -> DeviceQueue:
        stream = stream or self.backend.new_stream()
        queue = self._queues[stream.ptr] = DeviceQueue(self.backend, name, stream)
        return queue

    def current_queue(self) -> DeviceQueue:
        """The queue of this thread's stream, even if the caller made that stream."""
        stream = self.backend.current_stream()
        return self._queues.get(stream.ptr) or self.add_queue("caller", stream)

    def _allocate_temporary(self, nbytes: int) -> Block:
        return self.pool._allocate(nbytes, None if self.backend.unified else self.current_queue())

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """A pooled array for work on the current stream."""
        nbytes = math.prod(shape) * dtype.itemsize
        lease = self._allocate_temporary(nbytes) if nbytes else None
        return self.backend.view(lease.ptr if lease else 0, lease, shape, dtype, None)

    def device_bytes(self, lease: Block, nbytes: int) -> Array:
        return self.backend.view(lease.ptr, lease, (nbytes,), BYTE, None)

    def try_pinned(self, nbytes: int) -> NDArray[np.uint8] | None:
        lease = self.staging._try_allocate(nbytes) if nbytes else None
        return host_bytes(lease.ptr, nbytes, lease) if lease else None

    def host_block(self, nbytes: int) -> NDArray[np.uint8]:
        """Pinned memory if there is any left, else pageable."""
        block = self.try_pinned(nbytes)
        return np.empty(nbytes, BYTE) if block is None else block

    def is_pinned(self, view: object) -> bool:
        lease = block_of(host_owner(view))
        return lease is not None and lease.home is self.staging._returned

    def lease(self, array: Array) -> Block | None:
        return block_of(self.backend.locate(array)[1])

    def owns(self, lease: Block | None) -> bool:
        """Whether *lease* keeps a block of the pool in use."""
        if isinstance(lease, ForeignBlock):
            lease = block_of(lease.owner)
        return lease is not None and lease.home is self.pool._returned
