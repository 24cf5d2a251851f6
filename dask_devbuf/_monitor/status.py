"""Completes a worker's status with the figures that only monitoring reads."""

from __future__ import annotations

import os
from operator import attrgetter
from typing import Any

from dask_devbuf._compat.distributed import put_metric
from dask_devbuf._compat.patches import put
from dask_devbuf._worker.agent import HEARTBEAT, Agent


def status_of(agent: Agent) -> dict[str, Any]:
    """The worker's whole part of the report. Call this on its event loop."""
    return agent.status() | _additions(agent)


def publish(agent: Agent) -> None:
    """Put the additions into the report's answer and the heartbeat, while *agent* runs."""
    worker, heartbeat = agent.worker, agent.worker.metrics[HEARTBEAT]
    put(agent.undo, worker.handlers, "devbuf_status", lambda: status_of(agent))
    put_metric(agent.undo, worker, HEARTBEAT, lambda _: heartbeat(worker) | _additions(agent))


def _additions(agent: Agent) -> dict[str, Any]:
    return {
        "pid": os.getpid(),
        "outside_pool": _outside_pool(agent),
        "pool_is_automatic": agent.options.pool_limit is None,
    }


def _outside_pool(agent: Agent) -> int:
    """The bytes of the results in ordinary memory: not in the pool, not spilled, not on disk."""
    store, state = agent.store, agent.worker.state
    # A result that has come back from disk on the host backend has an entry, but no blocks.
    entries = store.entries.copy().items()
    elsewhere = [key for key, entry in entries if entry.is_spilled or entry.footprint.blocks]
    if hasattr(store.host, "fast"):
        total, sizes = store.host.fast.total_weight, map(store.host.fast.weights.get, elsewhere)
    else:
        # A worker with no memory limit keeps its results in a plain dict.
        tasks = filter(None, map(state.tasks.get, elsewhere))
        total, sizes = state.nbytes, map(attrgetter("nbytes"), tasks)
    return max(0, int(total - sum(filter(None, sizes))))
