"""What the preload does for each kind of server."""

from __future__ import annotations

import os
from contextlib import ExitStack

from distributed import Nanny, Scheduler, Worker

from dask_devbuf._compat.distributed import add_startup_plugin
from dask_devbuf._compat.shuffle_disk import SharedDisk
from dask_devbuf._deploy import pod
from dask_devbuf._deploy.certificates import CertificateWatch
from dask_devbuf._scheduler import scaling
from dask_devbuf._worker.plugin import DevbufPlugin


def set_up(server: object) -> None:
    if not isinstance(server, Worker | Nanny | Scheduler):
        return
    CertificateWatch(server, "scheduler" if isinstance(server, Scheduler) else "worker").start()
    if isinstance(server, Worker):
        add_startup_plugin(server, DevbufPlugin())
        if pod.is_a_pod():
            SharedDisk(server).enforce(ExitStack())
    elif isinstance(server, Nanny):
        if pod.is_a_pod():
            pod.keep_worker(server)
    elif address := os.environ.get(scaling.ADDRESS):
        server.add_plugin(scaling.Scaling(server, address))
