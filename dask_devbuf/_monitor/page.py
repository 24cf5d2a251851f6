"""The HTML of the page ``/individual-devbuf``.

The browser lays the page out, so it fits any width, and each figure stands beside its bar.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
from dask.utils import format_bytes

from dask_devbuf._monitor import overview, words
from dask_devbuf._monitor.heartbeats import Heartbeats
from dask_devbuf._monitor.history import HISTORY_SECONDS, History
from dask_devbuf._monitor.overview import Overview
from dask_devbuf._monitor.silence import REMEDY, WHY_SILENT
from dask_devbuf._monitor.verdict import TITLES
from dask_devbuf._monitor.words import MOST_LISTED, by_route, counted, short_names
from dask_devbuf._worker.timing.pace import RECENT_SECONDS

#: Each part of the page is a macro in page.html, and is sent to the browser when it changes.
PARTS = ("verdict", "summary", "workers", "charts")
STYLESHEET = (files(__package__) / "templates" / "page.css").read_text(encoding="utf-8")
SCRIPT = (files(__package__) / "templates" / "page.js").read_text(encoding="utf-8")
#: How many of the reasons for not compiling a step get a bar. The report has them all.
MOST_REASONS_DRAWN = 7
#: A full bar of sent bytes stands for at least this many, so that a few bytes do not fill it.
SHORTEST_SCALE = 2**20


def _percent(part: float, whole: float) -> str:
    return f"{min(100, 100 * part / whole) if whole else 0:.1f}%"


def _as_text(value: Any) -> Any:
    return words.printable(value) if type(value) is str else value


_environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters.update(
    bytes=format_bytes,
    per_second=words.per_second,
    duration=words.duration,
    ranked=words.ranked,
    percent_of=_percent,
    spilled_now=overview.spilled_now,
    spill_rate=overview.spill_rate,
    waiting_tasks=overview.waiting_tasks,
)
_environment.globals.update(
    TITLES=TITLES,
    WHY_SILENT=WHY_SILENT,
    REMEDY=REMEDY,
    MOST_LISTED=MOST_LISTED,
    RECENT_SECONDS=RECENT_SECONDS,
    HISTORY_SECONDS=HISTORY_SECONDS,
    MOST_REASONS_DRAWN=MOST_REASONS_DRAWN,
)
_macros: Any = _environment.get_template("page.html").module


def render(beats: Heartbeats, history: History, now: float) -> dict[str, str]:
    """Return the HTML of each of the `PARTS`, and add the present rates to *history*."""
    view = Overview(beats.statuses, any_silent=bool(beats.silent))
    history.add(now, view.total["rates"])
    sent = (sum(row.status["sent"].values()) for row in view.rows if not row.is_sum)
    silent = sorted(beats.silent.items(), key=lambda item: (-item[1], item[0].address))
    names = (
        short_names([*view.names, *(each.name for each in beats.silent)]) if silent else view.names
    )
    parts = (
        _macros.verdict(silent, names, view.verdict),
        _macros.summary(dict(_facts(beats, view)), view.alerts()),
        _macros.workers(view.rows, names, max([SHORTEST_SCALE, *sent])),
        _macros.charts(view.total if beats.statuses else None, history, now),
    )
    return dict(zip(PARTS, map(str, parts), strict=True))


def _facts(beats: Heartbeats, view: Overview) -> Iterator[tuple[str, str]]:
    """Yield the summary's phrases, each with a key by which page.js matches it across refreshes."""
    if not beats.workers:
        yield "empty", "The cluster has no workers."
    elif beats.without_plugin == beats.workers:
        yield "bare", "No worker has the dask-devbuf plugin."
    else:
        if beats.statuses:
            yield from _figures(view)
        if beats.starting:
            yield "starting", f"{counted(beats.starting, 'worker')} starting"
        if beats.without_plugin:
            yield "without", f"{beats.without_plugin:,} without the plugin"


def _figures(view: Overview) -> Iterator[tuple[str, str]]:
    statuses, total = view.statuses, view.total
    backends = " and ".join(sorted({status["backend"] for status in statuses}))
    yield "workers", f"{counted(len(statuses), 'worker')}, {backends} backend"
    routes = sorted(Counter(status["route"] for status in statuses).items())
    yield "routes", ", ".join(f"{count} on the {route} route" for route, count in routes)
    pool, kernels = total["pool"], total["kernels"]
    yield "pool", f"{format_bytes(pool['in_use'])} of {format_bytes(pool['limit'])} in use"
    yield "pinned", f"{format_bytes(total['memory']['zero_copy'])} pinned"
    yield "outside", f"{format_bytes(total['outside_pool'])} outside the pools"
    yield "spilled", f"{format_bytes(overview.spilled_now(total))} spilled now"
    yield "sent", f"sent {by_route(total['sent'])}"
    compiled = counted(kernels["compiled"], "kernel")
    yield "kernels", f"{compiled} compiled in {kernels['compile_seconds']:.2f} s"
    if longest := view.longest_task():
        yield "oldest", longest
