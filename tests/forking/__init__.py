"""Starts Dask's workers by forking a process that has already imported the libraries.

A spawned worker spends one to three seconds on imports, and a forked one about a tenth of that.
Tests of start-up itself must spawn their workers, as users do.
"""

import gc
import multiprocessing
import os
import socket
import sys
import threading
from contextlib import contextmanager
from multiprocessing import connection, forkserver
from pathlib import Path
from types import ModuleType

import dask
from distributed.utils import get_mp_context

HERE = Path(__file__).parent
METHOD = "distributed.worker.multiprocessing-method"
_PRELOADED = [
    "dask.dataframe",
    "xarray",
    "hypothesis",
    "dask_devbuf.array",
    "dask_devbuf.preload",
    "tests.probes",
]


@contextmanager
def forking_workers():
    """Fork the workers of the clusters that this process starts in a ``with`` block."""
    _pass_on_environment()
    with dask.config.set({METHOD: "forkserver"}):
        get_mp_context().set_forkserver_preload(_PRELOADED)
        yield


def environment(base=os.environ):
    """*base*, changed so that a Python script and its children fork their clusters' workers."""
    path = [HERE / "site", *filter(None, [base.get("PYTHONPATH")]), HERE.parents[1]]
    return {**base, "PYTHONPATH": os.pathsep.join(map(str, path))}


def fork_workers_from_here():
    """Make a copy of this process the fork server, if it is still safe to copy.

    The server that `multiprocessing` starts would have to repeat this process's imports.
    """
    devices = sys.modules.get("dask_devbuf._device.scheduler")
    has_used_a_device = devices and devices._default.cache_info().currsize
    if has_used_a_device or "ucxx" in sys.modules or threading.active_count() > 1:
        return
    server = forkserver._forkserver
    if server._forkserver_pid:
        return
    sys.stdout.flush()
    # Keep the libraries' objects out of later collections, which benchmarks run for every side.
    gc.freeze()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := connection.arbitrary_address("AF_UNIX"))
        listener.listen()
        # The server ends once every process has closed `alive`.
        watched, alive = os.pipe()
        if not (pid := os.fork()):
            try:
                os.close(alive)
                # Have each worker import the script again, as a spawned one does.
                sys.modules["__main__"] = ModuleType("__main__")
                forkserver.main(listener.detach(), watched, preload=[])
            finally:
                os._exit(0)
    os.close(watched)
    server._forkserver_address, server._forkserver_alive_fd = address, alive
    server._forkserver_pid = pid
    _pass_on_environment()
    dask.config.set({METHOD: "forkserver"})


def _pass_on_environment():
    """Give forked workers this process's current environment, as spawned ones have it.

    UCX and CuPy read their settings there. `multiprocessing` pickles `_config` for each child.
    """
    multiprocessing.current_process()._config["environment"] = _Environment()


class _Environment:
    def __reduce__(self):
        return _set_environment, (dict(os.environ),)


def _set_environment(variables):
    os.environ.clear()
    os.environ.update(variables)
    return _Environment()
