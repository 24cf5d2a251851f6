"""Finds out whose code a step runs, and whether that does anything but compute a result.

Only a step that is known to be pure may be tried more than once.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._closures import Walk, held_by
from dask_devbuf._compat.wrapping import unpatched
from dask_devbuf._fallback import effects
from dask_devbuf._fallback.origins import library_module


class Author(IntEnum):
    """Whose code an object is. The author of a step is the highest among its parts."""

    #: A library's pure code, which runs on NumPy arrays.
    LIBRARY = 0
    #: A library's pure code that needs device arrays.
    DEVICE_LIBRARY = 1
    #: A user's code, or a library's that is not known to be pure.
    UNPROVEN = 2


_DEVICE_LIBRARIES = frozenset({"cupy", "cupy_backends", "cupyx", "dask_devbuf"})
#: A step that leads to more objects than this counts as unproven.
MOST_OBJECTS = 100_000
_PLAIN = (bool, int, float, complex, str, bytes, slice, type(None), np.generic, np.dtype)


def author_of(parts: Iterable[Any]) -> Author:
    """Judge a function and its arguments, and all the functions and objects that they hold."""
    found = Author.LIBRARY
    for count, part in enumerate(walk := Walk(_without_data(parts))):
        if type(part) in weakref.ProxyTypes or count >= MOST_OBJECTS:
            return Author.UNPROVEN
        if (found := max(found, _author_of_part(part))) is Author.UNPROVEN:
            break
        walk.follow(_without_data(held_by(part)))
    return found


def _without_data(parts: Iterable[Any]) -> list[Any]:
    return [unpatched(part) for part in parts if not is_data(part)]


def is_users(func: Any) -> bool:
    """Whether *func* belongs to no known library. Unlike `author_of`, this looks no deeper."""
    return library_module(unpatched(func)) is None


def _author_of_part(part: Any) -> Author:
    module = library_module(part)
    # A first try could consume items of an iterator.
    if module is None or isinstance(part, Iterator) or not effects.is_pure(module, part):
        return Author.UNPROVEN
    is_for_device = module.partition(".")[0] in _DEVICE_LIBRARIES
    return Author.DEVICE_LIBRARY if is_for_device else Author.LIBRARY


def is_data(part: object) -> bool:
    """Whether *part* is a number, a string, an array or the like, which leads to no code."""
    if type(part) in weakref.ProxyTypes:  # It would pass for the object that it refers to.
        return False
    return isinstance(part, (*_PLAIN, np.ndarray)) or backend_of(part) is not None
