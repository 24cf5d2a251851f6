"""Lets a task take over a function that a library calls from inside one of its steps.

A patch stays once it is made, since outside our tasks it only passes calls on.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

from dask_devbuf._compat.patches import Feature, Patch

#: A handler is given the library's own function, and then its arguments.
Handlers = Mapping[Patch, Callable[..., Any]]

#: The features that are still to be applied, and the module whose import each waits for.
_WAITING = {Feature.FLOX: "flox", Feature.FLOX_MERGES: "flox.dask", Feature.SCIPY: "scipy.ndimage"}


class _Running(threading.local):
    handlers: Handlers = MappingProxyType({})


_running = _Running()
_lock = threading.Lock()


def hand_over(handlers: Handlers) -> Handlers:
    """Route this thread's patched calls to *handlers*, and return its previous handlers."""
    before, _running.handlers = _running.handlers, handlers
    return before


def patch_imported_libraries() -> None:
    """Patch the libraries that have been imported. Unpickling a task imports those it uses."""
    for feature, name in _WAITING.copy().items():
        # Python sets `_initializing` while a thread is still importing the module.
        if (module := sys.modules.get(name)) and not getattr(module.__spec__, "_initializing", 0):
            with _lock:
                if feature in _WAITING and feature.is_on():
                    for patch in feature.patches():
                        patch.wrap_everywhere(ExitStack(), functools.partial(_call, patch))
                _WAITING.pop(feature, None)


def _call(patch: Patch, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if handler := _running.handlers.get(patch):
        return handler(stock, *args, **kwargs)
    return stock(*args, **kwargs)
