"""Arrays to the device and back, a chunk at a time."""

from __future__ import annotations

import os
import uuid
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client

from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device import tables
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._device.plain import require_plain
from dask_devbuf._worker.steps import operands
from dask_devbuf.array import _frames
from dask_devbuf.array._automatic import chunks_for_store
from dask_devbuf.array._chunks import (
    Box,
    Chunks,
    Graph,
    check_dtype,
    chunk_boxes,
    make_array,
    on_host,
    pooled,
)
from dask_devbuf.array._cluster import current_client
from dask_devbuf.array._labels import is_labelled
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._planned import as_plain, is_dask_array, keeps_kind, map_chunks, numpy_meta
from dask_devbuf.array._rechunk import exchange
from dask_devbuf.array._sources import file_reader, is_hdf5


@keeps_kind
def asarray(x: Any, chunks: Any = "auto") -> Any:
    """A Dask array whose chunks are in the workers' pools.

    *x* is a NumPy array, a memory map, a Zarr or HDF5 array, a Dask array, or a Dask
    DataFrame or Series of numbers. With ``chunks="auto"`` a Dask collection keeps its chunks.
    """
    return upload(x, chunks)


def upload(x: Any, chunks: Any = "auto") -> Any:
    if _frames.is_dask_frame(x):
        return _with_chunks(_frames.from_frame(x), chunks)
    if is_labelled(x):
        x = x.data
    require_plain(x, "the array")
    if is_dask_array(x):
        meta = device_meta(x.ndim, device_dtype(x.dtype))
        return _with_chunks(map_chunks(pooled, x, meta, "asarray"), chunks)
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"expected an array, got the path {x!r}: open it first")
    if tables.is_table(x := tables.as_table(x)):
        x = tables.values_of(x, tables.common_dtype(x))
    elif not (hasattr(x, "shape") and hasattr(x, "dtype")) or isinstance(x, np.generic | np.matrix):
        x = np.asarray(x)

    dtype = device_dtype(x.dtype)
    stored = getattr(x, "shards", None) or getattr(x, "chunks", None)
    chunks = chunks_for_store(chunks, x.shape, dtype, stored)
    reader, client = file_reader(x), current_client()
    if reader and (client is None or all(client.run(reader.file.is_here).values())):
        return _from_store(reader, chunks, dtype)
    if client and (reader or is_hdf5(x) or isinstance(x, np.memmap)):
        return _scatter(client, x, chunks, dtype)
    if isinstance(x, np.ndarray) or backend_of(x):
        return _from_memory(x, chunks, dtype)
    return _from_store(x, chunks, dtype)


def with_uploads(x: Any, label: str) -> Any:
    """*x* on the device, if that computes with its dtype. A broadcast stays one."""
    if not has_kernels(x.dtype):
        return x
    return map_chunks(operands.upload_chunk, x, device_meta(x.ndim, device_dtype(x.dtype)), label)


def as_dask(x: Any) -> DaskArray:
    """*x* if it is a Dask array, whose chunks the operations upload themselves."""
    plain: DaskArray = as_plain(x if is_dask_array(x) else upload(x))
    return plain


@keeps_kind
def rechunk(
    x: Any,
    chunks: Any = "auto",
    threshold: int | None = None,
    block_size_limit: float | str | None = None,
    balance: bool = False,
    method: str | None = None,
) -> DaskArray:
    """The same values in other chunks. The arguments are those of Dask's ``rechunk``.

    Pieces that change worker travel packed by destination, and never through disk. *threshold*
    and *method* choose among Dask's own plans, so here they have no effect.
    """
    if method not in (None, "tasks", "p2p"):
        raise ValueError(f"method={method!r} is not 'tasks' or 'p2p'")
    return exchange(as_dask(x), chunks, block_size_limit, balance)


def to_host(x: Any) -> DaskArray:
    """The same array with NumPy chunks."""
    if not is_dask_array(x):
        raise TypeError(f"expected a Dask array, got {type(x).__name__}")
    result: DaskArray = map_chunks(on_host, x, numpy_meta(x), "to_host")
    return result


def _with_chunks(x: Any, chunks: Any) -> Any:
    if isinstance(chunks, str) and chunks == "auto":
        return x
    x = as_plain(x)
    return exchange(x.compute_chunk_sizes() if np.isnan(x.size) else x, chunks)


def _index(box: Box) -> tuple[Any, ...]:
    return tuple(slice(*bounds) for bounds in box)


def _read(store: Any, box: Box, dtype: np.dtype[Any] | None = None) -> Array:
    chunk = pooled(store[_index(box)])
    if dtype is None or chunk.dtype == dtype:
        return chunk
    check_dtype(chunk, dtype)
    return pooled(chunk.astype(dtype))


def _from_store(store: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    # What a file holds can change while its name stays the same.
    name = f"asarray-{uuid.uuid4().hex}"
    tasks: Graph = {}
    for index, box in chunk_boxes(chunks):
        key = (name, *index)
        tasks[key] = Task(key, _read, store, box, dtype, _data_producer=True)
    return make_array(name, tasks, chunks, dtype)


def _from_memory(x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    # Dask would tokenize a CuPy array by pickling it, which copies all of it, more than once.
    name = f"asarray-{uuid.uuid4().hex if backend_of(x) else tokenize(x, chunks)}"
    tasks: Graph = {}
    for index, box in chunk_boxes(chunks):
        key, piece = (name, *index), x[(*_index(box), ...)]
        # Device arrays in a graph would be uploaded by the scheduler.
        tasks[key] = Task(key, pooled, DataNode(None, on_host(piece)))
    return make_array(name, tasks, chunks, dtype)


def _scatter(client: Client, x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    """Send, one by one, the chunks of a file that the workers cannot open."""
    name = f"asarray-{uuid.uuid4().hex}"
    workers = sorted(client.nthreads()) or [None]
    tasks: Graph = {}
    for turn, (index, box) in enumerate(chunk_boxes(chunks)):
        key, piece = (name, *index), np.array(x[_index(box)])
        (future,) = client.scatter([piece], workers=workers[turn % len(workers)], hash=False)
        tasks[future.key] = future
        tasks[key] = Task(key, pooled, TaskRef(future.key))
    return make_array(name, tasks, chunks, dtype)
