"""Reads the workers' figures from the heartbeats that a scheduler has."""

from __future__ import annotations

from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.core import Status as WorkerStatus

from dask_devbuf._compat.distributed import heartbeat_seconds
from dask_devbuf._monitor.figures import MOMENTARY, Status, is_status
from dask_devbuf._monitor.silence import Identity, is_starting, silent_after
from dask_devbuf._worker.agent import HEARTBEAT
from dask_devbuf._worker.plugin import DevbufPlugin

#: After this many missed heartbeats a worker's rates are dropped, before it counts as silent.
#: The charts would otherwise repeat its last rates, and show traffic that never happened.
LATE_INTERVALS = 2


@dataclass
class Heartbeats:
    #: The statuses of silent workers are included, without their `MOMENTARY` keys.
    statuses: list[Status] = field(default_factory=list)
    #: Each silent worker, and the age of its last heartbeat.
    silent: dict[Identity, float] = field(default_factory=dict)
    workers: int = 0
    starting: int = 0
    without_plugin: int = 0


def read_heartbeats(scheduler: Scheduler, now: float, stalled: float = 0.0) -> Heartbeats:
    """Read each worker's last heartbeat.

    If the scheduler's loop has just *stalled* for some seconds, heartbeats may be that much older.
    """
    beats = Heartbeats(workers=len(scheduler.workers))
    silent_from = silent_after(beats.workers) + stalled
    late_from = LATE_INTERVALS * heartbeat_seconds(beats.workers) + stalled
    is_registered = DevbufPlugin.name in scheduler.worker_plugins
    for worker in scheduler.workers.values():
        age = now - worker.last_seen
        if is_silent := age > silent_from and worker.status is not WorkerStatus.init:
            beats.silent[Identity(str(worker.name), worker.address, worker.pid)] = age
        if is_starting(worker.status.name, worker.metrics):
            beats.starting += 1
            continue
        if not is_status(status := worker.metrics.get(HEARTBEAT)):
            # A worker on which the registered plugin has failed to start is paused.
            is_running = worker.status is WorkerStatus.running and not is_silent
            if is_registered and is_running and not status:
                beats.starting += 1
            else:
                beats.without_plugin += 1
            continue
        if is_silent:
            status = {key: value for key, value in status.items() if key not in MOMENTARY}
            status["silent_seconds"] = age
        elif age > late_from:
            status = {**status, "rates": {}}
        beats.statuses.append(status)
    return beats
