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
    """How far an allocation goes before it fails."""

    #: It raises `DeviceNeeded`, so that the work can be done on another thread.
    FORBIDDEN = auto()
    FREE_ONLY = auto()
    SPILL = auto()
    #: It spills, and then waits for those who hold the rest.
    WAIT = auto()


class DeviceNeeded(BaseException):
    """Not an Exception, so that no deserializer on its way logs it or swallows it."""


class _ThisThread(threading.local):
    #: The queue that this thread's work goes to, if one of ours is active.
    queue: Queue | None = None
    #: Set while the thread works for a worker.
    scheduler: DeviceScheduler | None = None
    #: The blocks that the running `submit` call has ordered already.
    declared: tuple[object, ...] = ()
    effort: Effort = Effort.SPILL
    #: False where the thread must not wait for another's `submit`: on a loop, and in a spill.
    waits_for_buffers: bool = True
    #: The bytes in use, and those asked for, when another library was last told to try again.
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
