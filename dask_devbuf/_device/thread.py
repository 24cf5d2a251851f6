"""What the current thread is doing on the device, and what it may do to get memory."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dask_devbuf._device.queue import Queue
    from dask_devbuf._device.scheduler import DeviceScheduler


class Effort(Enum):
    """What a thread may do to get device memory before its allocation fails."""

    #: Any allocation raises `DeviceNeeded`, so that the work can be moved to another thread.
    FORBIDDEN = auto()
    FREE_ONLY = auto()
    SPILL = auto()
    #: Spill, and then wait for other holders to free memory.
    WAIT = auto()


class DeviceNeeded(BaseException):
    """A forbidden allocation. It is no Exception, so that no deserializer logs or swallows it."""


class _ThisThread(threading.local):
    #: The queue that this thread's work goes to, if one of ours is active.
    queue: Queue | None = None
    #: The worker's DeviceScheduler, while the thread works for a worker.
    scheduler: DeviceScheduler | None = None
    #: The blocks that the running `submit` call has ordered already.
    declared: tuple[object, ...] = ()
    effort: Effort = Effort.SPILL
    #: False if the thread must not wait for another's `submit`: on an event loop, or in a spill.
    waits_for_buffers: bool = True
    #: The bytes in use and the bytes requested when `make_room` last allowed a plain retry.
    retried: tuple[int, int] | None = None


this_thread = _ThisThread()


@contextmanager
def thread_state(**settings: object) -> Iterator[None]:
    """Set attributes of `this_thread` for the length of a ``with`` block."""
    before = {name: getattr(this_thread, name) for name in settings}
    vars(this_thread).update(settings)
    try:
        yield
    finally:
        vars(this_thread).update(before)
