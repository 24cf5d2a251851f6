"""Builds the graph of `stencil`: rounds of several steps, each after one exchange of halos."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef
from dask.utils import funcname

from dask_devbuf._compat.distributed import UnfusedTask
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._scheduler.placement import HALO
from dask_devbuf.array._chunks import ChunkIndex, Chunks, Graph, chunk_boxes, edges, shape_of
from dask_devbuf.array._meta import device_meta
from dask_devbuf.array._pieces import empty_chunks
from dask_devbuf.array._stencil.halos import as_list, cut_faces, faces_of
from dask_devbuf.array._stencil.sweep import sweep

#: The deepest halo, in cells, by how many axes have one. A deeper halo saves exchanges,
#: but the cells that are computed twice grow with its depth to the power of those axes.
DEEPEST_HALO = {0: 64, 1: 64, 2: 16}
DEEPEST_HALO_BEYOND = 12
#: A halo is at most a quarter of a chunk. On three axes or more, one that is deeper than
#: `SHALLOW_HALO` is at most a sixteenth.
SHALLOW_HALO = 4
#: A chunk with its halo has at most this many times its own cells.
MOST_GROWTH = 2.25
#: The limit on rounds times chunks. More take minutes to build, and gigabytes on the scheduler.
MOST_SWEEPS = 2_000_000

#: The dtypes of all the fields.
DTypes = tuple[DType, ...]


def steps_per_round(scheme: Scheme, chunks: Chunks) -> int:
    axes = [axis for axis, depth in enumerate(scheme.depths) if depth]
    if axes and scheme.seed:
        # Two tiles that both stepped a cell of their halos would draw different numbers for it.
        return 1
    deepest = DEEPEST_HALO.get(len(axes), DEEPEST_HALO_BEYOND)
    steps, growths = deepest, []
    for axis in axes:
        wraps = {low == "periodic" for low, _ in scheme.sides(axis)}
        if len(wraps) > 1:
            # Cells beyond the edge could not be stepped: the fields disagree on what lies there.
            return 1
        lengths, depth = chunks[axis], scheme.depths[axis]
        usual = max(statistics.median_high(lengths), 1)
        cells = min(deepest, usual // 4) if len(lengths) > 1 else deepest
        if len(axes) not in DEEPEST_HALO:
            cells = min(cells, max(usual // 16, SHALLOW_HALO))
        if True in wraps or len(lengths) > 1:
            growths.append(2 * depth / usual)
        if True in wraps:
            cells = min(cells, scheme.shape[axis])
        steps = min(steps, cells // depth)
    while steps > 1 and math.prod(1 + steps * growth for growth in growths) > MOST_GROWTH:
        steps -= 1
    return max(steps, 1)


def count_rounds(scheme: Scheme, chunks: Chunks, steps: int) -> int:
    rounds, blocks = -(-steps // steps_per_round(scheme, chunks)), math.prod(map(len, chunks))
    if rounds * blocks > MOST_SWEEPS:
        raise ValueError(
            f"steps={steps} takes {rounds} rounds of {blocks} chunks, and the limit is "
            f"{MOST_SWEEPS:,} in all: use larger chunks, or take fewer steps at a time and persist"
        )
    return rounds


class Rounds:
    """Builds the tasks. *arrays* are the scheme's fields, in *chunks* on the axes they span."""

    def __init__(
        self, scheme: Scheme, arrays: Sequence[DaskArray], chunks: Chunks, changing: Sequence[int]
    ) -> None:
        self._scheme, self._arrays, self._chunks = scheme, arrays, chunks
        self._changing = tuple(changing)
        self._constant = tuple(i for i in range(len(arrays)) if i not in changing)
        self._boxes = {index: box for index, box in chunk_boxes(chunks) if all(shape_of(box))}
        self._tasks: Graph = {}

    def build(
        self, steps: int, dtypes: DTypes, dtypes_after: Callable[[DTypes, int], DTypes]
    ) -> dict[int, DaskArray]:
        """Return the changed fields. ``dtypes_after(dtypes, n)`` is the dtypes n steps later."""
        scheme, token = self._scheme, tokenize(self._scheme, self._arrays, steps, self._changing)
        scheme, rounds = replace(scheme, token=token), count_rounds(scheme, self._chunks, steps)
        longest = -(-steps // rounds)
        around = self._neighbours(longest)
        constants = {index: self._input_refs(self._constant, index) for index in self._boxes}
        # Constant faces must not pin a sweep to a worker, so their keys lack the HALO prefix.
        constant_packs = self._pack(f"stencil-faces-{token}", self._constant, longest, constants)
        state = {index: self._input_refs(self._changing, index) for index in self._boxes}
        for done in range(rounds):
            now = (done + 1) * steps // rounds - done * steps // rounds
            dtypes, own = dtypes_after(dtypes, now), tokenize(token, done)
            declared = {i: dtypes[i] for i in self._changing}
            if scheme.seed:
                scheme = replace(scheme, seed=(*self._scheme.seed, done))
            name = f"stencil-{funcname(scheme.func)}-{own}"
            packs = [*self._pack(HALO + own, self._changing, now, state), *constant_packs]
            for index, box in self._boxes.items():
                # A sweep depends on its own halo too, so that `placement` runs it beside its chunk.
                halos = _refs((pack, *other) for pack in packs for other in around[index])
                key, inputs = (name, *index), (state[index], constants[index], *halos)
                self._tasks[key] = UnfusedTask(key, sweep, scheme, box, now, declared, *inputs)
                (state[index],) = _refs([key])
        return self._results(name, declared)

    def _input_refs(self, fields: Sequence[int], index: ChunkIndex) -> Any:
        keys = []
        for i in fields:
            field, x = self._scheme.fields[i], self._arrays[i]
            own = [at * spans for at, spans in zip(index, field.spans, strict=True)]
            keys.append((x.name, *own[len(own) - x.ndim :]))
        return List(*_refs(keys))

    def _pack(
        self, name: str, fields: Sequence[int], steps: int, chunks: dict[ChunkIndex, Any]
    ) -> list[str]:
        """Add a task per chunk that packs its faces. Return ``[name]``, or [] if there are none."""
        for index, box in self._boxes.items():
            cuts = [faces_of(self._scheme, i, box, steps) for i in fields]
            if not any(cut.faces for cut in cuts):
                return []
            key = (name, *index)
            self._tasks[key] = UnfusedTask(key, cut_faces, cuts, chunks[index])
        return [name]

    def _neighbours(self, steps: int) -> dict[ChunkIndex, list[ChunkIndex]]:
        """Map each chunk to the chunks that it reads in *steps* steps, itself included."""
        near = [self._near(axis, steps) for axis in range(len(self._chunks))]
        return {
            index: list(itertools.product(*map(operator.getitem, near, index)))
            for index in self._boxes
        }

    def _near(self, axis: int, steps: int) -> list[list[int]]:
        lengths, reach = self._chunks[axis], self._scheme.depths[axis] * steps
        cuts, total = edges(lengths), sum(lengths)
        wraps = any(field.wraps(axis) for field in self._scheme.fields)
        found = []
        for start, stop in itertools.pairwise(cuts):
            near: set[int] = set()
            for shift in (-total, 0, total) if wraps else (0,):
                first = max(bisect.bisect_right(cuts, start - reach + shift) - 1, 0)
                last = min(bisect.bisect_left(cuts, stop + reach + shift), len(lengths))
                near.update(i for i in range(first, last) if lengths[i])
            found.append(sorted(near))
        return found

    def _results(self, last: str, dtypes: dict[int, DType]) -> dict[int, DaskArray]:
        """Make an array of each changed field, from the sweeps of the layer named *last*."""
        inputs: Any = self._arrays
        shared = HighLevelGraph.from_collections(last, self._tasks, dependencies=inputs)
        results = {}
        for position, (i, dtype) in enumerate(dtypes.items()):
            x, graph = self._arrays[i], shared
            if len(dtypes) == 1 and x.chunks == self._chunks:
                name = last
                self._tasks.update(empty_chunks(name, x.chunks, dtype))
            else:
                name = f"stencil-field-{tokenize(last, i)}"
                tasks = self._picks(name, last, i, position) | empty_chunks(name, x.chunks, dtype)
                layers, needs = (
                    {**shared.layers, name: tasks},
                    {**shared.dependencies, name: {last}},
                )
                graph = HighLevelGraph(layers, needs)
            results[i] = DaskArray(graph, name, x.chunks, meta=device_meta(x.ndim, dtype))
        return results

    def _picks(self, name: str, last: str, field: int, position: int) -> Graph:
        x, tasks = self._arrays[field], {}
        if x.size and not self._boxes:
            raise ValueError("a field that changes has cells, but the others have none")
        # Along an axis that the field does not span, every sweep has made the same values.
        first = (0,) * (len(self._chunks) - x.ndim)
        for index, box in chunk_boxes(x.chunks):
            if all(shape_of(box)):
                key, source = (name, *index), TaskRef((last, *first, *index))
                tasks[key] = Task(key, pick, source, position)
        return tasks


def _refs(keys: Iterable[Any]) -> list[TaskRef]:
    return list(map(TaskRef, keys))


def pick(chunks: Any, position: int) -> Any:
    return as_list(chunks)[position]
