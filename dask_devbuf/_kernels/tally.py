"""Counts compiled kernels, and the reasons why other steps ran unfused."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dask_devbuf._timesheet import Cause, Spending

T = TypeVar("T")

#: Reasons name users' functions and become labels of a metric, so their number is bounded.
MOST_REASONS = 64
LONGEST_REASON = 100
OTHER_REASONS = "other reasons"


@dataclass(slots=True)
class _TaskNotes:
    ran_kernel: bool = False
    compiled: int = 0
    compile_seconds: float = 0.0
    reasons: set[str] = field(default_factory=set)


class _Running(threading.local):
    notes: _TaskNotes | None = None


_running = _Running()


class Tally:
    """One worker's counts. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = 0
        self._compiled = 0
        self._compile_seconds = 0.0
        self._unfused: Counter[str] = Counter()

    def count(self, task: Callable[..., T], *args: Any) -> T:
        """Call *task*, and count what this thread notes during the call as the work of one task."""
        # A contextlib manager would fail on an exception that does not let its attributes be set.
        outer, notes = _running.notes, _TaskNotes()
        _running.notes = notes
        try:
            return task(*args)
        finally:
            _running.notes = outer
            self._add(notes)

    def _add(self, notes: _TaskNotes) -> None:
        with self._lock:
            self._tasks += notes.ran_kernel
            self._compiled += notes.compiled
            self._compile_seconds += notes.compile_seconds
            for reason in notes.reasons:
                has_room = reason in self._unfused or len(self._unfused) < MOST_REASONS
                self._unfused[reason if has_room else OTHER_REASONS] += 1

    def figures(self) -> dict[str, Any]:
        """Return the report's ``kernels``, in plain types."""
        with self._lock:
            return {
                "tasks": self._tasks,
                "compiled": self._compiled,
                "compile_seconds": self._compile_seconds,
                "unfused": dict(self._unfused),
            }


def note_kernel() -> None:
    if notes := _running.notes:
        notes.ran_kernel = True


def note_compiled(seconds: float) -> None:
    if notes := _running.notes:
        notes.compiled += 1
        notes.compile_seconds += seconds


def note_unfused(reason: str) -> None:
    """Note why a step is unfused. A task counts once for each reason, whatever its steps."""
    if notes := _running.notes:
        notes.reasons.add(reason[:LONGEST_REASON])


def unfused(reason: str) -> Spending:
    """Count an unfused step, and charge the time of the ``with`` block to its *reason*."""
    note_unfused(reason)
    return Spending(Cause.UNFUSED, reason[:LONGEST_REASON])
