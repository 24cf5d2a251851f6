"""The start-up hook: ``--preload dask_devbuf.preload``, for a worker or a scheduler."""

from dask_devbuf._compat.dashboard import add_page as _add_page
from dask_devbuf._compat.ucx_guards import guard_connections as _guard_connections
from dask_devbuf._deploy.startup import set_up as _set_up


def dask_setup(server: object) -> None:
    """Give a worker the plugin, with the options of Dask's config."""
    _set_up(server)


def _load_page() -> type:
    # This needs Bokeh, which is an extra.
    from dask_devbuf._monitor.dashboard import Devbuf

    return Devbuf


# A server imports its preloads before it listens, and before it starts its dashboard.
_guard_connections()
_add_page("/individual-devbuf", _load_page)
