"""The HTML of the page ``/individual-devbuf``.

It is laid out by the browser, so that it fits any width, and its figures stand beside their bars.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import jinja2
from dask.utils import format_bytes

from dask_devbuf._monitor import overview, words
from dask_devbuf._monitor.heartbeats import Heard
from dask_devbuf._monitor.history import HISTORY_SECONDS, History
from dask_devbuf._monitor.overview import Overview
from dask_devbuf._monitor.silence import WHY_SILENT
from dask_devbuf._monitor.verdict import TITLES
from dask_devbuf._monitor.words import counted, duration, ranked, shortened, some
from dask_devbuf._worker.pace import RECENT_SECONDS

#: Each has a macro of its name in the template, and is sent to the browser when it has changed.
PARTS = ("verdict", "summary", "workers", "charts")
STYLESHEET = (files(__package__) / "templates" / "page.css").read_text(encoding="utf-8")
#: The reasons that get a bar. The report has them all.
MOST_REASONS_DRAWN = 7
#: So that a few bytes do not fill a bar.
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
    shortened=words.shortened,
    ranked=words.ranked,
    percent_of=_percent,
    spilled_now=overview.spilled_now,
    spill_rate=overview.spill_rate,
    waiting_tasks=overview.waiting_tasks,
)
_environment.globals.update(
    TITLES=TITLES,
    WHY_SILENT=WHY_SILENT,
    RECENT_SECONDS=RECENT_SECONDS,
    HISTORY_SECONDS=HISTORY_SECONDS,
    MOST_REASONS_DRAWN=MOST_REASONS_DRAWN,
)
_macros: Any = _environment.get_template("page.html").module


def render(heard: Heard, history: History, now: float) -> dict[str, str]:
    """Each of the `PARTS`. The present rates are added to *history*."""
    view = Overview(heard.statuses, any_silent=bool(heard.silent))
    history.add(now, view.total["rates"])
    sent = (sum(row.status["sent"].values()) for row in view.rows if not row.is_sum)
    parts = (
        _macros.verdict(_silence(heard), view.verdict),
        _macros.summary(list(_facts(heard, view)), view.alerts()),
        _macros.workers(view.rows, max([SHORTEST_SCALE, *sent])),
        _macros.charts(view.total if heard.statuses else None, history, now),
    )
    return dict(zip(PARTS, map(str, parts), strict=True))


def _silence(heard: Heard) -> str:
    return some([f"worker {shortened(n)} for {duration(age)}" for n, age in ranked(heard.silent)])


def _facts(heard: Heard, view: Overview) -> Iterator[str]:
    if not heard.workers:
        yield "The cluster has no workers."
    elif heard.without_plugin == heard.workers:
        yield "No worker has the dask-devbuf plugin."
    else:
        if heard.statuses:
            yield from _figures(view)
        if heard.starting:
            yield f"{counted(heard.starting, 'worker')} starting"
        if heard.without_plugin:
            yield f"{heard.without_plugin:,} without the plugin"


def _figures(view: Overview) -> Iterator[str]:
    statuses, total = view.statuses, view.total
    backends = " and ".join(sorted({status["backend"] for status in statuses}))
    yield f"{counted(len(statuses), 'worker')}, {backends} backend"
    routes = Counter(status["route"] for status in statuses)
    yield ", ".join(f"{count} on the {route} route" for route, count in sorted(routes.items()))
    pool, kernels = total["pool"], total["kernels"]
    yield f"{format_bytes(pool['in_use'])} of {format_bytes(pool['limit'])} in use"
    yield f"{format_bytes(total['memory']['zero_copy'])} pinned"
    if (spilled := overview.spilled_now(total)) is not None:
        yield f"{format_bytes(spilled)} spilled now"
    yield f"{counted(kernels['compiled'], 'kernel')} compiled in {kernels['compile_seconds']:.2f} s"
    if longest := view.longest_task():
        yield longest
    if older := sum("spilled_now" not in status for status in statuses):
        yield f"{older:,} on an older release, which gives no spilled levels, rates or times"
