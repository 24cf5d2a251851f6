"""Notices when chunks are so small that the time goes to Dask, and not to their data."""

from __future__ import annotations

import math
from collections import deque
from typing import Any, NamedTuple

from dask_devbuf._device.limits import CARD_CHUNK_BYTES, CHUNKS_PER_POOL

#: What Dask spends on a task outside its run, by Dask's own account.
SCHEDULING_SECONDS = 0.001
#: A task that runs for longer is taken to be bound by its kernels, or by something else than Dask.
QUICK_SECONDS = 0.003
#: The advice is about this many of the latest tasks, and needs at least so many that were quick.
REMEMBERED = 1000
FEWEST = 100
#: It is given once those cost this many times their kernels.
WASTEFUL_FROM = 10
#: With no card, Dask's own default is advised, and a CPU works on a sixteenth of that for about as
#: long as Dask does on its task.
DASKS_CHUNK_BYTES = 128 * 2**20
HOST_LARGE_FROM = DASKS_CHUNK_BYTES // 16


def advised_chunk(backend: str, pool_limit: int) -> int:
    """In bytes: a whole number of MiB or, for a very small pool, of KiB."""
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
        """A task has run for *seconds*, and *largest* is the most bytes that it had in one piece.

        The partial results of large chunks are small too, so it takes a long row of small ones.
        """
        large_from = min(self._large_from, advised_chunk(self._backend, pool_limit) / 2)
        self._in_a_row = self._in_a_row + 1 if largest < large_from else 0
        return self._in_a_row >= FEWEST and seconds < QUICK_SECONDS


class _Task(NamedTuple):
    seconds: float
    #: The device bytes of its inputs and its result together, and of the largest of them.
    nbytes: int
    chunk: int


class ChunkAdvisor:
    """Use it on the worker's event loop only."""

    def __init__(self, bandwidth: float | None) -> None:
        self._bandwidth = bandwidth
        self._tasks: deque[_Task] = deque(maxlen=REMEMBERED)

    def record(self, seconds: float, sizes: list[int]) -> None:
        """A task has run for *seconds*, with inputs and a result of these *sizes* on the device."""
        if self._bandwidth and any(sizes):
            self._tasks.append(_Task(seconds, sum(sizes), max(sizes)))

    def advice(self, pool_limit: int) -> dict[str, Any] | None:
        """The report's ``chunk_advice``. A kernel is taken to move its bytes at the card's rate."""
        tasks = list(self._tasks)
        quick = [task for task in tasks if task.seconds < QUICK_SECONDS]
        if not self._bandwidth or len(quick) < FEWEST or _cost(quick) < _cost(tasks) / 2:
            return None
        nbytes = sum(task.nbytes for task in quick)
        ratio = _cost(quick) / (nbytes / self._bandwidth)
        # By bytes, so that the small partial results of a reduction count for little.
        chunk = sum(task.chunk * task.nbytes for task in quick) // nbytes
        advised = advised_chunk("cuda", pool_limit)
        if ratio < WASTEFUL_FROM or advised < 2 * chunk:
            return None
        return {"chunk_bytes": chunk, "advised_bytes": advised, "cost_ratio": round(ratio)}


def _cost(tasks: list[_Task]) -> float:
    return sum(task.seconds + SCHEDULING_SECONDS for task in tasks)
