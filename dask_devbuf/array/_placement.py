"""Keeps the tasks of `stencil` and `rechunk` beside their data.

The graphs are right wherever they run. These hints only stop Dask from moving whole
chunks to even out the load; they are not annotations, which optimisation drops.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from dask.typing import Key
from distributed import Client, Scheduler, SchedulerPlugin, Worker
from distributed.scheduler import TaskState

from dask_devbuf._compat.distributed import forbid_stealing
from dask_devbuf._worker.agent import agents

#: Keys ``(HALO + token, ...)``: a task that reads both this and its chunk runs beside them.
HALO = "devbuf-halo-"
#: Keys ``(ADDRESSED + token, slot, ...)``: tasks that read this run on the worker in that slot.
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

    def _slots(self) -> list[str]:
        return sorted(self._scheduler.workers)

    def _keep_in_place(self, task: TaskState) -> None:
        ours = (task, *task.dependencies)
        if any(_is(HALO, each.key) or _is(ADDRESSED, each.key) for each in ours):
            forbid_stealing(self._scheduler, task)


def _is(prefix: str, key: Key) -> bool:
    return type(key) is tuple and str(key[0]).startswith(prefix)


class _Hint(set[str]):
    """Workers that we chose, as against those that the user named."""


def _pin(task: TaskState, workers: set[str]) -> None:
    """Prefer *workers*, unless the user has said where the task must or should run."""
    named = task.worker_restrictions and not isinstance(task.worker_restrictions, _Hint)
    if not (named or task.host_restrictions or task.resource_restrictions):
        task.worker_restrictions = _Hint(workers)
        task.loose_restrictions = True


class Workers(NamedTuple):
    """What a graph's builder may know of the cluster."""

    #: In the order of the slots.
    addresses: list[str]
    #: The smallest pool_limit, if the workers have the plugin.
    pool_limit: int | None
    #: The most threads that one has.
    threads: int = 1


def current_client() -> Client | None:
    """The client that would compute a collection, if it can be asked things from here."""
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client if client.status == "running" and not client.asynchronous else None


def use_placement(client: Client) -> None:
    client.register_plugin(Placement())


def describe_workers(client: Client) -> Workers:
    found = client.run(_describe, on_error="ignore")
    limit = min((limit for limit, _ in found.values() if limit), default=None)
    return Workers(sorted(found), limit, max((n for _, n in found.values()), default=1))


def find_holders(client: Client, keys: list[Any]) -> dict[Any, list[str]]:
    """The workers that hold each of *keys* now."""
    assert client.scheduler is not None
    holders: dict[Any, list[str]] = client.sync(client.scheduler.who_has, keys=keys)
    return holders


def _describe(dask_worker: Worker) -> tuple[int | None, int]:
    agent = agents.get(dask_worker.address)
    return agent.device.pool.limit if agent else None, dask_worker.state.nthreads
