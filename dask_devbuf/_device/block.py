"""Blocks of pooled memory, and the objects that keep them alive."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from dask_devbuf._device.queue import Queue
from dask_devbuf._device.thread import this_thread

if TYPE_CHECKING:
    from dask_devbuf._device.ordering import AccessLog

#: A queue, and the ticket that the queue must pass before a block is idle.
Fence = tuple[Queue, int]


class Account:
    """The bytes of the live blocks that one holder has allocated. Only the pool changes it."""

    __slots__ = ("held", "peak")

    def __init__(self) -> None:
        self.held = self.peak = 0


class Returns(deque[tuple[int, int, list[Fence], Account]]):
    """The freed blocks that a pool has yet to count, as (address, size, fences, account)."""

    #: Called after each append. That happens in a finalizer, so the callback must take no lock.
    notify: Callable[[], None] | None = None


class Block:
    """One allocation. The memory returns to the pool *home* when this object is finalized."""

    __slots__ = ("account", "home", "log", "ptr", "queues", "size")

    def __init__(
        self,
        ptr: int,
        size: int,
        home: Returns | None,
        account: Account,
        queue: Queue | None = None,
    ) -> None:
        self.ptr = ptr
        self.size = size
        self.home = home
        self.account = account
        #: Every queue that may have work on the block.
        self.queues: set[Queue] = {queue} if queue else set()
        #: Only a buffer's block has a log. Without one, any of `queues` may be reading or writing.
        self.log: AccessLog | None = None

    def __del__(self) -> None:
        # The collector can run this while the pool's lock is held, so only enqueue.
        if (home := self.home) is not None:
            if queue := this_thread.queue:
                self.queues.add(queue)
            fences = [(q, q.ticket) for q in self.queues] if self.queues else []
            home.append((self.ptr, self.size, fences, self.account))
            if notify := home.notify:
                notify()

    def settle(self, idle: Queue | None = None) -> None:
        """Wait for all work on the block, skipping *idle*, a queue that has just been drained."""
        for queue in tuple(self.queues):
            if queue is not idle:
                queue.synchronize()

    def forget_queues(self) -> None:
        """Forget past users, after `settle`. Later users must hold the block until they finish."""
        if self.log:
            self.log.viewers.clear()
        else:
            self.queues.clear()


_NOBODY = Account()


class ForeignBlock(Block):
    """Memory that no pool of ours owns, or a part of another block."""

    __slots__ = ("owner",)

    def __init__(self, ptr: int, size: int, owner: object) -> None:
        super().__init__(ptr, size, None, _NOBODY)
        self.owner = owner


class ViewToken:
    """Referenced by every view of a buffer, so that the buffer can tell whether any is alive."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: Block) -> None:
        self.block = block


def block_of(owner: object) -> Block | None:
    """The block behind *owner*, the object that keeps an array's memory alive, or None."""
    if isinstance(owner, ViewToken):
        return owner.block
    return owner if isinstance(owner, Block) else None


def whole_block(block: Block) -> Block:
    """The block that *block* is a part of, or else *block* itself."""
    while isinstance(block, ForeignBlock) and (lender := block_of(block.owner)):
        block = lender
    return block


def adopt_block(ptr: int, nbytes: int, owner: object) -> Block:
    """A block for memory that has just been received, and that belongs to no other buffer."""
    if isinstance(owner, Block) and owner.ptr == ptr and owner.log is None:
        return owner
    block = ForeignBlock(ptr, nbytes, owner)
    if lender := block_of(owner):
        # The enclosing block is fenced by this set, so it must see the part's queues too.
        block.queues = lender.queues
    return block
