"""What Dask's own mapping of results has spent on its disk, by its own account."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

WRITING = ("serialize", "compress", "disk-write")
READING = ("disk-read", "decompress", "deserialize")


class DasksDisk:
    """Dask gives its seconds only afterwards, so they are fitted in among those of the tasks."""

    def __init__(
        self, totals: Mapping[tuple[str, str], float], now: Callable[[], float] = time.monotonic
    ) -> None:
        #: The seconds that are charged to it, and those of them in which no task was under way.
        self.seconds = self.busy_seconds = 0.0
        self._totals, self._at_start = totals, dict(totals)
        self._now = now
        self._last = now(), 0.0, 0.0, 0.0, 0.0

    def bytes_written(self) -> float:
        return self._gained("bytes", "disk-write")

    def bytes_read(self) -> float:
        return self._gained("bytes", "disk-read")

    def update(self, busy: float, charged: float) -> None:
        """Takes the timesheet's *busy* seconds so far, and those of them that are *charged*."""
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
