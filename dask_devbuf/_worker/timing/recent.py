"""Measures how much a worker's running totals have grown within a sliding window of time."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Generic, TypeVar

K = TypeVar("K")

#: Readings that come more often than this are not kept.
SPACING_SECONDS = 0.25


class Recent(Generic[K]):
    """Keeps the last *seconds* of readings of totals that start at zero, and interpolates them."""

    def __init__(self, seconds: float, now: Callable[[], float] = time.monotonic) -> None:
        self._seconds = seconds
        self._now = now
        self._readings: deque[tuple[float, Mapping[K, float]]] = deque([(now(), {})])

    def gains(self, totals: Mapping[K, float]) -> dict[K, float]:
        """Record the present *totals*, and return how much each has grown within the window."""
        now, readings = self._now(), self._readings
        start = now - self._seconds
        before = _at(start, [*readings, (now, totals)])
        if now - readings[-1][0] >= SPACING_SECONDS:
            readings.append((now, totals))
        while len(readings) > 1 and readings[1][0] <= start:
            readings.popleft()
        return {key: max(0.0, total - before.get(key, 0)) for key, total in totals.items()}


def _at(moment: float, readings: list[tuple[float, Mapping[K, float]]]) -> dict[K, float]:
    for (early, old), (late, new) in pairwise(readings):
        if early <= moment < late:
            part = (moment - early) / (late - early)
            return {k: old.get(k, 0) + (total - old.get(k, 0)) * part for k, total in new.items()}
    return {}
