"""Arrays to the device and back, a chunk at a time."""

from __future__ import annotations

import os
import uuid
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.task_spec import DataNode, Task, TaskRef
from distributed import Client

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.layout import device_dtype
from dask_devbuf.array import _frames
from dask_devbuf.array._chunks import Box, Chunks, Graph, chunk_boxes, make_array, on_host, pooled
from dask_devbuf.array._exchange import exchange
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._placement import current_client
from dask_devbuf.array._sources import file_reader, is_hdf5


def asarray(x: Any, chunks: Any = "auto") -> da.Array:
    """A Dask array whose chunks are in the workers' pools.

    *x* is a NumPy array, a memory map, a Zarr or HDF5 array, a Dask array, or a Dask
    DataFrame or Series of numbers. With ``chunks="auto"`` a Dask collection keeps its chunks.
    """
    if _frames.is_dask_frame(x):
        return _with_chunks(_frames.from_frame(x), chunks)
    if type(x).__module__.startswith("xarray"):
        x = x.data
    if isinstance(x, da.Array):
        meta = device_meta(x.ndim, device_dtype(x.dtype))
        return _with_chunks(x.map_blocks(pooled, meta=meta, token="asarray"), chunks)
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"expected an array, got the path {x!r}: open it first")
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError("device arrays cannot hold a mask: call .filled() first")
    if _frames.is_frame(x):
        x = _frames.frame_values(x, _frames.common_dtype(x))
    elif not (hasattr(x, "shape") and hasattr(x, "dtype")) or isinstance(x, np.generic | np.matrix):
        x = np.asarray(x)

    dtype = device_dtype(x.dtype)
    chunks = normalize_chunks(
        chunks, x.shape, dtype=dtype, previous_chunks=getattr(x, "chunks", None)
    )
    reader, client = file_reader(x), current_client()
    if reader and (client is None or all(client.run(reader.file.is_here).values())):
        return _from_store(reader, chunks, dtype)
    if client and (reader or is_hdf5(x) or isinstance(x, np.memmap)):
        return _scatter(client, x, chunks, dtype)
    if isinstance(x, np.ndarray) or backend_of(x):
        return _from_memory(x, chunks, dtype)
    return _from_store(x, chunks, dtype)


def as_dask(x: Any) -> da.Array:
    """*x* if it is a Dask array, whose chunks the operations upload themselves."""
    return x if isinstance(x, da.Array) else asarray(x)


def rechunk(x: Any, chunks: Any = "auto") -> da.Array:
    """The same values in other chunks. *chunks* is anything that Dask's ``rechunk`` takes.

    Pieces that change worker travel once, packed by destination, and never through disk.
    """
    return exchange(as_dask(x), chunks)


def to_host(x: Any) -> da.Array:
    """The same array with NumPy chunks."""
    if not isinstance(x, da.Array):
        raise TypeError(f"expected a Dask array, got {type(x).__name__}")
    meta = np.empty((0,) * x.ndim, x.dtype)
    result: da.Array = x.map_blocks(on_host, meta=meta, token="to_host")
    return result


def _with_chunks(x: da.Array, chunks: Any) -> da.Array:
    if isinstance(chunks, str) and chunks == "auto":
        return x
    return exchange(x.compute_chunk_sizes() if np.isnan(x.size) else x, chunks)


def _index(box: Box) -> tuple[Any, ...]:
    return tuple(slice(*bounds) for bounds in box)


def _read(store: Any, box: Box) -> Array:
    return pooled(store[_index(box)])


def _from_store(store: Any, chunks: Chunks, dtype: np.dtype[Any]) -> da.Array:
    # What a file holds can change while its name stays the same.
    name = f"asarray-{uuid.uuid4().hex}"
    tasks: Graph = {}
    for index, box in chunk_boxes(chunks):
        key = (name, *index)
        tasks[key] = Task(key, _read, store, box, _data_producer=True)
    return make_array(name, tasks, chunks, dtype)


def _from_memory(x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> da.Array:
    # Dask would tokenize a CuPy array by pickling it, which copies all of it, more than once.
    name = f"asarray-{uuid.uuid4().hex if backend_of(x) else tokenize(x, chunks)}"
    tasks: Graph = {}
    for index, box in chunk_boxes(chunks):
        key, piece = (name, *index), x[(*_index(box), ...)]
        # Device arrays in a graph would be uploaded by the scheduler.
        tasks[key] = Task(key, pooled, DataNode(None, on_host(piece)))
    return make_array(name, tasks, chunks, dtype)


def _scatter(client: Client, x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> da.Array:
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
