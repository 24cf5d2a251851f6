"""The page ``/individual-devbuf``. Import this only where Dask's dashboard runs: it needs Bokeh."""

from __future__ import annotations

import time
from typing import Any

from bokeh.models import Column, CustomJS
from bokeh.models.widgets.markups import Div
from distributed import Scheduler

from dask_devbuf._compat.dashboard import REFRESH_MILLISECONDS
from dask_devbuf._compat.distributed import heartbeat_seconds
from dask_devbuf._monitor import page
from dask_devbuf._monitor.heartbeats import read_heartbeats
from dask_devbuf._monitor.history import History

#: The longest time between refreshes, which otherwise follow a large cluster's slower heartbeats.
#: It must stay well under the delay after which page.css warns that the page is stale.
SLOWEST_SECONDS = 4.0


class Devbuf:
    """One browser's view, drawn from the workers' heartbeats.

    Bokeh would rebuild a part of the page at each change, and so clear any text selection in it.
    The Bokeh models are therefore hidden, and only carry the HTML to page.js.
    """

    def __init__(self, scheduler: Scheduler, **layout: Any) -> None:
        self._scheduler = scheduler
        self._history = History()
        self._called_at, self._due_at = time.monotonic(), 0.0
        self.parts = {name: Div(render_as_text=True, disable_math=True) for name in page.PARTS}
        children: list[Any] = list(self.parts.values())
        self.root = Column(children=children, visible=False)
        given = {"parts": self.parts, "stylesheet": page.STYLESHEET}
        self._draw = CustomJS(code=page.SCRIPT, args=given)
        self._is_attached = False
        for part in self.parts.values():
            part.js_on_change("text", self._draw)

    def update(self) -> None:
        now, usual = time.monotonic(), REFRESH_MILLISECONDS / 1000
        stalled, self._called_at = max(0.0, now - self._called_at - usual), now
        if self.root.document and not self._is_attached:
            # Draw at once, whether the browser loads the document before this update or after it.
            self.root.document.js_on_event("document_ready", self._draw)
            self._is_attached, self._due_at = True, now
        if now < self._due_at:
            return
        beats = read_heartbeats(self._scheduler, time.time(), stalled)
        self._due_at = now + min(heartbeat_seconds(beats.workers), SLOWEST_SECONDS) - usual / 2
        for name, text in page.render(beats, self._history, now).items():
            self.parts[name].text = text
