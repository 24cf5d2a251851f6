"""The geometry of chunk grids. A grid lists each axis's cuts: its chunk edges, ends included."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from dask_devbuf.array._chunks import Box, ChunkIndex

ChunkGrid = Sequence[Sequence[int]]

#: Cuts within this share of a box's length from the even split count as equally even.
EVEN_ENOUGH = 0.05


def touching(cuts: Sequence[int], start: int, stop: int) -> list[int]:
    """Return the indices of the non-empty cells between *cuts* that overlap a range."""
    found = range(bisect.bisect_right(cuts, start) - 1, bisect.bisect_left(cuts, stop))
    return [cell for cell in found if cuts[cell] < cuts[cell + 1]]


def cells(grid: ChunkGrid, box: Box) -> Iterator[tuple[ChunkIndex, Box]]:
    """Yield the index and the box of each non-empty cell of *grid* that overlaps *box*."""
    per_axis = [touching(cuts, *bounds) for cuts, bounds in zip(grid, box, strict=True)]
    bounds = [[(c[i], c[i + 1]) for i in found] for c, found in zip(grid, per_axis, strict=True)]
    return zip(itertools.product(*per_axis), itertools.product(*bounds), strict=True)


def _inside(cuts: Sequence[int], start: int, stop: int) -> range:
    """The positions of the cuts that lie strictly inside a range."""
    return range(bisect.bisect_right(cuts, start), bisect.bisect_left(cuts, stop))


def count_cells(grid: ChunkGrid, box: Box) -> int:
    return math.prod(len(_inside(c, *bounds)) + 1 for c, bounds in zip(grid, box, strict=True))


def extent(grid: ChunkGrid) -> Box:
    return tuple((cuts[0], cuts[-1]) for cuts in grid)


def clipped(grid: ChunkGrid, box: Box) -> ChunkGrid:
    """The part of *grid* in *box*, with no empty cell."""
    return [
        sorted({*bounds, *map(cuts.__getitem__, _inside(cuts, *bounds))})
        for cuts, bounds in zip(grid, box, strict=True)
    ]


def regions(old: ChunkGrid, new: ChunkGrid, box: Box, count: int) -> list[Box]:
    """Split *box* at cuts of *new* into at most *count* even boxes, dividing few cells of *old*."""
    options = []
    for axis, (start, stop) in enumerate(box if count > 1 else ()):
        if inside := _inside(new[axis], start, stop):
            even = start + (stop - start) * (count // 2) / count
            after = bisect.bisect_left(new[axis], even, inside.start, inside.stop - 1)
            nearest = (new[axis][after], new[axis][max(after - 1, inside.start)])
            miss, cut = min((abs(cut - even) / (stop - start), cut) for cut in nearest)
            is_old = old[axis][bisect.bisect_left(old[axis], cut)] == cut
            divided = 0 if is_old else 1 / (len(_inside(old[axis], start, stop)) + 1)
            options.append((max(miss, EVEN_ENOUGH), divided, -len(inside), axis, cut))
    if not options:
        return [box]
    *_, axis, cut = min(options)
    start, stop = box[axis]
    first = min(max(round(count * (cut - start) / (stop - start)), 1), count - 1)
    return [
        region
        for bounds, share in (((start, cut), first), ((cut, stop), count - first))
        for region in regions(old, new, (*box[:axis], bounds, *box[axis + 1 :]), share)
    ]


def _doublings(old: ChunkGrid, new: ChunkGrid) -> list[float]:
    """How often the cells' length doubles on each axis; negative where it halves."""
    return [math.log2((len(a) - 1) / (len(b) - 1)) for a, b in zip(old, new, strict=True)]


def fan_in(old: ChunkGrid, new: ChunkGrid) -> float:
    """About how many cells of *old* one cell of *new* reads."""
    return 2.0 ** sum(max(each, 0) for each in _doublings(old, new))


def between(old: ChunkGrid, new: ChunkGrid, steps: int) -> list[ChunkGrid]:
    """Return the intermediate grids of *steps* rechunks that merge about equally many cells.

    Cells are split only enough to keep them no larger than the cells of *old* or of *new*.
    """
    doublings = _doublings(old, new)
    halvings = -sum(min(each, 0) for each in doublings)
    growth = max(sum(doublings), 0)
    grids: list[ChunkGrid] = []
    for step in range(1, steps):
        merges = [round(max(each, 0) * step / steps) for each in doublings]
        split = min(max(sum(merges) - growth, 0) / halvings, 1) if halvings else 0
        grids.append(
            [
                _every(new[axis], int(-each * (1 - split)))
                if each < 0 and split
                else _every(old[axis], merges[axis])
                for axis, each in enumerate(doublings)
            ]
        )
    return grids


def _every(cuts: Sequence[int], doublings: int) -> list[int]:
    """Keep every ``2**doublings``-th cut and the last, so that the intermediate grids nest."""
    return [*cuts[: -1 : 2**doublings], cuts[-1]]
