"""Decides who gets device memory when there is too little.

A task that is short of memory has results spilled, then waits for the tasks and transfers
that hold the rest. If those tasks all wait for each other, the youngest gives up and runs
again alone. Every wait is bounded.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from dask.typing import Key
from distributed.worker_state_machine import TaskState

from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.queue import this_thread
from dask_devbuf._worker.memory.footprint import Entry

#: Seconds that a task waits for memory whose holders neither allocate, free nor finish.
PATIENCE = 10.0
#: Seconds that a task is kept from starting while nothing moves. Below `PATIENCE`, because
#: it may be the one that a holder is waiting for.
HOLD_BACK = 5.0
#: Seconds after which either wait ends, however busy the others are.
LONGEST_WAIT = 120.0
POLL = 0.004
#: Polls before a task gives up to run again, and before it fails for good. They let a
#: fresh result be stored and so be spillable, and the scheduler release what is finished.
POLLS_TO_REPEAT = 5
POLLS_TO_FAIL = 75
#: A task is taken to need this many times its inputs, when it would share the device.
WORKING_SET_FACTOR = 2

#: Sizes, by address and request: a block that is freed and taken again is another.
Blocks = dict[tuple[int, int], int]

_serials = itertools.count(1)


@dataclass(eq=False, slots=True)
class Claim:
    """A task's use of the device, from before its inputs are uploaded until it ends."""

    task: TaskState
    #: Describes its inputs that hold device data. Safe from any thread, and may be slow.
    survey: Callable[[], list[Entry]]
    #: The device bytes of each input, where they are known without a survey.
    inputs: dict[Key, int] = field(default_factory=dict)
    #: What the pool knows the task's own blocks by.
    serial: int = field(default_factory=_serials.__next__)
    #: Whether the task's own code has been called.
    started: bool = False
    alone: bool = False
    waiting: bool = False
    must_repeat: bool = False
    #: There were bytes enough for it, but not in one piece.
    fragmented: bool = False

    @property
    def seceded(self) -> bool:
        return "long-running" in (self.task.state, self.task.previous)

    @property
    def repeatable(self) -> bool:
        """False if it may have changed an input, or has had its second run."""
        return not self.alone and not (self.started and any(e.mutable for e in self.survey()))


current_claim: ContextVar[Claim | None] = ContextVar("current_claim", default=None)


class _Deadline:
    """Runs out after *idle* seconds in which a sign of progress stays the same."""

    def __init__(self, idle: float) -> None:
        self._idle = idle
        self._start = self._changed = time.monotonic()
        self._sign: object = None

    def passed(self, sign: object) -> bool:
        now = time.monotonic()
        if sign != self._sign:
            self._sign, self._changed = sign, now
        return now > min(self._changed + self._idle, self._start + LONGEST_WAIT)


