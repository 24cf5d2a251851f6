"""The last minute of a cluster's rates, as the lines of a chart."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

HISTORY_SECONDS = 60
#: A chart's scale reaches at least this rate, so that a tiny rate does not fill it.
LOWEST_TOP = 2**20


class Chart(NamedTuple):
    #: The rate at the chart's upper edge.
    top: int
    #: For each flow that has moved anything, the points of an SVG polygon in a 100 by 100 box.
    areas: dict[str, str]


class History:
    def __init__(self) -> None:
        self._points: deque[tuple[float, Mapping[str, int]]] = deque()

    def add(self, now: float, rates: Mapping[str, int]) -> None:
        self._points.append((now, rates))
        while self._points[0][0] < now - HISTORY_SECONDS:
            self._points.popleft()

    def chart(self, flows: Iterable[str]) -> Chart:
        series = {flow: [rates.get(flow, 0) for _, rates in self._points] for flow in flows}
        peak = max(map(max, series.values()))
        top = max(LOWEST_TOP, 1 << int(peak).bit_length())
        now = self._points[-1][0]
        across = [f"{100 - 100 * (now - at) / HISTORY_SECONDS:.1f}" for at, _ in self._points]
        areas = {}
        for flow, values in series.items():
            if any(values):
                up = (f"{100 - 100 * value / top:.1f}" for value in values)
                corners = " ".join(map(",".join, zip(across, up, strict=True)))
                areas[flow] = f"{across[0]},100 {corners} 100,100"
        return Chart(top, areas)
