"""What the report and the page both show of a cluster: its rows, its sums and what is wrong."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from dask.utils import format_bytes

from dask_devbuf._monitor.figures import Status, add_up
from dask_devbuf._monitor.verdict import judge
from dask_devbuf._monitor.words import (
    counted,
    duration,
    first_few,
    name_order,
    ranking,
    short_names,
    shortened,
)

#: Each worker has a row, up to `MOST_ROWS`. Beyond that the `WORST` do, and the rest share one.
MOST_ROWS = 32
WORST = 10
#: A running task is named once it is this old.
LONG_TASK_SECONDS = 5


class Row(NamedTuple):
    name: str
    status: Status
    #: If an earlier row has the same pool, its name. Only that row shows the pool's figures.
    pool_of: str | None = None
    is_sum: bool = False


class Overview:
    """Summarises *statuses*. A silent worker's has ``silent_seconds``, and no `MOMENTARY` keys."""

    def __init__(self, statuses: Sequence[Status], *, any_silent: bool) -> None:
        self.statuses = statuses
        self.total = add_up(statuses)
        #: The short form of each worker's name.
        self.names = short_names(status["name"] for status in statuses)
        self.verdict = judge(statuses, self.total, self.names, any_silent=any_silent)
        self.rows = _rows(statuses)

    def alerts(self) -> dict[str, str]:
        """Return sentences on what keeps tasks from running at this moment, by their kind."""
        alerts = {}
        waiting = self.total["waiting"]
        if count := sum(waiting["tasks"].values()):
            alerts["waiting"] = (
                f"{counted(count, 'task')} {'waits' if count == 1 else 'wait'} for memory, for up "
                f"to {duration(waiting['longest_seconds'])} so far: {ranking(waiting['tasks'])}. "
                f"It is held by {ranking(waiting['holders'], format_bytes) or 'another library'}."
            )
        if paused := sorted((s["name"] for s in self.statuses if s.get("paused")), key=name_order):
            who = first_few([f"worker {self.names[name]}" for name in paused])
            alerts["paused"] = (
                f"Dask has paused {who}, as it does when a process is near its memory_limit. "
                "Release results, or raise that."
            )
        return alerts

    def longest_task(self) -> str | None:
        """Describe the oldest running task, if it is old. This is no alert: it may be healthy."""
        if (seconds := self.total["longest_task"]["seconds"]) < LONG_TASK_SECONDS:
            return None
        status = next(
            s for s in self.statuses if s.get("longest_task", {}).get("seconds") == seconds
        )
        return (
            f"the oldest task, {shortened(status['longest_task']['prefix'])} on worker "
            f"{self.names[status['name']]}, has run for {duration(seconds)}"
        )


def spilled_now(status: Status) -> int:
    return sum(status["spilled_now"].values())


def spill_rate(status: Status) -> int | None:
    """Return the bytes a second that are spilled or restored, or None if the heartbeat is late."""
    rates = status.get("rates")
    return rates["spill"] + rates["restore"] if rates else None


def waiting_tasks(status: Status) -> int | None:
    return sum(status["waiting"]["tasks"].values()) if "waiting" in status else None


def _severity(status: Status) -> tuple[float, ...]:
    """Return a sort key that is greatest for the worker that most needs attention."""
    costs = status["recent"]["cost_seconds"].values() if "recent" in status else ()
    return (
        status.get("silent_seconds", 0),
        status.get("paused", False),
        status["waiting"]["longest_seconds"] // 1 if "waiting" in status else 0,
        # Whole seconds keep the rows of a healthy cluster from changing at every refresh.
        sum(costs) // 1,
        spilled_now(status),
        status["pool"]["in_use"] / max(status["pool"]["limit"], 1),
    )


def _rows(statuses: Sequence[Status]) -> list[Row]:
    if len(statuses) <= MOST_ROWS:
        named = sorted(statuses, key=lambda status: name_order(status["name"]))
    else:
        named = heapq.nlargest(WORST, statuses, key=_severity)
    rows, pools = [], dict[str, str]()
    for status in named:
        rows.append(Row(status["name"], status, pools.get(status["pool_id"])))
        pools.setdefault(status["pool_id"], status["name"])
    has_row = set(map(id, named))
    if rest := [status for status in statuses if id(status) not in has_row]:
        total = add_up(rest, beside=named)
        for key in ("device", "route"):
            kinds = {status[key] for status in rest}
            total[key] = kinds.pop() if len(kinds) == 1 else "several"
        pool_of = None if total["pool"]["limit"] else pools.get(rest[0]["pool_id"])
        rows.append(Row(f"{len(rest):,} others", total, pool_of, is_sum=True))
    return rows
