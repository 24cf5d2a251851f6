"""Counts what the operations' graphs would do on clusters of any size. No task is run.

    python -m benchmarks.counts

The input is persisted, with an equal run of neighbouring chunks on each worker. The tasks are
walked through one at a time, depth first from each output. Each goes where its graph prefers, or
else to the worker that holds most of its input. A copy of a result stays until its last reader
has run.
"""

from __future__ import annotations

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import click
import dask
import dask.array as da
import numpy as np
from dask.core import flatten, toposort
from dask.task_spec import DataNode, Task

import dask_devbuf.array as dba
from benchmarks.arrays import STEPS, five_point
from dask_devbuf._scheduler.placement import ADDRESSED
from dask_devbuf.array._chunks import shape_of
from dask_devbuf.array._pieces import assemble, pack_pieces
from dask_devbuf.array._rechunk.plan import plan_exchange
from dask_devbuf.array._stencil.halos import cut_faces

#: A chunk is about this many cells each way, of float64, which is 128 MB.
SIDE = 4000
POOL_LIMIT = 64 * 2**30

#: The slot of the worker that holds each chunk of the input.
Places = dict[tuple[int, ...], list[int]]


class Counts(NamedTuple):
    tasks: int
    #: How many results the tasks read, in all.
    reads: int
    #: Results that go from one worker to another.
    messages: int
    #: Their bytes, as a multiple of the array's.
    moved: float
    #: The most bytes that a worker holds beside its part of the input.
    peak_bytes: int
    #: The most that one task reads and writes.
    task_bytes: int
    planning_seconds: float


def _rows(chunks: int) -> da.Array:
    rows = max(round(SIDE / math.sqrt(chunks)), 1)
    return da.empty((chunks * rows,) * 2, chunks=(rows, -1))


def _squares(chunks: int) -> da.Array:
    return da.empty((round(math.sqrt(chunks)) * SIDE,) * 2, chunks=SIDE)


def _rechunk(x: da.Array, workers: int, places: Places) -> da.Array:
    return plan_exchange(x, x.chunks[::-1], workers, POOL_LIMIT, places)


def _stencil(x: da.Array, workers: int, places: Places) -> da.Array:
    return dba.stencil(five_point, x, 1, steps=STEPS)


def _column_sums(x: da.Array, workers: int, places: Places) -> da.Array:
    return dba.elementwise(np.square, x, reduce="sum", axis=0)


OPERATIONS: dict[str, tuple[Callable[..., da.Array], Callable[..., da.Array]]] = {
    "rechunk": (_rows, _rechunk),
    "stencil": (_squares, _stencil),
    "elementwise": (_squares, _column_sums),
}


def count(operation: str, chunks: int, workers: int) -> Counts:
    make, build = OPERATIONS[operation]
    x = make(chunks)
    indices = enumerate(np.ndindex(x.numblocks))
    places = {index: [i * workers // x.npartitions] for i, index in indices}
    with dask.config.set({"devbuf.backend": "host"}):
        start = time.perf_counter()
        result = build(x, workers, places)
        graph = dict(result.dask)
        seconds = time.perf_counter() - start
    given = {(x.name, *index): slot for index, (slot,) in places.items()}
    outputs = {key: graph[key] for key in flatten(result.__dask_keys__())}
    graph = outputs | graph | {key: DataNode(key, None) for key in given}
    walk = _Walk(graph, given, 8 * math.prod(x.chunksize), 8 * math.prod(result.chunksize))
    moved, peak = walk.moved / x.nbytes, max(walk.peaks.values())
    reads = sum(len(task.dependencies) for task in graph.values())
    return Counts(
        len(graph) - len(given), reads, walk.messages, moved, peak, walk.task_bytes, seconds
    )


def _result_bytes(task: Task, usual: int) -> int:
    if task.func is assemble:
        boxes = [task.args[0]]
    elif task.func is pack_pieces:
        boxes = [piece for _, piece in task.args[1]]
    elif task.func is cut_faces:
        boxes = [face for cut in task.args[0] for face in cut.faces]
    else:
        return usual
    return 8 * sum(math.prod(shape_of(box)) for box in boxes)


class _Walk:
    def __init__(
        self, graph: dict[Any, Any], given: dict[Any, int], input_bytes: int, output_bytes: int
    ) -> None:
        self.messages = self.moved = self.task_bytes = 0
        self.peaks: Counter[int] = Counter()
        self._held: Counter[int] = Counter()
        self._sizes = dict.fromkeys(given, input_bytes)
        #: The worker that made each result comes first.
        self._holders = {key: [slot] for key, slot in given.items()}
        readers = Counter(key for task in graph.values() for key in task.dependencies)
        needs = {key: sorted(task.dependencies) for key, task in graph.items()}
        # Dask's own ordering of an all-to-all graph takes time with the square of its chunks.
        for key in (key for key in toposort(graph, needs) if key not in given):
            task = graph[key]
            self._run(key, task, _result_bytes(task, output_bytes))
            for source in task.dependencies:
                readers[source] -= 1
                if not readers[source]:
                    for slot in self._holders[source][source in given :]:
                        self._held[slot] -= self._sizes[source]

    def _run(self, key: Any, task: Task, size: int) -> None:
        slot, sources = self._worker_for(task), task.dependencies
        for source in sources:
            if slot not in self._holders[source]:
                self._holders[source].append(slot)
                self.messages += 1
                self.moved += self._sizes[source]
                self._held[slot] += self._sizes[source]
        self._sizes[key], self._holders[key] = size, [slot]
        self._held[slot] += size
        self.peaks[slot] = max(self.peaks[slot], self._held[slot])
        self.task_bytes = max(self.task_bytes, size + sum(map(self._sizes.__getitem__, sources)))

    def _worker_for(self, task: Task) -> int:
        near: Counter[int] = Counter()
        sources: list[Any] = sorted(task.dependencies)
        for source in sources:
            if source[0].startswith(ADDRESSED):
                return int(source[1])
            near[self._holders[source][0]] += self._sizes[source]
        return near.most_common(1)[0][0]


@click.command(help=__doc__)
@click.argument("operations", nargs=-1, type=click.Choice(list(OPERATIONS)))
@click.option("--chunks", multiple=True, type=int, default=(1000, 10_000, 100_000))
@click.option("--workers", multiple=True, type=int, default=(8, 64, 512))
def main(operations: tuple[str, ...], chunks: tuple[int, ...], workers: tuple[int, ...]) -> None:
    for operation in operations or OPERATIONS:
        for many in chunks:
            for size in workers:
                row = {"operation": operation, "chunks": many, "workers": size}
                click.echo(json.dumps(row | count(operation, many, size)._asdict()))


if __name__ == "__main__":
    main()
