"""Sizes a small worker's budgets by what its interpreter and libraries leave of its limit."""

from __future__ import annotations

import math
import sys
from contextlib import ExitStack
from typing import Any

import psutil

from dask_devbuf._device.limits import AUTO_HOST_SHARE
from dask_devbuf._worker.memory.policy import MiB

#: What a worker's first array task imports, where CuPy, pandas and SciPy are installed.
ARRAY_IMPORTS = 160 * MiB
#: Resident memory beyond this is assumed to be results and running tasks, which will be freed.
MOST_IDLE = 512 * MiB
#: The idle process and a full pool stay under this share of the limit, where Dask would pause.
FULL_SHARE = 0.8
#: However little is left, the budgets are shares of at least this much of the limit.
LEAST_SHARE = 0.3
#: If less than this share of the limit is usable, malloc is told to keep no large temporaries.
CRAMPED_SHARE = 0.5
#: Above this share of the limit, Dask spills by the size of the process.
SPILL_SHARE = 0.7
LEAST_TARGET_SHARE = 0.05


def idle_bytes() -> int:
    """The resident size of this process once it has run an array task, without any data."""
    to_come = 0 if "dask.array" in sys.modules else ARRAY_IMPORTS
    return min(int(psutil.Process().memory_info().rss) + to_come, MOST_IDLE)


def usable_memory(limit: int, idle: int) -> int:
    """The bytes that automatic budgets are shares of. For all but small workers it is *limit*."""
    fitting = (limit * FULL_SHARE - idle) / AUTO_HOST_SHARE
    return int(min(limit, max(fitting, limit * LEAST_SHARE)))


def lower_dasks_target(undo: ExitStack, results: Any, limit: int, idle: int) -> None:
    """On a small worker, have Dask's mapping of *results* spill earlier, until *undo* closes.

    Dask would spill as much once it saw the process's size, but it checks only ten times a second.
    Results that it reads back from disk are outside the pool, and can pass the limit by then.
    """
    is_small = usable_memory(limit, idle) < limit
    # A target above the limit is one that the user has turned off.
    if is_small and (target := getattr(results, "n", math.inf)) <= limit:
        undo.callback(setattr, results, "n", target)
        results.n = min(target, max(limit * SPILL_SHARE - idle, limit * LEAST_TARGET_SHARE))
