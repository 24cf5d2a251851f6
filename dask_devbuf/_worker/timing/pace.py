"""The report's seconds and rates: where a worker's time goes, and how fast its data moves."""

from __future__ import annotations

from typing import Any

from dask_devbuf._timesheet import BY_DASK, Cause, Cost, Timesheet
from dask_devbuf._worker.memory.dasks_disk import DasksDisk
from dask_devbuf._worker.memory.spiller import Spiller
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.timing.recent import Recent
from dask_devbuf._worker.transfer.wire import Traffic

#: The report's ``recent``, and so the verdict, is about this period.
RECENT_SECONDS = 30
RATE_SECONDS = 2
#: For each cause, ``recent`` names this many of the costliest steps, reasons or kinds.
MOST_NAMED = 3

#: Seconds by cost. The key None holds the total busy time.
Seconds = dict[Cost | None, float]


class Pace:
    """Computes a worker's totals, recent times and rates. Use it on the event loop only."""

    def __init__(
        self, timesheet: Timesheet, traffic: Traffic, store: ResultStore, spiller: Spiller
    ) -> None:
        self._timesheet = timesheet
        self._traffic = traffic
        self._store = store
        self._spiller = spiller
        self._disk = DasksDisk(getattr(store.host, "cumulative_metrics", {}))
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
                "costliest": {cause.value: _costliest(recent, cause) for cause in Cause},
            },
            "rates": {flow: round(nbytes / RATE_SECONDS) for flow, nbytes in moved.items()},
        }

    def _all_seconds(self) -> Seconds:
        busy, costs = self._timesheet.read()
        self._disk.update(busy, sum(costs.values()))
        by_dask = Cost(Cause.SPILLING, BY_DASK)
        seconds: Seconds = {None: busy + self._disk.busy_seconds, by_dask: self._disk.seconds}
        seconds.update(costs.items())
        return seconds

    def _all_bytes(self) -> dict[str, float]:
        return {
            **self._traffic.sent,
            "spill": self._spiller.spilled_bytes + self._disk.bytes_written(),
            "restore": self._store.restored_bytes + self._disk.bytes_read(),
        }


def _by_cause(seconds: Seconds) -> dict[str, Any]:
    costs = {cause.value: 0.0 for cause in Cause}
    for cost, amount in seconds.items():
        if cost:
            costs[cost.cause] += amount
    # A task is charged to small chunks as it ends, and may have begun before the period.
    return {"busy_seconds": max(seconds[None], sum(costs.values())), "cost_seconds": costs}


def _costliest(seconds: Seconds, cause: Cause) -> dict[str, float]:
    named = [(cost.name, n) for cost, n in seconds.items() if cost and cost.cause is cause and n]
    return dict(sorted(named, key=lambda item: -item[1])[:MOST_NAMED])
