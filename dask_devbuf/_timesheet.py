"""Measures what a worker spends its time on.

Each moment is divided evenly among the tasks that the worker has begun or, while there are none,
among its fetches. So a second counts once, however many threads there are, and a transfer costs
nothing while it is hidden behind a task.
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple

#: Names come from users' functions, so each cause keeps only so many. Others count as unnamed.
MOST_NAMES = 64


class Cause(StrEnum):
    WAITING = "waiting"
    SPILLING = "spilling"
    STAGED = "staged"
    HOST_STEPS = "host_steps"
    UNFUSED = "unfused"
    SMALL_CHUNKS = "small_chunks"


#: Spilling that Dask does, between the host and its disk.
BY_DASK = "dask"
#: Why a fetch was staged: the receiver's own route, its full pool, or something of the sender's.
OWN_ROUTE, NO_ROOM, AS_SENT = "route", "full", "sender"
#: Small chunks that are not arrays.
PARTITIONS = "partitions"


class Cost(NamedTuple):
    cause: Cause
    #: The step, the reason, or one of the kinds above.
    name: str = ""


#: How many clocks are at each cost. None stands for ordinary work.
Clocks = Counter[Cost | None]


class Timesheet:
    """One for each worker. Thread-safe."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.lock = threading.RLock()
        self._now = now
        self._settled_at = now()
        self._tasks: Clocks = Counter()
        self._fetches: Clocks = Counter()
        self._busy = 0.0
        self._costs: dict[Cause, dict[str, float]] = {cause: {} for cause in Cause}
        #: The seconds that would have fallen to a task which had been there from the start.
        self.share = 0.0

    def task(self) -> Clock:
        return Clock(self, self._tasks)

    def fetch(self) -> Clock:
        return Clock(self, self._fetches)

    def read(self) -> tuple[float, dict[Cost, float]]:
        """The busy seconds so far, and each cost's part of them. What is under way counts too."""
        with self.lock:
            self.settle()
            return self._busy, {
                Cost(cause, name): seconds
                for cause, named in self._costs.items()
                for name, seconds in named.items()
            }

    def settle(self) -> None:
        """Share out the time since the last call. Needs the lock."""
        now = self._now()
        seconds, self._settled_at = now - self._settled_at, now
        if clocks := self._tasks or self._fetches:
            each = seconds / clocks.total()
            self._busy += seconds
            self.share += each
            for cost, count in list(clocks.items()):
                if cost:
                    self.charge(cost, each * count)

    def charge(self, cost: Cost, seconds: float) -> None:
        """Needs the lock."""
        named = self._costs[cost.cause]
        name = cost.name if cost.name in named or len(named) < MOST_NAMES else ""
        named[name] = named.get(name, 0.0) + seconds


class Clock:
    """The time of one task or fetch, from now until `stop`. Thread-safe."""

    def __init__(self, sheet: Timesheet, clocks: Clocks) -> None:
        self._sheet = sheet
        self._clocks = clocks
        self._step: Cost | None = None
        #: The latest of these comes before the others, and before the step's cost.
        self._interruptions: list[Cost] = []
        self._is_aside = self._has_stopped = False
        #: Whether it is among the *clocks* now, and at what cost.
        self._is_counted = False
        self._cost: Cost | None = None
        self._share = self._ordinary_seconds = 0.0
        self._switch()

    def begin_step(self, cost: Cost | None) -> None:
        if cost != self._step:
            self._step = cost
            self._switch()

    def interrupt(self, cost: Cost) -> None:
        with self._sheet.lock:
            self._interruptions.append(cost)
            self._switch()

    def resume(self, cost: Cost) -> None:
        with self._sheet.lock:
            self._interruptions.remove(cost)
            self._switch()

    def set_aside(self) -> None:
        """Count only its interruptions. A task that has seceded is as a rule waiting for others."""
        self._is_aside = True
        self._switch()

    def stop(self, cost: Cost | None = None) -> None:
        """The time that has gone to no other cost is charged to *cost*."""
        with self._sheet.lock:
            # A coroutine that a task has started may keep its context, and go on using its clock.
            self._has_stopped = True
            self._switch()
            if cost:
                self._sheet.charge(cost, self._ordinary_seconds)

    def _switch(self) -> None:
        sheet, clocks, interruptions = self._sheet, self._clocks, self._interruptions
        with sheet.lock:
            sheet.settle()
            if self._is_counted:
                if self._cost is None:
                    self._ordinary_seconds += sheet.share - self._share
                clocks[self._cost] -= 1
                if not clocks[self._cost]:
                    clocks.pop(self._cost)
            self._share = sheet.share
            self._cost = interruptions[-1] if interruptions else self._step
            self._is_counted = not self._has_stopped and (bool(interruptions) or not self._is_aside)
            if self._is_counted:
                clocks[self._cost] += 1


current_clock: ContextVar[Clock | None] = ContextVar("current_clock", default=None)


def begin_step(cost: Cost | None = None) -> None:
    """Charge the current task or fetch to *cost*, or to none, until its next step begins."""
    if clock := current_clock.get():
        clock.begin_step(cost)


class Spending:
    """Charges the current task to a cause for the length of a ``with`` block.

    It is not made with contextlib, which fails on an exception that refuses to have attributes set.
    """

    def __init__(self, cause: Cause, name: str = "") -> None:
        self._cost = Cost(cause, name)
        self._clock = current_clock.get()

    def __enter__(self) -> None:
        if self._clock:
            self._clock.interrupt(self._cost)

    def __exit__(self, *error: object) -> None:
        if self._clock:
            self._clock.resume(self._cost)
