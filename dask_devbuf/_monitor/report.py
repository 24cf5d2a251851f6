"""`report` asks every worker what it holds and has done, and a `Report` shows the answers.

`report(client)` builds a `Report` from a mapping like this one, in which a worker that has the
plugin answers with its status:

>>> Report({"tcp://127.0.0.1:4001": None})
tcp://127.0.0.1:4001 does not have the plugin
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dask.utils import format_bytes
from distributed import Client, Worker

from dask_devbuf._kernels.tally import LONGEST_REASON
from dask_devbuf._monitor.figures import is_status
from dask_devbuf._monitor.kernel_counts import KernelCounts
from dask_devbuf._monitor.overview import Overview, Row, spill_rate, spilled_now, waiting_tasks
from dask_devbuf._monitor.silence import REMEDY, WHY_SILENT, Answer, ask_workers
from dask_devbuf._monitor.table import ReportTable
from dask_devbuf._monitor.verdict import TITLES, set_chunks
from dask_devbuf._monitor.words import (
    MOST_LISTED,
    by_route,
    counted,
    duration,
    name_order,
    per_second,
    ranking,
    short_names,
)
from dask_devbuf._timesheet import Cause
from dask_devbuf._worker.timing.pace import RECENT_SECONDS

ANSWER_SECONDS = 7
MOST_REASONS_SHOWN = 10
#: The table of time is left out until a cause has cost this much.
LEAST_SECONDS_SHOWN = 0.5

_SILENT, _STARTING, _WITHOUT = "did not answer", "is starting", "does not have the plugin"
_HEADINGS = (
    "worker",
    "device",
    "route",
    "limit",
    "in use",
    "peak",
    "recycled",
    "pinned",
    "sent direct",
    "sent staged",
    "spilled now",
    "outside pool",
)
_SPILL_HEADINGS = (
    "worker",
    "process memory",
    "spilled, in pinned",
    "on host",
    "on disk",
    "spilling",
    "tasks waiting",
)
_TIME_HEADINGS = ("the workers' time", f"last {RECENT_SECONDS} s", "in all")
_KERNEL_HEADINGS = ("worker", "tasks with a kernel", "compiled", "compile time")
_REASON_HEADINGS = ("a step ran unfused because of", "tasks")
_COUNTED = {
    "host_steps": "steps that the device refused, and that ran on the host",
    "reruns": "tasks that ran again after a deadlock over memory",
}


class Report:
    """A snapshot of the workers. Print it, show it in a notebook, or call `to_dict`."""

    def __init__(self, answers: Mapping[str, object], roll: Mapping[str, Answer] = {}) -> None:
        workers = {address: got for address, got in answers.items() if is_status(got)}
        self._workers = dict(sorted(workers.items(), key=lambda item: name_order(item[1]["name"])))
        names = short_names(answer.worker.name for answer in roll.values())
        self._absent = {
            address: _why_absent(got, roll.get(address), names)
            for address, got in sorted(answers.items())
            if address not in workers
        }

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return the figures of each worker that has the plugin, by its address."""
        return copy.deepcopy(self._workers)

    def _absent_for(self, why: str) -> list[str]:
        lines = [
            f"{address} {text}" for address, text in self._absent.items() if text.startswith(why)
        ]
        if (rest := len(lines) - MOST_LISTED) > 1:
            plural = why.replace("does not", "do not").replace("is ", "are ")
            lines[MOST_LISTED:] = [f"{rest:,} more workers {plural}"]
        return lines

    def _tables(self) -> Iterator[ReportTable]:
        silent = self._absent_for(_SILENT)
        overview = Overview(list(self._workers.values()), any_silent=bool(silent))
        alerts = [*silent[:-1], f"{silent[-1]}. {WHY_SILENT} {REMEDY}"] if silent else []
        alerts += [str(overview.verdict)] if overview.verdict else []
        alerts += overview.alerts().values()
        notes = [*_notes(overview), *self._absent_for(_STARTING), *self._absent_for(_WITHOUT)]
        if not (self._workers or self._absent):
            notes.append("the cluster has no workers")
        yield ReportTable(_HEADINGS, list(map(_main_cells, overview.rows)), notes, 3, alerts)
        total = overview.total
        has_spilled = spilled_now(total) or spill_rate(total) or any(total["spill"].values())
        if has_spilled or overview.alerts():
            yield ReportTable(_SPILL_HEADINGS, list(map(_spill_cells, overview.rows)))
        if max(total["cost_seconds"].values(), default=0) >= LEAST_SECONDS_SHOWN:
            yield _time_table(overview)
        yield from _kernel_tables(overview)

    def __repr__(self) -> str:
        return "\n\n".join(table.as_text() for table in self._tables())

    def _repr_html_(self) -> str:
        tables = "".join(table.as_html() for table in self._tables())
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font-family: sans-serif">'
            f"{tables}</div>"
        )


def _why_absent(got: object, answer: Answer | None, names: Mapping[str, str]) -> str:
    if not isinstance(got, OSError):
        return _STARTING if got == _STARTING else _WITHOUT
    if answer is None:
        return _SILENT
    if answer.is_starting:
        return _STARTING
    name, _, pid = answer.worker
    who = f"{_SILENT}: it is worker {names[name]}{'' if pid is None else f' (pid {pid})'}"
    age = answer.silent_seconds
    return who if age is None else f"{who}, which has been silent for {duration(age)}"


