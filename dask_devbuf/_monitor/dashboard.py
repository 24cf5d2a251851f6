"""The page ``/individual-devbuf``. Import this only where Dask's dashboard runs: it needs Bokeh."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from bokeh.layouts import column, row
from bokeh.models import (
    AdaptiveTicker,
    ColumnDataSource,
    CustomJSHover,
    CustomJSTickFormatter,
    FactorRange,
    HoverTool,
    NumeralTickFormatter,
    Range1d,
)
from bokeh.models.annotations.legends import Legend
from bokeh.models.widgets.markups import Div
from bokeh.plotting import figure
from dask.utils import format_bytes
from distributed import Scheduler

from dask_devbuf._monitor.kernel_counts import KernelCounts
from dask_devbuf._monitor.report import name_order, printable
from dask_devbuf._worker.agent import HEARTBEAT

ROUTES = {"direct": "#1b9e77", "staged": "#e6851f"}
IN_USE, CACHED, LIMIT = "#2f6db5", "#a6c8ec", "#eef0f3"
FUSED, UNFUSED = "#6a51a3", "#b4b9c2"
#: The reasons that get a bar. The report has them all.
MOST_REASONS_DRAWN = 7
#: With more workers than this the names would overlap, and only the tooltips give them.
MOST_LABELS = 32
LONGEST_LABEL = 28
HISTORY_SECONDS = 60
#: At one for each refresh, more than fill the history.
MOST_POINTS = 300

#: Bokeh's own format for bytes writes powers of 1024 as kB and MB.
_BYTES = """
    const units = ["B", "kiB", "MiB", "GiB", "TiB", "PiB"]
    let power = 0
    while (Math.abs(%(x)s) >= 1024 ** (power + 1) && power < 5) power++
    return `${+(%(x)s / 1024 ** power).toFixed(2)} ${units[power]}%(per)s`
