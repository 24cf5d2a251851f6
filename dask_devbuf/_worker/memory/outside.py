"""Measures the results that are in ordinary memory: not in the pool, spilled or on disk."""

from __future__ import annotations

from operator import attrgetter

from distributed import Worker

from dask_devbuf._worker.memory.store import ResultStore


def bytes_outside_pool(worker: Worker, store: ResultStore) -> int:
    # A result that has come back from disk on the host backend has an entry, but no blocks.
    entries = store.entries.copy().items()
    elsewhere = [key for key, entry in entries if entry.is_spilled or entry.footprint.blocks]
    if hasattr(store.host, "fast"):
        total, sizes = store.host.fast.total_weight, map(store.host.fast.weights.get, elsewhere)
    else:
        # A worker with no memory limit keeps its results in a plain dict.
        tasks = filter(None, map(worker.state.tasks.get, elsewhere))
        total, sizes = worker.state.nbytes, map(attrgetter("nbytes"), tasks)
    return max(0, int(total - sum(filter(None, sizes))))
