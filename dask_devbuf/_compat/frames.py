"""What making columns of an array needs of dask.dataframe's expressions."""

from __future__ import annotations

from typing import Any


def runnable_index(index: Any) -> Any:
    """*index* under the name that its graph gives it, with the same partitions.

    ``from_dask_array`` looks for its first name, which a shuffle or a merge loses when it runs.
    """
    from dask.dataframe.dask_expr import new_collection

    return new_collection(_in_fixed_order(index))


def _in_fixed_order(collection: Any) -> Any:
    """Its expression as it will run, which must give the same rows in the same order each time."""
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
    """The optimiser merges Parquet files, and spares them only for a column added at once."""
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
