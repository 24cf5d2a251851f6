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
from dask_devbuf._monitor.heartbeats import listen
from dask_devbuf._monitor.history import History

#: Large clusters have slower heartbeats, and the page slows down with them as far as this. Its
#: stylesheet says that it is stale if it goes for much longer without a change.
SLOWEST_SECONDS = 4.0


class Devbuf:
    """One browser's view, drawn from the workers' heartbeats.

    Bokeh would rebuild a part at each change, and so end any selection in it. Its models are
    therefore hidden, and only carry the HTML to the page's own script.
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
            # The browser draws at once, whether it loads the document before this or after.
            self.root.document.js_on_event("document_ready", self._draw)
            self._is_attached, self._due_at = True, now
        if now < self._due_at:
            return
        heard = listen(self._scheduler, time.time(), stalled)
        self._due_at = now + min(heartbeat_seconds(heard.workers), SLOWEST_SECONDS) - usual / 2
        for name, text in page.render(heard, self._history, now).items():
            self.parts[name].text = text
