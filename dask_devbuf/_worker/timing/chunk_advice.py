"""Notices when chunks are so small that Dask's overhead takes longer than the computation."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from dask_devbuf._device.limits import CARD_CHUNK_BYTES, CHUNKS_PER_POOL

#: Dask's overhead for each task, beside running it, according to Dask's documentation.
SCHEDULING_SECONDS = 0.001
#: A task that runs for longer is assumed to be limited by its own work, and not by Dask.
QUICK_SECONDS = 0.003
#: The advice is about this many of the latest tasks, of which `FEWEST_TASKS` must be quick.
TASKS_KEPT = 1000
FEWEST_TASKS = 100
#: Advice is given once the quick tasks take this many times as long as their kernels.
WASTEFUL_RATIO = 10
#: Without a GPU, Dask's default chunk size is advised. On a chunk a sixteenth as large, a CPU's
#: work takes about as long as Dask's overhead.
DASKS_CHUNK_BYTES = 128 * 2**20
HOST_LARGE_FROM = DASKS_CHUNK_BYTES // 16


def advised_chunk(backend: str, pool_limit: int) -> int:
    """Return the bytes to advise for a chunk: whole MiB or, for a very small pool, whole KiB."""
    best = CARD_CHUNK_BYTES if backend == "cuda" else DASKS_CHUNK_BYTES
    size = min(best, pool_limit // CHUNKS_PER_POOL)
    return size >> 20 << 20 or max(1, size >> 10) << 10


class SmallTasks:
    """Tells which tasks are charged to small chunks. Use it on the worker's event loop only."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._large_from = math.inf if backend == "cuda" else HOST_LARGE_FROM
        self._in_a_row = 0

    def judge(self, seconds: float, largest: int, pool_limit: int) -> bool:
        """Whether a task that ran for *seconds*, on *largest* bytes at most, counts as small.

        Large chunks have small partial results too, so only a long series of small tasks counts.
        """
        large_from = min(self._large_from, advised_chunk(self._backend, pool_limit) / 2)
        self._in_a_row = self._in_a_row + 1 if largest < large_from else 0
        return self._in_a_row >= FEWEST_TASKS and seconds < QUICK_SECONDS


class _Task(NamedTuple):
    seconds: float
    #: The device bytes of the task's inputs and result together. *chunk* is the largest of them.
    nbytes: int
    chunk: int


class ChunkAdvisor:
    """Advises larger chunks if recent tasks leave the GPU idle. Use it on the event loop only."""

    def __init__(self, bandwidth: float | None) -> None:
        self._bandwidth = bandwidth
        self._tasks: deque[_Task] = deque(maxlen=TASKS_KEPT)

    def record(self, seconds: float, sizes: list[int]) -> None:
        """Record a task's *seconds*, and the *sizes* of its inputs and its result on the device."""
        if self._bandwidth and any(sizes):
            self._tasks.append(_Task(seconds, sum(sizes), max(sizes)))

    def advice(self, pool_limit: int) -> dict[str, Any] | None:
        """Return the report's ``chunk_advice``. Kernels are assumed to use the GPU's bandwidth."""
        tasks = list(self._tasks)
        quick = [task for task in tasks if task.seconds < QUICK_SECONDS]
        if not self._bandwidth or len(quick) < FEWEST_TASKS or _cost(quick) < _cost(tasks) / 2:
            return None
        nbytes = sum(task.nbytes for task in quick)
        ratio = _cost(quick) / (nbytes / self._bandwidth)
        # The mean is weighted by bytes, so a reduction's small partial results count for little.
        chunk = sum(task.chunk * task.nbytes for task in quick) // nbytes
        advised = advised_chunk("cuda", pool_limit)
        if ratio < WASTEFUL_RATIO or advised < 2 * chunk:
            return None
        return {"chunk_bytes": chunk, "advised_bytes": advised, "cost_ratio": round(ratio)}


def _cost(tasks: list[_Task]) -> float:
    return sum(task.seconds + SCHEDULING_SECONDS for task in tasks)
