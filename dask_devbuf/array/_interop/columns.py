"""Lets arrays become the columns of a Dask DataFrame, from the device and after a shuffle."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dask.array.core import Array as DaskArray

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._compat.frames import may_lose_partitions, runnable_index, with_fixed_partitions
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf.array._interop.planned import with_host_chunks


@functools.cache
def adapt_frames() -> None:
    """Patch dask.dataframe, if it can be imported. This is never undone."""
    try:
        importlib.import_module("dask.dataframe")
    except ImportError:  # It needs pandas and PyArrow.
        return
    if Feature.COLUMNS.is_on():
        Patch.FRAME_FROM_ARRAY.wrap_everywhere(ExitStack(), _frame_from_array)
        Patch.ASSIGN_COLUMNS.wrap(ExitStack(), _assign)


def _assign(stock: Callable[..., Any], frame: Any, /, **columns: Any) -> Any:
    has_array = any(isinstance(value, DaskArray) for value in columns.values())
    if not (has_array and may_lose_partitions(frame)):
        return stock(frame, **columns)
    # Assign the series first, since they would not line up with the fixed partitions.
    series = {name: value for name, value in columns.items() if hasattr(value, "divisions")}
    others = {name: value for name, value in columns.items() if name not in series}
    if series and any(map(callable, others.values())):
        # A function must not see a series that comes after it.
        return stock(frame, **columns)
    result = stock(with_fixed_partitions(stock(frame, **series)), **others)
    return result[list(dict.fromkeys([*frame.columns, *columns]))]


def _frame_from_array(
    stock: Callable[..., Any], x: Any, columns: Any = None, index: Any = None, meta: Any = None
) -> Any:
    if backend_of(x._meta) and not _is_for_cudf(x, index, meta):
        x = with_host_chunks(x)
    if hasattr(index, "expr"):
        index = runnable_index(index)
    return stock(x, columns, index, meta)


def _is_for_cudf(x: Any, index: Any, meta: Any) -> bool:
    from dask.dataframe.dispatch import meta_lib_from_array

    like = getattr(index, "_meta", None) if meta is None else meta
    if like is not None:
        return hasattr(like, "to_cupy")
    try:
        meta_lib_from_array(x)
    except TypeError:
        return False
    return True
