"""What each worker holds and has done."""

from __future__ import annotations

import copy
import html
from typing import Any

from dask.utils import format_bytes
from distributed import Client, Worker

from dask_devbuf._cluster.agent import agents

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


def printable(text: str) -> str:
    """*text* with control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class Report:
    """A snapshot of the workers. Print it, show it in a notebook, or call `to_dict`."""

    def __init__(self, workers: dict[str, dict[str, Any] | None]) -> None:
        self._workers = {address: status for address, status in sorted(workers.items()) if status}
        self._absent = sorted(workers.keys() - self._workers.keys())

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
        notes += [f"{address} does not have the plugin" for address in self._absent]
        return notes or ["the cluster has no workers"]

    def __repr__(self) -> str:
        rows = [_HEADINGS, *self._rows()]
        rows = [tuple(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            style = "padding: 0.2em 0.7em; text-align: right; white-space: nowrap"
            inner = (f'<{tag} style="{style}">{html.escape(cell)}</{tag}>' for cell in cells)
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(row(cells, "td") for cells in self._rows())
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return f"<table><thead>{row(_HEADINGS, 'th')}</thead><tbody>{body}</tbody></table>{notes}"


def _status(dask_worker: Worker) -> dict[str, Any] | None:
    agent = agents.get(dask_worker.address)
    return agent.status() if agent else None


def report(client: Client) -> Report:
    """Ask every worker for its figures. With an asynchronous client, await the result."""

    async def collect() -> Report:
        return Report(await client.run(_status, on_error="raise"))

    result: Report = client.sync(collect)
    return result
