"""Who holds a block, and which queued work touches it."""

from __future__ import annotations

import threading
from collections import deque

from dask_devbuf._device.queue import DeviceQueue, Event, this_thread

#: A queue, and the ticket that it must pass before a block is idle.
Fence = tuple[DeviceQueue, int]
#: An address, a size and the fences in front of its reuse.
Returned = tuple[int, int, list[Fence]]

_tracking = threading.Lock()


class AccessLog:
    """The work that was declared on a buffer, by which later work is ordered."""

    def __init__(self, viewers: set[DeviceQueue]) -> None:
        #: Held while work on the buffer is being queued.
        self.lock = threading.RLock()
        self.write: Event | None = None
        self.reads: dict[DeviceQueue, Event] = {}
        #: Queues that were given a view, and so may read or write at any time.
        self.viewers = viewers
        self.version = 0

    def events(self, *, write: bool) -> list[Event]:
        """What a read, or a *write*, must wait for."""
        earlier = [self.write] if self.write else []
        return [*earlier, *self.reads.values()] if write else earlier


class Block:
    """The right to use a block. The block goes back to its pool when this dies."""

    __slots__ = ("history", "home", "ptr", "queues", "size")

    def __init__(
        self, ptr: int, size: int, home: deque[Returned] | None, queue: DeviceQueue | None = None
    ) -> None:
        self.ptr = ptr
        self.size = size
        self.home = home
        #: Every queue that may have work on the block.
        self.queues: set[DeviceQueue] = {queue} if queue else set()
        #: Only a buffer's block has one. Without it, all of `queues` count as viewers.
        self.history: AccessLog | None = None

    def __del__(self) -> None:
        # The collector can run this while the pool's lock is held, so only enqueue.
        if self.home is not None:
            if queue := this_thread.queue:
                self.queues.add(queue)
            fences = [(q, q._ticket) for q in self.queues] if self.queues else []
            self.home.append((self.ptr, self.size, fences))

    def track(self) -> AccessLog:
        """The block's history, begun now if it has none."""
        if self.history is None:
            with _tracking:
                self.history = self.history or AccessLog(set(self.queues))
        return self.history

    def order(self, queue: DeviceQueue, *, write: bool) -> None:
        """Order later work on *queue* after the work that it could race with."""
        history = self.history
        for viewer in tuple(history.viewers if history else self.queues):
            queue._follow(viewer)
        if history:
            with history.lock:
                for event in history.events(write=write):
                    queue._wait_for(event)

    def settle(self, idle: DeviceQueue | None = None) -> None:
        """Wait for all work on the block. *idle* is a queue that has just been drained."""
        for queue in tuple(self.queues):
            if queue is not idle:
                queue.synchronize()

    def forget_queues(self) -> None:
        """Note, after `settle`, that whoever uses the block next will hold it until done."""
        if self.history:
            self.history.viewers.clear()
        else:
            self.queues.clear()


class ForeignBlock(Block):
    """Stands in for a lease on memory that no pool of ours owns."""

    __slots__ = ("owner",)

    def __init__(self, ptr: int, size: int, owner: object) -> None:
        super().__init__(ptr, size, None)
        self.owner = owner


class ViewToken:
    """What a buffer's views hold, so that the buffer can tell whether any is alive."""

    __slots__ = ("__weakref__", "lease")

    def __init__(self, lease: Block) -> None:
        self.lease = lease


def block_of(owner: object) -> Block | None:
    """The lease behind the *owner* of an array's memory, if it has one."""
    if isinstance(owner, ViewToken):
        return owner.lease
    return owner if isinstance(owner, Block) else None
