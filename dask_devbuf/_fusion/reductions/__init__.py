"""The planners of Dask's reductions.

A planner takes the call and then the step's own arguments, with traced values in place of arrays.
It returns a `Plan`, or raises `CannotFuse`. Each reduction's record names its planner.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from dask_devbuf._fusion.reductions.passes import Plan
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import unwrapped
from dask_devbuf._steps.table import RECORDS

_PLANNERS: dict[str, Callable[..., Plan]] = {
    record.planner: pkgutil.resolve_name(f"{__name__}.{record.planner}")
    for record in RECORDS
    if record.planner
}


def plan(call: Call, args: Sequence[Any]) -> Plan:
    return _PLANNERS[call.record.planner](call, *args, **unwrapped(call.func, call.keywords())[1])
