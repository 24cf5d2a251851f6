"""The report's ``waiting``: the tasks that wait for memory, and what holds it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from dask.utils import key_split

from dask_devbuf._worker.memory.arbiter import Arbiter
from dask_devbuf._worker.memory.holders import Holder, held_by

NOT_TASKS = "transfers and actors"
THE_REST = "stored results and other memory"


def waiting_among(tasks: Collection[Holder], arbiter: Arbiter) -> dict[str, Any]:
    """Report on one worker's *tasks*. If anyone waits, list the holders of the whole pool."""
    waits = arbiter.waits()
    own = {task: waits[task] for task in tasks if task in waits}
    return {
        "tasks": dict(Counter(key_split(task.name) for task in own)),
        "longest_seconds": max(own.values(), default=0.0),
        "holders": _holdings(arbiter) if waits else {},
    }


def _holdings(arbiter: Arbiter) -> dict[str, int]:
    in_use, holders = arbiter.pool.stats().in_use, arbiter.holders()
    groups = defaultdict(list)
    for holder in holders:
        groups[key_split(holder.name) if holder.is_task else NOT_TASKS].append(holder)
    held = {name: held_by(group) for name, group in groups.items()}
    held[THE_REST] = in_use - held_by(holders)
    return {name: nbytes for name, nbytes in held.items() if nbytes > 0}