class Pressure:
    """One for each pool. `admit` and `release` run on a loop, `relieve` on any thread."""

    #: Each spills for a request of so many bytes, and says whether it moved anything.
    spillers: list[Callable[[int], bool]]
    #: Oldest first. Replaced, never changed, so that any thread may read it.
    claims: tuple[Claim, ...]

    def __init__(self, pool: RecyclingPool) -> None:
        self.spillers = []
        self.claims = ()
        self._pool = pool
        self._line: deque[Claim] = deque()
        self._transfers: set[object] = set()
        self._finished = 0
        self._lock = threading.Lock()

    @property
    def short(self) -> bool:
        """Whether a task is waiting for memory, and so should get what comes free."""
        return any(claim.waiting for claim in self.claims)

    async def admit(self, claim: Claim) -> None:
        """Wait until the task is likely to fit beside those that run."""
        if self._line or (self.claims and not self._fits(claim)):
            self._line.append(claim)
            deadline = _Deadline(PATIENCE if claim.alone else HOLD_BACK)
            try:
                while self._line[0] is not claim or not self._fits(claim):
                    progress = self._finished, self._pool.stats().requests
                    if claim.task.state == "cancelled" or deadline.passed(progress):
                        break
                    await asyncio.sleep(POLL)
            finally:
                self._line.remove(claim)
        with self._lock:
            self.claims += (claim,)

    def release(self, claim: Claim) -> None:
        with self._lock:
            self.claims = tuple([other for other in self.claims if other is not claim])
            self._finished += 1

    def _fits(self, claim: Claim) -> bool:
        others = [other for other in self.claims if other.waiting or not other.seceded]
        if not others:
            return True
        if claim.alone or any(other.alone or other.waiting for other in others):
            return False
        if not claim.inputs:
            return True
        inputs = {key: size for each in (claim, *others) for key, size in each.inputs.items()}
        return sum(inputs.values()) * WORKING_SET_FACTOR <= self._pool.limit

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Note that a transfer may hold device memory, which it will soon let go of."""
        token = object()
        self._transfers.add(token)
        try:
            yield
        finally:
            self._transfers.discard(token)

    def relieve(self, nbytes: int, held: int) -> bool:
        """Free memory for a request that failed with *held* bytes in use, or wait for that.

        False if it is hopeless.
        """
        if self._spill(nbytes):
            return True
        if this_thread.scheduler is None:
            # A loop or a deserializer, which must never wait for memory.
            return self._pool.stats().in_use < held
        claim = current_claim.get()
        if claim:
            claim.waiting = True
        try:
            return self._wait(nbytes, held, claim)
        finally:
            if claim:
                claim.waiting = False

    def clear_device(self) -> None:
        """Spill all that can be, so that the free space joins up."""
        for spill in tuple(self.spillers):
            spill(self._pool.limit + 1)
        self._pool._trim_idle()

    def _spill(self, nbytes: int) -> bool:
        return any(spill(nbytes) for spill in tuple(self.spillers))

    def _wait(self, nbytes: int, held: int, claim: Claim | None) -> bool:
        pool, limit = self._pool, self._pool.limit
        deadline, first, transfers = _Deadline(PATIENCE), self.claims, set(self._transfers)
        stuck = deadlocked = 0
        while stuck < POLLS_TO_FAIL:
            time.sleep(POLL)
            in_use = pool.stats().in_use
            freed = in_use < held and in_use + nbytes <= limit
            if freed or pool.limit != limit or self._spill(nbytes):
                return True

            holdings = self._holdings()
            mine = holdings.get(claim, {}) if claim else {}
            # Which task holds what another library has allocated is not known.
            unknown = pool._foreign > 0
            rivals = [
                other
                for other, blocks in holdings.items()
                if other is not claim and (unknown or blocks.keys() - mine.keys())
            ]
            if deadline.passed([holdings[other] for other in rivals if other in first]):
                break
            if sum(mine.values()) + nbytes > limit or not (rivals or self._transfers):
                stuck += 1
            elif (
                claim
                and rivals
                and all(other.waiting for other in rivals)
                # Later transfers read only what these tasks hold in any case.
                and transfers.isdisjoint(self._transfers.copy())
                and claim is _loser(holdings, [claim, *rivals])
            ):
                stuck, deadlocked = stuck + 1, deadlocked + 1
                if deadlocked >= POLLS_TO_REPEAT and claim.repeatable:
                    claim.must_repeat = True
                    return False
            else:
                stuck = deadlocked = 0
        if pool._collect_garbage():
            return True
        if claim and claim.repeatable and pool.stats().in_use + nbytes <= limit:
            claim.must_repeat = claim.fragmented = True
        return False

    def _holdings(self) -> dict[Claim, Blocks]:
        """Each running task's blocks, those of its inputs among them."""
        claims = self.claims
        inputs = [[entry.blocks for entry in claim.survey()] for claim in claims]
        blocks = self._pool._blocks_in_use()
        holdings = {}
        for claim, sets in zip(claims, inputs, strict=True):
            read = frozenset[int]().union(*sets)
            holdings[claim] = {
                (ptr, request): size
                for ptr, (holder, size, request) in blocks.items()
                if holder == claim.serial or ptr in read
            }
        return holdings


def _loser(holdings: dict[Claim, Blocks], waiting: list[Claim]) -> Claim:
    """The task whose giving up would free something, at the least cost."""

    def merit(claim: Claim) -> tuple[bool, bool, bool, int]:
        others = (holdings.get(other, {}) for other in waiting if other is not claim)
        frees = bool(set(holdings.get(claim, {})).difference(*others))
        return frees, claim.repeatable, not claim.seceded, claim.serial

    return max(waiting, key=merit)
