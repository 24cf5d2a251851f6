"""Carves pinned blocks out of a few large driver allocations, called slabs.

Pinning memory takes far longer than copying to it, and unpinning waits for the whole device. So
blocks of any size share slabs, and a freed block joins the holes on either side of it.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable

from dask_devbuf._backends.hostmem import ALIGNMENT

MIN_SLAB = 16 * 2**20
#: A new slab has room for this many blocks of the size that was requested.
BLOCKS_PER_SLAB = 4
#: A new slab adds at least this share to the total, so that the slabs stay few.
GROWTH = 0.25


class Slabs:
    """A best-fit allocator over the driver's *allocate* and *free*.

    The caller serialises `allocate`, `free` and `trim`. Any thread may read the properties.
    """

    #: The slabs' total size never grows above this. Lowering it frees nothing.
    limit: int

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int, int], None]) -> None:
        self.limit = 0
        self._pin = allocate
        self._unpin = free
        self._nbytes = 0
        self._idle_bytes = 0
        #: The sizes of the slabs, of the allocated blocks and of the free holes, by address.
        self._slabs: dict[int, int] = {}
        self._blocks: dict[int, int] = {}
        self._holes: dict[int, int] = {}
        #: Where each hole starts, by where it ends.
        self._hole_before: dict[int, int] = {}
        #: The size and address of each hole, in order.
        self._by_size: list[tuple[int, int]] = []

    @property
    def nbytes(self) -> int:
        """The total size of the slabs."""
        return self._nbytes

    @property
    def idle_bytes(self) -> int:
        """The total size of the slabs that hold no block, which `trim` would give back."""
        return self._idle_bytes

    def allocate(self, nbytes: int) -> int:
        """The address of a block, or MemoryError. *nbytes* is a positive multiple of 256."""
        if nbytes <= 0 or nbytes % ALIGNMENT:
            raise ValueError(f"nbytes={nbytes} is not a positive multiple of {ALIGNMENT}")
        index = bisect_left(self._by_size, (nbytes, 0))
        if index < len(self._by_size):
            ptr = self._by_size[index][1]
            size = self._remove_hole(ptr)
        else:
            ptr, size = self._grow(nbytes)
        if size > nbytes:
            self._add_hole(ptr + nbytes, size - nbytes)
        self._blocks[ptr] = nbytes
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        """Take back an idle block. This never calls the driver."""
        if self._blocks.get(ptr) != nbytes:
            raise ValueError(f"no block of {nbytes} bytes is out at {ptr:#x}")
        del self._blocks[ptr]
        start, end = ptr, ptr + nbytes
        # Slabs can be neighbours, but a copy must not cross from one into the next.
        if end in self._holes and end not in self._slabs:
            end += self._remove_hole(end)
        if start in self._hole_before and start not in self._slabs:
            start = self._hole_before[start]
            self._remove_hole(start)
        self._add_hole(start, end - start)

    def trim(self) -> int:
        """Give the empty slabs back to the driver, and return their bytes."""
        empty = [(ptr, size) for ptr, size in self._slabs.items() if self._holes.get(ptr) == size]
        for ptr, size in empty:
            self._remove_hole(ptr)
            del self._slabs[ptr]
            self._nbytes -= size
            self._unpin(ptr, size)
        return sum(size for _, size in empty)

    def _grow(self, nbytes: int) -> tuple[int, int]:
        """Add a slab that holds *nbytes*, and return its address and size."""
        limit = self.limit
        if nbytes > limit - self._nbytes + self._idle_bytes:
            raise MemoryError(
                f"no room for {nbytes} pinned bytes: slabs in use hold "
                f"{self._nbytes - self._idle_bytes} of the {limit} allowed"
            )
        size = max(MIN_SLAB, BLOCKS_PER_SLAB * nbytes, int(GROWTH * self._nbytes))
        if size > limit - self._nbytes:
            # Every empty slab is too small for this block, or it would have been chosen.
            self.trim()
        size = min(size, limit - self._nbytes) // ALIGNMENT * ALIGNMENT
        try:
            ptr = self._pin(size)
        except MemoryError:
            if not self.trim() and size == nbytes:
                raise
            ptr, size = self._pin(nbytes), nbytes
        self._slabs[ptr] = size
        self._nbytes += size
        return ptr, size

    def _add_hole(self, ptr: int, size: int) -> None:
        self._holes[ptr] = size
        self._hole_before[ptr + size] = ptr
        insort(self._by_size, (size, ptr))
        if self._slabs.get(ptr) == size:
            self._idle_bytes += size

    def _remove_hole(self, ptr: int) -> int:
        size = self._holes.pop(ptr)
        del self._hole_before[ptr + size]
        del self._by_size[bisect_left(self._by_size, (size, ptr))]
        if self._slabs.get(ptr) == size:
            self._idle_bytes -= size
        return size
