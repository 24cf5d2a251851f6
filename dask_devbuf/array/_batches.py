"""Plans a reduction over all axes in fewer tasks than there are chunks.

Blocks that read the same chunks, as those of an array and its transpose do, share a task,
so that those chunks meet only once. So do blocks whose chunks lie on one worker already,
since scheduling a task costs about as much as reducing a chunk.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.blockwise import Blockwise
from dask.task_spec import List, Task, TaskRef
from distributed import futures_of
from tlz import partition_all

from dask_devbuf._backends.protocol import Array
from dask_devbuf.array._chunks import Chunks, Graph, make_array
from dask_devbuf.array._fused import FusedPass
from dask_devbuf.array._placement import current_client, describe_workers, find_holders

#: The most blocks, or partial results, that one task takes.
FAN_IN = 64
#: The share of a worker's pool that one task's chunks may fill.
TASK_SHARE = 0.125
#: Each thread is left at least this many tasks, to even out the load.
TASKS_PER_THREAD = 2

#: The key of each input's chunk.
Block = list[Any]


def batched(
    label: str, work: FusedPass, inputs: list[DaskArray], chunks: Chunks
) -> DaskArray | None:
    """A vector of partial results; None if no blocks can share a task."""
    origins = [_untransposed(x) for x in inputs]
    mirrored = len({name for name, _ in origins}) < len(set(origins))
    persisted = bool(futures_of(inputs))
    if not (mirrored or persisted) or any(x.chunks != chunks for x in inputs):
        return None
    by_chunks = defaultdict(list)
    for index in np.ndindex(*map(len, chunks)):
        block = [(name, *(index[i] for i in np.argsort(order))) for name, order in origins]
        by_chunks[frozenset(block)].append(block)
    groups = list(by_chunks.values())
    if persisted:
        largest = math.prod(map(max, chunks)) * sum(x.dtype.itemsize for x in inputs)
        groups = _join_neighbours(groups, largest)
    if len(groups) == inputs[0].npartitions:
        return None

    name, orders = f"{label}-{tokenize(work, origins, str(groups))}", [o for _, o in origins]
    tasks: Graph = {}
    for i, blocks in enumerate(groups):
        key, operands = (f"batch-{name}", i), (List(*map(TaskRef, block)) for block in blocks)
        tasks[key] = Task(key, _fold_blocks, work, orders, *operands)
    # Dask's reduction would add a task for each of these, so gather them first.
    parts = list(partition_all(FAN_IN, tasks))
    extra = work.partials.extra_shape
    for i, keys in enumerate(parts):
        gathered = (name, i, *[0] * len(extra))
        tasks[gathered] = Task(gathered, np.concatenate, List(*map(TaskRef, keys)))
    lengths = (tuple(map(len, parts)), *((width,) for width in extra))
    return make_array(name, tasks, lengths, work.total, inputs)


def _untransposed(x: DaskArray) -> tuple[str, tuple[int, ...]]:
    """The name of the array that *x* is a transpose of, and the order of its axes in *x*."""
    layer = x.dask.layers[x.name]
    if isinstance(layer, Blockwise) and getattr(layer.task, "func", None) is np.transpose:
        sources = [name for name, indices in layer.indices if indices is not None]
        order = layer.task.kwargs.get("axes")
        if len(sources) == 1 and isinstance(order, tuple):
            return str(sources[0]), order
    return x.name, tuple(range(x.ndim))


def _join_neighbours(groups: list[list[Block]], block_bytes: int) -> list[list[Block]]:
    """Merge *groups* whose chunks are all on the same worker."""
    client = current_client()
    if client is None:
        return groups
    holders = find_holders(client, list({key for group in groups for key in group[0]}))
    joined = []
    by_worker: defaultdict[str, list[list[Block]]] = defaultdict(list)
    for group in groups:
        if common := set.intersection(*(set(holders[key]) for key in group[0])):
            by_worker[min(common, key=lambda worker: len(by_worker[worker]))].append(group)
        else:
            joined.append(group)
    workers = describe_workers(client) if by_worker else None
    if workers is None or workers.pool_limit is None:
        return groups
    fitting = min(FAN_IN, int(workers.pool_limit * TASK_SHARE) // max(block_bytes, 1))
    for local in by_worker.values():
        size = max(1, min(fitting, math.ceil(len(local) / TASKS_PER_THREAD / workers.threads)))
        joined += [[b for group in batch for b in group] for batch in partition_all(size, local)]
    return joined


def _fold_blocks(work: FusedPass, orders: list[tuple[int, ...]], *blocks: list[Array]) -> Array:
    shape = (1, *work.partials.extra_shape)
    parts = [work(*map(np.transpose, block, orders)).reshape(shape) for block in blocks]
    return work.reduce(np.concatenate(parts), (0,))