"""
_SIZES = ("limit", "in_use", "cached", "pinned", "spilled", *ROUTES)


class Devbuf:
    """One browser's view, drawn from the workers' heartbeats."""

    def __init__(self, scheduler: Scheduler, **layout: Any) -> None:
        self._scheduler = scheduler
        self._rates = Rates()
        self._opened = time.monotonic()
        self.workers = ColumnDataSource({key: [] for key in ("label", "name", "device", *_SIZES)})
        self.history = ColumnDataSource({key: [] for key in ("time", *ROUTES)})
        self.kernels = ColumnDataSource({key: [] for key in ("label", "text", "tasks", "colour")})
        self.summary = Div(
            render_as_text=True,
            disable_math=True,
            margin=(12, 16, 4, 16),
            styles={"font-size": "15px", "color": "#333"},
        )
        self._labels = FactorRange()
        self._memory, self._sent = self._memory_plot(), self._sent_plot()
        self._kernels, self._traffic = self._kernels_plot(), self._traffic_plot()
        self.root = column(
            self.summary,
            row(self._memory, self._sent, **layout),
            row(self._kernels, self._traffic, **layout),
            **layout,
        )

    def _memory_plot(self) -> Any:
        plot = self._bars("Pool memory against its limit")
        bar = {"y": "label", "height": 0.7, "source": self.workers}
        whole = plot.hbar(right="limit", fill_color=LIMIT, line_color="#9aa1ab", **bar)
        parts = plot.hbar_stack(["in_use", "cached"], color=[IN_USE, CACHED], **bar)
        _hover(plot, [whole], "in_use", "cached", "limit", "pinned", "spilled")
        _legend(plot, {"in use": parts[0], "cached": parts[1], "limit": whole})
        return plot

    def _sent_plot(self) -> Any:
        plot = self._bars("Sent, by route")
        parts = plot.hbar_stack(
            list(ROUTES), y="label", height=0.7, color=list(ROUTES.values()), source=self.workers
        )
        _hover(plot, parts, *ROUTES)
        _legend(plot, dict(zip(ROUTES, parts, strict=True)))
        return plot

    def _bars(self, title: str) -> Any:
        plot = _plot(title, x_range=Range1d(start=0, end=1), y_range=self._labels)
        _in_bytes(plot.xaxis)
        plot.ygrid.visible = False
        return plot

    def _kernels_plot(self) -> Any:
        plot = _plot(
            "Tasks that ran a kernel, and why steps ran unfused",
            x_range=Range1d(start=0, end=1),
            y_range=FactorRange(),
            x_axis_label="tasks of the whole cluster",
        )
        plot.xaxis.ticker = AdaptiveTicker(min_interval=1, desired_num_ticks=5)
        plot.xaxis.formatter = NumeralTickFormatter(format="0,0")
        plot.ygrid.visible = False
        bars = plot.hbar(y="label", right="tasks", height=0.7, color="colour", source=self.kernels)
        rows = [("what", "@text"), ("tasks", "@tasks{0,0}")]
        plot.add_tools(HoverTool(renderers=[bars], tooltips=rows))
        return plot

    def _traffic_plot(self) -> Any:
        plot = _plot(
            "Traffic of the whole cluster, by route",
            x_range=Range1d(start=0, end=HISTORY_SECONDS),
            y_range=Range1d(start=0, end=1),
            x_axis_label="seconds since this page was opened",
        )
        _in_bytes(plot.yaxis, "/s")
        plot.xgrid.visible = False
        lines = {}
        for route, colour in ROUTES.items():
            plot.varea(x="time", y1=0, y2=route, color=colour, alpha=0.15, source=self.history)
            lines[route] = plot.line("time", route, color=colour, width=2, source=self.history)
        _legend(plot, lines)
        return plot

    def update(self) -> None:
        everyone = sorted(self._scheduler.workers.values(), key=lambda w: name_order(str(w.name)))
        ours = [worker for worker in everyone if worker.metrics.get(HEARTBEAT)]
        beats = [worker.metrics[HEARTBEAT] for worker in ours]
        names = [printable(str(worker.name)) for worker in ours]
        data: dict[str, Any] = {key: [beat[key] for beat in beats] for key in ("device", *_SIZES)}
        data |= {"name": names, "label": labels(names)}
        if data != self.workers.data:
            self._labels.factors = data["label"][::-1]
            self.workers.data = data
        for plot in (self._memory, self._sent):
            plot.yaxis.visible = len(ours) <= MOST_LABELS
        self._memory.x_range.end = _room_for(data["limit"])
        self._sent.x_range.end = _room_for([sum(beat[r] for r in ROUTES) for beat in beats])

        now = time.monotonic() - self._opened
        rates = self._rates.update({w.address: beat for w, beat in zip(ours, beats, strict=True)})
        self.history.stream({"time": [now], **{r: [rates[r]] for r in ROUTES}}, MOST_POINTS)
        start = max(0.0, now - HISTORY_SECONDS)
        self._traffic.x_range.update(start=start, end=max(now, HISTORY_SECONDS / 4))
        points = zip(*(self.history.data[key] for key in ("time", *ROUTES)), strict=True)
        self._traffic.y_range.end = _room_for([max(rest) for at, *rest in points if at >= start])
        self.summary.text = summary(beats, len(everyone) - len(ours))
        self._update_kernels(KernelCounts.total(beats))

    def _update_kernels(self, counts: KernelCounts) -> None:
        reasons = counts.reasons()[:MOST_REASONS_DRAWN]
        texts = ["ran a kernel", *(printable(reason) for reason, _ in reasons)]
        data: dict[str, Any] = {
            "label": labels(texts),
            "text": texts,
            "tasks": [counts.tasks, *(tasks for _, tasks in reasons)],
            "colour": [FUSED] + [UNFUSED] * len(reasons),
        }
        if data != self.kernels.data:
            self._kernels.y_range.factors = data["label"][::-1]
            self._kernels.x_range.end = _room_for(data["tasks"], least=5)
            self.kernels.data = data


class Rates:
    """Bytes a second by route. Each worker's clock is used, as heartbeats come unevenly."""

    def __init__(self) -> None:
        self._beats: dict[str, dict[str, Any]] = {}
        self._rates: dict[str, dict[str, float]] = {}

    def update(self, beats: dict[str, dict[str, Any]]) -> dict[str, float]:
        self._rates = {worker: rates for worker, rates in self._rates.items() if worker in beats}
        for worker, beat in beats.items():
            last = self._beats.get(worker, beat)
            if (seconds := beat["time"] - last["time"]) > 0:
                # The counts start again when the plugin is registered anew.
                self._rates[worker] = {r: max(0, beat[r] - last[r]) / seconds for r in ROUTES}
        self._beats = beats
        return {route: sum(rates[route] for rates in self._rates.values()) for route in ROUTES}


