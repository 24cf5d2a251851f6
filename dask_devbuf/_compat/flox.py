"""Lets a task take over flox's grouped reductions of one chunk.

flox has a fixed list of engines. tests/compat pins the function that picks from it.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dask_devbuf._compat.patches import Patch


class _Running(threading.local):
    #: Is given flox's own function, and then its arguments.
    aggregate: Callable[..., Any] | None = None


running = _Running()
_lock = threading.Lock()


def _aggregate(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if running.aggregate is None or len(args) != 2:
        return stock(*args, **kwargs)
    return running.aggregate(stock, *args, **kwargs)


def hook_if_imported() -> None:
    """A task that uses flox has imported it by the time it is run."""
    if "flox.core" in sys.modules:
        with _lock:
            _hook()


@functools.cache
def _hook() -> None:
    # It stays, since outside our tasks it only passes calls on.
    Patch.FLOX_AGGREGATE.wrap_everywhere(ExitStack(), _aggregate)
