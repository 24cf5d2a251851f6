"""Turns the partitions of a numeric Dask dataframe, pandas or cuDF, into array chunks."""

from __future__ import annotations

from typing import Any

import dask
import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.task_spec import Task, TaskRef

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.tables import common_dtype, values_of
from dask_devbuf.array._chunks import Graph, make_array, pooled
from dask_devbuf.array._interop.columns import adapt_frames


def is_dask_frame(x: object) -> bool:
    return hasattr(x, "npartitions") and hasattr(x, "map_partitions") and hasattr(x, "dtypes")


def _partition(frame: Any, dtype: np.dtype[Any], rows: int) -> Array:
    if len(frame) != rows:
        raise ValueError(f"a partition had {rows} rows and now has {len(frame)}: persist the frame")
    return pooled(values_of(frame, dtype))


def _survey(partition: Any) -> tuple[int, np.dtype[Any] | None]:
    """Find the row count and the real dtype: a left merge can turn the meta's ints into floats."""
    return len(partition), common_dtype(partition) if len(partition) else None


def from_frame(frame: Any) -> DaskArray:
    """Make an array with one chunk per partition. Counting the rows computes the frame once."""
    adapt_frames()
    dtype = common_dtype(frame._meta)
    # Full optimisation may merge partitions, and then a result could not be assigned back as a
    # column. Simplifying keeps the partitions, and still reads only the columns needed.
    partitions = frame.simplify().to_delayed(optimize_graph=False)
    surveys = dask.delayed(list)([*map(dask.delayed(_survey), partitions)]).compute()
    lengths = tuple(rows for rows, _ in surveys)
    dtype = np.result_type(dtype, *{found for rows, found in surveys if rows})
    name = f"asarray-{tokenize(frame, dtype)}"

    width = ((len(frame.columns),),) if frame.ndim == 2 else ()
    tasks: Graph = {}
    for row, (partition, rows) in enumerate(zip(partitions, lengths, strict=True)):
        key = (name, row, *(0,) * len(width))
        tasks[key] = Task(key, _partition, TaskRef(partition.key), dtype, rows)
    return make_array(name, tasks, (lengths, *width), dtype, partitions[:1])
