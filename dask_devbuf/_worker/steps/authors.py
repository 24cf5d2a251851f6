"""Finds out whose code a step runs, since only a library's may be tried more than once."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable
from enum import IntEnum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._compat.patches import Patch


class Author(IntEnum):
    """A step has the highest of those of its parts."""

    #: Its code changes no input, and runs on NumPy arrays.
    LIBRARY = 0
    #: The same, but it was chosen for device arrays.
    DEVICE_LIBRARY = 1
    USER = 2


_LIBRARIES = """bottleneck cftime cytoolz dask dask_array dask_image distributed flox h5netcdf h5py
    numba numbagg numpy numpy_groupies opt_einsum pandas scipy skimage sortedcontainers tlz toolz
    uarray xarray zarr"""
_DEVICE_LIBRARIES = "cupy cupy_backends cupyx dask_devbuf"
_AUTHORS = {
    **dict.fromkeys([*sys.stdlib_module_names, *_LIBRARIES.split()], Author.LIBRARY),
    **dict.fromkeys(_DEVICE_LIBRARIES.split(), Author.DEVICE_LIBRARY),
    "__main__": Author.USER,
}
#: SciPy's own distributions hold no user's code, but have methods that belong to no module.
_SEALED = ("scipy.stats._continuous_distns", "scipy.stats._discrete_distns")
#: A step that leads to more objects than this is taken for a user's.
MOST_OBJECTS = 100_000
_PLAIN = (bool, int, float, complex, str, bytes, slice, type(None), np.generic, np.dtype)


def author_of(parts: Iterable[Any]) -> Author:
    """*parts* are a function and its arguments, any of which may hide further functions."""
    pending, seen, found = list(parts), {}, Author.LIBRARY
    while pending and found is not Author.USER:
        part = _unpatched(pending.pop())
        if type(part) in weakref.ProxyTypes:
            return Author.USER
        if id(part) in seen or _is_data(part):
            continue
        seen[id(part)] = part
        if len(seen) > MOST_OBJECTS:
            return Author.USER
        found = max(found, _author_by_module(part))
        pending += _inside(part)
    return found


def is_users(func: Any) -> bool:
    """Whether *func* itself is no library's. Unlike `author_of`, this looks no deeper."""
    return _author_by_module(_unpatched(func)) is Author.USER


def _author_by_module(part: Any) -> Author:
    return _AUTHORS.get(str(_module_of(part)).partition(".")[0], Author.USER)


def _unpatched(part: Any) -> Any:
    """A library's function is still the library's when we have wrapped it."""
    while isinstance(part, FunctionType) and _module_of(part) == Patch.__module__:
        part = vars(part).get("__wrapped__")
    return part


def _is_data(part: object) -> bool:
    return isinstance(part, (*_PLAIN, np.ndarray)) or backend_of(part) is not None


def _module_of(part: Any) -> object:
    if isinstance(part, FunctionType):
        # A wrapper can carry another function's ``__module__``.
        return part.__globals__.get("__name__")
    if isinstance(part, ModuleType):
        return part.__name__
    if isinstance(part, type) or (isinstance(part, BuiltinFunctionType) and part.__module__):
        return part.__module__
    return type(part).__module__


def _inside(part: Any) -> list[Any]:
    if isinstance(part, FunctionType):
        return [part.__closure__, part.__defaults__, part.__kwdefaults__]
    if isinstance(part, type | ModuleType) or type(part).__module__ in _SEALED:
        return []
    return gc.get_referents(part)
