"""Streams and events, with tickets that tell cheaply how far a stream has come."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dask_devbuf._backends.protocol import Backend, Marker, Stream

if TYPE_CHECKING:
    from dask_devbuf._device.scheduler import DeviceScheduler


class _ThisThread(threading.local):
    #: The queue that this thread's work goes to, if one of ours is active.
    queue: DeviceQueue | None = None
    #: Set while the thread runs a task.
    scheduler: DeviceScheduler | None = None
    #: The last event on each queue that the running task has submitted to.
    submitted: dict[DeviceQueue, Event] | None = None
    #: The blocks that the running `submit` call has ordered already.
    declared: tuple[object, ...] = ()


this_thread = _ThisThread()


class Event:
    """The end of some queued work. Thread-safe."""

    def __init__(self, queue: DeviceQueue, ticket: int, marker: Marker) -> None:
        self._queue = queue
        self._ticket = ticket
        self._marker = marker

    @property
    def done(self) -> bool:
        """Whether the work has finished."""
        queue = self._queue
        if queue._passed < self._ticket and queue._backend.passed(self._marker):
            queue._passed = max(queue._passed, self._ticket)
        return queue._passed >= self._ticket

    def wait(self) -> None:
        """Block until the work has finished. Raises if it failed."""
        queue = self._queue
        queue._backend.wait(self._marker)
        queue._passed = max(queue._passed, self._ticket)


class DeviceQueue:
    """Runs the work given to it in order: a CUDA stream. Thread-safe."""

    name: str
    #: The ticket of the next event. Work queued so far is over once that event has passed.
    _ticket: int
    #: A ticket known to have passed. A race may leave it too low, never too high.
    _passed: int

    def __init__(self, backend: Backend, name: str, stream: Stream) -> None:
        self.name = name
        self._backend = backend
        self._stream = stream
        self._is_default = stream.ptr == 0
        self._ticket = 1
        self._passed = 0
        self._polled: tuple[int, Marker] = (0, None)
        self._lock = threading.Lock()

    def synchronize(self) -> None:
        """Block until all work queued so far has finished. Raises if any failed."""
        self._record().wait()

    def _record(self) -> Event:
        with self._lock:
            ticket = self._ticket
            self._ticket += 1
            return Event(self, ticket, self._backend.record(self._stream))

    def _wait_for(self, event: Event) -> None:
        """Order later work on this queue after *event*."""
        if event._queue is not self and event._queue._passed < event._ticket:
            self._backend.order(self._stream, event._marker)

    def _follow(self, other: DeviceQueue) -> None:
        """Order later work on this queue after all that is now on *other*."""
        # The device itself orders the default stream against the others.
        if other is not self and not (other._is_default or self._is_default):
            self._wait_for(other._record())

    def _has_passed(self, ticket: int) -> bool:
        """Poll for *ticket*, recording its event if nobody has."""
        if self._passed >= ticket:
            return True
        polled = Event(self, *self._polled)
        if polled._ticket < ticket:
            polled = self._record()
            self._polled = (polled._ticket, polled._marker)
        return polled.done

    @contextmanager
    def _activate(self) -> Iterator[None]:
        previous, this_thread.queue = this_thread.queue, self
        try:
            with self._backend.activate(self._stream):
                yield
        finally:
            this_thread.queue = previous

    def __repr__(self) -> str:
        return f"<DeviceQueue {self.name}>"
