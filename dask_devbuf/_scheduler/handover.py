"""Functions that a worker Pod's preStop hook runs on the scheduler, around Dask's retirement."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator

from dask.utils import format_bytes
from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from dask_devbuf._compat.distributed import mark_as_leaving, warn_clients, workers_in_shuffles
from dask_devbuf._worker.agent import HEARTBEAT

logger = logging.getLogger(__name__)

#: A worker is asked to fetch about this much at a time.
BATCH_BYTES = 2**28
MOST_NAMED = 5


def _only_on(leaving: set[WorkerState]) -> list[TaskState]:
    held = {task for worker in leaving for task in worker.has_what}
    return [task for task in held if (task.who_has or set()) <= leaving]


def _backend(worker: WorkerState) -> str | None:
    backend: str | None = worker.metrics.get(HEARTBEAT, {}).get("backend")
    return backend


def _workers_at(addresses: list[str], scheduler: Scheduler) -> set[WorkerState]:
    return {scheduler.workers[address] for address in addresses if address in scheduler.workers}


async def copy_ahead(addresses: list[str], dask_scheduler: Scheduler) -> None:
    """Copy the data that Dask's retirement might lose off the workers at *addresses*.

    Dask copies in any order and to any worker. Here scattered data goes first, because it cannot be
    computed again. If the cluster mixes backends, results go to workers of the same backend,
    because the others would convert them to their own array type.
    """
    leaving = _workers_at(addresses, dask_scheduler)
    for worker in leaving:
        mark_as_leaving(dask_scheduler, worker.address)
    if shuffling := sorted(workers_in_shuffles(dask_scheduler).intersection(addresses)):
        message = f"A P2P shuffle will start again, because {', '.join(shuffling)} must stop."
        _announce(dask_scheduler, f"dask-devbuf: {message}")
    others = set(dask_scheduler.running)
    backends = set(map(_backend, leaving))
    takers = {worker for worker in others if _backend(worker) in backends} or others
    tasks = [task for task in _only_on(leaving) if not task.actor]
    urgent = [task for task in tasks if task.run_spec is None]
    if takers != others:
        urgent += [task for task in tasks if task.run_spec is not None]
    batches = _in_batches(urgent)

    async def take(worker: WorkerState) -> None:
        for batch in batches:
            who_has = {task.key: [each.address for each in task.who_has or ()] for task in batch}
            await dask_scheduler.gather_on_worker(worker.address, who_has)

    await asyncio.gather(*map(take, sorted(takers, key=lambda worker: worker.nbytes)))


def _in_batches(tasks: list[TaskState]) -> Iterator[list[TaskState]]:
    batch: list[TaskState] = []
    nbytes = 0
    for task in tasks:
        batch.append(task)
        if (nbytes := nbytes + task.nbytes) >= BATCH_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch


def announce_loss(addresses: list[str], dask_scheduler: Scheduler) -> str:
    """Return what is lost if these workers stop now. Any loss is logged and sent to clients too."""
    tasks = _only_on(_workers_at(addresses, dask_scheduler))
    recomputed = [task for task in tasks if task.run_spec is not None and not task.actor]
    lost = [task for task in tasks if task.run_spec is None or task.actor]
    if not tasks:
        return "No result is lost."
    message = f"dask-devbuf: {', '.join(addresses)} will stop before all is handed over."
    if recomputed:
        message += f" To be computed again: {_summary(recomputed)}."
    if lost:
        message += f" Lost, being scattered data or actors: {_summary(lost)}."
    _announce(dask_scheduler, message)
    return message


def _announce(scheduler: Scheduler, message: str) -> None:
    logger.warning("%s", message)
    warn_clients(scheduler, message)


def _summary(tasks: list[TaskState]) -> str:
    counts = Counter(task.prefix.name for task in tasks)
    names = [f"{count:,} of {name}" for name, count in counts.most_common(MOST_NAMED)]
    if len(counts) > MOST_NAMED:
        names.append("and others")
    return f"{', '.join(names)} ({format_bytes(sum(task.nbytes for task in tasks))})"
