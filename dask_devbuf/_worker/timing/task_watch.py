"""Watches a worker's tasks for the report: their time, their waits and the size of their chunks."""

from __future__ import annotations

from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Worker
from distributed.metrics import time as dask_time
from distributed.worker_state_machine import ExecuteSuccessEvent, TaskState

from dask_devbuf._timesheet import PARTITIONS, Cause, Clock, Cost, Timesheet, current_clock
from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.waiting import waiting_among
from dask_devbuf._worker.process import Process
from dask_devbuf._worker.timing.chunk_advice import ChunkAdvisor, SmallTasks


class TaskWatch:
    """Keeps a clock for each task that the worker has begun. Use it on the event loop only."""

    def __init__(self, worker: Worker, process: Process, timesheet: Timesheet) -> None:
        self._worker = worker
        self._arbiter = process.arbiter
        self._holders = process.tasks.setdefault(worker, {})
        self._timesheet = timesheet
        self._clocks: dict[Key, Clock] = {}
        self._advisor = ChunkAdvisor(process.device.backend.bandwidth())
        self._small_tasks = SmallTasks(process.device.context.backend)

    def begin(self, key: Key) -> None:
        """Start a task's clock. Call this in the context in which the task will run."""
        self._clocks[key] = self._timesheet.task()
        current_clock.set(self._clocks[key])

    def note_seceded(self, key: Key) -> None:
        # A task that began under an earlier registration of the plugin has no clock.
        if clock := self._clocks.get(key):
            clock.set_aside()

    def end(self, task: TaskState, holder: Holder | None, event: object) -> None:
        """Stop the clock of *task*. *holder* and *event* come from its last run, if that ended."""
        clock = self._clocks.pop(task.key)
        if isinstance(event, ExecuteSuccessEvent) and holder and holder.admission.always_ends:
            clock.stop(self._weigh_chunks(task, holder, event))
        else:
            clock.stop()

    def figures(self) -> dict[str, Any]:
        return {
            "longest_task": self._longest_task(),
            "waiting": waiting_among(list(self._holders.values()), self._arbiter),
            "chunk_advice": self._advisor.advice(self._arbiter.pool.limit),
        }

    def _longest_task(self) -> dict[str, Any]:
        """Find the oldest running task. Seceded tasks are left out, as they are meant to last."""
        tasks, now = self._worker.state.tasks, dask_time()
        running = (
            key for key, h in list(self._holders.items()) if h.rerun.started and not h.seceded
        )
        starts = ((tasks[key].start_time or now, key_split(key)) for key in running if key in tasks)
        start, prefix = min(starts, default=(now, None))
        return {"prefix": prefix, "seconds": max(0.0, now - start)}

    def _weigh_chunks(
        self, task: TaskState, holder: Holder, event: ExecuteSuccessEvent
    ) -> Cost | None:
        """Record the chunk sizes of a collection's task. Return a cost if they were too small."""
        seconds, peak = event.stop - event.start, holder.account.peak
        self._advisor.record(seconds, [*holder.admission.inputs.values(), min(event.nbytes, peak)])
        largest = max(event.nbytes, peak, *(dep.nbytes or 0 for dep in task.dependencies))
        if not self._small_tasks.judge(seconds, largest, self._arbiter.pool.limit):
            return None
        kinds = event.type, *(dep.type for dep in task.dependencies)
        is_array = any(hasattr(kind, "__array_function__") for kind in kinds)
        return Cost(Cause.SMALL_CHUNKS, "" if is_array else PARTITIONS)
