"""A capped cache of blocks, the same for device, pinned and host memory.

The reuse rule: a block is handed out again only when its last view has died and every
queue that used it has passed an event. The one exception is an array's temporary,
which may take a block whose pending work is all on its own queue, and so ahead of it.
"""

from __future__ import annotations

import functools
import gc
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from dask.utils import format_bytes

from dask_devbuf._backends.protocol import Stream
from dask_devbuf._device.block import Block, Fence, Returned
from dask_devbuf._device.queue import DeviceQueue
from dask_devbuf._errors import OutOfDeviceMemory

GRANULE = 256
#: Sixteen size classes for each doubling, so a block wastes at most a sixteenth.
CLASS_BITS = 5
#: The cache gives way before the pool holds more than this, as a multiple of its peak
#: use plus a slack, so that sizes which went out of use do not fill it to the limit.
HOARD_FACTOR = 1.5
HOARD_SLACK = 64 * 2**20
#: How many of the most recently freed blocks a request looks at.
LOOKBACK = 4

#: Whom a pool charges for the blocks that are allocated in this context; 0 for nobody.
holder: ContextVar[int] = ContextVar("holder", default=0)


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    step = 1 << max(nbytes.bit_length() - CLASS_BITS, 8)
    return -(-nbytes // step) * step or GRANULE


class PoolStats(NamedTuple):
    """Bytes, but for the counts `requests` and `recycled`."""

    limit: int
    in_use: int
    cached: int
    peak: int
    requests: int
    recycled: int


class Obstacle(NamedTuple):
    """Why no room can be made, and what to do about it, in the words of the error."""

    reason: str
    remedy: str


NOTHING_TO_SPILL = Obstacle("nothing is left to spill", "Use smaller chunks or fewer threads")
TOO_LARGE = Obstacle("it can never fit", "Use smaller chunks")


class Source(NamedTuple):
    """Where a pool gets its blocks."""

    name: str
    allocate: Callable[[int], int]
    free: Callable[[int, int], None]
    foreign_bytes: Callable[[], int] = lambda: 0
    poison: Callable[[int, int, Stream | None], None] | None = None


class RecyclingPool:
    """Keeps freed blocks for reuse, within a limit in bytes. Thread-safe."""

    #: Given the bytes asked and the bytes held, frees memory or waits. False if it cannot.
    _relieve: Callable[[int, int], bool] | None

    def __init__(self, source: Source, limit: int) -> None:
        self._source = source
        self._limit = limit
        self._relieve = None
        self._obstacle = NOTHING_TO_SPILL
        self._lock = threading.Lock()
        self._out: dict[int, tuple[int, int, int]] = {}
        self._returned: deque[Returned] = deque()
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._in_flight: defaultdict[int, deque[tuple[int, list[Fence]]]] = defaultdict(deque)
        self._in_use = self._cached = self._foreign = 0
        self._peak = self._requests = self._recycled = 0

    @property
    def limit(self) -> int:
        """The most bytes that the pool holds, in use and cached together."""
        return self._limit

    def stats(self) -> PoolStats:
        """The counters. `in_use` includes what other libraries hold of the budget."""
        with self._lock:
            self._collect()
            self._count_foreign()
            in_use = self._in_use + self._foreign
            return PoolStats(
                self._limit, in_use, self._cached, self._peak, self._requests, self._recycled
            )

    def trim(self) -> int:
        """Give back every cached block, waiting for work on them; return their bytes."""
        self._wait_for_blocks()
        return self._trim_idle()

    def _trim_idle(self) -> int:
        """Give back the cached blocks that no work is pending on."""
        with self._lock:
            self._collect()
            return self._release(self._cached)

    def _blocks_in_use(self) -> dict[int, tuple[int, int, int]]:
        """By address, each block's `holder`, its size and the number of its request."""
        with self._lock:
            self._collect()
            return self._out.copy()

    def _reset(self, limit: int) -> None:
        """Start counting afresh under a new *limit*."""
        self.trim()
        with self._lock:
            self._limit, self._peak = limit, self._in_use
            self._requests = self._recycled = 0

    def _try_allocate(self, nbytes: int, queue: DeviceQueue | None = None) -> Block | None:
        """A block of at least *nbytes*, if one can be had with no waiting and no spilling.

        With a *queue*, the block may still have work pending on that queue.
        """
        size = size_class(nbytes)
        if size > self._limit:
            size = -(-nbytes // GRANULE) * GRANULE or GRANULE
        with self._lock:
            if self._returned:
                self._collect()
            ptr: int | None
            if self._in_flight.get(size):
                ptr = self._take_cached(size, queue)
            else:
                ptr = idle.pop() if (idle := self._idle.get(size)) else None
            if ptr is not None:
                self._cached -= size
                self._recycled += 1
                if self._source.poison:
                    self._source.poison(ptr, size, queue._stream if queue else None)
            elif (ptr := self._take_fresh(size)) is None:
                return None
            self._requests += 1
            self._in_use += size
            self._out[ptr] = holder.get(), size, self._requests
            if self._in_use + self._foreign > self._peak:
                self._count_foreign()
        return Block(ptr, size, self._returned, queue)

    def _allocate(self, nbytes: int, queue: DeviceQueue | None = None) -> Block:
        """Like `_try_allocate`, but makes room, and raises if there is none to be made."""
        while (lease := self._try_allocate(nbytes, queue)) is None:
            if not self._make_room(nbytes):
                # Another thread's trim may have made the room that ours did not find.
                if (lease := self._try_allocate(nbytes, queue)) is not None:
                    break
                raise self._exhausted(nbytes)
        return lease

    def _make_room(self, nbytes: int) -> bool:
        """Free something for a request of *nbytes* that failed. True if it is worth a retry."""
        if nbytes > self._limit:
            return False
        # Counted before the trim, so that a block freed at any time is seen by one of them.
        held = self.stats().in_use
        if self.trim():
            return True
        if self._relieve is not None:
            return self._relieve(min(size_class(nbytes), self._limit), held)
        return self._collect_garbage()

    def _collect_garbage(self) -> bool:
        """Whether any memory was held only by reference cycles, and is now free."""
        before = self.stats().in_use
        gc.collect()
        return self.stats().in_use < before

    def _exhausted(self, nbytes: int) -> OutOfDeviceMemory:
        stats = self.stats()
        reason, fix = TOO_LARGE if nbytes > stats.limit else self._obstacle
        return OutOfDeviceMemory(
            f"{format_bytes(nbytes)} asked of {self._source.name}, pool_limit is "
            f"{format_bytes(stats.limit)}: {format_bytes(stats.in_use)} is held and {reason}. "
            f"{fix}, or raise pool_limit."
        )

    def _wait_for_blocks(self) -> None:
        with self._lock:
            self._collect()
            blocks = itertools.chain.from_iterable(self._in_flight.values())
            queues = {q for _, fences in blocks for q, ticket in fences if q._passed < ticket}
        for queue in queues:
            queue.synchronize()

    # The methods below need the lock.

    def _count_foreign(self) -> None:
        self._foreign = self._source.foreign_bytes()
        self._peak = max(self._peak, self._in_use + self._foreign)

    def _collect(self) -> None:
        while self._returned:
            ptr, size, fences = self._returned.popleft()
            del self._out[ptr]
            self._in_use -= size
            self._cached += size
            if fences:
                self._in_flight[size].append((ptr, fences))
            else:
                self._idle[size].append(ptr)
                if self._source.poison:
                    self._source.poison(ptr, size, None)

    def _take_cached(self, size: int, queue: DeviceQueue | None) -> int | None:
        """A block of a *size* that has blocks in flight."""
        blocks = self._in_flight[size]
        for back in range(1, min(len(blocks), LOOKBACK) + 1):
            ptr, fences = blocks[-back]
            for user, ticket in fences:
                if user is not queue and user._passed < ticket:
                    break
            else:
                del blocks[-back]
                return ptr
        if idle := self._idle.get(size):
            return idle.pop()
        if _all_passed(blocks[0][1]):
            return blocks.popleft()[0]
        return None

    def _take_fresh(self, size: int) -> int | None:
        self._count_foreign()
        needed = self._in_use + self._foreign + size
        if needed > self._limit:
            return None
        hoard = int(max(self._peak, needed) * HOARD_FACTOR) + HOARD_SLACK
        self._release(needed + self._cached - min(self._limit, hoard))
        if needed + self._cached > self._limit:
            return None
        while True:
            try:
                return self._source.allocate(size)
            except MemoryError:
                # Cached blocks can split the source's free space.
                if not self._release(self._cached):
                    return None

    def _release(self, nbytes: int) -> int:
        """Give idle blocks back to the source until they add up to *nbytes*."""
        if nbytes <= 0:
            return 0
        for size, blocks in list(self._in_flight.items()):
            for _ in range(len(blocks)):
                if _all_passed(blocks[0][1]):
                    self._idle[size].append(blocks.popleft()[0])
                else:
                    blocks.rotate(-1)
        released = 0
        for size, idle in list(self._idle.items()):
            while idle and released < nbytes:
                self._cached -= size
                released += size
                self._source.free(idle.pop(), size)
            if not idle:
                del self._idle[size]
        return released

    def __repr__(self) -> str:
        stats = self.stats()
        in_use, cached, limit = map(format_bytes, (stats.in_use, stats.cached, stats.limit))
        return f"<RecyclingPool {self._source.name}: {in_use} in use, {cached} cached, of {limit}>"


def _all_passed(fences: list[Fence]) -> bool:
    return all(queue._has_passed(ticket) for queue, ticket in fences)
