"""The stack of RMM resources that makes one limit hold for every library."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import rmm.mr
from dask.utils import format_bytes
from rmm.mr import DeviceMemoryResource
from rmm.pylibrmm.stream import Stream

logger = logging.getLogger(__name__)

RMM_ALIGNMENT = 256
#: Of the GPU's free memory, the most that a new pool takes at the start.
FIRST_SLAB_SHARE = 0.95

_CALLBACK = rmm.mr.FailureCallbackResourceAdaptor
_RECYCLERS = (rmm.mr.PoolMemoryResource, rmm.mr.ArenaMemoryResource, rmm.mr.CudaAsyncMemoryResource)


class _OwnPool:
    """An RMM pool that the plugin made. RMM frees its memory only once its last block is free."""

    def __init__(self, upstream: DeviceMemoryResource, limit: int, free: int) -> None:
        self.limit = limit
        self.upstream = upstream
        # One slab, because RMM never joins free blocks across slabs, and because
        # CUDA IPC maps each slab separately.
        first = min(limit, int(free * FIRST_SLAB_SHARE))
        self.resource = rmm.mr.PoolMemoryResource(upstream, _aligned(first), _aligned(limit))


@dataclass(frozen=True)
class _Callback:
    """RMM's failure callback. Through it, other libraries' buffers keep *pool* alive."""

    make_room: Callable[[int], bool]
    pool: _OwnPool | None

    def __call__(self, nbytes: int) -> bool:
        return self.make_room(nbytes)


class _Resources:
    """The stack of RMM resources: from the top, a failure callback, a limit and a pool."""

    #: For other libraries. When memory runs out, it retries until the callback returns False.
    resource: rmm.mr.FailureCallbackResourceAdaptor
    #: For the RecyclingPool, which makes room by itself.
    limited: rmm.mr.LimitingResourceAdaptor

    def __init__(self, previous: DeviceMemoryResource, limit: int, callback: _Callback) -> None:
        self.previous = previous
        #: The resource beneath the plugin's own RMM pool.
        self.driver = callback.pool.upstream if callback.pool else previous
        self.own_bytes = 0
        self.adopted = callback.pool is None
        #: The sizes that the RecyclingPool was refused when it last asked for them.
        self.refused: set[int] = set()
        pool = callback.pool.resource if callback.pool else previous
        self.limited = rmm.mr.LimitingResourceAdaptor(pool, limit)
        # The callback sits above the pool: beneath it, freeing a block would deadlock.
        self.resource = rmm.mr.FailureCallbackResourceAdaptor(self.limited, callback)


class RmmBudget:
    """One device's memory, from RMM. `BlockPool` allocates and frees under its upstream lock."""

    def __init__(self, device_id: int, stream: Stream) -> None:
        self._device_id = device_id
        self._stream = stream
        self._stack: _Resources | None = None
        self._own_pool: Callable[[], _OwnPool | None] = lambda: None
        #: The plugin's own RMM pool, once other processes may have mapped it.
        self._kept: _OwnPool | None = None
        #: The resource that each block came from, by address. It must outlive the block.
        self._sources: dict[int, _Resources | DeviceMemoryResource] = {}

    def _current(self) -> DeviceMemoryResource:
        return rmm.mr.get_per_device_resource(self._device_id)

    def install(self, limit: int, free: int, make_room: Callable[[int], bool]) -> None:
        """Become RMM's current resource. A pool that is there already is adopted."""
        previous, pool = self._current(), None
        if self._kept and self._kept.resource in _chain(previous):
            pool = self._kept
            if limit > pool.limit:
                logger.warning(
                    "Peers have mapped this worker's pool of %s, so that cannot grow. Restart the "
                    "workers to raise pool_limit.",
                    format_bytes(pool.limit),
                )
        elif not _has_recycler(previous):
            # Results that outlived an earlier plugin keep its whole pool from the driver.
            pool = self._own_pool()
            if pool is None or pool.limit < limit:
                pool = _OwnPool(_without_callbacks(previous), limit, free)
                self._own_pool = weakref.ref(pool)
        self._stack = _Resources(previous, limit, _Callback(make_room, pool))
        rmm.mr.set_per_device_resource(self._device_id, self._stack.resource)

    def uninstall(self) -> None:
        if self._stack is not None:
            resource = self._kept.resource if self._kept else self._stack.previous
            rmm.mr.set_per_device_resource(self._device_id, resource)
            self._stack = None

    def is_replaced(self) -> bool:
        """Whether RMM now allocates outside the budget. An adaptor on top of ours is harmless."""
        return self._stack is not None and self._stack.resource not in _chain(self._current())

    def adopts_pool(self) -> bool:
        return _has_recycler(self._current()) and not self._kept

    def keep_own_pool(self, least: int) -> None:
        """Keep the plugin's RMM pool in use after `uninstall`, if it has over *least* bytes."""
        if (pool := self._own_pool()) and pool.limit > least:
            self._kept = self._kept or pool

    @property
    def keeps_own_pool(self) -> bool:
        return self._kept is not None

    def allocate(self, nbytes: int) -> int:
        """The address of a block, which is idle once the allocation stream has been waited for."""
        stack = self._stack
        source = stack.driver if stack else self._current()
        if stack is not None:
            again = nbytes in stack.refused
            stack.refused.discard(nbytes)
            try:
                ptr = stack.limited.allocate(nbytes, self._stream)
            except MemoryError:
                # The RecyclingPool keeps the limit, and asks again after making room. A second
                # refusal means that the slab is fragmented, so only the driver can serve this size.
                if stack.adopted or not again:
                    stack.refused.add(nbytes)
                    raise
            else:
                stack.own_bytes += nbytes
                self._sources[ptr] = stack
                return ptr
        ptr = source.allocate(nbytes, self._stream)
        self._sources[ptr] = source
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        source = self._sources.pop(ptr)
        if isinstance(source, _Resources):
            source.limited.deallocate(ptr, nbytes, self._stream)
            source.own_bytes -= nbytes
        else:
            source.deallocate(ptr, nbytes, self._stream)

    def foreign_bytes(self) -> int:
        stack = self._stack
        return max(0, stack.limited.get_allocated_bytes() - stack.own_bytes) if stack else 0

    def pooled_bytes(self) -> int:
        """The bytes that the RMM pools which `install` would use have taken from the driver."""
        pools = {r for r in _chain(self._current()) if isinstance(r, rmm.mr.PoolMemoryResource)}
        if own := self._own_pool():
            pools.add(own.resource)
        return sum(pool.pool_size() for pool in pools)


def _chain(resource: DeviceMemoryResource) -> Iterator[DeviceMemoryResource]:
    yield resource
    if isinstance(resource, rmm.mr.UpstreamResourceAdaptor):
        yield from _chain(resource.get_upstream())


def _has_recycler(resource: DeviceMemoryResource) -> bool:
    return any(isinstance(each, _RECYCLERS) for each in _chain(resource))


def _without_callbacks(resource: DeviceMemoryResource) -> DeviceMemoryResource:
    """Skip failure callbacks. Under a pool, cuDF's would free that pool's blocks and deadlock."""
    return next(r for r in _chain(resource) if not isinstance(r, _CALLBACK))


def _aligned(nbytes: int) -> int:
    return nbytes // RMM_ALIGNMENT * RMM_ALIGNMENT
