"""Keeps the tasks of `stencil` and `rechunk` beside their data.

The graphs are right wherever they run. This scheduler plugin only stops Dask from moving whole
chunks to even out the load. It reads its hints from keys, because optimisation drops annotations.

A worker's *slot* is its index among the sorted addresses. With workers A, B and C, for example:

    ("devbuf-pack-9f3", 1, 0)    is addressed to slot 1, so a task that reads it prefers B
    ("devbuf-halo-9f3", 2, 5)    is a chunk's halo; if C made it, that chunk's sweep prefers C
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin
from distributed.scheduler import TaskState

from dask_devbuf._compat.distributed import forbid_stealing

#: A task that reads both ``(HALO + token, ...)`` and that halo's chunk runs where the halo is.
HALO = "devbuf-halo-"
#: A task that reads ``(ADDRESSED + token, slot, ...)`` runs on the worker in that slot.
ADDRESSED = "devbuf-pack-"


class Placement(SchedulerPlugin):
    name = "devbuf-placement"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish not in ("waiting", "processing", "memory"):
            return
        task = self._scheduler.tasks[key]
        if finish == "waiting":
            for source in task.dependencies:
                if _is(ADDRESSED, source.key) and (workers := self._slots()):
                    _pin(task, {workers[source.key[1] % len(workers)]})  # type: ignore[index,operator]
                    break
        elif finish == "processing":
            if task.loose_restrictions or _is(HALO, key) or _is(ADDRESSED, key):
                self._keep_in_place(task)
        elif _is(HALO, key):
            for sweep in task.dependents:
                if task.dependencies <= sweep.dependencies:
                    _pin(sweep, {worker.address for worker in task.who_has or ()})

    def _slots(self) -> Sequence[str]:
        """Return the workers' addresses, which Dask keeps sorted."""
        return cast(Sequence[str], self._scheduler.workers.keys())

    def _keep_in_place(self, task: TaskState) -> None:
        ours = (task, *task.dependencies)
        if any(_is(HALO, each.key) or _is(ADDRESSED, each.key) for each in ours):
            forbid_stealing(self._scheduler, task)


def _is(prefix: str, key: Key) -> bool:
    return type(key) is tuple and str(key[0]).startswith(prefix)


class _Hint(set[str]):
    """Marks a worker restriction as this plugin's, so that it is not taken for the user's."""


def _pin(task: TaskState, workers: set[str]) -> None:
    """Prefer *workers*, unless the user has said where the task must or should run."""
    named = task.worker_restrictions and not isinstance(task.worker_restrictions, _Hint)
    if not (named or task.host_restrictions or task.resource_restrictions):
        task.worker_restrictions = _Hint(workers)
        task.loose_restrictions = True


def use_placement(client: Client) -> None:
    client.register_plugin(Placement())
