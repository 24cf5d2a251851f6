"""The private names of dask.array that the operations need."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from dask_devbuf._compat.patches import Feature

# The attribute ``dask.array.rechunk`` is a function, and may be the query planner's.
_rechunk = import_module("dask.array.rechunk")

stock_rechunk: Callable[..., Any] = _rechunk.rechunk


def balanced(lengths: tuple[int, ...]) -> Any:
    """One axis's chunks, as ``rechunk`` makes them with ``balance=True``."""
    return _rechunk._balance_chunksizes(lengths) if Feature.BALANCE.is_on() else lengths
