"""A capped cache of blocks, the same for device, pinned and host memory.

The reuse rule: a block is handed out again only when its last view has died and every queue that
used it has finished that work. The one exception is an array's temporary, which may take a block
whose pending work is all on the temporary's own queue, and so runs first.

>>> pool = BlockPool(Upstream("fake", lambda size: 4096, lambda ptr, size: None), limit=2**20)
>>> for _ in range(3):
...     _ = pool.allocate(1000).ptr  # The block dies at once, and serves the next request.
>>> pool.stats()
PoolStats(limit=1048576, in_use=0, cached=1024, peak=1024, requests=3, recycled=2)

A call to the upstream allocator can wait for the whole device, so it has its own lock, which is
taken before the counters' lock. Reading the counters never waits for the device.
"""

from __future__ import annotations

import functools
import gc
import itertools
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple, Protocol, TypeVar

from dask.utils import format_bytes

from dask_devbuf._backends.protocol import Stream
from dask_devbuf._device.block import Account, Block, Fence, Returns
from dask_devbuf._device.queue import Queue
from dask_devbuf._device.thread import DeviceNeeded, Effort, this_thread
from dask_devbuf._errors import OutOfDeviceMemory

T = TypeVar("T")

GRANULE = 256
#: Sixteen size classes for each doubling, so a block wastes at most a sixteenth.
CLASS_BITS = 5
#: Cached blocks are freed before the pool grows past this multiple of its peak use, plus the slack.
#: Otherwise sizes that went out of use would fill it to the limit.
RETAIN_FACTOR = 1.5
RETAIN_SLACK = 64 * 2**20
#: How many of the most recently freed blocks a request looks at.
LOOKBACK = 4


