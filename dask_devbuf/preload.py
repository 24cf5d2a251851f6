"""The start-up hook: ``--preload dask_devbuf.preload``, for a worker or a scheduler."""

from distributed import Scheduler as _Scheduler
from distributed import Worker as _Worker

from dask_devbuf._compat import dashboard as _dashboard_internals
from dask_devbuf._compat.distributed import add_startup_plugin as _add_startup_plugin
from dask_devbuf._worker.plugin import DevbufPlugin as _DevbufPlugin


def dask_setup(server: object) -> None:
    """Give a worker the plugin, with the options of Dask's config, and a dashboard its page."""
    if isinstance(server, _Worker):
        _add_startup_plugin(server, _DevbufPlugin())
    elif isinstance(server, _Scheduler) and _dashboard_internals.bokeh_application(server):
        # This needs Bokeh, which is an extra.
        from dask_devbuf._monitor.dashboard import Devbuf

        _dashboard_internals.add_page(server, "/individual-devbuf", "Devbuf", Devbuf)
