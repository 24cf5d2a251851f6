"""The graph of `rechunk`.

The output is cut into regions, each of which one worker builds. What a region needs from
other workers is packed for it, and so crosses the network once. Where an output chunk
would read too many sources at a time, the region is rechunked in stages, on that worker.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from dask.array.core import Array as DaskArray
from dask.array.core import normalize_chunks
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from dask.typing import Key
from numpy.lib.array_utils import normalize_axis_index

from dask_devbuf._compat.distributed import UnfusedTask
from dask_devbuf._device.layout import device_dtype
from dask_devbuf.array._chunks import (
    Box,
    Chunks,
    Graph,
    chunk_boxes,
    edges,
    make_array,
    overlap,
    require_known_chunks,
    row_tile,
    shape_of,
    split,
)
from dask_devbuf.array._pieces import assemble, pack
from dask_devbuf.array._placement import (
    ADDRESSED,
    Workers,
    current_client,
    describe_workers,
    find_holders,
    use_placement,
)

LARGEST_PACK = 64 * 2**20
#: The most sources that a task reads, where stages can make them fewer.
FAN_IN = 64
#: The share of a worker's pool that a task's sources should stay under, and their
#: bytes where the pool's size is not known.
TASK_SHARE = 0.25
TASK_BYTES = 2**30
#: Regions for each worker. One region's packs are freed while the next is built, so more
#: regions need less memory. They also need more tasks, unless the inputs' places are known
#: and one task can pack from several.
REGIONS = {"placed": 4, "lazy": 2}
#: With fewer input chunks Dask takes their dependents for root tasks, and scatters them.
FEW_CHUNKS = 5

Index = tuple[int, ...]
#: A chunk's key and box, or a pack's key and None.
Source = tuple[Key, Box | None]


def exchange(x: DaskArray, chunks: Any) -> DaskArray:
    require_known_chunks(x, "rechunk")
    chunks = _normalize(x, chunks)
    if chunks == x.chunks:
        return x
    client, workers, places = current_client(), Workers([], None), {}
    if client:
        use_placement(client)
        workers = describe_workers(client)
        slots = {address: slot for slot, address in enumerate(workers.addresses)}
        keys = [(x.name, *index) for index, _ in chunk_boxes(x.chunks)]
        for key, holders in find_holders(client, keys).items():
            if found := sorted(slots[address] for address in holders if address in slots):
                places[key[1:]] = found
    return _Plan(x, chunks, workers, places).build()


def _normalize(x: DaskArray, chunks: Any) -> Chunks:
    if isinstance(chunks, dict):
        by_axis = {normalize_axis_index(axis, x.ndim): value for axis, value in chunks.items()}
        chunks = [by_axis.get(axis) for axis in range(x.ndim)]
    if isinstance(chunks, tuple | list) and len(chunks) == x.ndim:
        pairs = zip(chunks, x.chunks, strict=True)
        chunks = tuple(old if new is None else new for new, old in pairs)
    found: Chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype, previous_chunks=x.chunks)
    if tuple(map(sum, found)) != x.shape or any(n < 0 for lengths in found for n in lengths):
        raise ValueError(f"chunks={chunks!r} do not add up to the shape {x.shape}")
    return found


def _touching(cuts: Sequence[int], start: int, stop: int) -> list[int]:
    """The non-empty cells between *cuts* that meet a range."""
    cells = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
    return [cell for cell in cells if cuts[cell] < cuts[cell + 1]]


def _cells(cuts: Sequence[Sequence[int]], box: Box) -> Iterator[tuple[Index, Box]]:
    """The index and the box of each non-empty cell of a grid that meets *box*."""
    per_axis = [_touching(axis, *bounds) for axis, bounds in zip(cuts, box, strict=True)]
    bounds = [[(c[i], c[i + 1]) for i in cells] for c, cells in zip(cuts, per_axis, strict=True)]
    return zip(itertools.product(*per_axis), itertools.product(*bounds), strict=True)


def _regions(cuts: list[list[int]], box: Box, count: int) -> list[Box]:
    """Cut *box* along the grid *cuts* into at most *count* boxes of about equal size."""
    inside = [[c for c in axis if a < c < b] for axis, (a, b) in zip(cuts, box, strict=True)]
    axis = max(range(len(box)), key=lambda i: len(inside[i]))
    if count == 1 or not inside[axis]:
        return [box]
    (start, stop), first = box[axis], count // 2
    middle = min(inside[axis], key=lambda cut: abs(cut - start - (stop - start) * first / count))
    halves = ((start, middle), first), ((middle, stop), count - first)
    return [
        region
        for bounds, share in halves
        for region in _regions(cuts, (*box[:axis], bounds, *box[axis + 1 :]), share)
    ]


class _Plan:
    def __init__(
        self, x: DaskArray, chunks: Chunks, workers: Workers, places: dict[Index, list[int]]
    ) -> None:
        self.x, self.chunks, self.addresses, self.places = x, chunks, workers.addresses, places
        self.dtype = device_dtype(x.dtype)
        self.old, self.new = list(map(edges, x.chunks)), list(map(edges, chunks))
        self.budget = int(workers.pool_limit * TASK_SHARE) if workers.pool_limit else TASK_BYTES
        self.token = tokenize(x, chunks, tuple(workers), sorted(places.items()))
        self.name = f"rechunk-{self.token}"
        self.tasks: Graph = {}
        self.sizes: dict[Key, int] = {}

    def build(self) -> DaskArray:
        for index, box in chunk_boxes(self.chunks):
            if not all(shape_of(box)):
                key = (self.name, *index)
                self.tasks[key] = Task(key, assemble, box, self.dtype, ())
        if self.x.size:
            whole = tuple((0, length) for length in self.x.shape)
            # If no input chunk is divided, each goes to one place in any case.
            divided = any(set(new) - set(old) for old, new in zip(self.old, self.new, strict=True))
            if divided and len(self.addresses) > 1:
                for slot, region in self._assign(whole):
                    self._build_region(slot, region, self._bring(slot, region))
            else:
                cells = _cells(self.old, whole)
                self._build_region(None, whole, {i: [self._chunk(i, box)] for i, box in cells})
        return make_array(self.name, self.tasks, self.chunks, self.dtype, [self.x])

    def _bytes(self, box: Box) -> int:
        return math.prod(shape_of(box)) * self.dtype.itemsize

    def _chunk(self, index: Index, box: Box) -> Source:
        key = (self.x.name, *index)
        self.sizes[key] = self._bytes(box)
        return key, box

    def _key(self, slot: int | None, nbytes: int) -> Key:
        serial = len(self.tasks)
        if slot is None:
            key: Key = (f"rechunk-stage-{self.token}", serial)
        else:
            suffix = f"-{serial}" if self.x.npartitions < FEW_CHUNKS else ""
            key = (f"{ADDRESSED}{self.token}{suffix}", slot, serial)
        self.sizes[key] = nbytes
        return key

    def _assign(self, whole: Box) -> Iterator[tuple[int, Box]]:
        """Share the regions out evenly, each to the worker that has most of it if possible."""
        slots = range(len(self.addresses))
        each = REGIONS["placed" if self.places else "lazy"]
        each = max(1, min(each, int(self.x.nbytes) // (len(slots) * LARGEST_PACK // 8)))
        regions = _regions(self.new, whole, each * len(slots))
        load, share = Counter[int](), -(-len(regions) // len(slots))
        for region in regions:
            held = Counter[int]()
            for index, box in _cells(self.old, region):
                for slot in self.places.get(index, ()):
                    held[slot] += self._bytes(overlap(box, region) or ())
            most = self._bytes(region) * 3 // 4
            # Without a clear owner take turns, so that all workers start at once.
            slot = max(
                (slot for slot in slots if load[slot] < share),
                key=lambda slot: (held[slot] > most, -load[slot], held[slot]),
            )
            load[slot] += 1
            yield slot, region

    def _bring(self, slot: int, region: Box) -> dict[Index, list[Source]]:
        """Where the worker in *slot* finds each input chunk's part of *region*."""
        sources: dict[Index, list[Source]] = defaultdict(list)
        by_holder = defaultdict(list)
        elements = LARGEST_PACK // self.dtype.itemsize
        for index, box in _cells(self.old, region):
            holders = self.places.get(index, [])
            if slot in holders:
                sources[index].append(self._chunk(index, box))
                continue
            part = overlap(box, region)
            assert part is not None
            for piece in split(part, row_tile(shape_of(part), elements)):
                by_holder[holders[0] if holders else index].append((index, box, piece))

        largest = min(LARGEST_PACK, self.budget // (4 * len(self.addresses)))
        for pieces in by_holder.values():
            batch: list[tuple[Index, Box, Box]] = []
            packed = read = 0
            for index, box, piece in pieces:
                packed, read = packed + self._bytes(piece), read + self._bytes(box)
                if batch and (packed > largest or read > self.budget or len(batch) == FAN_IN):
                    self._pack(slot, batch, sources)
                    batch, packed, read = [], self._bytes(piece), self._bytes(box)
                batch.append((index, box, piece))
            self._pack(slot, batch, sources)
        return sources

    def _pack(
        self, slot: int, batch: list[tuple[Index, Box, Box]], sources: dict[Index, list[Source]]
    ) -> None:
        key = self._key(slot, sum(self._bytes(piece) for _, _, piece in batch))
        cuts = [(box, [piece]) for _, box, piece in batch]
        chunks = [TaskRef((self.x.name, *index)) for index, _, _ in batch]
        self.tasks[key] = UnfusedTask(key, pack, self.addresses[slot], cuts, *chunks)
        for index, _, _ in batch:
            sources[index].append((key, None))

    def _build_region(
        self, slot: int | None, region: Box, sources: dict[Index, list[Source]]
    ) -> None:
        cuts = self.old
        for stage in self._stages(region, sources):
            made: dict[Index, list[Source]] = {}
            for index, box in _cells(stage, region):
                key = self._key(slot, self._bytes(box))
                self.tasks[key] = self._assemble(UnfusedTask, key, box, cuts, sources)
                made[index] = [(key, box)]
            cuts, sources = stage, made
        for index, box in _cells(self.new, region):
            key = (self.name, *index)
            self.tasks[key] = self._assemble(Task, key, box, cuts, sources)

    def _assemble(
        self,
        kind: type[Task],
        key: Key,
        box: Box,
        cuts: list[list[int]],
        sources: dict[Index, list[Source]],
    ) -> Task:
        cells = itertools.product(*(_touching(c, *b) for c, b in zip(cuts, box, strict=True)))
        needed = dict(source for index in cells for source in sources[index])
        chunks = {source: outer for source, outer in needed.items() if outer is not None}
        refs = map(TaskRef, (*chunks, *(source for source in needed if source not in chunks)))
        return kind(key, assemble, box, self.dtype, tuple(chunks.values()), *refs)

    def _stages(self, region: Box, sources: dict[Index, list[Source]]) -> list[list[list[int]]]:
        """The grids to pass through, so that no task reads much more than it writes."""
        old, new = (
            [
                sorted({a, b, *(c for c in axis if a < c < b)})
                for axis, (a, b) in zip(cuts, region, strict=True)
            ]
            for cuts in (self.old, self.new)
        )
        ratios = [
            (len(before) - 1) / (len(after) - 1) for before, after in zip(old, new, strict=True)
        ]
        merged = math.prod(max(ratio, 1) for ratio in ratios)
        sizes = {key: self.sizes[key] for found in sources.values() for key, _ in found}
        written = self._bytes(region) / math.prod(len(axis) - 1 for axis in new)
        read = min(merged * max(sizes.values()), sum(sizes.values()))
        if read <= 3 * written or (read <= self.budget and merged <= FAN_IN):
            return []
        fan_in = min(max(self.budget / max(*sizes.values(), written), 2), FAN_IN)
        count = math.ceil(math.log2(merged) / math.floor(math.log2(fan_in)))

        def between(axis: int, done: float) -> list[int]:
            # Every second, fourth, ... cut of the finer grid, so that the stages nest.
            finer, way = (old, done) if ratios[axis] > 1 else (new, 1 - done)
            step = 2 ** round(abs(math.log2(ratios[axis])) * way)
            return [*finer[axis][:-1:step], finer[axis][-1]]

        return [[between(axis, i / count) for axis in range(len(region))] for i in range(1, count)]
