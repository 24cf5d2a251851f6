"""Results as a table and as a plot."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask.utils import format_bytes

from benchmarks.harness import Measurement


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[f"{c:.3g}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _duration(seconds: float) -> str:
    unit, scale = (
        ("s", 1) if seconds >= 0.999 else ("ms", 1e3) if seconds >= 0.999e-3 else ("us", 1e6)
    )
    return f"{seconds * scale:.3g} {unit}"


def progress_line(name: str, label: str, found: Measurement) -> str:
    if found.skipped or found.errors:
        return f"{name}, {label}: {found.skipped or found.errors[0]}"
    return f"{name}, {label}: {_duration(statistics.median(found.seconds))}"


def _verdict(side: dict[str, Any]) -> str:
    if side["skipped"]:
        return f"skipped: {side['skipped']}"
    if side["errors"]:
        return f"FAILED: {side['errors'][0]}"
    if not side.get("agrees", True):
        return "FAILED: the results differ"
    return _judge(side["ratio"], side["target"]) if "ratio" in side else ""


def _judge(ratio: float, target: Sequence[float]) -> str:
    marks = zip(("floor", "goal"), target, strict=False)
    return ", ".join(
        f"{name} {mark} {'met' if ratio >= mark else 'MISSED'}" for name, mark in marks
    )


def results_table(results: list[dict[str, Any]]) -> str:
    rows: list[Sequence[object]] = [("case", "side", "median", "range", "peak RSS", "ratio", "")]
    for case in results:
        for position, side in enumerate(case["sides"]):
            seconds = side["seconds"]
            rows.append(
                (
                    "" if position else case["name"],
                    side["label"],
                    _duration(side["median"]) if seconds else "",
                    f"{_duration(min(seconds))} to {_duration(max(seconds))}" if seconds else "",
                    format_bytes(side["peak_rss"]) if side["peak_rss"] else "",
                    side.get("ratio", "") if position else "",
                    _verdict(side),
                )
            )
    return table(rows)


def kernels_table(results: list[dict[str, Any]]) -> str:
    """What our side compiled in its first run, and what ran as a kernel in its last."""
    rows: list[Sequence[object]] = []
    for case in results:
        if kernels := case["sides"][0]["kernels"]:
            first, last = kernels["first"], kernels["last"]
            reasons = sorted(last["unfused"].items(), key=lambda item: -item[1])
            unfused = "; ".join(f"{reason}: {tasks}" for reason, tasks in reasons)
            compiled = f"{first['compiled']} in {_duration(first['compile_seconds'])}"
            rows.append((case["name"], last["tasks"], compiled, unfused))
    headings = ("case", "tasks with a kernel", "compiled", "tasks with an unfused step")
    return table([headings, *rows]) if rows else ""


def means_table(means: list[dict[str, Any]]) -> str:
    rows = [
        (
            mean["group"],
            mean["label"],
            f"{mean['measured']} of {mean['cases']}",
            mean["ratio"],
            _judge(mean["ratio"], mean["target"]),
        )
        for mean in means
    ]
    return table([("group", "beside", "cases", "geometric mean", ""), *rows]) if rows else ""


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    """Draw our speed as a multiple of each other side's, with the spread of their runs."""
    from matplotlib.figure import Figure

    bars = [(c, side) for c in results for side in c["sides"][1:] if "ratio" in side]
    figure = Figure(figsize=(9, 1.2 + 0.42 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for row, (case, side) in enumerate(bars):
        ours, theirs, ratio = case["sides"][0]["seconds"], side["seconds"], side["ratio"]
        low, high = min(theirs) / max(ours), max(theirs) / min(ours)
        axes.errorbar(ratio, row, xerr=[[ratio - low], [high - ratio]], fmt="o", color="#1f6fb2")
        axes.annotate(f"{ratio:.2f}", (high, row), (5, -3), textcoords="offset points")
    axes.set_yticks(range(len(bars)), [f"{c['title']}\n{s['label']}" for c, s in bars], fontsize=8)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(
        xscale="log", xlabel="dask-devbuf's speed, in multiples of the other side's", title=title
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
