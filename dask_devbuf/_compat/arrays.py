"""The private names of dask.array that the operations need."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

# The package has a function of this name, which under ``array.query-planning`` is the planner's.
_rechunk = import_module("dask.array.rechunk")

stock_rechunk: Callable[..., Any] = _rechunk.rechunk
#: One axis's chunks, as ``rechunk`` makes them with ``balance=True``.
balanced: Callable[[tuple[int, ...]], tuple[int, ...]] = _rechunk._balance_chunksizes
