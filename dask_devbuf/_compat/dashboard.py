"""The dashboard's use of private names of Dask's. tests/cluster/test_dashboard.py pins each."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distributed import Scheduler

from dask_devbuf._compat.patches import put


def bokeh_application(scheduler: Scheduler) -> Any:
    """The scheduler's dashboard; None if that is switched off or lacks Bokeh."""
    applications = scheduler.http_application.applications
    return next((app for app in applications if hasattr(app, "app_paths")), None)


def add_page(scheduler: Scheduler, path: str, title: str, page: Callable[..., Any]) -> None:
    """Serve ``page(scheduler, sizing_mode=...)``, which has ``root`` and ``update``, at *path*."""
    from distributed.dashboard import scheduler as dashboard
    from distributed.dashboard.components.scheduler import individual_doc

    old = bokeh_application(scheduler)
    if path in old.app_paths:
        return
    menu = dashboard.template_variables(scheduler)["plots"]
    menu.append({"url": path.strip("/"), "name": title})
    menu.sort(key=lambda entry: entry["name"])

    # Bokeh fixes its pages when it starts, which is before any preload runs. A second
    # application beside it would be missing from the list that JupyterLab reads.
    scheduler.http_application.applications.remove(old)
    old.stop(wait=False)
    with ExitStack() as undo:
        put(undo, dashboard.applications, path, individual_doc(page, 500))
        dashboard.connect(scheduler.http_application, scheduler.http_server, scheduler, old.prefix)
