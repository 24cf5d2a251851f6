"""Normalizes a ``chunks`` argument, and chooses the size of automatic chunks."""

from __future__ import annotations

import math
from typing import Any

import dask
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dask_devbuf._device.limits import CARD_CHUNK_BYTES, CHUNKS_PER_POOL
from dask_devbuf._options import Options
from dask_devbuf._scheduler.snapshot import Cluster, current_client, snapshot
from dask_devbuf.array._chunks import Chunks

#: Dask's default for ``array.chunk-size``.
DASK_DEFAULT_BYTES = 2**27


def chunk_bytes(cluster: Cluster, nbytes: float) -> int:
    """Choose the size of an automatic chunk for an array of *nbytes* on *cluster*."""
    size = parse_bytes(dask.config.get("array.chunk-size"))
    if size == DASK_DEFAULT_BYTES and cluster.backends == {"cuda"}:
        # GPUs get larger chunks, but not so large that a worker is left without one.
        size = max(size, int(min(CARD_CHUNK_BYTES, nbytes / max(len(cluster.addresses), 1))))
    return min(size, cluster.pool_limit // CHUNKS_PER_POOL) if cluster.pool_limit else size


def automatic_bytes(nbytes: float) -> int:
    """`chunk_bytes` for the current cluster, or from Dask's config if no worker has the plugin."""
    client = current_client()
    cluster = snapshot(client) if client else Cluster()
    if not cluster.backends:
        options = Options.load()
        limit = options.pool_limit if isinstance(options.pool_limit, int) else None
        cluster = cluster._replace(pool_limit=limit, backends=frozenset([options.backend]))
    return chunk_bytes(cluster, nbytes)


def full_chunks(
    chunks: Any, shape: tuple[int, ...], dtype: np.dtype[Any], before: Any = None, limit: Any = None
) -> Chunks:
    """Dask's `normalize_chunks`, with automatic chunks that suit the workers."""
    specs = _specs_by_axis(chunks, len(shape))
    strings = {spec for spec in specs if isinstance(spec, str)}
    if strings and 0 in shape and len(specs) == len(shape):
        # Dask would divide by the length of the empty axis.
        chunks = tuple(-1 if isinstance(spec, str) else spec for spec in specs)
    elif strings == {"auto"} and limit is None:
        limit = automatic_bytes(math.prod(shape) * dtype.itemsize)
    found: Chunks = normalize_chunks(chunks, shape, limit, dtype, previous_chunks=before)
    return found


def chunks_for_store(
    chunks: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stored: Any
) -> Chunks:
    """Normalize *chunks*, making automatic ones multiples of the store's own chunks, *stored*.

    Otherwise a stored chunk is read several times, and writes into the same layout collide.
    """
    found = full_chunks(chunks, shape, dtype, stored)
    if not isinstance(stored, tuple) or not all(isinstance(unit, int | tuple) for unit in stored):
        return found
    whole: list[Any] = list(found)
    for axis, (spec, unit) in enumerate(
        zip(_specs_by_axis(chunks, len(shape)), stored, strict=False)
    ):
        if not (isinstance(spec, str) and len(found[axis]) > 1):
            continue
        if isinstance(unit, int):
            whole[axis] = max(found[axis][0] // unit, 1) * unit
        else:
            whole[axis] = _joined(unit, max(found[axis]))
    return full_chunks(tuple(whole), shape, dtype)


def _joined(lengths: tuple[int, ...], most: int) -> tuple[int, ...]:
    """Merge neighbouring *lengths* as long as their sum is at most *most*."""
    joined = [lengths[0]]
    for length in lengths[1:]:
        if joined[-1] + length <= most:
            joined[-1] += length
        else:
            joined.append(length)
    return tuple(joined)


def _specs_by_axis(chunks: Any, ndim: int) -> list[Any]:
    if isinstance(chunks, dict):
        return [chunks.get(axis) for axis in range(ndim)]
    return list(chunks) if isinstance(chunks, tuple | list) else [chunks] * ndim
