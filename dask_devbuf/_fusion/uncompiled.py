"""Counts the steps of a task that run as Dask made them, and charges their time."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from dask.task_spec import DataNode, GraphNode

from dask_devbuf._fallback.authors import is_users
from dask_devbuf._fusion.cellwise import could_be_compiled
from dask_devbuf._kernels.tally import LONGEST_REASON, note_unfused
from dask_devbuf._steps import known
from dask_devbuf._timesheet import Cause, Cost, begin_step

#: Whether the running task belongs to a Dask collection, and was not submitted by hand.
is_of_collection = ContextVar("is_of_collection", default=False)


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
    # A sort or an FFT is as it should be, also inside a user's function, and so is a task that was
    # submitted by hand.
    if (
        is_of_collection.get()
        and is_users(inner)
        and could_be_compiled(inner, _arguments(func, args, kwargs))
    ):
        begin_unfused(reason)
    else:
        note_unfused(reason)


def _arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The values that a step is given, those of its partials too, as far as they are known yet."""
    given = [*args, *kwargs.values()]
    while type(func) is partial:
        func, given = func.func, [*given, *func.args, *func.keywords.values()]
    values = (each.value if type(each) is DataNode else each for each in given)
    return [value for value in values if not isinstance(value, GraphNode)]
