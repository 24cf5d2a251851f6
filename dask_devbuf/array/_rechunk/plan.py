"""Chooses how often the data crosses the network, and the regions of each crossing.

One crossing is best. But it may cut each chunk into a piece for every worker, so that the graph
grows with chunks times workers. On a large cluster the data therefore goes via intermediate grids.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize

from dask_devbuf._device.layout import device_dtype
from dask_devbuf.array._chunks import Box, Chunks, edges, make_array
from dask_devbuf.array._pieces import empty_chunks
from dask_devbuf.array._rechunk import grids
from dask_devbuf.array._rechunk.crossing import FAN_IN, Crossing, Places, Sizing
from dask_devbuf.array._rechunk.grids import ChunkGrid

#: A task's sources should stay under this share of the pool, or under this many bytes if the pool's
#: size is unknown. A task whose sources do not fit still runs, but reads them slowly.
TASK_SHARE = 0.25
TASK_BYTES = 2**30
#: Regions per worker, for inputs that are in memory and for lazy ones. One region's packs are freed
#: while the next is built, so more regions need less memory. They also need more tasks, unless the
#: inputs' workers are known and one task can pack from several chunks.
PLACED_REGIONS, LAZY_REGIONS = 4, 2
#: A worker gets fewer regions if each would otherwise be smaller than this many bytes.
SMALLEST_REGION = 2**23
#: A crossing has at most this many packs for each chunk.
PACKS_PER_CHUNK = 16
#: A piece in a pack costs much less than a task, so inputs in memory may be cut into this many.
CHEAP_PIECES = 2**20


class Leg(NamedTuple):
    old: ChunkGrid
    new: ChunkGrid
    #: None if chunks are not packed, but move whole to wherever Dask runs their dependents.
    regions: list[Box] | None


def plan_exchange(
    x: DaskArray, chunks: Chunks, workers: int, pool_limit: int | None, places: Places
) -> DaskArray:
    """Build the graph that rechunks *x*. *places* says which workers hold each of its chunks."""
    dtype = device_dtype(x.dtype)
    token = tokenize(x, chunks, workers, pool_limit, str(sorted(places.items())))
    name = f"rechunk-{token}"
    tasks = empty_chunks(name, chunks, dtype)
    if x.size:
        budget = int(pool_limit * TASK_SHARE) if pool_limit else TASK_BYTES
        largest = max(math.prod(map(max, each)) for each in (x.chunks, chunks)) * dtype.itemsize
        sizing, source = Sizing(dtype, workers, budget, largest), x.name
        old, new = list(map(edges, x.chunks)), list(map(edges, chunks))
        legs = _legs(old, new, sizing, is_placed=bool(places))
        for number, leg in enumerate(legs, 1):
            target = name if number == len(legs) else f"rechunk-leg-{tokenize(token, number)}"
            crossing = Crossing(sizing, (source, leg.old), (target, leg.new), places)
            crossing.build(leg.regions)
            tasks |= crossing.tasks
            source, places = target, crossing.new_places
    return make_array(name, tasks, chunks, dtype, [x] if x.size else [])


def _legs(old: ChunkGrid, new: ChunkGrid, sizing: Sizing, *, is_placed: bool) -> list[Leg]:
    whole = grids.extent(old)
    dense = grids.clipped(old, whole), grids.clipped(new, whole)
    most_steps = max(1, math.ceil(math.log2(grids.fan_in(*dense))))
    for steps in range(1, most_steps + 1):
        pairs = itertools.pairwise([old, *grids.between(*dense, steps), new])
        found = [_leg(*pair, sizing, is_placed or i > 0) for i, pair in enumerate(pairs)]
        if all(is_small for _, is_small in found):
            break
    return [leg for leg, _ in found]


def _leg(old: ChunkGrid, new: ChunkGrid, sizing: Sizing, is_placed: bool) -> tuple[Leg, bool]:
    """Plan a crossing with as many regions as help, and say whether its graph is small enough."""
    workers, whole = sizing.workers, grids.extent(old)
    # If no input chunk is divided, each has a single destination and needs no packing.
    if workers == 1 or all(np.isin(b, a).all() for a, b in zip(old, new, strict=True)):
        return Leg(old, new, None), True
    most = PACKS_PER_CHUNK * max(grids.count_cells(grid, whole) for grid in (old, new))
    worth = sizing.bytes_of(whole) // (workers * SMALLEST_REGION)
    for each in range(max(1, min(PLACED_REGIONS if is_placed else LAZY_REGIONS, worth)), 0, -1):
        regions = grids.regions(old, new, whole, each * workers)
        pieces = sum(grids.count_cells(old, region) for region in regions)
        shared_packs = workers * len(regions) + pieces // FAN_IN
        if pieces <= most or (is_placed and pieces <= CHEAP_PIECES and shared_packs <= most):
            return Leg(old, new, regions), True
    return Leg(old, new, regions), False
