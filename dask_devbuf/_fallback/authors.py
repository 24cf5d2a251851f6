"""Finds out whose code a step runs, and whether that does anything but compute a result.

Only a step that is known to be pure may be tried more than once.
"""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Iterable, Iterator
from enum import IntEnum
from types import ModuleType
from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._compat.patches import unpatched
from dask_devbuf._fallback import effects
from dask_devbuf._fallback.origins import is_function, library_module


class Author(IntEnum):
    """A step has the highest of those of its parts."""

    #: Its code is pure, and runs on NumPy arrays.
    LIBRARY = 0
    #: The same, but it was chosen for device arrays.
    DEVICE_LIBRARY = 1
    #: A user's code, or a library's that is not known to be pure.
    UNPROVEN = 2


_DEVICE_LIBRARIES = frozenset({"cupy", "cupy_backends", "cupyx", "dask_devbuf"})
#: SciPy's own distributions hold no user's code, but have methods that belong to no module.
_SEALED = ("scipy.stats._continuous_distns", "scipy.stats._discrete_distns")
#: A step that leads to more objects than this is not searched to its end.
MOST_OBJECTS = 100_000
_PLAIN = (bool, int, float, complex, str, bytes, slice, type(None), np.generic, np.dtype)


def author_of(parts: Iterable[Any]) -> Author:
    """*parts* are a function and its arguments, any of which may hide further functions."""
    pending, seen, found = list(parts), {}, Author.LIBRARY
    while pending and found is not Author.UNPROVEN:
        part = unpatched(pending.pop())
        if type(part) in weakref.ProxyTypes:
            return Author.UNPROVEN
        if id(part) in seen or is_data(part):
            continue
        seen[id(part)] = part
        if len(seen) > MOST_OBJECTS:
            return Author.UNPROVEN
        found = max(found, _author_of_part(part))
        pending += inside(part)
    return found


def is_users(func: Any) -> bool:
    """Whether *func* itself is no library's. Unlike `author_of`, this looks no deeper."""
    return library_module(unpatched(func)) is None


def _author_of_part(part: Any) -> Author:
    module = library_module(part)
    # The first try may take items from an iterator.
    if module is None or isinstance(part, Iterator) or not effects.is_pure(module, part):
        return Author.UNPROVEN
    is_for_device = module.partition(".")[0] in _DEVICE_LIBRARIES
    return Author.DEVICE_LIBRARY if is_for_device else Author.LIBRARY


def is_data(part: object) -> bool:
    return isinstance(part, (*_PLAIN, np.ndarray)) or backend_of(part) is not None


def inside(part: Any) -> list[Any]:
    """What *part* holds. For a function that leaves out its globals."""
    if is_function(part):
        return [part.__closure__, part.__defaults__, part.__kwdefaults__]
    if isinstance(part, type | ModuleType) or type(part).__module__ in _SEALED:
        return []
    if type(part) is type(np.sum):
        return [inspect.unwrap(part)]
    return gc.get_referents(part)
