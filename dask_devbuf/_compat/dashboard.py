"""Adds a page to Dask's dashboard. tests/monitor/test_preload.py pins the private names."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distributed import Scheduler

from dask_devbuf._compat.patches import Feature, Patch

REFRESH_MILLISECONDS = 500


def add_page(path: str, load: Callable[[], Callable[..., Any]]) -> None:
    """Serve a page at *path* on the dashboards that this process starts from now on.

    *load* gives the page's class, whose instances have ``root`` and ``update``. Dask makes the
    menu entry and JupyterLab's from *path*. Nothing here imports Bokeh before Dask has.
    """

    def document(scheduler: Scheduler, extra: dict[str, Any], doc: Any) -> None:
        from distributed.dashboard.components.scheduler import individual_doc

        individual_doc(load(), REFRESH_MILLISECONDS, scheduler, extra, doc)

    # A scheduler calls this after it has imported its table of pages, if it has a dashboard,
    # and before Bokeh reads the table. A preload's dask_setup runs too late.
    def start_with_page(start_http_server: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if dashboard := sys.modules.get("distributed.dashboard.scheduler"):
            dashboard.applications[path] = document
        return start_http_server(*args, **kwargs)

    if Feature.DASHBOARD.is_on():
        Patch.DASHBOARD_START.wrap(ExitStack(), start_with_page)
