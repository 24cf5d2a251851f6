"""Closes the workers of a process whose device has had a fault, such as an illegal address.

After a fault, every CUDA call in the process fails in the same way. The task that caused it fails
with that error. Other tasks are left unanswered, so that Dask computes them again elsewhere.

CUDA does not say whose kernel faulted. If several tasks were running, each becomes a *suspect* and
runs again apart from the others. A suspect that is running at a second fault is blamed, and fails.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Collection, Mapping
from contextlib import ExitStack, suppress

from dask.typing import Key
from distributed import Scheduler, Worker

from dask_devbuf._backends.protocol import Backend
from dask_devbuf._compat.distributed import hold_paused, run_on_scheduler, warn_clients
from dask_devbuf._worker.memory.holders import Holder

logger = logging.getLogger(__name__)

#: The annotation that marks a suspect: a task that was running, beside others, at an earlier fault.
SUSPECT = "devbuf-suspect"
#: How long the scheduler has to answer, and then the failing tasks to end, before a worker closes.
GRACE_SECONDS = 30.0
POLL_SECONDS = 0.01


class FaultWatch:
    """Watches one device of a process for a fault. Use it on the event loop only."""

    def __init__(self, backend: Backend, tasks: Mapping[Worker, dict[Key, Holder]]) -> None:
        self._backend = backend
        self._is_gpu = backend.identity() is not None
        self._tasks = tasks
        self._workers: list[Worker] = []
        #: After a fault, the keys of each worker's tasks that are to fail.
        self._blamed: dict[Worker, asyncio.Future[Collection[Key]]] = {}
        self._closings: list[asyncio.Task[None]] = []

    def watch(self, undo: ExitStack, worker: Worker) -> None:
        self._workers.append(worker)
        undo.callback(self._workers.remove, worker)

    async def has_struck(self) -> bool:
        """Whether the device has had a fault, which closes the workers. Ask after any failure."""
        is_unknown = self._is_gpu and not self._closings
        if is_unknown and (fault := await asyncio.to_thread(self._backend.fault)):
            self._close_workers(fault)
        return bool(self._closings)

    async def hold_unless_blamed(self, worker: Worker, key: Key) -> None:
        """Keep a failed task unanswered until its worker closes, unless it caused the fault."""
        if worker in self._blamed and key not in await asyncio.shield(self._blamed[worker]):
            await asyncio.Event().wait()

    def _close_workers(self, fault: Exception) -> None:
        if self._closings:
            return
        running = [h for tasks in self._tasks.values() for h in tasks.values() if h.rerun.started]
        at_fault = (
            running if len(running) == 1 else [h for h in running if h.admission.ran_during_fault]
        )
        for worker in self._workers:
            hold_paused(ExitStack(), worker)
            own = self._tasks.get(worker, {}).values()
            blamed = [holder.name for holder in at_fault if holder in own]
            suspects = [] if at_fault else [holder.name for holder in running if holder in own]
            self._blamed[worker] = asyncio.get_running_loop().create_future()
            self._closings.append(asyncio.create_task(self._close(worker, fault, blamed, suspects)))

    async def _close(
        self, worker: Worker, fault: Exception, blamed: list[Key], suspects: list[Key]
    ) -> None:
        message = _explain(worker, fault, blamed, suspects)
        logger.critical("%s", message)
        warn_clients(worker, message)
        try:
            async with asyncio.timeout(GRACE_SECONDS):
                await run_on_scheduler(
                    worker.scheduler, _note_fault, worker.address, blamed, suspects
                )
        except Exception as error:
            logger.error("The scheduler could not note the suspects, so they fail: %r", error)
            blamed = [*blamed, *suspects]
        self._blamed[worker].set_result(blamed)
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS):
                while any(task.key in blamed for task in worker.state.all_running_tasks):
                    await asyncio.sleep(POLL_SECONDS)
        # With nanny=False the nanny is not told to close, so it starts a new process.
        await worker.close(nanny=False, executor_wait=False, reason="devbuf-device-fault")


def _explain(worker: Worker, fault: Exception, blamed: list[Key], suspects: list[Key]) -> str:
    cause = ""
    if blamed:
        cause = f" in {', '.join(map(repr, blamed))}"
    elif suspects:
        cause = f" in one of {', '.join(map(repr, suspects))}, which will run again one by one"
    if worker.nanny:
        sequel = "Its nanny restarts it, and Dask computes its other work again."
    else:
        sequel = "It has no nanny, so it closes. Only a new process can use the GPU again."
    return f"dask-devbuf: worker {worker.name} has had a GPU fault{cause}: {fault}. {sequel}"


def _note_fault(
    address: str, blamed: list[Key], suspects: list[Key], dask_scheduler: Scheduler
) -> None:
    """On the scheduler: mark the suspects, and excuse unblamed tasks for the worker's death."""
    worker = dask_scheduler.workers[address]
    for task in worker.processing:
        if task.key in suspects:
            task.annotations = {**(task.annotations or {}), SUSPECT: True}
        if task.key not in blamed:
            # Dask is about to count the death against each task, and fails a task at three.
            task.suspicious -= 1
