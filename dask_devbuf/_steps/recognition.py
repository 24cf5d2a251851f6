"""Finds the record of a call, and its name for the report.

>>> from functools import partial
>>> recognise(partial(np.sum, axis=0), 1, {}).fold
'sum'
>>> recognise(np.add, 2, {}).is_pure
True

A third argument is an array to write to, so this call is not the step that the table describes:

>>> recognise(np.add, 3, {}) is UNKNOWN
True
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
from dask.task_spec import DataNode
from dask.utils import funcname, methodcaller
from tlz.functoolz import Compose, curry

from dask_devbuf._steps.record import Kind, StepRecord
from dask_devbuf._steps.table import COPIES, MERGED_FOLD, OWN, RECORDS, UNKNOWN

# Dask wraps steps in these functions.
SUBGRAPH = "dask._task_spec._execute_subgraph"
APPLY = "dask.utils.apply"
LIST = "dask._task_spec._identity_cast"
CONCATENATE = "dask.array.core._concatenate2"
ENFORCE_DTYPE = "dask.array.core._enforce_dtype"
WRAPPERS = (SUBGRAPH, APPLY, LIST, CONCATENATE, ENFORCE_DTYPE)
#: ``map_blocks`` calls this with a function that asks for ``block_id`` or ``block_info``.
_PASSES_BLOCK_INFO = "_pass_extra_kwargs"
_KEEPS_DIMS = "dask.array.chunk.keepdims_wrapper.<locals>.keepdims_wrapped_callable"

_NAMED_TYPES = (FunctionType, BuiltinFunctionType, type(np.sum), np.ufunc)
_BY_PATHS: dict[tuple[str | None, ...], StepRecord] = {(r.path, *r.bound): r for r in RECORDS}
_TAKE_FUNCTIONS = {record.path for record in RECORDS if record.bound}
_KNOWN_PATHS = {*WRAPPERS, *(record.path for record in RECORDS)}
#: Only known functions are cached, so that no user's closure is kept alive.
_cached_paths: dict[object, str] = {}


def path_of(func: Any) -> str | None:
    """The path by which *func* itself can be imported, if it is a plain function."""
    if type(func) is methodcaller:
        return f"dask.utils.M.{func.method}"
    if type(func) not in _NAMED_TYPES:
        return None
    if path := _cached_paths.get(func):
        return path
    is_ufunc = type(func) is np.ufunc
    module, name = ("numpy", func.__name__) if is_ufunc else (func.__module__, func.__qualname__)
    # A wrapper can carry another function's name, so the name must lead back to *func*.
    found: object = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if (found.func if isinstance(found, curry) else found) is not func:
        return None
    path = COPIES.get(f"{module}.{name}", f"{module}.{name}")
    if path in _KNOWN_PATHS:
        _cached_paths[func] = path
    return path


def record_of(func: Any) -> StepRecord:
    """The record of a function, whatever it is called with. For a call, use `recognise`."""
    if type(func) is partial and not func.keywords and path_of(func.func) in _TAKE_FUNCTIONS:
        return _BY_PATHS.get(tuple(map(_path_of_bound, (func.func, *func.args))), UNKNOWN)
    if record := _BY_PATHS.get((path_of(func),)):
        return record
    owner = func if type(func) in (FunctionType, MethodType) else type(func)
    return OWN if str(owner.__module__).startswith("dask_devbuf.") else UNKNOWN


def _path_of_bound(func: Any) -> str | None:
    # Dask's wrapper is a closure, which is pickled by value, so a worker has only a copy of it.
    if type(func) is FunctionType and hasattr(func, "__wrapped__"):
        maker = f"{func.__globals__.get('__name__')}.{func.__code__.co_qualname}"
        func = func.__wrapped__ if maker == _KEEPS_DIMS else func
    return path_of(func)


def recognise(func: Any, count: int, kwargs: dict[str, Any]) -> StepRecord:
    """The record of a call with *count* positional arguments; UNKNOWN if it may write to one."""
    func, kwargs = unwrapped(func, kwargs)
    if type(func) is Compose:
        if (first := recognise(func.first, count, {})).kind is Kind.LIBRARY:
            return first
        return MERGED_FOLD if _is_merged_fold(func) and not kwargs else UNKNOWN
    if "enforce_dtype_function" in kwargs and path_of(func) == ENFORCE_DTYPE:
        inner = recognise(kwargs["enforce_dtype_function"], count, {})
        return inner if inner.kind is Kind.ELEMENTWISE else UNKNOWN
    record = record_of(func)
    has_output = "out" in kwargs or count > (record.most_arguments or count)
    is_in_place = record.copy_keyword and kwargs.get(record.copy_keyword, True) is not True
    return UNKNOWN if (has_output or is_in_place) and record is not OWN else record


def _is_merged_fold(func: Any) -> bool:
    first, options = unwrapped(func.first, {})
    last, keywords = merging_part(func, {})
    if len(func.funcs) != 1 or path_of(first) != CONCATENATE or not is_plain_fold(record_of(last)):
        return False
    return type(axis := keywords.get("axis")) is tuple and options == {"axes": sorted(axis)}


def is_plain_fold(record: StepRecord) -> bool:
    """Whether the step's result is that of its fold, as for ``min`` but not for ``argmin``."""
    return bool(record.fold) and not record.bound


def unwrapped(func: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function and the keywords of a call, after removing partials that bind only keywords."""
    while isinstance(func, partial) and type(func) is partial and not func.args:
        func, kwargs = func.func, func.keywords | kwargs
    return func, kwargs


def merging_part(func: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The function and the keywords of a merge, without the concatenation that comes first."""
    return unwrapped(func.funcs[0], {}) if type(func) is Compose else unwrapped(func, kwargs)


def applied(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The function that a step applies, without the partials and Dask's wrappers around it."""
    while type(func) is partial:
        func, args, kwargs = func.func, (*func.args, *args), func.keywords | kwargs
    if "enforce_dtype_function" in kwargs:
        return applied(kwargs["enforce_dtype_function"], args, {})
    if args and type(func) is FunctionType and func.__name__ == _PASSES_BLOCK_INFO:
        return applied(args[0].value if type(args[0]) is DataNode else args[0], (), {})
    return func


def label(func: Any, kwargs: dict[str, Any]) -> str:
    """The name of a step in the report and in messages."""
    func, kwargs = unwrapped(func, kwargs)
    if type(func) is Compose:
        joins_first = path_of(unwrapped(func.first, {})[0]) == CONCATENATE
        return label(func.funcs[0] if joins_first else func.first, kwargs)
    func = kwargs.get("enforce_dtype_function", func)
    # An object would be named by its address, which differs from task to task.
    is_named = isinstance(func, partial | methodcaller) or hasattr(func, "__name__")
    return record_of(func).label or str(funcname(func if is_named else type(func)))
