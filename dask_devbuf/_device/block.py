"""A block of memory, and what keeps it alive."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from dask_devbuf._device.queue import Queue
from dask_devbuf._device.thread import this_thread

if TYPE_CHECKING:
    from dask_devbuf._device.ordering import AccessLog

#: A queue, and the ticket that it must pass before a block is idle.
Fence = tuple[Queue, int]


class Account:
    """The bytes of the live blocks that were allocated for someone. The pool keeps it."""

    __slots__ = ("held", "peak")

    def __init__(self) -> None:
        self.held = self.peak = 0


class Returns(deque[tuple[int, int, list[Fence], Account]]):
    """A pool's dead blocks: the address, the size, the fences before reuse and the account."""

    #: Called from a finalizer after each, so it must take no lock.
    notify: Callable[[], None] | None = None


class Block:
    """It goes back to its pool when this object dies."""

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
        #: Only a buffer's block has one. Without it, all of `queues` count as viewers.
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
        """Wait for all work on the block. *idle* is a queue that has just been drained."""
        for queue in tuple(self.queues):
            if queue is not idle:
                queue.synchronize()

    def forget_queues(self) -> None:
        """Note, after `settle`, that whoever uses the block next will hold it until done."""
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
    """What a buffer's views hold, so that the buffer can tell whether any is alive."""

    __slots__ = ("__weakref__", "block")

    def __init__(self, block: Block) -> None:
        self.block = block


def block_of(owner: object) -> Block | None:
    """The block behind the *owner* of an array's memory, if it has one."""
    if isinstance(owner, ViewToken):
        return owner.block
    return owner if isinstance(owner, Block) else None


def whole_block(block: Block) -> Block:
    """The block that *block* is a part of, or else itself."""
    while isinstance(block, ForeignBlock) and (lender := block_of(block.owner)):
        block = lender
    return block


def adopt_block(ptr: int, nbytes: int, owner: object) -> Block:
    """A block for memory that has just arrived, and that no other buffer has."""
    if isinstance(owner, Block) and owner.ptr == ptr and owner.log is None:
        return owner
    block = ForeignBlock(ptr, nbytes, owner)
    if lender := block_of(owner):
        # The lender fences its memory by this set, so it must see our queues.
        block.queues = lender.queues
    return block