@functools.lru_cache(maxsize=1024)
def size_class(nbytes: int) -> int:
    step = 1 << max(nbytes.bit_length() - CLASS_BITS, 8)
    return -(-nbytes // step) * step or GRANULE


class PoolStats(NamedTuple):
    """A pool's counters. `requests` and `recycled` count allocations, and the others are bytes."""

    limit: int
    in_use: int
    cached: int
    peak: int
    requests: int
    recycled: int


class Obstacle(NamedTuple):
    """Why no room can be made and what to do about it, worded for an OutOfDeviceMemory."""

    reason: str
    remedy: str


NOTHING_TO_SPILL = Obstacle("nothing is left to spill", "Use smaller chunks")
TOO_LARGE = Obstacle("it can never fit", "Use smaller chunks")


class Upstream(NamedTuple):
    """The allocator from which a pool gets its blocks."""

    name: str
    allocate: Callable[[int], int]
    free: Callable[[int, int], None]
    foreign_bytes: Callable[[], int] = lambda: 0
    poison: Callable[[int, int, Stream | None], None] | None = None
    #: Frees the idle memory that the upstream allocator itself caches.
    trim: Callable[[], object] = lambda: None


class Payer(Protocol):
    @property
    def account(self) -> Account: ...


#: The holder that is charged for blocks allocated in this context, if the pool has an arbiter.
current_payer: ContextVar[Payer | None] = ContextVar("current_payer", default=None)


class ShortageHandler(Protocol):
    """Decides who gets memory when there is too little. On a worker this is the `Arbiter`."""

    has_waiters: bool

    def serve(self, nbytes: int, attempt: Callable[[], T | None]) -> T:
        """Make room until *attempt* returns other than None, or raise OutOfDeviceMemory."""


class RecyclingPool(ABC):
    """Keeps freed blocks for reuse, within a limit in bytes. Thread-safe."""

    @property
    @abstractmethod
    def limit(self) -> int:
        """The most bytes that the pool holds, in use and cached together."""

    def stats(self) -> PoolStats:
        """The counters. `in_use` includes what other libraries hold of the budget."""
        return self._stats()

    def trim(self) -> int:
        """Give back every cached block, waiting for work on them; return their bytes."""
        return self._trim()

    @abstractmethod
    def _stats(self) -> PoolStats: ...

    @abstractmethod
    def _trim(self) -> int: ...


class BlockPool(RecyclingPool):
    """The implementation of `RecyclingPool`, with the methods that users do not see."""

    def __init__(self, upstream: Upstream, limit: int) -> None:
        self.upstream = upstream
        self.arbiter: ShortageHandler | None = None
        self.returns = Returns()
        #: The account of the blocks that are charged to no holder.
        self.unowned = Account()
        self.unowned_requests = 0
        #: What other libraries held of the budget when it was last counted.
        self.foreign = 0
        self._limit = limit
        self._upstream_lock = threading.Lock()
        self._lock = threading.Lock()
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._in_flight: defaultdict[int, deque[tuple[int, list[Fence]]]] = defaultdict(deque)
        self._in_use = self._cached = 0
        self._peak = self._requests = self._recycled = 0

    @property
    def limit(self) -> int:
        return self._limit

    def _stats(self) -> PoolStats:
        with self._lock:
            self._collect_returns()
            # During an upstream call, our own new block would be counted as foreign.
            if self._upstream_lock.acquire(blocking=False):
                try:
                    self._count_foreign()
                finally:
                    self._upstream_lock.release()
            in_use = self._in_use + self.foreign
            return PoolStats(
                self._limit, in_use, self._cached, self._peak, self._requests, self._recycled
            )

    def _trim(self) -> int:
        with self._lock:
            self._collect_returns()
            blocks = itertools.chain.from_iterable(self._in_flight.values())
            queues = {q for _, fences in blocks for q, ticket in fences if q.passed < ticket}
        for queue in queues:
            queue.synchronize()
        return self.trim_idle()

    def trim_idle(self) -> int:
        """Give back the cached blocks that no work is pending on."""
        with self._upstream_lock:
            released = self._release(None)
            self.upstream.trim()
        return released

    def reset(self, limit: int) -> None:
        """Empty the cache, and restart the counters under a new *limit*."""
        self.trim()
        with self._lock:
            self._limit, self._peak = limit, self._in_use
            self._requests = self._recycled = 0

    def size_of(self, nbytes: int) -> int:
        """The size of the block that a request gets."""
        size = size_class(nbytes)
        return size if size <= self._limit else -(-nbytes // GRANULE) * GRANULE or GRANULE

    def try_allocate(self, nbytes: int, queue: Queue | None = None) -> Block | None:
        """A block of at least *nbytes*, if one can be had with no waiting and no spilling.

        With a *queue*, the block may still have work pending on that queue.
        """
        if this_thread.effort is Effort.FORBIDDEN:
            raise DeviceNeeded
        size = self.size_of(nbytes)
        with self._lock:
            if self.returns:
                self._collect_returns()
            ptr: int | None
            if self._in_flight.get(size):
                ptr = self._take_cached(size, queue)
            else:
                ptr = idle.pop() if (idle := self._idle.get(size)) else None
            if ptr is not None:
                self._cached -= size
                self._in_use += size
                self._recycled += 1
                if self.upstream.poison:
                    self.upstream.poison(ptr, size, queue.stream if queue else None)
                return self._hand_out(ptr, size, queue)
        with self._upstream_lock:
            return self._take_fresh(size, queue)

    def allocate(self, nbytes: int, queue: Queue | None = None) -> Block:
        """Like `try_allocate`, but makes room, and raises if there is none to be made."""
        has_waiters = self.arbiter is not None and self.arbiter.has_waiters
        if not has_waiters and (block := self.try_allocate(nbytes, queue)):
            return block

        def attempt() -> Block | None:
            while (block := self.try_allocate(nbytes, queue)) is None:
                if self.stats().in_use + self.size_of(nbytes) > self._limit or not self.trim():
                    # Our trim may have found nothing because another thread's made the room.
                    return self.try_allocate(nbytes, queue)
            return block

        return self._retry_or_raise(self.size_of(nbytes), attempt)

    def make_room(self, nbytes: int) -> bool:
        """Free memory after another library's allocation failed. True if it should try again."""
        if this_thread.effort is Effort.FORBIDDEN or nbytes > self._limit:
            return False
        # Counted before the trim, so that either the trim or `attempt` sees every freed block.
        before = self.stats().in_use
        # A block may have been freed since the failure. A second failure means fragmentation.
        if before + nbytes <= self._limit and this_thread.retried != (before, nbytes):
            this_thread.retried = before, nbytes
            self.trim()
            return True

        def attempt() -> bool | None:
            in_use = self.stats().in_use
            if in_use >= before or in_use + nbytes > self._limit:
                return None
            self.trim()
            return True

        try:
            return bool(self.trim()) or self._retry_or_raise(nbytes, attempt)
        except OutOfDeviceMemory:
            return False

    def _retry_or_raise(self, nbytes: int, attempt: Callable[[], T | None]) -> T:
        """Have the arbiter make room for *attempt*. Without one, only collect garbage."""
        if nbytes > self._limit:
            raise self.exhausted(nbytes, TOO_LARGE)
        if not self.arbiter and (
            (found := attempt()) is not None or (found := after_collecting(attempt)) is not None
        ):
            return found
        # An arbiter may have been set meanwhile, by a plugin that has also lowered the limit.
        if arbiter := self.arbiter:
            return arbiter.serve(nbytes, attempt)
        raise self.exhausted(nbytes, NOTHING_TO_SPILL)

    def exhausted(self, nbytes: int, obstacle: Obstacle) -> OutOfDeviceMemory:
        stats = self.stats()
        return OutOfDeviceMemory(
            f"{format_bytes(nbytes)} asked of {self.upstream.name}, pool_limit is "
            f"{format_bytes(stats.limit)}: {format_bytes(stats.in_use)} is held and "
            f"{obstacle.reason}. {obstacle.remedy}, or raise pool_limit."
        )

    # The next two methods need the upstream lock.

    def _take_fresh(self, size: int, queue: Queue | None) -> Block | None:
        with self._lock:
            self._collect_returns()
            self._count_foreign()
            needed = self._in_use + self.foreign + size
            if needed > self._limit:
                return None
            retained = int(max(self._peak, needed) * RETAIN_FACTOR) + RETAIN_SLACK
            excess = needed + self._cached - min(self._limit, retained)
        if excess > 0:
            self._release(excess)
        # Threads without the upstream lock can only move bytes between in use and cached.
        with self._lock:
            if self._in_use + self._cached + self.foreign + size > self._limit:
                return None
        while True:
            try:
                ptr = self.upstream.allocate(size)
            except MemoryError:
                # Cached blocks can fragment the upstream allocator's free space.
                if not self._release(None):
                    return None
            else:
                with self._lock:
                    self._in_use += size
                    return self._hand_out(ptr, size, queue)

    def _release(self, nbytes: int | None) -> int:
        """Free idle blocks upstream until they add up to *nbytes*, or all of them if None."""
        blocks, released = [], 0
        with self._lock:
            self._collect_returns()
            self._retire_finished()
            for size, idle in list(self._idle.items()):
                while idle and (nbytes is None or released < nbytes):
                    blocks.append((idle.pop(), size))
                    released += size
                if not idle:
                    del self._idle[size]
            self._cached -= released
        for ptr, size in blocks:
            self.upstream.free(ptr, size)
        return released

    # The methods below need the counters' lock.

    def _hand_out(self, ptr: int, size: int, queue: Queue | None) -> Block:
        payer = self.arbiter and current_payer.get()
        if payer:
            account = payer.account
        else:
            account = self.unowned
            self.unowned_requests += 1
        account.held += size
        if account.held > account.peak:
            account.peak = account.held
        self._requests += 1
        if self._in_use + self.foreign > self._peak:
            self._peak = self._in_use + self.foreign
        return Block(ptr, size, self.returns, account, queue)

    def _count_foreign(self) -> None:
        self.foreign = self.upstream.foreign_bytes()
        self._peak = max(self._peak, self._in_use + self.foreign)

    def _collect_returns(self) -> None:
        while self.returns:
            ptr, size, fences, account = self.returns.popleft()
            account.held -= size
            self._in_use -= size
            self._cached += size
            if fences:
                self._in_flight[size].append((ptr, fences))
            else:
                self._idle[size].append(ptr)
                if self.upstream.poison:
                    self.upstream.poison(ptr, size, None)

    def _take_cached(self, size: int, queue: Queue | None) -> int | None:
        """The address of a reusable block, or None. Some blocks of *size* must be in flight."""
        blocks = self._in_flight[size]
        for back in range(1, min(len(blocks), LOOKBACK) + 1):
            ptr, fences = blocks[-back]
            for user, ticket in fences:
                if user is not queue and user.passed < ticket:
                    break
            else:
                del blocks[-back]
                return ptr
        if idle := self._idle.get(size):
            return idle.pop()
        if _all_passed(blocks[0][1]):
            return blocks.popleft()[0]
        return None

    def _retire_finished(self) -> None:
        """Count as idle the blocks whose work has finished."""
        for size, blocks in list(self._in_flight.items()):
            for _ in range(len(blocks)):
                if _all_passed(blocks[0][1]):
                    self._idle[size].append(blocks.popleft()[0])
                else:
                    blocks.rotate(-1)
            if not blocks:
                del self._in_flight[size]

    def __repr__(self) -> str:
        stats = self.stats()
        in_use, cached, limit = map(format_bytes, (stats.in_use, stats.cached, stats.limit))
        return f"<RecyclingPool {self.upstream.name}: {in_use} in use, {cached} cached, of {limit}>"


def after_collecting(attempt: Callable[[], T | None]) -> T | None:
    """Run the garbage collector, to free blocks that only cycles hold, and then call *attempt*."""
    gc.collect()
    return attempt()


def _all_passed(fences: list[Fence]) -> bool:
    return all(queue.has_passed(ticket) for queue, ticket in fences)
