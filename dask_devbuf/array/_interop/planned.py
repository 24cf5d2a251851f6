"""Lets the operations take and give the arrays of a query planner.

The planners are Dask's own, under ``array.query-planning``, and the ``dask-array`` package.
The operations build plain graphs, which a planner takes as they are. Its arrays have NumPy metas,
since each planner works those out with code of its own, which refuses a device's.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec

import dask.array
import numpy as np
from dask.array.core import Array as DaskArray
from dask.core import flatten
from dask.task_spec import Alias
from dask.utils import key_split

from dask_devbuf._backends.array_proxy import leaves, map_nested
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._fallback.operands import downloaded
from dask_devbuf.array._interop.labels import is_labelled

P = ParamSpec("P")


def is_planned(x: object) -> bool:
    return all(hasattr(type(x), name) for name in ("expr", "map_blocks", "__dask_graph__"))


def is_dask_array(x: object) -> bool:
    return isinstance(x, DaskArray) or is_planned(x)


def map_chunks(func: Callable[[Any], Any], x: Any, meta: Any, label: str) -> Any:
    """Map *func* with ``map_blocks``, so that a planner still reads only the chunks it needs."""
    if is_planned(x):
        return x.map_blocks(func, meta=numpy_meta(meta), dtype=meta.dtype)
    return x.map_blocks(func, meta=meta, dtype=meta.dtype, token=label)


def numpy_meta(x: Any) -> Any:
    return np.empty((0,) * x.ndim, x.dtype)


def with_host_chunks(x: Any) -> Any:
    """*x* with NumPy chunks and a NumPy meta, for a step of Dask's that takes no others."""
    return map_chunks(downloaded, x, numpy_meta(x), "to_host") if backend_of(x._meta) else x


def as_plain(x: Any) -> Any:
    """*x*, or if it is planned, a plain Dask array with its optimised graph."""
    if not is_planned(x):
        return x
    x = x.optimize()
    name = next(flatten(x.__dask_keys__()))[0]
    return DaskArray(dict(x.__dask_graph__()), name, x.chunks, meta=x._meta)


def _as_planned(x: DaskArray, kind: type) -> Any:
    keys = list(flatten(x.__dask_keys__()))
    graph = dict(x.__dask_optimize__(x.dask, keys))
    if kind is not dask.array.Array:
        package = importlib.import_module("dask_array.io")
        return package.from_graph(graph, numpy_meta(x), x.chunks, keys, x.name)
    # Dask's planner renames the last tasks, so end with aliases that no other task reads.
    last = [(f"last-{x.name}", *key[1:]) for key in keys]
    graph |= {new: Alias(new, old) for new, old in zip(last, keys, strict=True)}
    from_graph = importlib.import_module(kind.__module__).from_graph
    return from_graph(graph, numpy_meta(x), x.chunks, last, key_split(x.name))


def keeps_kind(operation: Callable[P, Any]) -> Callable[P, Any]:
    """Has *operation* give the kind of Dask array that it is given, or else Dask's own."""

    @functools.wraps(operation)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        given = leaves([x for x in (*args, *kwargs.values()) if not isinstance(x, list | tuple)])
        kinds = (type(x) for x in map(_data_of, given) if is_planned(x))
        kind = next(kinds, dask.array.Array)
        return map_nested(functools.partial(_as_kind, kind), operation(*args, **kwargs))

    return call


def _as_kind(kind: type, x: Any) -> Any:
    return x if isinstance(x, kind) else _as_planned(as_plain(x), kind)


def _data_of(x: Any) -> Any:
    return x.data if is_labelled(x) and x.chunks else x
