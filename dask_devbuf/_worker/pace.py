"""The report's seconds and rates: where a worker's time goes, and how fast its data moves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_devbuf._timesheet import Cause, Cost, Timesheet
from dask_devbuf._worker.memory.spiller import Spiller
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.recent import Recent
from dask_devbuf._worker.transfer.wire import Traffic

#: The report's ``recent``, and so the verdict, is about this period.
RECENT_SECONDS = 30
RATE_SECONDS = 2
#: Of each cause, ``recent`` has this many of the steps or reasons.
MOST_NAMED = 3
#: What Dask's own mapping of results calls the parts of writing to disk, and of reading back.
WRITING = ("serialize", "compress", "disk-write")
READING = ("disk-read", "decompress", "deserialize")

#: The busy seconds stand under None.
Seconds = dict[Cost | None, float]


class Pace:
    """Use it on the worker's event loop only."""

    def __init__(
        self, timesheet: Timesheet, traffic: Traffic, store: ResultStore, spiller: Spiller
    ) -> None:
        self._timesheet = timesheet
        self._traffic = traffic
        self._store = store
        self._spiller = spiller
        self._dasks_totals: Mapping[tuple[str, str], float]
        self._dasks_totals = getattr(store.host, "cumulative_metrics", {})
        self._dasks_at_start = dict(self._dasks_totals)
        self._seconds = Recent[Cost | None](RECENT_SECONDS)
        self._bytes = Recent[str](RATE_SECONDS)

    def figures(self) -> dict[str, Any]:
        seconds = self._all_seconds()
        recent = self._seconds.gains(seconds)
        moved = self._bytes.gains(self._all_bytes())
        return {
            **_by_cause(seconds),
            "recent": {
                **_by_cause(recent),
                "host_steps": _costliest(recent, Cause.HOST_STEPS),
                "unfused": _costliest(recent, Cause.UNFUSED),
            },
            "rates": {flow: round(nbytes / RATE_SECONDS) for flow, nbytes in moved.items()},
        }

    def _dasks(self, unit: str, *parts: str) -> float:
        now, before = self._dasks_totals, self._dasks_at_start
        return sum(now.get((part, unit), 0) - before.get((part, unit), 0) for part in parts)

    def _all_seconds(self) -> Seconds:
        busy, costs = self._timesheet.read()
        # Dask writes once a task has ended, and reads as part of the task that needs the result.
        seconds: Seconds = {None: busy + self._dasks("seconds", *WRITING)}
        seconds.update(costs.items())
        spilling = Cost(Cause.SPILLING)
        seconds[spilling] = costs.get(spilling, 0) + self._dasks("seconds", *WRITING, *READING)
        return seconds

    def _all_bytes(self) -> dict[str, float]:
        return {
            **self._traffic.sent,
            "spill": self._spiller.spilled_bytes + self._dasks("bytes", "disk-write"),
            "restore": self._store.restored_bytes + self._dasks("bytes", "disk-read"),
        }


def _by_cause(seconds: Seconds) -> dict[str, Any]:
    costs = {cause.value: 0.0 for cause in Cause}
    for cost, amount in seconds.items():
        if cost:
            costs[cost.cause] += amount
    # Dask also reads its disk for other workers, which is no task's time.
    return {"busy_seconds": max(seconds[None], sum(costs.values())), "cost_seconds": costs}


def _costliest(seconds: Seconds, cause: Cause) -> dict[str, float]:
    named = {cost.name: n for cost, n in seconds.items() if cost and cost.cause is cause and n}
    named.pop("", None)
    return dict(sorted(named.items(), key=lambda item: -item[1])[:MOST_NAMED])
