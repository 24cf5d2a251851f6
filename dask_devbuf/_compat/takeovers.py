"""Lets a task take over a function that a library calls from inside one of its steps.

A patch stays once it is made, since outside our tasks it only passes calls on.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from types import MappingProxyType
from typing import Any

from dask_devbuf._compat.patches import Patch

#: A handler is given the library's own function, and then its arguments.
Handlers = Mapping[Patch, Callable[..., Any]]

#: For each, a module of its library and a name which that has once it is fully imported.
_WAITING = {
    Patch.FLOX_AGGREGATE: ("flox", "groupby_reduce"),
    Patch.FLOX_COMBINE: ("flox.dask", "_unify_chunks"),
    Patch.CORRELATE_1D: ("scipy.ndimage", "gaussian_filter"),
    Patch.LABEL: ("scipy.ndimage", "label"),
}


class _Running(threading.local):
    handlers: Handlers = MappingProxyType({})


_running = _Running()
_lock = threading.Lock()


def hand_over(handlers: Handlers) -> Handlers:
    """Give this thread's calls to *handlers*, and return those that it had."""
    before, _running.handlers = _running.handlers, handlers
    return before


def patch_imported_libraries() -> None:
    """A task that uses a library has imported it by the time that it is run."""
    for patch, (module, name) in _WAITING.copy().items():
        if hasattr(sys.modules.get(module), name):
            with _lock:
                if patch in _WAITING:
                    # A release that lacks the name runs as it is.
                    with suppress(ImportError, AttributeError):
                        patch.wrap_everywhere(ExitStack(), functools.partial(_call, patch))
                    del _WAITING[patch]


def _call(patch: Patch, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if handler := _running.handlers.get(patch):
        return handler(stock, *args, **kwargs)
    return stock(*args, **kwargs)
