"""Streams and events. Events are numbered by *tickets*, so progress is often known with no call.

>>> from dask_devbuf._backends.host import HostBackend
>>> backend = HostBackend(0)
>>> queue = Queue(backend, "task-0", backend.new_stream())
>>> mark = queue.record()
>>> mark.ticket, mark.done, queue.passed
(1, True, 1)

`Event` and `DeviceQueue` are the public bases of `Mark` and `Queue`. Their `wait` and `synchronize`
delegate instead of being abstract, so that ``map(Event.wait, events)`` really waits.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from dask_devbuf._backends.protocol import Backend, Marker, Stream
from dask_devbuf._device.thread import this_thread


class Event(ABC):
    """The end of some queued work. Thread-safe."""

    @property
    @abstractmethod
    def done(self) -> bool:
        """Whether the work has finished."""

    def wait(self) -> None:
        """Block until the work has finished. Raises if it failed."""
        self._wait()

    @abstractmethod
    def _wait(self) -> None: ...


class DeviceQueue(ABC):
    """Runs the work given to it in order: a CUDA stream. Thread-safe."""

    name: str

    def synchronize(self) -> None:
        """Block until all work queued so far has finished. Raises if any failed."""
        self._synchronize()

    @abstractmethod
    def _synchronize(self) -> None: ...

    def __repr__(self) -> str:
        return f"<DeviceQueue {self.name}>"


class Mark(Event):
    def __init__(self, queue: Queue, ticket: int, marker: Marker) -> None:
        self.queue = queue
        self.ticket = ticket
        self.marker = marker

    @property
    def done(self) -> bool:
        queue = self.queue
        if queue.passed < self.ticket and queue.backend.passed(self.marker):
            queue.passed = max(queue.passed, self.ticket)
        return queue.passed >= self.ticket

    def _wait(self) -> None:
        queue = self.queue
        queue.backend.wait(self.marker)
        queue.passed = max(queue.passed, self.ticket)


class Queue(DeviceQueue):
    #: The ticket of the next event. Work queued so far is over once that event has passed.
    ticket: int
    #: A ticket known to have passed. A race may leave it too low, never too high.
    passed: int

    def __init__(self, backend: Backend, name: str, stream: Stream) -> None:
        self.name = name
        self.backend = backend
        self.stream = stream
        self.is_default = stream.ptr == 0
        self.ticket = 1
        self.passed = 0
        self._polled: tuple[int, Marker] = (0, None)
        self._lock = threading.Lock()

    def _synchronize(self) -> None:
        self.record().wait()

    def record(self) -> Mark:
        with self._lock:
            ticket = self.ticket
            self.ticket += 1
            return Mark(self, ticket, self.backend.record(self.stream))

    def wait_for(self, mark: Mark) -> None:
        """Order later work on this queue after *mark*."""
        if mark.queue is not self and mark.queue.passed < mark.ticket:
            self.backend.order(self.stream, mark.marker)

    def follow(self, other: Queue) -> None:
        """Order later work on this queue after all the work that is now on *other*."""
        # The device itself orders the default stream against the others.
        if other is not self and not (other.is_default or self.is_default):
            self.wait_for(other.record())

    def has_passed(self, ticket: int) -> bool:
        """Whether *ticket* has passed, without waiting. Records an event to poll if needed."""
        if self.passed >= ticket:
            return True
        polled = Mark(self, *self._polled)
        if polled.ticket < ticket:
            polled = self.record()
            self._polled = (polled.ticket, polled.marker)
        return polled.done

    @contextmanager
    def activate(self) -> Iterator[None]:
        previous, this_thread.queue = this_thread.queue, self
        try:
            with self.backend.activate(self.stream):
                yield
        finally:
            this_thread.queue = previous


def wait_for_all(marks: Iterable[Mark]) -> None:
    """Wait for every mark even if one raises, so that no error is left for a later task."""
    with ExitStack() as waits:
        for mark in marks:
            waits.callback(mark.wait)
