"""Gives CuPy its device memory and its pinned memory from our two pools."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import cupy
from cupy.cuda import memory, pinned_memory, runtime
from rmm.allocators.cupy import rmm_cupy_allocator

from dask_devbuf._backends.protocol import Pools


class OwnedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Carries the owner, since CuPy's arrays take no attributes. It is an array's ``.data.mem``."""

    __slots__ = ("owner",)


def pointer(ptr: int, nbytes: int, owner: object, device_id: int) -> Any:
    owned = OwnedMemory(ptr, nbytes, None, device_id)
    owned.owner = owner
    return cupy.cuda.MemoryPointer(owned, 0)


def release_pinned() -> None:
    """Free the pinned memory of CuPy's finished uploads, which it keeps until its next request."""
    pinned_memory.alloc_pinned_memory(0)
    cupy.get_default_pinned_memory_pool().free_all_blocks()


class CupyAllocators:
    """Replaces CuPy's device and pinned allocators, from construction until `uninstall`."""

    def __init__(self, device_id: int, pools: Pools) -> None:
        self._device_id = device_id
        self._pools = pools
        self._previous = memory.get_allocator()
        memory.set_allocator(self._allocate)
        pinned_memory.set_pinned_memory_allocator(self._allocate_pinned)

    def uninstall(self, *, rmm_has_the_card: bool) -> None:
        # Importing cuDF sets RMM's allocator in CuPy, and the plugin may have blocked that.
        wants_rmm = rmm_has_the_card or "cudf" in sys.modules
        was_default = self._previous == cupy.get_default_memory_pool().malloc
        memory.set_allocator(rmm_cupy_allocator if wants_rmm and was_default else self._previous)
        # CuPy does not tell which pinned allocator it had.
        pinned_memory.set_pinned_memory_allocator(cupy.get_default_pinned_memory_pool().malloc)
        release_pinned()

    def is_replaced(self) -> bool:
        """Whether CuPy now allocates outside the budget. RMM's allocator is within the budget."""
        return memory.get_allocator() not in (self._allocate, rmm_cupy_allocator)

    def _allocate(self, nbytes: int) -> Any:
        if runtime.getDevice() != self._device_id:
            return self._previous(nbytes)
        if not nbytes:
            return pointer(0, 0, None, self._device_id)
        owner = self._pools.allocate(nbytes)
        return pointer(owner.ptr, nbytes, owner, self._device_id)

    def _allocate_pinned(self, nbytes: int) -> Any:
        """Pinned memory from the staging pool, or if that is full, uncached from the driver."""
        if nbytes and (owner := self._pools.try_pinned(nbytes)):
            pinned = SimpleNamespace(ptr=owner.ptr, size=nbytes, owner=owner)
        else:
            pinned = pinned_memory.PinnedMemory(nbytes, runtime.hostAllocPortable)
        return pinned_memory.PinnedMemoryPointer(pinned, 0)
