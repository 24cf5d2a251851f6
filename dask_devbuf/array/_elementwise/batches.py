"""Plans a reduction over all axes in fewer tasks than there are chunks.

Blocks that read the same chunks, as blocks of an array and its transpose do, share a task, so
that the chunks are brought together only once. Blocks whose chunks are already on one worker
also share a task, since scheduling a task costs about as much as reducing a chunk.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.task_spec import List, TaskRef
from distributed import futures_of
from tlz import partition_all

from dask_devbuf._backends.protocol import Array
from dask_devbuf._compat.distributed import UnfusedTask
from dask_devbuf._scheduler.snapshot import Cluster, current_client, find_slots, snapshot
from dask_devbuf._worker.memory.lazy_inputs import loaded, loads_inputs_lazily
from dask_devbuf.array._chunks import Chunks, Graph, make_array
from dask_devbuf.array._elementwise.fused import FusedPass
from dask_devbuf.array._elementwise.merging import FAN_IN, merge

#: The share of a worker's pool that one task's chunks may fill.
TASK_SHARE = 0.125
#: Each thread is left at least this many tasks, to even out the load.
TASKS_PER_THREAD = 2

#: The chunks that one block reads: a key for each input.
BlockKeys = list[Any]


def batched(
    label: str, work: FusedPass, inputs: list[DaskArray], chunks: Chunks
) -> DaskArray | None:
    """Return a vector with one partial result per task, or None if no blocks can share a task."""
    sources = [_untransposed(x) for x in inputs]
    origins = [(source.name, order) for source, order in sources]
    has_transpose = len({name for name, _ in origins}) < len(set(origins))
    persisted = bool(futures_of(inputs))
    if not (has_transpose or persisted) or any(x.chunks != chunks for x in inputs):
        return None
    by_chunks = defaultdict(list)
    for index in np.ndindex(*map(len, chunks)):
        block = [(name, *(index[i] for i in np.argsort(order))) for name, order in origins]
        by_chunks[frozenset(block)].append(block)
    groups = list(by_chunks.values())
    if persisted and (client := current_client()):
        cluster = snapshot(client)
        holders = find_slots(client, cluster, {key for group in groups for key in group[0]})
        largest = math.prod(map(max, chunks)) * sum(x.dtype.itemsize for x in inputs)
        groups = _join_by_worker(groups, largest, cluster, holders)
    if len(groups) == inputs[0].npartitions:
        return None

    name, orders = f"batch-{label}-{tokenize(work, origins, str(groups))}", [o for _, o in origins]
    tasks: Graph = {}
    extra = work.partials.extra_shape
    for i, blocks in enumerate(groups):
        key = (name, i, *[0] * len(extra))
        operands = (List(*map(TaskRef, block)) for block in blocks)
        tasks[key] = UnfusedTask(key, _fold_blocks, work, orders, *operands)
    lengths = ((1,) * len(groups), *((width,) for width in extra))
    return make_array(name, tasks, lengths, work.total, [source for source, _ in sources])


def _untransposed(x: DaskArray) -> tuple[DaskArray, tuple[int, ...]]:
    """Return ``(source, order)`` such that *x* is ``source.transpose(order)``."""
    layer, axes = x.dask.layers[x.name], tuple(range(x.ndim))
    if not (isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is np.transpose):
        return x, axes
    order = layer.task.kwargs.get("axes")
    if len(layer.indices) != 1 or not isinstance(order, tuple) or sorted(order) != list(axes):
        return x, axes
    ((name, indices),) = layer.indices
    # `map_blocks` can transpose each block and leave it in its place.
    moves_blocks = indices and [indices[i] for i in order] == list(layer.output_indices)
    if not moves_blocks or name not in x.dask.layers:
        return x, axes
    chunks = tuple(x.chunks[i] for i in np.argsort(order))
    return DaskArray(x.dask, name, chunks, meta=x._meta), order


def _join_by_worker(
    groups: list[list[BlockKeys]], block_bytes: int, cluster: Cluster, holders: dict[Any, list[int]]
) -> list[list[BlockKeys]]:
    """Merge *groups* whose chunks are all on the same worker."""
    if cluster.pool_limit is None:
        return groups
    joined = []
    by_worker: defaultdict[int, list[list[BlockKeys]]] = defaultdict(list)
    for group in groups:
        if common := set.intersection(*(set(holders.get(key, ())) for key in group[0])):
            by_worker[min(common, key=lambda worker: len(by_worker[worker]))].append(group)
        else:
            joined.append(group)
    fitting = min(FAN_IN, int(cluster.pool_limit * TASK_SHARE) // max(block_bytes, 1))
    for local in by_worker.values():
        size = max(1, min(fitting, math.ceil(len(local) / TASKS_PER_THREAD / cluster.threads)))
        joined += [[b for group in batch for b in group] for batch in partition_all(size, local)]
    return joined


@loads_inputs_lazily
def _fold_blocks(work: FusedPass, orders: list[tuple[int, ...]], *blocks: list[Any]) -> Array:
    shape, parts = (1, *work.partials.extra_shape), []
    for block in blocks:
        with loaded(block) as chunks:
            parts.append(work(*map(np.transpose, chunks, orders)).reshape(shape))
    return merge(work.partials, (0,), True, *parts)
