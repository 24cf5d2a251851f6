"""Counts the steps of a task that run as Dask made them, and charges their time."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from dask.task_spec import DataNode, GraphNode

from dask_devbuf._fallback.authors import is_users
from dask_devbuf._fusion.advice import could_be_compiled
from dask_devbuf._kernels.tally import LONGEST_REASON, note_unfused
from dask_devbuf._steps.recognition import applied, label
from dask_devbuf._steps.record import Kind, StepRecord
from dask_devbuf._timesheet import Cause, Cost, begin_step

#: Whether the running task belongs to a Dask collection, and was not submitted by hand.
is_of_collection = ContextVar("is_of_collection", default=False)


def begin_unfused(reason: str) -> None:
    """Count a step as uncompiled, and charge the time until the next step to *reason*.

    The last step of a task is also charged for the wait for the device's queue.
    """
    note_unfused(reason)
    begin_step(Cost(Cause.UNFUSED, reason[:LONGEST_REASON]))


def begin_unknown(
    record: StepRecord, func: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Count a step that has no kernel and is about to run on a large array."""
    if record.kind is not Kind.UNKNOWN:
        return
    inner = applied(func, args, kwargs)
    reason = f"unknown step {label(inner, {})}"
    # Time counts as lost only if the user could have had a kernel. That rules out a sort or an FFT,
    # also inside a user's function, and a task that was submitted by hand.
    if (
        is_of_collection.get()
        and is_users(inner)
        and could_be_compiled(inner, _arguments(func, args, kwargs))
    ):
        begin_unfused(reason)
    else:
        note_unfused(reason)


def _arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The values that a step is given, including those bound by partials, if known yet."""
    given = [*args, *kwargs.values()]
    while type(func) is partial:
        func, given = func.func, [*given, *func.args, *func.keywords.values()]
    values = (each.value if type(each) is DataNode else each for each in given)
    return [value for value in values if not isinstance(value, GraphNode)]
