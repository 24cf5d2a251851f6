"""Orders work on buffers by the reads and writes that `submit` calls declare.

One lock guards every log. It is never held across user code or a call to the device.

While the function of a `submit` call runs, its thread has a *turn* on each declared block. Readers
share a block, and a writer has it alone. To avoid deadlock, a thread does not wait for a thread
that is waiting for it. That other thread is blocked, so the two cannot race.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from dask_devbuf._device.block import Block
from dask_devbuf._device.queue import Mark, Queue
from dask_devbuf._device.thread import this_thread


class _Turn(NamedTuple):
    thread: int
    queue: Queue
    writes: bool


class AccessLog:
    """The reads and writes that have been declared on one buffer's block."""

    __slots__ = ("reads", "turns", "version", "viewers", "write")

    def __init__(self, viewers: set[Queue]) -> None:
        self.write: Mark | None = None
        self.reads: dict[Queue, Mark] = {}
        self.turns: tuple[_Turn, ...] = ()
        #: Queues that were given a view, and so may read or write at any time.
        self.viewers = viewers
        #: Goes up whenever the contents may have changed.
        self.version = 0


#: The logs on which a thread wants a turn, each with whether the thread will write.
Wanted = Mapping[AccessLog, bool]

_lock = threading.Condition()
_waiting: dict[int, Wanted] = {}


def log_of(block: Block) -> AccessLog:
    """The block's log, which is created on first use."""
    if block.log is None:
        with _lock:
            block.log = block.log or AccessLog(set(block.queues))
    return block.log


def order(block: Block, queue: Queue, *, write: bool) -> None:
    """Order later work on *queue* after the work that it could race with."""
    marks: list[Mark] = []
    if (log := block.log) is None:
        queues = list(block.queues)
    else:
        with _lock:
            queues = [*log.viewers, *(turn.queue for turn in log.turns if write or turn.writes)]
            marks += [log.write] if log.write else []
            marks += log.reads.values() if write else []
    for other in queues:
        queue.follow(other)
    for mark in marks:
        queue.wait_for(mark)


def wait_for_writers(block: Block) -> None:
    """Wait for other threads' `submit` calls that write to *block*, if this thread may wait."""
    if block.log and block.log.turns and this_thread.waits_for_buffers:
        with _lock:
            _wait_for_turn({block.log: False})


@contextmanager
def take_turn(blocks: Mapping[Block, bool], queue: Queue) -> Iterator[list[Mark]]:
    """Take a turn on *blocks* (True if written). On exit the yielded list gets the end event."""
    wanted = {block.log: writes for block, writes in blocks.items() if block.log}
    turns = {log: _Turn(threading.get_ident(), queue, writes) for log, writes in wanted.items()}
    ended: list[Mark] = []
    with _lock:
        _wait_for_turn(wanted)
        for log, turn in turns.items():
            log.turns += (turn,)
    previous, this_thread.declared = this_thread.declared, tuple(blocks)
    try:
        for block, writes in blocks.items():
            order(block, queue, write=writes)
            block.queues.add(queue)
        try:
            yield ended
        finally:
            # Work that was queued before an exception still runs.
            ended.append(queue.record())
    finally:
        this_thread.declared = previous
        with _lock:
            for log, turn in turns.items():
                _end_turn(log, turn, ended)
            _lock.notify_all()


def _end_turn(log: AccessLog, turn: _Turn, ended: list[Mark]) -> None:
    log.turns = tuple(other for other in log.turns if other is not turn)
    for mark in ended:
        if turn.writes:
            log.write, log.reads = mark, {}
            log.version += 1
        elif (last := log.reads.get(turn.queue)) is None or last.ticket < mark.ticket:
            log.reads[turn.queue] = mark


def _wait_for_turn(wanted: Wanted) -> None:
    me = threading.get_ident()
    while any(not _waits_for(rival, me) for rival in _rivals(me, wanted)):
        _waiting[me] = wanted
        try:
            _lock.wait()
        finally:
            del _waiting[me]


def _rivals(thread: int, wanted: Wanted) -> set[int]:
    turns = (turn for log, writes in wanted.items() for turn in log.turns if writes or turn.writes)
    return {turn.thread for turn in turns} - {thread}


def _waits_for(thread: int, other: int) -> bool:
    found, pending = set[int](), [thread]
    while pending:
        each = pending.pop()
        rivals = _rivals(each, _waiting.get(each, {})) - found
        found |= rivals
        pending += rivals
    return other in found
