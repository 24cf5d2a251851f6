"""Keeps a failure from holding device memory until the next garbage collection.

Reporting an exception leaves its frames in a reference cycle, and with them the arrays.
"""

from __future__ import annotations

import asyncio
import dis
import gc
import traceback
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType

#: Seconds from a failed transfer to a garbage collection. Failures in between share the collection.
COLLECT_AFTER = 0.5

_YIELDS = dis.opmap["YIELD_VALUE"]
_collection_due = -COLLECT_AFTER


def drop_locals(error: BaseException) -> None:
    """Clear the locals of the finished frames of *error* and its causes. Tracebacks still print."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen.add(id(each))
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # Clearing a running frame raises, and clearing a suspended one closes its generator.
            with suppress(RuntimeError):
                if not _is_suspended(frame):
                    frame.clear()
        if isinstance(each, AttributeError):
            each.obj = None
        grouped = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        pending += [each.__cause__, each.__context__, *grouped]


def _is_suspended(frame: FrameType) -> bool:
    return frame.f_code.co_code[frame.f_lasti] == _YIELDS


def clean_up_after_transfer(error: BaseException) -> None:
    """Free a failed transfer's data. Dask's log keeps *error*, and a broken comm is in a cycle."""
    drop_locals(error)
    # The socket error's traceback reaches the transferred data through its callers' frames.
    if isinstance(error.__cause__, OSError):
        error.__cause__.__traceback__ = None
    collect_soon()


def collect_soon() -> None:
    """Schedule a garbage collection, unless one is due already. Call this on the event loop."""
    global _collection_due
    loop = asyncio.get_running_loop()
    if loop.time() >= _collection_due:
        _collection_due = loop.time() + COLLECT_AFTER
        loop.call_at(_collection_due, gc.collect)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """*error*, and the chain of errors that it was explicitly raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__
