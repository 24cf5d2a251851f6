"""Normalizes the arguments of `rechunk`, and plans the exchange for the current cluster.

>>> import dask.array as da
>>> exchange(da.ones((4, 4), chunks=(2, 4)), {0: -1, 1: 2}).chunks
((4,), (2, 2))
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from numpy.lib.array_utils import normalize_axis_index

from dask_devbuf._compat.arrays import balanced, stock_rechunk
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._scheduler.placement import use_placement
from dask_devbuf._scheduler.snapshot import current_client, find_slots, snapshot
from dask_devbuf.array._automatic import automatic_bytes, full_chunks
from dask_devbuf.array._chunks import Chunks, pooled
from dask_devbuf.array._interop.planned import map_chunks
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._rechunk.plan import plan_exchange

#: The number of workers to plan for if the cluster has none yet.
GUESSED_WORKERS = 4


def exchange(x: DaskArray, chunks: Any, limit: Any = None, balance: bool = False) -> DaskArray:
    """Rechunk *x*. Automatic *chunks* have at most *limit* bytes."""
    chunks = normalized(x, chunks, limit)
    chunks = tuple(map(balanced, chunks)) if balance else chunks
    if chunks == x.chunks:
        return x
    if math.isnan(x.size):
        return _with_unknown_lengths(x, chunks)
    if not (client := current_client()):
        return plan_exchange(x, chunks, 1, None, {})
    use_placement(client)
    cluster = snapshot(client)
    holders = find_slots(client, cluster, ((x.name, *index) for index in np.ndindex(x.numblocks)))
    places = {key[1:]: slots for key, slots in holders.items()}
    workers = len(cluster.addresses) or GUESSED_WORKERS
    return plan_exchange(x, chunks, workers, cluster.pool_limit, places)


def normalized(x: DaskArray, chunks: Any, limit: Any = None) -> Chunks:
    if isinstance(chunks, dict):
        for axis in chunks:
            if not isinstance(axis, int | np.integer):
                raise TypeError(f"chunks has the key {axis!r}, but an axis must be an integer")
        by_axis = {normalize_axis_index(axis, x.ndim): value for axis, value in chunks.items()}
        chunks = [by_axis.get(axis) for axis in range(x.ndim)]
    if isinstance(chunks, tuple | list) and len(chunks) == x.ndim:
        pairs = zip(chunks, x.chunks, strict=True)
        chunks = tuple(old if new is None else new for new, old in pairs)
    found = full_chunks(chunks, x.shape, x.dtype, x.chunks, limit)
    is_negative = any(length < 0 for lengths in found for length in lengths)
    if is_negative or not (math.isnan(x.size) or tuple(map(sum, found)) == x.shape):
        raise ValueError(f"chunks={chunks!r} do not add up to the shape {x.shape}")
    return found


def _with_unknown_lengths(x: DaskArray, chunks: Chunks) -> DaskArray:
    """Use Dask's own rechunk, on the device, since packs need known sizes."""
    on_device = map_chunks(pooled, x, device_meta(x.ndim, device_dtype(x.dtype)), "asarray")
    result: DaskArray = stock_rechunk(
        on_device, chunks, block_size_limit=automatic_bytes(0), method="tasks"
    )
    return result
