"""Computes flox's grouped sums, counts, means and extremes, and their merges, with known steps.

flox's own engines refuse device arrays, and on the host they make several copies of a chunk.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np
from dask.core import flatten
from dask.task_spec import DataNode, Task
from numpy.typing import NDArray

from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.protocol import Array
from dask_devbuf._fallback import operands

#: Runs a task that has no dependencies, as kernels if it can.
RunTask = Callable[[Task], Any]

_SUMS = {"sum": np.sum, "nansum": np.nansum, "prod": np.prod, "nanprod": np.nanprod}
#: Unlike nanmin and nanmax, these do not warn of a group that is all NaN.
_EXTREMES = {"min": np.min, "max": np.max, "nanmin": np.min, "nanmax": np.max}
_MEANS = {"mean": "sum", "nanmean": "nansum"}
_KNOWN = {*_SUMS, *_EXTREMES, *_MEANS, "nanlen"}
#: A group of this many elements is worth a call of its own, which needs no copy.
LARGE_GROUP = 2**16
MOST_PARTIALS = 32


def can_aggregate(labels: Any, array: Array, options: dict[str, Any]) -> bool:
    """Whether `aggregate` supports this call of flox's ``generic_aggregate``."""
    is_usual = options.keys() <= {"engine", "func", "axis", "size", "fill_value", "dtype"}
    dtype = np.dtype(options.get("dtype") or array.dtype)
    return (
        is_usual
        and options.get("func") in _KNOWN
        and options.get("axis", -1) == -1
        and options.get("size") is not None
        and np.asarray(options.get("fill_value")).dtype.kind in "biufc"
        and labels.shape == array.shape[-1:]
        and array.size > 0
        and has_kernels(array.dtype)
        and has_kernels(dtype)
        and (array.dtype.kind != "c" or options["func"] not in _EXTREMES)
    )


def aggregate(run: RunTask, labels: Any, array: Array, options: dict[str, Any]) -> Array:
    """Reduce the last axis of *array* by group, for each label below the option ``size``."""
    name, size, fill = options["func"], int(options["size"]), options["fill_value"]
    dtype = np.dtype(options.get("dtype") or (np.intp if name == "nanlen" else array.dtype))
    # With the groups outermost in memory, each is written in one run.
    by_group = np.empty_like(array, dtype, "C", shape=(size, *array.shape[:-1]))
    result = by_group.transpose(*range(1, array.ndim), 0)
    labels = operands.downloaded(labels)
    counts = np.bincount(labels, minlength=size)
    if not counts.all():
        by_group[...] = fill
    for groups, places in _batches(labels, counts, array.size // len(labels)):
        result[..., groups] = _reduce(run, name, array[..., places], dtype, fill)
    return result


def _batches(labels: NDArray[Any], counts: NDArray[Any], width: int) -> Iterator[tuple[Any, Any]]:
    """Yield groups and their positions: large groups singly, and small ones by their length."""
    order = np.argsort(labels, kind="stable")
    starts = np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]):
        groups = np.flatnonzero(counts == count)
        places = order[starts[groups, None] + np.arange(count)]
        if count * width < LARGE_GROUP:
            yield groups, places
        else:
            yield from zip(groups.tolist(), map(_as_slice, places), strict=True)


def _as_slice(places: NDArray[Any]) -> Any:
    steps = np.unique(np.diff(places)).tolist() or [1]
    return slice(int(places[0]), int(places[-1]) + 1, steps[0]) if len(steps) == 1 else places


def _reduce(run: RunTask, name: str, part: Array, dtype: np.dtype[Any], fill: Any) -> Any:
    data, axis = DataNode(None, part), (part.ndim - 1,)
    has_nans = part.dtype.kind in "fc"

    def fold(func: Any, source: Any, **options: Any) -> Any:
        return run(Task(None, func, source, axis=axis, keepdims=True, **options))[..., 0]

    def count() -> Any:
        if not has_nans:
            return part.shape[-1]
        return fold(np.sum, Task(None, np.equal, data, data), dtype=np.dtype(np.intp))

    if name == "nanlen":
        return count()
    if dtype.kind in "fc" and not name.endswith("prod"):
        # flox sums in double precision, and NumPy's sum along a slow axis is not pairwise.
        dtype = np.result_type(dtype, float)
    if name in _SUMS:
        return fold(_SUMS[name], data, dtype=dtype)
    if name in _MEANS:
        total = fold(_SUMS[_MEANS[name]], data, dtype=dtype)
        with np.errstate(invalid="ignore", divide="ignore"):
            return total / (count() if name == "nanmean" else part.shape[-1])
    if not (has_nans and name.startswith("nan")):
        return fold(_EXTREMES[name], data)
    neutral = np.inf if name == "nanmin" else -np.inf
    numbers = Task(None, np.where, Task(None, np.isnan, data), neutral, data)
    return np.where(count() > 0, fold(_EXTREMES[name], numbers), fill)


def summed(run: RunTask, partials: Any, agg: Any, keeps_axis: bool) -> dict[str, Any] | None:
    """Replaces flox's ``_simple_combine`` without stacking. Returns None unless all are sums.

    The *partials* must be reindexed alike, and have a spare axis before the last.
    """
    parts = list(flatten(partials))
    columns = list(zip(*(part["intermediates"] for part in parts), strict=True))
    if not 1 < len(parts) <= MOST_PARTIALS or any(f is not np.sum for f in agg.simple_combine):
        return None
    for column in columns:
        is_alike = len({(type(x), x.shape, x.dtype) for x in column}) == 1
        if not (is_alike and column[0].dtype.char in "fdlL" and column[0].shape[-2] == 1):
            return None
    add: Callable[[Any, Any], Any] = partial(Task, None, np.add)
    tasks: list[Any] = [reduce(add, (DataNode(None, x) for x in column)) for column in columns]
    sums = list(map(run, tasks))
    sums = sums if keeps_axis else [x[..., 0, :] for x in sums]
    return {"groups": parts[0]["groups"], "intermediates": sums}
