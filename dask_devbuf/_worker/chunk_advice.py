"""Notices when chunks are so small that a GPU spends its time waiting for the next task."""

from __future__ import annotations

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
        advised = min(CARD_CHUNK_BYTES, pool_limit // CHUNKS_PER_POOL) >> 20 << 20
        if ratio < WASTEFUL_FROM or advised < 2 * chunk:
            return None
        return {"chunk_bytes": chunk, "advised_bytes": advised, "cost_ratio": round(ratio)}


def _cost(tasks: list[_Task]) -> float:
    return sum(task.seconds + SCHEDULING_SECONDS for task in tasks)
