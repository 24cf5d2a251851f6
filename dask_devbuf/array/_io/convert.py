"""Moves arrays to the device and back, a chunk at a time.

>>> to_host(asarray(np.arange(4), chunks=2) + 1).compute()
array([1, 2, 3, 4])
"""

from __future__ import annotations

import os
import uuid
from typing import Any

import cloudpickle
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
from dask_devbuf._device.plain import plain, require_plain, why_not_plain
from dask_devbuf._fallback import operands
from dask_devbuf._scheduler.replicas import keep_replicas
from dask_devbuf._scheduler.snapshot import current_client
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
    shape_of,
    slices,
)
from dask_devbuf.array._interop.labels import is_labelled
from dask_devbuf.array._interop.planned import (
    as_plain,
    is_dask_array,
    keeps_kind,
    map_chunks,
    numpy_meta,
)
from dask_devbuf.array._io import frames, sources
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._rechunk.call import exchange


@keeps_kind
def asarray(x: Any, chunks: Any = "auto") -> Any:
    """Return *x* as a Dask array whose chunks are in the workers' pools.

    *x* is a NumPy array, a memory map, a Zarr, HDF5 or netCDF array, a Dask array, or a
    DataFrame or Series of numbers. With ``chunks="auto"`` a Dask collection keeps its chunks.
    """
    return upload(x, chunks)


def upload(x: Any, chunks: Any = "auto") -> Any:
    if frames.is_dask_frame(x):
        return _with_chunks(frames.from_frame(x), chunks)
    if is_labelled(x):
        x = x.data
    require_plain(x, "the array")
    if is_dask_array(x):
        meta = device_meta(x.ndim, device_dtype(x.dtype))
        return _with_chunks(map_chunks(pooled, x, meta, "asarray"), chunks)
    if isinstance(x, str | os.PathLike):
        raise TypeError(f"expected an array, got the path {x!r}: open it first")
    x = _as_source(x)
    dtype = device_dtype(x.dtype)
    chunks = chunks_for_store(chunks, x.shape, dtype, sources.stored_chunks(x))
    reader, client = sources.file_reader(x), current_client()
    if reader and (client is None or all(client.run(reader.file.is_here).values())):
        return _from_store(reader, chunks, dtype)
    is_in_memory = isinstance(x, np.ndarray) or backend_of(x)
    if client and (reader or isinstance(x, np.memmap) or not (is_in_memory or _can_pickle(x))):
        return _scatter(client, x, chunks, dtype)
    return (_from_memory if is_in_memory else _from_store)(x, chunks, dtype)


def _as_source(x: Any) -> Any:
    """Return *x* as a sliceable object with a shape and a dtype, without reading a file's data."""
    if tables.is_table(x := tables.as_table(x)):
        return tables.values_of(x, tables.common_dtype(x))
    if sources.is_netcdf(x):
        return sources.NetcdfArray(x)
    is_store = hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic)
    return x if is_store and not isinstance(x, np.matrix) else np.asarray(x)


def _can_pickle(x: Any) -> bool:
    try:
        cloudpickle.dumps(x)
    except Exception:
        return False
    return True


def with_uploads(x: Any, label: str) -> Any:
    """Upload the chunks of *x*, if the device can compute with its dtype. Broadcasts are kept."""
    if not has_kernels(x.dtype):
        return x
    return map_chunks(operands.upload_chunk, x, device_meta(x.ndim, device_dtype(x.dtype)), label)


def as_dask(x: Any) -> DaskArray:
    """Return *x* as a plain Dask array. Existing chunks are left for the operations to upload."""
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
    """Return *x* in other chunks. The arguments are those of Dask's ``rechunk``.

    Pieces that change worker travel packed by destination, and never through disk. *threshold*
    and *method* choose among Dask's own plans, so here they have no effect.
    """
    if method not in (None, "tasks", "p2p"):
        raise ValueError(f"method={method!r} is not 'tasks' or 'p2p'")
    return exchange(as_dask(x), chunks, block_size_limit, balance)


