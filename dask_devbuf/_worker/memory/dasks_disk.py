"""The time and bytes that Dask's own spilling to disk has taken, from Dask's metrics."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

WRITING = ("serialize", "compress", "disk-write")
READING = ("disk-read", "decompress", "deserialize")


class DasksDisk:
    """Fits Dask's disk time into the tasks' timesheet, since Dask reports it only afterwards."""

    def __init__(
        self, totals: Mapping[tuple[str, str], float], now: Callable[[], float] = time.monotonic
    ) -> None:
        #: The seconds charged to Dask's disk, and the part of them in which no task was running.
        self.seconds = self.busy_seconds = 0.0
        self._totals, self._at_start = totals, dict(totals)
        self._now = now
        self._last = now(), 0.0, 0.0, 0.0, 0.0

    def bytes_written(self) -> float:
        return self._gained("bytes", "disk-write")

    def bytes_read(self) -> float:
        return self._gained("bytes", "disk-read")

    def update(self, busy: float, charged: float) -> None:
        """Catch up, given the timesheet's *busy* seconds so far and the part already *charged*."""
        writing, reading = self._gained("seconds", *WRITING), self._gained("seconds", *READING)
        last, self._last = self._last, (self._now(), busy, charged, writing, reading)
        elapsed, busy, charged, writing, reading = (
            new - old for new, old in zip(self._last, last, strict=True)
        )
        # Dask writes once a task has ended, and reads as part of the task that needs the result.
        between_tasks = max(0.0, min(writing, elapsed - busy))
        within_tasks = max(0.0, min(writing - between_tasks + reading, busy - charged))
        self.busy_seconds += between_tasks
        self.seconds += between_tasks + within_tasks

    def _gained(self, unit: str, *parts: str) -> float:
        now, before = self._totals, self._at_start
        return sum(now.get((part, unit), 0) - before.get((part, unit), 0) for part in parts)
