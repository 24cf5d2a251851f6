"""Merges the partial results of `elementwise`'s reductions, in a tree of tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from tlz import partition_all

from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._chunks import Graph, make_array, on_host, row_tile, slices, split, to_device
from dask_devbuf.array._elementwise.partials import Partials

#: The most partial results that one task takes.
FAN_IN = 64
#: Partial results may be as large as chunks, so a task takes only this many chunks' worth.
CHUNKS_PER_TASK = 4
#: Partial results are merged a tile at a time. One tile of each takes, in all, at most this share
#: of the pool, since a variance makes several temporaries of that size.
POOL_SHARE = 0.02
SMALLEST_TILE = 2**10


def merge_tree(
    partial: DaskArray, partials: Partials, axes: tuple[int, ...], shrinkage: float, label: str
) -> DaskArray:
    """Merge *partial* over *axes*, dropping them. A chunk is *shrinkage* times a partial's size."""
    fan_in = min(max(int(CHUNKS_PER_TASK * shrinkage), 2), FAN_IN)
    token = tokenize(partial, partials, axes, fan_in)
    name, kept = f"{label}-{token}", [i for i in range(partial.ndim) if i not in axes]
    groups: dict[tuple[int, ...], list[Any]] = {}
    for index in np.ndindex(partial.numblocks):
        groups.setdefault(tuple(index[i] for i in kept), []).append((partial.name, *index))
    tasks: Graph = {}
    for index, keys in groups.items():
        while len(keys) > fan_in:
            parts, keys = partition_all(fan_in, keys), []
            for part in parts:
                keys.append(key := (f"{label}-partial-{token}", len(tasks)))
                tasks[key] = Task(key, merge, partials, axes, True, *map(TaskRef, part))
        last = (name, *index)
        tasks[last] = Task(last, merge, partials, axes, False, *map(TaskRef, keys))
    chunks = tuple(partial.chunks[i] for i in kept)
    return make_array(name, tasks, chunks, partials.dtype, [partial])


def merge(partials: Partials, axes: tuple[int, ...], keepdims: bool, *parts: Array) -> Array:
    device = current_device()
    if has_kernels(partials.dtype):
        out = _by_tiles(device, partials, axes, parts)
    else:
        joined = np.concatenate(list(map(on_host, parts)), axes[0])
        out = to_device(partials.merge(joined, axes), device)
    # With no axes left, NumPy's result is a scalar.
    return out if keepdims else out.squeeze(axes)[()]


def _by_tiles(
    device: Device, partials: Partials, axes: tuple[int, ...], parts: Sequence[Array]
) -> Array:
    out, extra = device.empty(parts[0].shape, partials.dtype), partials.extra_shape
    cells = out.shape[: out.ndim - len(extra)]
    room = int(device.pool.limit * POOL_SHARE) // (out.itemsize * math.prod(extra))
    size = max(min(room, device.backend.tile_size) // len(parts), SMALLEST_TILE)
    for box in split(tuple((0, length) for length in cells), row_tile(cells, size)):
        index = slices(box)
        out[index] = partials.merge(np.concatenate([x[index] for x in parts], axes[0]), axes)
    return out