def labels(names: list[str]) -> list[str]:
    """Short forms of *names*, no two alike."""
    half, found = LONGEST_LABEL // 2, dict[str, None]()
    for name in names:
        label = name if len(name) <= LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"
        while label in found:
            label += "'"
        found[label] = None
    return list(found)


def summary(beats: list[dict[str, Any]], absent: int) -> str:
    if not beats:
        return "No worker has the dask-devbuf plugin."
    total = {key: format_bytes(sum(beat[key] for beat in beats)) for key in _SIZES}
    backends = " and ".join(sorted({beat["backend"] for beat in beats}))
    routes = Counter(beat["route"] for beat in beats)
    kernels = KernelCounts.total(beats)
    parts = [
        f"{len(beats)} worker{'s' * (len(beats) > 1)}, {backends} backend",
        ", ".join(f"{count} {route}" for route, count in sorted(routes.items())),
        f"{total['in_use']} of {total['limit']} in use",
        f"{total['pinned']} pinned",
        f"{total['spilled']} spilled",
        f"{kernels.compiled:,} kernel{'s' * (kernels.compiled != 1)} compiled "
        f"in {kernels.compile_seconds:.2f} s",
    ]
    return "  ·  ".join(parts + [f"{absent} without the plugin"] * bool(absent))


def _room_for(values: list[float], least: float = 2**20) -> float:
    return max([least, *values]) * 1.04


def _plot(title: str, **options: Any) -> Any:
    plot: Any = figure(
        title=title, tools="", toolbar_location=None, sizing_mode="stretch_both", **options
    )
    plot.update(
        min_border_left=16, min_border_right=32, min_border_bottom=44, outline_line_color=None
    )
    plot.title.text_font_size = "14px"
    plot.axis.minor_tick_line_color = plot.axis.major_tick_line_color = None
    plot.axis.axis_line_color = "#9aa1ab"
    plot.axis.major_label_text_font_size = "12px"
    plot.axis.axis_label_text_font_style = "normal"
    return plot


def _in_bytes(axis: Any, per: str = "") -> None:
    axis.ticker = AdaptiveTicker(
        base=1024, mantissas=[2**n for n in range(10)], desired_num_ticks=5
    )
    axis.formatter = CustomJSTickFormatter(code=_BYTES % {"x": "tick", "per": per})


def _hover(plot: Any, renderers: list[Any], *sizes: str) -> None:
    # Bokeh escapes a field's text unless its format is {safe}.
    rows = [("worker", "@name"), ("device", "@device")]
    rows += [(size.replace("_", " "), f"@{size}{{custom}}") for size in sizes]
    as_bytes = CustomJSHover(code=_BYTES % {"x": "value", "per": ""})
    formatters: Any = {f"@{size}": as_bytes for size in sizes}
    plot.add_tools(HoverTool(renderers=renderers, tooltips=rows, formatters=formatters))


def _legend(plot: Any, items: dict[str, Any]) -> None:
    legend = Legend(
        items=[(text, [renderer]) for text, renderer in items.items()],
        orientation="horizontal",
        location="center_left",
        border_line_color=None,
        label_text_font_size="12px",
        spacing=16,
    )
    legend.update(margin=0, padding=4)
    plot.add_layout(legend, "above")
