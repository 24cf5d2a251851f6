"""Measures what a worker spends its time on.

Each moment is divided evenly among the tasks that the worker has begun or, while there are none,
among its fetches. So a second counts once, however many threads there are, and a transfer costs
nothing while it is hidden behind a task.
"""

from __future__ import annotations

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple

#: Names come from users' functions, so their number is bounded. Further ones count as unnamed.
MOST_NAMES = 128


class Cause(StrEnum):
    WAITING = "waiting"
    SPILLING = "spilling"
    STAGED = "staged"
    HOST_STEPS = "host_steps"
    UNFUSED = "unfused"
    SMALL_CHUNKS = "small_chunks"


class Cost(NamedTuple):
    cause: Cause
    #: The step, or the reason, where the cause has several.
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
        self._costs: defaultdict[Cost, float] = defaultdict(float)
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
            return self._busy, dict(self._costs)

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
        has_room = cost in self._costs or len(self._costs) < MOST_NAMES
        self._costs[cost if has_room else Cost(cost.cause)] += seconds


class Clock:
    """The time of one task or fetch, from now until `stop`. Thread-safe."""

    def __init__(self, sheet: Timesheet, clocks: Clocks) -> None:
        self._sheet = sheet
        self._clocks = clocks
        self._step: Cost | None = None
        #: The latest of these comes before the others, and before the step's cost.
        self._interruptions: list[Cost] = []
        self._cost: Cost | None = None
        self._ordinary_seconds = 0.0
        self._is_running = True
        with sheet.lock:
            sheet.settle()
            self._share = sheet.share
            clocks[None] += 1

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

    def stop(self, cause: Cause | None = None) -> None:
        """With a *cause*, the time that has gone to no other is charged to it."""
        with self._sheet.lock:
            self._leave()
            self._is_running = False
            if cause:
                self._sheet.charge(Cost(cause), self._ordinary_seconds)

    def _switch(self) -> None:
        with self._sheet.lock:
            # A coroutine that a task has started may keep its context, and so its clock.
            if self._is_running:
                self._leave()
                self._cost = self._interruptions[-1] if self._interruptions else self._step
                self._clocks[self._cost] += 1

    def _leave(self) -> None:
        sheet, clocks = self._sheet, self._clocks
        sheet.settle()
        if self._cost is None:
            self._ordinary_seconds += sheet.share - self._share
        self._share = sheet.share
        clocks[self._cost] -= 1
        if not clocks[self._cost]:
            clocks.pop(self._cost)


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
