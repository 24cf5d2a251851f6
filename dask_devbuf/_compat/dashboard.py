"""The dashboard's use of private names of Dask's. tests/monitor/test_preload.py pins each."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from distributed import Scheduler

from dask_devbuf._compat.patches import Patch

REFRESH_MILLISECONDS = 500


def add_page(path: str, load: Callable[[], Callable[..., Any]]) -> None:
    """Serve a page at *path* on the dashboards that this process starts from now on.

    *load* gives the page's class, whose instances have ``root`` and ``update``. Dask makes the
    menu entry and JupyterLab's from *path*. Nothing here imports Bokeh before Dask has.
    """
    start_http_server = Patch.DASHBOARD_START.get(Scheduler)

    def document(scheduler: Scheduler, extra: dict[str, Any], doc: Any) -> None:
        from distributed.dashboard.components.scheduler import individual_doc

        individual_doc(load(), REFRESH_MILLISECONDS, scheduler, extra, doc)

    # A scheduler calls this after it has imported its table of pages, if it has a dashboard,
    # and before Bokeh reads the table. A preload's dask_setup runs too late.
    @functools.wraps(start_http_server)
    def start_with_page(*args: Any, **kwargs: Any) -> Any:
        if dashboard := sys.modules.get("distributed.dashboard.scheduler"):
            dashboard.applications[path] = document
        return start_http_server(*args, **kwargs)

    Patch.DASHBOARD_START.set(start_with_page, Scheduler)
