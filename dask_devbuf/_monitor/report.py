"""What each worker holds and has done."""

from __future__ import annotations

import copy
import html
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask.utils import format_bytes
from distributed import Client, Worker

from dask_devbuf._monitor.kernel_counts import KernelCounts
from dask_devbuf._worker.agent import agents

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
    "spilled",
)
_KERNEL_HEADINGS = ("worker", "tasks with a kernel", "compiled", "compile time")
_REASON_HEADINGS = ("a step ran unfused because of", "tasks")
_COUNTED = {
    "host_steps": "steps that the device refused, and that ran on the host",
    "reruns": "tasks that ran again after a deadlock over memory",
}
MOST_REASONS_SHOWN = 10
MOST_PREFIXES_SHOWN = 5
_TABLE = "border-collapse: collapse; font-variant-numeric: tabular-nums; margin-top: 1em"
#: Translucent grey suits light and dark notebooks alike.
_CELL = "padding: 0.3em 0.7em; white-space: nowrap; border-bottom: 1px solid rgba(128,128,128,0.35)"
_NOTE = "margin: 0.5em 0.7em; opacity: 0.75"


def printable(text: str) -> str:
    """*text* with control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def name_order(name: str) -> str:
    """A sort key that puts worker-2 before worker-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


class _Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    #: The columns after these hold figures, and are set to the right.
    text_columns: int = 1

    def as_text(self) -> str:
        rows = [tuple(map(printable, row)) for row in (self.headings, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<' if i < self.text_columns else '>'}{w}" for i, w in enumerate(widths)]
        lines = ["  ".join(map(format, row, formats)) for row in rows]
        return "\n".join([*lines, *map(printable, self.notes)])

    def as_html(self) -> str:
        head = self._html_row(self.headings, "th")
        body = "".join(self._html_row(cells, "td") for cells in self.rows)
        notes = "".join(f'<p style="{_NOTE}">{html.escape(note)}</p>' for note in self.notes)
        return f'<table style="{_TABLE}"><thead>{head}</thead><tbody>{body}</tbody></table>{notes}'

    def _html_row(self, cells: Sequence[str], tag: str) -> str:
        inner = (
            f'<{tag} style="{_CELL}; text-align: {"left" if i < self.text_columns else "right"}">'
            f"{html.escape(printable(cell))}</{tag}>"
            for i, cell in enumerate(cells)
        )
        return f"<tr>{''.join(inner)}</tr>"


def _ranking(counts: Counter[str]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    parts = [f"{prefix} ({count:,})" for prefix, count in ranked[:MOST_PREFIXES_SHOWN]]
    if hidden := ranked[MOST_PREFIXES_SHOWN:]:
        parts.append(f"and {len(hidden)} more: see to_dict()")
    return ", ".join(parts)


def _advise(chunk_bytes: int, advised_bytes: int, cost_ratio: int) -> str:
    size = f"{advised_bytes // 2**20} MiB"
    return (
        f"chunks of about {format_bytes(chunk_bytes)} leave the GPU idle: by estimate, a task "
        f"costs {cost_ratio:,} times its kernel. Before you make the arrays, call "
        f'dask.config.set({{"array.chunk-size": "{size}"}}), or pass chunks="{size}"'
    )


class Report:
    """A snapshot of the workers. Print it, show it in a notebook, or call `to_dict`."""

    def __init__(self, answers: Mapping[str, object]) -> None:
        workers = {address: got for address, got in answers.items() if isinstance(got, dict)}
        self._workers = dict(sorted(workers.items(), key=lambda item: name_order(item[1]["name"])))
        self._absent = {
            address: "did not answer" if isinstance(got, OSError) else "does not have the plugin"
            for address, got in sorted(answers.items())
            if address not in workers
        }

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """The figures of each worker that has the plugin, by its address."""
        return copy.deepcopy(self._workers)

    def _rows(self) -> list[tuple[str, ...]]:
        rows = []
        for status in self._workers.values():
            pool, sent = status["pool"], status["sent"]
            sizes = status["memory"]["zero_copy"], sent["direct"], sent["staged"]
            rows.append(
                (
                    *(status[key] for key in ("name", "device", "route")),
                    *(format_bytes(pool[key]) for key in ("limit", "in_use", "peak")),
                    f"{pool['recycled']}/{pool['requests']}",
                    *map(format_bytes, (*sizes, status["spill"]["to_host"])),
                )
            )
        return rows

    def _notes(self) -> list[str]:
        statuses = self._workers.values()
        notes = sorted({f"{status['route']}: {status['route_reason']}" for status in statuses})
        if fallbacks := sum(status["fallbacks"] for status in statuses):
            notes.append(f"{fallbacks} direct transfers fell back to the staged route")
        for field, meaning in _COUNTED.items():
            counts = (Counter[str](status.get(field, {})) for status in statuses)
            if total := sum(counts, Counter[str]()):
                notes.append(f"{meaning}: {_ranking(total)}")
        if advice := [status["chunk_advice"] for status in statuses if status.get("chunk_advice")]:
            notes.append(_advise(**min(advice, key=lambda each: each["advised_bytes"])))
        notes += [f"{address} {why}" for address, why in self._absent.items()]
        return notes or ["the cluster has no workers"]

    def _kernel_tables(self) -> list[_Table]:
        """There are none until a worker has something to count."""
        total = KernelCounts.total(self._workers.values())
        if not total:
            return []
        rows = []
        for status in self._workers.values():
            own = KernelCounts.total([status])
            cells = f"{own.tasks:,}", f"{own.compiled:,}", f"{own.compile_seconds:.2f} s"
            rows.append((status["name"], *(cells if "kernels" in status else ("-", "-", "-"))))
        tables = [_Table(_KERNEL_HEADINGS, rows)]
        if reasons := [(reason, f"{tasks:,}") for reason, tasks in total.reasons()]:
            hidden = len(reasons) - MOST_REASONS_SHOWN
            notes = [f"and {hidden} more: see to_dict()"] if hidden > 0 else []
            tables.append(_Table(_REASON_HEADINGS, reasons[:MOST_REASONS_SHOWN], notes))
        return tables

    def _tables(self) -> list[_Table]:
        memory = _Table(_HEADINGS, self._rows(), self._notes(), text_columns=3)
        return [memory, *self._kernel_tables()]

    def __repr__(self) -> str:
        return "\n\n".join(table.as_text() for table in self._tables())

    def _repr_html_(self) -> str:
        tables = "".join(table.as_html() for table in self._tables())
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font-family: sans-serif">'
            f"{tables}</div>"
        )


def _status(dask_worker: Worker) -> dict[str, Any] | None:
    agent = agents.get(dask_worker.address)
    return agent.status() if agent else None


def report(client: Client) -> Report:
    """Ask every worker for its figures. With an asynchronous client, await the result."""
    if not isinstance(client, Client):
        raise TypeError(f"report takes a distributed.Client, got {type(client).__name__}")

    async def collect() -> Report:
        answers = await client.run(_status, on_error="return")
        for answer in answers.values():
            # A worker may lack this package, or have just died.
            if isinstance(answer, Exception) and not isinstance(answer, ImportError | OSError):
                raise answer
        return Report(answers)

    result: Report = client.sync(collect)
    return result
