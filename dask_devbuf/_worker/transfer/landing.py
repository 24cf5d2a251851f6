"""Lets a comm receive frames straight into memory that was set aside for them.

Dask's comms allocate each frame by size before any deserializer runs. While a `landing`
block is open, the frames that it lists are handed out in their place.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

#: Frames by whether they are host memory, and by size, in the order of the message.
_waiting: ContextVar[dict[tuple[bool, int], deque[Any]] | None] = ContextVar(
    "waiting", default=None
)
_are_complete: ContextVar[bool] = ContextVar("frames_are_complete", default=False)


@contextmanager
def landing(frames: Iterable[Any]) -> Iterator[None]:
    """Have this asyncio task's reads fill idle *frames*. A comm may ignore the small ones."""
    waiting: defaultdict[tuple[bool, int], deque[Any]] = defaultdict(deque)
    for frame in frames:
        waiting[isinstance(frame, memoryview), frame.nbytes].append(frame)
    token = _waiting.set(waiting)
    try:
        with complete_frames():
            yield
    finally:
        # Callbacks scheduled meanwhile have copied the context, and would keep the frames.
        waiting.clear()
        _waiting.reset(token)


@contextmanager
def complete_frames() -> Iterator[None]:
    """Promise that no work is pending on the device frames that this asyncio task sends."""
    token = _are_complete.set(True)
    try:
        yield
    finally:
        _are_complete.reset(token)


def allocate_frame(on_host: bool, allocate: Callable[[int], Any], nbytes: int) -> Any:
    """Wraps a comm's allocator, to hand out a frame that was set aside if one has this size."""
    waiting = _waiting.get()
    if waiting and (frames := waiting.get((on_host, nbytes))):
        return frames.popleft()
    if waiting and not on_host:
        _are_complete.set(False)
    return allocate(nbytes)


def synchronize_unless_complete(synchronize: Callable[..., None], *args: Any) -> None:
    """Skip UCXX's wait for the whole device, which blocks the loop, if no work is pending."""
    if not _are_complete.get():
        synchronize(*args)
