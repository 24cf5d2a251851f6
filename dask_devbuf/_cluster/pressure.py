"""Decides who gets device memory when there is too little.

A task that is short of memory has results spilled, then waits for other tasks and for
transfers. If all running tasks wait for each other, the youngest gives up and runs
again alone. Nothing waits more than `PATIENCE` seconds unless some task finishes.
"""

from __future__ import annotations

import asyncio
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

PATIENCE = 10.0
#: Long enough for a result that has just been made to be stored, and so be spillable.
GRACE = 0.05
POLL = 0.003
#: A task is taken to need this many times its inputs, when it would share the device.
WORKING_SET_FACTOR = 2


@dataclass(eq=False)
class Claim:
    """A task's use of the device, from before its inputs are fetched until it ends."""

    task: TaskState
    #: The device bytes of its inputs.
    inputs: dict[Key, int] = field(default_factory=dict)
    #: False if it may have changed an input, so that a second run would differ.
    repeatable: bool = True
    alone: bool = False
    waiting: bool = False
    must_repeat: bool = False

    @property
    def seceded(self) -> bool:
        return "long-running" in (self.task.state, self.task.previous)


current_claim: ContextVar[Claim | None] = ContextVar("current_claim", default=None)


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

    async def admit(self, claim: Claim) -> None:
        """Wait until the task is likely to fit beside those that run."""
        if self._line or not self._fits(claim):
            self._line.append(claim)
            try:
                finished, deadline = self._finished, time.monotonic() + PATIENCE
                while self._line[0] is not claim or not self._fits(claim):
                    if finished != self._finished:
                        finished, deadline = self._finished, time.monotonic() + PATIENCE
                    if time.monotonic() > deadline:
                        break
                    await asyncio.sleep(POLL)
            finally:
                self._line.remove(claim)
        with self._lock:
            self.claims += (claim,)

    def release(self, claim: Claim) -> None:
        with self._lock:
            self.claims = tuple(other for other in self.claims if other is not claim)
            self._finished += 1

    def _fits(self, claim: Claim) -> bool:
        others = [other for other in self.claims if not other.seceded]
        if not others:
            return True
        if claim.alone or any(other.alone for other in others):
            return False
        inputs = {key: size for each in (claim, *others) for key, size in each.inputs.items()}
        return not claim.inputs or sum(inputs.values()) * WORKING_SET_FACTOR <= self._pool.limit

    @contextmanager
    def transferring(self) -> Iterator[None]:
        """Note that a transfer holds device memory, which it will soon let go of."""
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

    def _spill(self, nbytes: int) -> bool:
        return any(spill(nbytes) for spill in tuple(self.spillers))

    def _wait(self, nbytes: int, held: int, claim: Claim | None) -> bool:
        finished, start = self._finished, time.monotonic()
        stuck_since = start
        while (now := time.monotonic()) < start + PATIENCE:
            time.sleep(POLL)
            freed = self._pool.stats().in_use < held
            if freed or finished != self._finished or self._spill(nbytes):
                return True
            others = [c for c in self.claims if c is not claim and not c.seceded]
            if self._transfers or not all(other.waiting for other in others):
                stuck_since = now
            elif now > stuck_since + GRACE and (not others or claim is self._loser()):
                if self._pool._collect_garbage():
                    return True
                if claim:
                    claim.must_repeat = bool(others) and claim.repeatable and not claim.alone
                return False
        return False

    def _loser(self) -> Claim | None:
        """The waiting task that can give up at least cost."""
        waiting = [claim for claim in reversed(self.claims) if claim.waiting]
        return max(waiting, key=lambda claim: claim.repeatable and not claim.alone, default=None)
