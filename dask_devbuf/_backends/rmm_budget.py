"""The stack of RMM resources that makes one limit hold for every library."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import rmm.mr

RMM_ALIGNMENT = 256
#: Of the GPU's free memory, the most that a new pool takes at the start.
FIRST_SLAB_SHARE = 0.95

_RECYCLERS = (rmm.mr.PoolMemoryResource, rmm.mr.ArenaMemoryResource, rmm.mr.CudaAsyncMemoryResource)


class Budget:
    """Failure callback over limit over pool. A pool that is there already is adopted."""

    #: For other libraries: when it runs out, *make_room* is asked until it says False.
    resource: rmm.mr.FailureCallbackResourceAdaptor
    #: For the RecyclingPool, which makes room by itself.
    limited: rmm.mr.LimitingResourceAdaptor
    #: What the RecyclingPool holds. It changes under that pool's lock.
    own_bytes: int

    def __init__(
        self,
        current: rmm.mr.DeviceMemoryResource,
        limit: int,
        free: int,
        make_room: Callable[[int], bool],
    ) -> None:
        self.pool = current
        if not any(isinstance(resource, _RECYCLERS) for resource in _chain(current)):
            # One slab, because RMM never joins free blocks across slabs, and because
            # CUDA IPC maps each slab separately.
            first = min(limit, int(free * FIRST_SLAB_SHARE))
            self.pool = rmm.mr.PoolMemoryResource(current, _aligned(first), _aligned(limit))
        self.limited = rmm.mr.LimitingResourceAdaptor(self.pool, limit)
        # The callback sits above the pool: beneath it, freeing a block would deadlock.
        self.resource = rmm.mr.FailureCallbackResourceAdaptor(self.limited, make_room)
        self.own_bytes = 0

    def foreign_bytes(self) -> int:
        return max(0, self.limited.get_allocated_bytes() - self.own_bytes)


def idle_pool_bytes(resource: rmm.mr.DeviceMemoryResource) -> int:
    """What the pools under *resource* have taken from the driver."""
    return sum(r.pool_size() for r in _chain(resource) if isinstance(r, rmm.mr.PoolMemoryResource))


def _chain(resource: rmm.mr.DeviceMemoryResource) -> Iterator[rmm.mr.DeviceMemoryResource]:
    yield resource
    if isinstance(resource, rmm.mr.UpstreamResourceAdaptor):
        yield from _chain(resource.get_upstream())


def _aligned(nbytes: int) -> int:
    return nbytes // RMM_ALIGNMENT * RMM_ALIGNMENT