def to_host(x: Any) -> DaskArray:
    """Return the Dask array *x* with its chunks in host memory."""
    if not is_dask_array(x):
        raise TypeError(f"expected a Dask array, got {type(x).__name__}")
    meta = numpy_meta(x) if backend_of(x._meta) else _host_chunk(x._meta)
    result: DaskArray = map_chunks(_host_chunk, x, meta, "to_host")
    return result


def _host_chunk(chunk: Any) -> Any:
    """Download *chunk*. A masked or sparse chunk, or one with units, keeps that form."""
    if type(chunk).__module__.startswith("cupyx.scipy.sparse"):
        return chunk.get()
    is_special = isinstance(chunk, np.ma.MaskedArray) or why_not_plain(chunk)
    return chunk if is_special else on_host(chunk)


def _with_chunks(x: Any, chunks: Any) -> Any:
    if isinstance(chunks, str) and chunks == "auto":
        return x
    x = as_plain(x)
    return exchange(x.compute_chunk_sizes() if np.isnan(x.size) else x, chunks)


def _piece(store: Any, box: Box) -> Any:
    piece = plain(store[slices(box)], "a chunk")
    if piece.shape != shape_of(box):
        raise ValueError(
            f"the array gave the shape {piece.shape} for a chunk of {shape_of(box)}: if it was "
            "resized after asarray was given it, call asarray again"
        )
    return piece


def _as_declared(chunk: Any, dtype: np.dtype[Any]) -> Array:
    chunk = pooled(chunk)
    if chunk.dtype == dtype:
        return chunk
    check_dtype(chunk, dtype)
    return pooled(chunk.astype(dtype))


def _read(store: Any, box: Box, dtype: np.dtype[Any]) -> Array:
    return _as_declared(_piece(store, box), dtype)


def _from_store(store: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    # The name is random, since a file's contents can change while its path stays the same.
    name = f"asarray-{uuid.uuid4().hex}"
    tasks: Graph = {}
    for index, box in chunk_boxes(chunks):
        key = (name, *index)
        tasks[key] = Task(key, _read, store, box, dtype, _data_producer=True)
    return make_array(name, tasks, chunks, dtype)


def _from_memory(x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    """Put copies of the chunks in the graph, since the caller may go on to change *x*.

    The copies are in C order, since Dask tokenizes an array's bytes in memory order.
    They are on the host, since the scheduler would upload any device arrays in a graph.
    """
    is_on_device, pieces = backend_of(x), {}
    for index, box in chunk_boxes(chunks):
        piece = on_host(x[(*slices(box), ...)])
        pieces[index] = piece if is_on_device else np.array(piece, order="C")
    name = f"asarray-{uuid.uuid4().hex if is_on_device else tokenize([*pieces.values()], chunks)}"
    tasks: Graph = {}
    for index, piece in pieces.items():
        key = (name, *index)
        tasks[key] = Task(key, pooled, DataNode(None, piece))
    return make_array(name, tasks, chunks, dtype)


def _scatter(client: Client, x: Any, chunks: Chunks, dtype: np.dtype[Any]) -> DaskArray:
    """Send, one by one, the chunks of a file that the workers cannot open."""
    name = f"asarray-{uuid.uuid4().hex}"
    workers = sorted(client.nthreads()) or [None]
    tasks: Graph = {}
    sent = []
    for turn, (index, box) in enumerate(chunk_boxes(chunks)):
        key, piece = (name, *index), np.array(on_host(_piece(x, box)))
        # The key names the file, since the scheduler logs the keys of data that it has lost.
        label = f"sent-{sources.source_name(x)}-{uuid.uuid4().hex}"
        future = client.scatter({label: piece}, workers=workers[turn % len(workers)])[label]
        sent.append(future.key)
        tasks[future.key] = future
        tasks[key] = Task(key, _as_declared, TaskRef(future.key), dtype)
    keep_replicas(client, sent)
    return make_array(name, tasks, chunks, dtype)
