"""The start-up hook: ``--preload dask_devbuf.preload``, for a worker or a scheduler."""

from distributed import Scheduler as _Scheduler
from distributed import Worker as _Worker

from dask_devbuf._compat.dashboard import add_page as _add_page
from dask_devbuf._compat.distributed import add_startup_plugin as _add_startup_plugin
from dask_devbuf._compat.ucx_guards import guard_connections as _guard_connections
from dask_devbuf._compat.ucxx import is_ucx as _is_ucx
from dask_devbuf._worker.plugin import DevbufPlugin as _DevbufPlugin


def dask_setup(server: object) -> None:
    """Give a worker the plugin, with the options of Dask's config."""
    if isinstance(server, _Worker):
        _add_startup_plugin(server, _DevbufPlugin())
    elif isinstance(server, _Scheduler) and _is_ucx(server.address):
        _guard_connections()


def _load_page() -> type:
    # This needs Bokeh, which is an extra.
    from dask_devbuf._monitor.dashboard import Devbuf

    return Devbuf


# A scheduler imports its preloads before it starts its dashboard.
_add_page("/individual-devbuf", _load_page)
