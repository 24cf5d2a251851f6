"""Lets a comm receive frames straight into memory that was set aside for them.

Dask's comms allocate each frame by size before any deserializer runs. While a `landing`
block is open, the frames that it lists are handed out in their place.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from dask_devbuf._compat import distributed as dask_internals
from dask_devbuf._compat import ucxx as ucxx_internals

#: Frames by whether they are host memory, and by size, in the order of the message.
_waiting: ContextVar[dict[tuple[bool, int], deque[Any]] | None] = ContextVar(
    "waiting", default=None
)


@contextmanager
def landing(frames: Iterable[Any]) -> Iterator[None]:
    """Offer *frames* to reads in this asyncio task. Small frames may still arrive elsewhere."""
    waiting: defaultdict[tuple[bool, int], deque[Any]] = defaultdict(deque)
    for frame in frames:
        waiting[isinstance(frame, memoryview), frame.nbytes].append(frame)
    token = _waiting.set(waiting)
    try:
        yield
    finally:
        # Callbacks scheduled meanwhile have copied the context, and would keep the frames.
        waiting.clear()
        _waiting.reset(token)


def _allocate(on_host: bool, allocate: Callable[[int], Any], nbytes: int) -> Any:
    waiting = _waiting.get()
    if waiting and (frames := waiting.get((on_host, nbytes))):
        return frames.popleft()
    return allocate(nbytes)


def hook_tcp(undo: ExitStack) -> None:
    dask_internals.wrap_tcp_allocator(undo, partial(_allocate, True))


def hook_ucx(undo: ExitStack) -> None:
    ucxx_internals.wrap_allocators(undo, partial(_allocate, True), partial(_allocate, False))