def _main_cells(row: Row) -> tuple[str, ...]:
    status = row.status
    pool = status["pool"]
    of_pool = (
        *(format_bytes(pool[key]) for key in ("limit", "in_use", "peak")),
        f"{pool['recycled']}/{pool['requests']}",
        format_bytes(status["memory"]["zero_copy"]),
    )
    return (
        row.name,
        status["device"],
        status["route"],
        *(of_pool if row.pool_of is None else ["shared"] * len(of_pool)),
        *(format_bytes(status["sent"][route]) for route in ("direct", "staged")),
        format_bytes(spilled_now(status)),
        format_bytes(status["outside_pool"]),
    )


def _spill_cells(row: Row) -> tuple[str, ...]:
    return (
        row.name,
        format_bytes(row.status["process_memory"]) if row.pool_of is None else "shared",
        *(format_bytes(row.status["spilled_now"][place]) for place in ("pinned", "host", "disk")),
        per_second(spill_rate(row.status) or 0),
        str(waiting_tasks(row.status)),
    )


def _notes(overview: Overview) -> Iterator[str]:
    statuses, total = overview.statuses, overview.total
    if longest := overview.longest_task():
        yield longest
    if len(overview.rows) < len(statuses):
        yield f"these are the worst of {len(statuses):,} workers, and the sum of the others"
    if sharers := sum(status["pool_workers"] > 1 for status in statuses):
        yield f"{sharers:,} workers share a pool with others of their process; it is shown once"
    if len(statuses) > 1 and any(total["sent"].values()):
        yield f"sent in all: {by_route(total['sent'])}"
    reasons = sorted({f"{status['route']}: {status['route_reason']}" for status in statuses})
    yield from reasons[:MOST_REASONS_SHOWN]
    if hidden := reasons[MOST_REASONS_SHOWN:]:
        yield f"and {counted(len(hidden), 'more reason')}: see to_dict()"
    if total["fallbacks"]:
        yield f"{total['fallbacks']} direct transfers fell back to the staged route"
    for field, meaning in _COUNTED.items():
        if total[field]:
            more = ": see to_dict()" if len(total[field]) > MOST_LISTED else ""
            yield f"{meaning}: {ranking(total[field])}{more}"
    advice = [status["chunk_advice"] for status in statuses if status["chunk_advice"]]
    if advice and not (overview.verdict and overview.verdict.cause is Cause.SMALL_CHUNKS):
        yield _advise(**min(advice, key=lambda each: each["advised_bytes"]))


def _advise(chunk_bytes: int, advised_bytes: int, cost_ratio: int) -> str:
    return (
        f"chunks of about {format_bytes(chunk_bytes)} leave the GPU idle: by estimate, a task "
        f"costs {cost_ratio:,} times its kernel. {set_chunks(advised_bytes)}"
    )


def _time_table(overview: Overview) -> ReportTable:
    periods = overview.total["recent"], overview.total
    rows = [("busy", *(f"{period['busy_seconds']:,.1f} s" for period in periods))]
    for cause, title in TITLES.items():
        if round(overview.total["cost_seconds"][cause], 1):
            seconds = (f"{period['cost_seconds'][cause]:,.1f} s" for period in periods)
            rows.append((f"of that, {title}", *seconds))
    return ReportTable(_TIME_HEADINGS, rows)


def _kernel_tables(overview: Overview) -> Iterator[ReportTable]:
    """Yield the tables of kernels and of unfused steps, if any worker has counted either."""
    if not (total := KernelCounts.total(overview.statuses)):
        return
    formats = "{tasks:,}", "{compiled:,}", "{compile_seconds:.2f} s"
    rows = [(r.name, *(f.format(**r.status["kernels"]) for f in formats)) for r in overview.rows]
    yield ReportTable(_KERNEL_HEADINGS, rows)
    if reasons := [(reason, f"{tasks:,}") for reason, tasks in total.reasons()]:
        hidden = len(reasons) - MOST_REASONS_SHOWN
        notes = [f"and {hidden} more: see to_dict()"] if hidden > 0 else []
        yield ReportTable(
            _REASON_HEADINGS, reasons[:MOST_REASONS_SHOWN], notes, longest=LONGEST_REASON
        )


def _make_question() -> Callable[[Worker], Any]:
    """Make the function that each worker runs for `report`.

    An inner function is pickled by value, so even a worker without this package can run it.
    """

    def status(dask_worker: Worker) -> Any:
        if handler := dask_worker.handlers.get("devbuf_status"):
            return handler()
        # A worker on which the plugin has failed to start is paused.
        plugins = getattr(dask_worker, "plugins", {}).values()
        is_registered = any(type(plugin).__name__ == "DevbufPlugin" for plugin in plugins)
        return _STARTING if is_registered and dask_worker.status.name == "running" else None

    return status


def report(client: Client) -> Report:
    """Ask every worker for its figures. With an asynchronous client, await the result."""
    if not isinstance(client, Client):
        raise TypeError(f"report takes a distributed.Client, got {type(client).__name__}")

    async def collect() -> Report:
        roll = await ask_workers(client, _make_question(), ANSWER_SECONDS)
        answers = {address: answer.value for address, answer in roll.items()}
        for answer in answers.values():
            # A worker may have just died.
            if isinstance(answer, Exception) and not isinstance(answer, OSError):
                raise answer
        return Report(answers, roll)

    result: Report = client.sync(collect)
    return result
