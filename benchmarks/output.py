"""Results as a table and as a plot."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dask.utils import format_bytes


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[f"{c:.3g}" if isinstance(c, float) else str(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _verdict(side: dict[str, Any]) -> str:
    if side["errors"]:
        return f"FAILED: {side['errors'][0]}"
    if not side.get("agrees", True):
        return "FAILED: the results differ"
    if not side["target"] or "ratio" not in side:
        return ""
    marks = zip(("floor", "goal"), side["target"], strict=False)
    return ", ".join(f"{n} {t} {'met' if side['ratio'] >= t else 'MISSED'}" for n, t in marks)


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
                    format_bytes(side["peak_rss"]),
                    side.get("ratio", "") if position else "",
                    _verdict(side),
                )
            )
    return table(rows)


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
