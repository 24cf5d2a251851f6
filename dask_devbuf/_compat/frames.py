"""Uses dask.dataframe's private expressions to line an array up with a frame's partitions."""

from __future__ import annotations

from typing import Any


def runnable_index(index: Any) -> Any:
    """*index*, with the same partitions, under the keys that it will have when it runs.

    ``from_dask_array`` refers to the index's keys, and lowering a shuffle or a merge changes them.
    """
    from dask.dataframe.dask_expr import new_collection

    return new_collection(_in_fixed_order(index))


def _in_fixed_order(collection: Any) -> Any:
    """The lowered expression of *collection*. Raises if the order of its rows can vary."""
    from dask.dataframe.dask_expr._shuffle import DiskShuffle

    lowered = collection.expr.simplify().lower_completely()
    if _has(lowered, DiskShuffle):
        raise ValueError(
            "a shuffle through disk gives its rows in another order each time, so an array cannot "
            "be matched to them: persist the frame first, start a Client, or set "
            "dataframe.shuffle.method to 'tasks'"
        )
    return lowered


def may_lose_partitions(frame: Any) -> bool:
    """Whether the optimiser may merge the Parquet files behind *frame* into fewer partitions.

    It leaves the files apart only if a column is assigned straight to what was read.
    """
    from dask.dataframe.dask_expr.io.parquet import ReadParquet

    return _has(frame.expr, ReadParquet) and not isinstance(frame.expr, ReadParquet)


def with_fixed_partitions(frame: Any) -> Any:
    """*frame* as a plain graph, which the optimiser does not look into."""
    from dask.dataframe import from_graph

    lowered = _in_fixed_order(frame)
    graph, keys = lowered.__dask_graph__(), lowered.__dask_keys__()
    return from_graph(graph, frame._meta, lowered.divisions, keys, "partition")


def _has(expression: Any, kinds: Any) -> bool:
    return any(isinstance(step, kinds) for step in expression.walk())
