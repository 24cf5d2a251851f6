"""What each worker holds and has done."""

from __future__ import annotations

import copy
import html
import re
from collections.abc import Mapping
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
#: The rest hold figures, and are set to the right.
_TEXT_COLUMNS = 3
#: Translucent grey suits light and dark notebooks alike.
_CELL = "padding: 0.3em 0.7em; white-space: nowrap; border-bottom: 1px solid rgba(128,128,128,0.35)"
_NOTE = "margin: 0.5em 0.7em; opacity: 0.75"


def printable(text: str) -> str:
    """*text* with control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def name_order(name: str) -> str:
    """A sort key that puts worker-2 before worker-10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name)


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
        notes += [f"{address} {why}" for address, why in self._absent.items()]
        return notes or ["the cluster has no workers"]

    def __repr__(self) -> str:
        rows = [tuple(map(printable, row)) for row in (_HEADINGS, *self._rows())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<' if i < _TEXT_COLUMNS else '>'}{width}" for i, width in enumerate(widths)]
        lines = ["  ".join(map(format, row, formats)) for row in rows]
        return "\n".join([*lines, *map(printable, self._notes())])

    def _repr_html_(self) -> str:
        def row(cells: tuple[str, ...], tag: str) -> str:
            inner = (
                f'<{tag} style="{_CELL}; text-align: {"left" if i < _TEXT_COLUMNS else "right"}">'
                f"{html.escape(printable(cell))}</{tag}>"
                for i, cell in enumerate(cells)
            )
            return f"<tr>{''.join(inner)}</tr>"

        body = "".join(row(cells, "td") for cells in self._rows())
        notes = "".join(f'<p style="{_NOTE}">{html.escape(note)}</p>' for note in self._notes())
        # The classes keep a notebook from reading dollar signs in a name as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="font-family: sans-serif">'
            '<table style="border-collapse: collapse; font-variant-numeric: tabular-nums">'
            f"<thead>{row(_HEADINGS, 'th')}</thead><tbody>{body}</tbody></table>{notes}</div>"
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
