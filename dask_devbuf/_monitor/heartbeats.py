"""Reads the workers' figures from the heartbeats that a scheduler has."""

from __future__ import annotations

from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.core import Status as WorkerStatus

from dask_devbuf._compat.distributed import heartbeat_seconds
from dask_devbuf._monitor.figures import FLEETING, Status, is_status
from dask_devbuf._monitor.silence import Identity, is_starting, silent_after
from dask_devbuf._worker.agent import HEARTBEAT
from dask_devbuf._worker.plugin import DevbufPlugin

#: After so many intervals with no heartbeat a worker's rates are dropped, although it is not yet
#: called silent. A chart would otherwise keep seconds of traffic that there never was.
LATE_FROM = 2


@dataclass
class Heard:
    #: Those of silent workers too, without their fleeting figures.
    statuses: list[Status] = field(default_factory=list)
    #: Each silent worker, and the age of its last heartbeat.
    silent: dict[Identity, float] = field(default_factory=dict)
    workers: int = 0
    starting: int = 0
    without_plugin: int = 0


def listen(scheduler: Scheduler, now: float, stalled: float = 0.0) -> Heard:
    """A scheduler that has just been *stalled* for so long has yet to read what came meanwhile."""
    heard = Heard(workers=len(scheduler.workers))
    silent_from = silent_after(heard.workers) + stalled
    late_from = LATE_FROM * heartbeat_seconds(heard.workers) + stalled
    is_registered = DevbufPlugin.name in scheduler.worker_plugins
    for worker in scheduler.workers.values():
        age = now - worker.last_seen
        if is_silent := age > silent_from and worker.status is not WorkerStatus.init:
            heard.silent[Identity(str(worker.name), worker.address, worker.pid)] = age
        if is_starting(worker.status.name, worker.metrics):
            heard.starting += 1
            continue
        if not is_status(status := worker.metrics.get(HEARTBEAT)):
            # A worker on which the registered plugin has failed to start is paused.
            is_running = worker.status is WorkerStatus.running and not is_silent
            if is_registered and is_running and not status:
                heard.starting += 1
            else:
                heard.without_plugin += 1
            continue
        if is_silent:
            status = {key: value for key, value in status.items() if key not in FLEETING}
            status["silent_seconds"] = age
        elif age > late_from:
            status = {**status, "rates": {}}
        heard.statuses.append(status)
    return heard
