"""Measures what a worker spends its time on.

Each moment is divided evenly among the tasks that the worker has begun or, while there are none,
among its fetches. So a second counts once, however many threads there are, and a transfer costs
nothing while it overlaps a task. Here one of two tasks waits for memory for 8 s:

>>> now = 0.0
>>> sheet = Timesheet(lambda: now)
>>> working, waiting = sheet.task(), sheet.task()
>>> waiting.interrupt(Cost(Cause.WAITING))
>>> now = 8.0
>>> sheet.read()
(8.0, {Cost(cause=<Cause.WAITING: 'waiting'>, name=''): 4.0})
"""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple

#: Names come from users' functions, so a cause keeps this many. Later ones count as unnamed.
MOST_NAMES = 64


class Cause(StrEnum):
    WAITING = "waiting"
    SPILLING = "spilling"
    STAGED = "staged"
    HOST_STEPS = "host_steps"
    UNFUSED = "unfused"
    SMALL_CHUNKS = "small_chunks"


#: The name of the cost of Dask's own spilling, between host memory and disk.
BY_DASK = "dask"
#: Why a fetch was staged: the receiver's own route, the receiver's full pool, or the sender.
OWN_ROUTE, NO_ROOM, AS_SENT = "route", "full", "sender"
#: The name of the cost of small chunks that are not arrays, such as a bag's or a dataframe's.
PARTITIONS = "partitions"


class Cost(NamedTuple):
    cause: Cause
    #: The step, the reason, or one of the kinds above.
    name: str = ""


#: How many running clocks are charged to each cost. None stands for ordinary work.
Clocks = Counter[Cost | None]


class Timesheet:
    """Adds up one worker's busy time, and the part of it that each cost takes. Thread-safe."""

    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self.lock = threading.RLock()
        self._now = now
        self._settled_at = now()
        self._tasks: Clocks = Counter()
        self._fetches: Clocks = Counter()
        self._busy = 0.0
        self._costs: dict[Cause, dict[str, float]] = {cause: {} for cause in Cause}
        #: The seconds that a clock would have been charged if it had run from the start.
        self.share = 0.0

    def task(self) -> Clock:
        return Clock(self, self._tasks)

    def fetch(self) -> Clock:
        return Clock(self, self._fetches)

    def read(self) -> tuple[float, dict[Cost, float]]:
        """Return the busy seconds so far, and each cost's part. Running clocks count too."""
        with self.lock:
            self.settle()
            return self._busy, {
                Cost(cause, name): seconds
                for cause, named in self._costs.items()
                for name, seconds in named.items()
            }

    def settle(self) -> None:
        """Divide the time since the last call among the running clocks. Needs the lock."""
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
        """Add *seconds* to *cost*. Needs the lock."""
        named = self._costs[cost.cause]
        name = cost.name if cost.name in named or len(named) < MOST_NAMES else ""
        named[name] = named.get(name, 0.0) + seconds


class Clock:
    """Measures one task or fetch, from its creation until `stop`. Thread-safe."""

    def __init__(self, sheet: Timesheet, clocks: Clocks) -> None:
        self._sheet = sheet
        self._clocks = clocks
        self._step: Cost | None = None
        #: Time is charged to the latest interruption or, if there is none, to the step's cost.
        self._interruptions: list[Cost] = []
        self._is_aside = self._has_stopped = False
        #: Whether this clock is counted in *clocks* now, and under which cost.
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
        """Count only interruptions from now on. A task that has seceded mostly waits for others."""
        self._is_aside = True
        self._switch()

    def stop(self, cost: Cost | None = None) -> None:
        """Stop the clock, and charge the time that had no other cost to *cost*."""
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
    """Charge the current task or fetch to *cost*, or to ordinary work, until its next step."""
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
