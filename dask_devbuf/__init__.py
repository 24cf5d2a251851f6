"""Pooled device buffers, spilling and fast array operations for Dask on GPUs."""

import typing as _typing

from dask_devbuf._accounting import MemAlloc
from dask_devbuf._comm import serializers as _serializers
from dask_devbuf._comm.buffer import CommunicationBuffer
from dask_devbuf._deploy import ucx_peers as _ucx_peers
from dask_devbuf._deploy.local import local_cluster
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.queue import DeviceQueue, Event
from dask_devbuf._device.scheduler import DeviceScheduler, get_device_scheduler
from dask_devbuf._errors import OutOfDeviceMemory
from dask_devbuf._monitor import metrics as _metrics
from dask_devbuf._monitor.report import report
from dask_devbuf._stretched.buffer import StretchedBuffer
from dask_devbuf._worker import agent as _agent
from dask_devbuf._worker.plugin import DevbufPlugin

__all__ = [
    "CommunicationBuffer",
    "DevbufPlugin",
    "DeviceBuffer",
    "DeviceContext",
    "DeviceQueue",
    "DeviceScheduler",
    "Event",
    "MemAlloc",
    "OutOfDeviceMemory",
    "RecyclingPool",
    "StretchedBuffer",
    "get_device_scheduler",
    "local_cluster",
    "report",
]

# A message names the type of what it carries, so receiving one imports this package.
_serializers.register()
_agent.extensions += _metrics.publish, _ucx_peers.guard_peers

if not _typing.TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Dask asks for ``random``, which is not public, when it draws on our backend."""
        if name != "random":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from dask_devbuf.array._interop.random import NAMESPACE

        return NAMESPACE
