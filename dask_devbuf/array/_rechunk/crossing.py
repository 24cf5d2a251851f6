"""Builds the tasks of one crossing: a rechunk in which data changes worker at most once.

The output is cut into regions, each of which one worker builds. What a region needs from other
workers is copied into buffers, called packs, and sent once. Where an output chunk would read too
many sources at a time, the region is rechunked in stages, on that worker.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from dask.base import tokenize
from dask.task_spec import TaskRef
from dask.typing import Key

from dask_devbuf._compat.distributed import UnfusedTask
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._scheduler.placement import ADDRESSED
from dask_devbuf.array._chunks import Box, ChunkIndex, Graph, overlap, row_tile, shape_of, split
from dask_devbuf.array._pieces import assemble, pack_pieces
from dask_devbuf.array._rechunk import grids
from dask_devbuf.array._rechunk.grids import ChunkGrid

LARGEST_PACK = 2**28
#: A pack is also no larger than this many chunks, so that it fits any pool that suits the chunks.
CHUNKS_PER_PACK = 4
#: The most sources that a task reads, unless adding stages cannot reduce their number.
FAN_IN = 64
#: With fewer input chunks, Dask treats their dependents as root tasks and scatters them.
FEW_CHUNKS = 5

#: The workers that hold each chunk, as slots: positions in the sorted list of addresses.
Places = dict[ChunkIndex, list[int]]
#: Where each cell of a grid is read from: ``(key, box)`` of a chunk, or ``(key, None)`` of packs.
Sources = dict[ChunkIndex, list[tuple[Key, Box | None]]]


class Sizing(NamedTuple):
    dtype: DType
    workers: int
    #: The bytes that a task's sources should stay under.
    budget: int
    #: The bytes of the largest chunk, old or new.
    largest: int

    def bytes_of(self, box: Box) -> int:
        # This is a plain loop because a large plan calls it millions of times.
        nbytes = self.dtype.itemsize
        for start, stop in box:
            nbytes *= stop - start
        return nbytes


class _Part(NamedTuple):
    #: The index and the box of the chunk that the part is cut from.
    chunk: ChunkIndex
    outer: Box
    box: Box


class Crossing:
    """Builds the tasks from a *source* array to a *target*, each given as ``(name, grid)``."""

    def __init__(
        self,
        sizing: Sizing,
        source: tuple[str, ChunkGrid],
        target: tuple[str, ChunkGrid],
        places: Places,
    ) -> None:
        self.tasks: Graph = {}
        self.new_places: Places = {}
        self._sizing, self._places, self._bytes = sizing, places, sizing.bytes_of
        (self._source, self._old), (self._target, self._new) = source, target
        self._token = tokenize(self._target)
        self._has_few_chunks = grids.count_cells(self._old, grids.extent(self._old)) < FEW_CHUNKS
        self._sizes: dict[Key, int] = {}

    def build(self, regions: list[Box] | None) -> None:
        if regions is None:
            whole = grids.extent(self._old)
            sources = {i: [self._chunk(i, box)] for i, box in grids.cells(self._old, whole)}
            self._build_region(None, whole, sources)
            return
        for slot, region, parts in self._assign(regions):
            self._build_region(slot, region, self._fetch(slot, parts))

    def _chunk(self, index: ChunkIndex, box: Box) -> tuple[Key, Box | None]:
        key: Any = (self._source, *index)
        self._sizes[key] = self._bytes(box)
        return key, box

    def _key(self, slot: int | None, nbytes: int) -> Key:
        serial = len(self.tasks)
        if slot is None:
            key: Key = (f"rechunk-stage-{self._token}", serial)
        else:
            suffix = f"-{serial}" if self._has_few_chunks else ""
            key = (f"{ADDRESSED}{self._token}{suffix}", slot, serial)
        self._sizes[key] = nbytes
        return key

    def _assign(self, regions: list[Box]) -> Iterator[tuple[int, Box, list[_Part]]]:
        """Share the regions out evenly, preferring the worker that holds most of a region."""
        workers = self._sizing.workers
        load, share, idlest = Counter[int](), -(-len(regions) // workers), dict[int, None]()
        for region in regions:
            cells = grids.cells(self._old, region)
            parts = [_Part(index, box, overlap(box, region) or ()) for index, box in cells]
            held = Counter[int]()
            for part in parts:
                for slot in self._places.get(part.chunk, ()):
                    held[slot] += self._bytes(part.box)
            if not idlest:
                least = min(load[slot] for slot in range(workers))
                idlest = dict.fromkeys(slot for slot in range(workers) if load[slot] == least)
            most = self._bytes(region) * 3 // 4
            owners = [slot for slot in held if held[slot] > most and load[slot] < share]
            # Without a clear owner take turns, so that all workers start at once.
            options = owners or [next(iter(idlest)), *(slot for slot in held if slot in idlest)]
            slot = max(options, key=lambda slot: (-load[slot], held[slot]))
            load[slot] += 1
            idlest.pop(slot, None)
            yield slot, region, parts

    def _fetch(self, slot: int, parts: list[_Part]) -> Sources:
        """Add packs for the *parts* that the worker in *slot* lacks; return each part's source."""
        sizing, sources = self._sizing, Sources()
        by_holder: dict[object, list[_Part]] = defaultdict(list)
        for part in parts:
            holders = self._places.get(part.chunk, [])
            sources[part.chunk] = [self._chunk(part.chunk, part.outer)] if slot in holders else []
            if slot not in holders:
                by_holder[holders[0] if holders else part.chunk] += self._split_to_fit(part)

        largest = min(LARGEST_PACK, CHUNKS_PER_PACK * sizing.largest, sizing.budget // 8)
        for pieces in by_holder.values():
            batch: list[_Part] = []
            packed = read = 0
            for piece in pieces:
                size, outer = self._bytes(piece.box), self._bytes(piece.outer)
                is_full = packed + size > largest or read + outer > sizing.budget
                if batch and (is_full or len(batch) == FAN_IN):
                    self._pack(slot, batch, packed, sources)
                    batch, packed, read = [], 0, 0
                batch.append(piece)
                packed, read = packed + size, read + outer
            self._pack(slot, batch, packed, sources)
        return sources

    def _split_to_fit(self, part: _Part) -> list[_Part]:
        if self._bytes(part.box) <= LARGEST_PACK:
            return [part]
        tile = row_tile(shape_of(part.box), LARGEST_PACK // self._sizing.dtype.itemsize)
        return [part._replace(box=box) for box in split(part.box, tile)]

    def _pack(self, slot: int, batch: list[_Part], nbytes: int, sources: Sources) -> None:
        key, cuts = self._key(slot, nbytes), [(piece.outer, piece.box) for piece in batch]
        chunks = [TaskRef((self._source, *piece.chunk)) for piece in batch]
        self.tasks[key] = UnfusedTask(key, pack_pieces, self._sizing.dtype, cuts, *chunks)
        for piece in batch:
            sources[piece.chunk].append((key, None))

    def _build_region(self, slot: int | None, region: Box, sources: Sources) -> None:
        grid = self._old
        for stage in self._stages(region, sources):
            made = Sources()
            for index, box in grids.cells(stage, region):
                key = self._key(slot, self._bytes(box))
                self._assemble(key, box, grid, sources)
                made[index] = [(key, box)]
            grid, sources = stage, made
        for index, box in grids.cells(self._new, region):
            self._assemble((self._target, *index), box, grid, sources)
            if slot is not None:
                self.new_places[index] = [slot]

    def _assemble(self, key: Key, box: Box, grid: ChunkGrid, sources: Sources) -> None:
        cells = itertools.product(*(grids.touching(c, *b) for c, b in zip(grid, box, strict=True)))
        needed = dict(source for index in cells for source in sources[index])
        chunks = {source: outer for source, outer in needed.items() if outer is not None}
        refs = map(TaskRef, (*chunks, *(source for source in needed if source not in chunks)))
        boxes = tuple(chunks.values())
        self.tasks[key] = UnfusedTask(key, assemble, box, self._sizing.dtype, boxes, *refs)

    def _stages(self, region: Box, sources: Sources) -> list[ChunkGrid]:
        """Choose intermediate grids, so that no task reads much more than it writes."""
        old, new = grids.clipped(self._old, region), grids.clipped(self._new, region)
        merged, budget = grids.fan_in(old, new), self._sizing.budget
        sizes = {key: self._sizes[key] for found in sources.values() for key, _ in found}
        written = self._bytes(region) / grids.count_cells(new, region)
        read = min(merged * max(sizes.values()), sum(sizes.values()))
        if read <= 3 * written or (read <= budget and min(merged, len(sizes)) <= FAN_IN):
            return []
        fan_in = min(max(budget / max(*sizes.values(), written), 2), FAN_IN)
        return grids.between(old, new, math.ceil(math.log2(merged) / int(math.log2(fan_in))))
