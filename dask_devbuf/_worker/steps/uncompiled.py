"""Counts the steps of a task that run as Dask made them, and charges their time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dask_devbuf._kernels.tally import LONGEST_REASON, note_unfused
from dask_devbuf._timesheet import Cause, Cost, begin_step
from dask_devbuf._worker.memory.holders import current_holder
from dask_devbuf._worker.steps import known
from dask_devbuf._worker.steps.authors import is_users


def begin_unfused(reason: str) -> None:
    """The step is charged until the next begins. The last one also pays for the device's queue."""
    note_unfused(reason)
    begin_step(Cost(Cause.UNFUSED, reason[:LONGEST_REASON]))


def begin_unknown(name: str | None, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A step that has no kernel is about to run on a large array."""
    if name in known.MOVES or known.is_ours(func) or known.is_taken_over(func):
        return
    inner = known.applied(func, args, kwargs)
    reason = f"unknown step {known.label(inner, {})}"
    # A library's FFT or sort is as it should be, and so is a task that was submitted by hand.
    if is_users(inner) and (holder := current_holder()) and holder.always_ends:
        begin_unfused(reason)
    else:
        note_unfused(reason)
