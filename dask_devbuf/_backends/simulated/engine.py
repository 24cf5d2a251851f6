"""Runs queued work late, in a seeded order that honours only streams and events."""

from __future__ import annotations

import itertools
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

#: The probability that a step of a wait runs the awaited stream, if it is ready, and no other.
AWAITED_FIRST = 0.75
#: A stream with this much work on it is drained, as a driver's launch queue would be.
QUEUE_DEPTH = 1024


class Marker(NamedTuple):
    stream: Stream
    position: int

    @property
    def passed(self) -> bool:
        return self.stream.finished >= self.position


class Stream:
    def __init__(self, ptr: int, blocking: bool = True) -> None:
        self.ptr = ptr
        #: Whether the stream's work is ordered against the default stream's, with no event.
        self.blocking = blocking
        self.work: deque[tuple[Callable[[], object] | None, list[Marker]]] = deque()
        self.finished = 0
        self.error: Exception | None = None

    def end(self) -> Marker:
        return Marker(self, self.finished + len(self.work))

    def ready(self) -> bool:
        return bool(self.work) and all(marker.passed for marker in self.work[0][1])


class Engine:
    """The process's one simulated GPU. Thread-safe."""

    def __init__(self) -> None:
        self.default = Stream(0)
        self._busy: dict[int, Stream] = {}
        self._ids = itertools.count(1)
        self._random = random.Random(0)
        self._lock = threading.RLock()
        self._thread = threading.local()

    def seed(self, seed: int) -> None:
        self._random.seed(seed)

    def new_stream(self, *, blocking: bool = True) -> Stream:
        return Stream(next(self._ids), blocking)

    @property
    def current(self) -> Stream:
        return getattr(self._thread, "stream", self.default)

    @contextmanager
    def activate(self, stream: Stream) -> Iterator[None]:
        previous, self._thread.stream = self.current, stream
        try:
            yield
        finally:
            self._thread.stream = previous

    def enqueue(self, stream: Stream, work: Callable[[], object] | None, *after: Marker) -> Marker:
        """Queue *work* (or nothing) behind the markers *after*, and return a marker of its end."""
        with self._lock:
            if stream is self.default:
                implied = [other for other in self._busy.values() if other.blocking]
            else:
                implied = [self.default] if stream.blocking else []
            stream.work.append((work, [*after, *(other.end() for other in implied)]))
            self._busy[stream.ptr] = stream
            end = stream.end()
            if len(stream.work) >= QUEUE_DEPTH:
                self._run_until(end)
            return end

    def outlive_work(self, memory: object) -> None:
        """Keep *memory* mapped for work that is queued, so a late use reads poison."""
        with self._lock:
            for stream in self._busy.values():
                stream.work.append((lambda: memory, []))

    def drain_default(self) -> None:
        """Run the default stream's work. An error in it is kept for the next `wait`."""
        with self._lock:
            self._run_until(self.default.end())

    def poll(self, marker: Marker) -> bool:
        with self._lock:
            while not marker.passed and self._random.random() < 0.5:
                self._step(marker.stream)
            # A mark on a stream that has nothing else to do is passed at once.
            stream = marker.stream
            while not marker.passed and stream.ready() and stream.work[0][0] is None:
                self._run_next(stream)
            return marker.passed

    def wait(self, marker: Marker) -> None:
        with self._lock:
            self._run_until(marker)
            error, marker.stream.error = marker.stream.error, None
        if error:
            raise error

    def synchronize(self) -> None:
        self.wait(self.enqueue(self.current, None))

    def synchronize_device(self) -> None:
        """Wait for every stream, blocking or not. Raises if any of that work failed."""
        with self._lock:
            ends = [stream.end() for stream in (self.default, *self._busy.values())]
            for end in ends:
                self._run_until(end)
            for end in ends:
                self.wait(end)

    def _run_until(self, marker: Marker) -> None:
        while not marker.passed:
            self._step(marker.stream)

    def _step(self, wanted: Stream) -> None:
        if not (wanted.ready() and self._random.random() < AWAITED_FIRST):
            wanted = self._random.choice([s for s in self._busy.values() if s.ready()])
        self._run_next(wanted)

    def _run_next(self, stream: Stream) -> None:
        work, _ = stream.work.popleft()
        stream.finished += 1
        if not stream.work:
            del self._busy[stream.ptr]
        if work is not None:
            try:
                with np.errstate(all="ignore"):
                    work()
            except Exception as error:
                stream.error = stream.error or error


engine = Engine()
