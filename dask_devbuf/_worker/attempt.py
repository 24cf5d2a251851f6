"""One run of a task: the callable that Dask is given in place of the task's own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from dask.typing import Key
from distributed import Reschedule

from dask_devbuf._comm.find import GLANCE, block_behind, find_parts
from dask_devbuf._device.device import submitted
from dask_devbuf._device.queue import Queue, wait_for_all
from dask_devbuf._timesheet import begin_step
from dask_devbuf._tracebacks import causes, drop_locals
from dask_devbuf._worker.gpu_tasks import run_async_task
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.rerun import InputWatch
from dask_devbuf._worker.memory.store import withheld
from dask_devbuf._worker.process import Process, off_loop
from dask_devbuf._worker.threads import TaskThreads

Data = dict[Key, Any]


class Attempt:
    """Runs a task once. Dask's error report keeps this and the input dict, so both are emptied."""

    is_coro = False

    def __init__(
        self,
        spec: Any,
        holder: Holder,
        process: Process,
        call: Callable[[Any, Data], Any],
        threads: TaskThreads,
        *,
        checksum: bool,
    ) -> None:
        self.spec = spec
        self._holder = holder
        self._process = process
        self._call = call
        self._threads = threads
        self._checksum = checksum
        self._inputs: deque[Data] = deque()

    def keep(self, inputs: Data) -> None:
        """Hold *inputs* while the task is queued. In Dask's dict they could not be recalled."""
        self._inputs.append(inputs)

    def take_inputs(self) -> Data | None:
        """Give the inputs to the first caller: the task's thread, or one that recalls the task."""
        self._holder.admission.recall = None
        try:
            return self._inputs.pop()
        except IndexError:
            return None

    def _begin(self, data: Data) -> None:
        withheld.set(())
        if (inputs := self.take_inputs()) is None:
            self._holder.rerun.gave_up = True
            raise Reschedule
        data.update(inputs)

    def __call__(self, data: Data) -> Any:
        self._begin(data)
        rerun, queue = self._holder.rerun, self._threads.own_queue()
        find_fault = self._process.device.backend.fault
        # `rerun.started` is still False, so this task is not blamed for an earlier fault.
        if fault := find_fault():
            data.clear()
            raise fault
        watch = InputWatch(self.spec, data, self._process.device, now=self._checksum)
        rerun.find_obstacle, rerun.started = watch.obstacle, True
        try:
            result = self._threads.on_queue(queue, self._call, self.spec, data)
        except BaseException as error:
            # The task's own clean-up has run since the refusal, and may have changed an input.
            was_refused = any(isinstance(cause, MemoryError) for cause in causes(error))
            rerun.gave_up = rerun.gave_up and was_refused and watch.obstacle() is None
            drop_locals(error)
            data.clear()
            if (fault := find_fault()) and str(fault) != str(error):
                rerun.gave_up = False
                raise fault from error
            if not rerun.gave_up:
                raise
        else:
            rerun.gave_up = False
            self._finish(result, queue)
            return result
        finally:
            begin_step()
            watch.close()
        # Raise outside `except`, so that the old traceback's arrays are freed. Even a cleared frame
        # keeps its closure, and the arrays in that.
        raise Reschedule

    def _finish(self, result: object, idle: Queue | None) -> None:
        """Wait for work on *result* on queues other than *idle*, and record its footprint."""
        device, holder = self._process.device, self._holder
        pool = device.pool
        if holder.account.held or holder.admission.inputs or pool.foreign or pool.unowned.held:
            parts = find_parts(result, device)
        else:
            parts = find_parts(result, device, GLANCE)
        for part in parts:
            if block := block_behind(part, device):
                block.settle(idle)
                block.forget_queues()
        if parts:
            self._process.surveys.expect(holder.name, result, Footprint.of(result, parts, device))

    def __repr__(self) -> str:
        return repr(self.spec)


class AsyncAttempt(Attempt):
    """Runs an async task on the event loop, so it never waits for memory and never runs again."""

    is_coro = True

    async def __call__(self, data: Data) -> Any:
        self._begin(data)
        # What the task awaits from a client is charged to it, and loaded on a thread that may wait.
        self._holder.rerun.obstacle, self._holder.rerun.started = "it is async", True
        submitted.set({})
        gpu = self._process.gpu
        try:
            result = await (run_async_task(gpu, self.spec, data) if gpu else self.spec(data))
            if pending := self._process.device.pending_work():
                await off_loop(wait_for_all, pending)
        except BaseException as error:
            drop_locals(error)
            data.clear()
            raise
        if find_parts(result, self._process.device, GLANCE) or self._holder.account.held:
            await off_loop(self._finish, result, None)
        return result
