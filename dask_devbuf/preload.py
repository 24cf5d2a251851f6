"""The start-up hook: ``dask worker --preload dask_devbuf.preload``."""

from distributed import Worker as _Worker

from dask_devbuf._cluster.dask_internals import add_startup_plugin as _add_startup_plugin
from dask_devbuf._cluster.plugin import DevbufPlugin as _DevbufPlugin


def dask_setup(server: object) -> None:
    """Install the plugin on a worker, with the options of Dask's config."""
    if isinstance(server, _Worker):
        _add_startup_plugin(server, _DevbufPlugin())
