"""Runs each task on its thread's queue, with its inputs on the device and its result complete."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.core import error_message
from distributed.protocol import to_serialize
from distributed.utils import run_in_executor_with_context
from distributed.worker_state_machine import ExecuteFailureEvent, RescheduleEvent, TaskState

from dask_devbuf._comm.find import device_parts, lease_behind
from dask_devbuf._comm.parcel import Parcel, stand_ins
from dask_devbuf._compat.distributed import as_worker, peek, put, task_executors, wrap
from dask_devbuf._device.pool import holder
from dask_devbuf._device.queue import DeviceQueue, this_thread
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._worker.failures import drop_locals
from dask_devbuf._worker.memory.arbiter import Claim, Pressure, current_claim
from dask_devbuf._worker.memory.footprint import Entry
from dask_devbuf._worker.memory.handles import ParkedTask, revive
from dask_devbuf._worker.memory.store import DeviceStore
from dask_devbuf._worker.steps.fuser import Fuser

T = TypeVar("T")


class TaskRunner:
    def __init__(
        self,
        undo: ExitStack,
        worker: Worker,
        scheduler: DeviceScheduler,
        pressure: Pressure,
        store: DeviceStore | None,
        fuser: Fuser,
    ) -> None:
        self._worker = worker
        self._scheduler = scheduler
        self._pressure = pressure
        self._store = store
        self._fuser = fuser
        self._queues: weakref.WeakKeyDictionary[threading.Thread, DeviceQueue]
        self._queues = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._executors = executors = task_executors(worker)
        self._executor = worker.executor if worker.executor in executors else None
        for executor in executors:
            wrap(undo, executor, "submit", self._submit)
        wrap(undo, worker, "execute", self._execute)
        put(undo, worker.handlers, "actor_execute", self._actor_execute)

    async def call(self, func: Callable[..., T], *args: Any) -> T:
        """Run *func* as a task would be run, but on a thread that no task can occupy."""

        def run() -> T:
            with as_worker(self._worker):
                result: T = self._on_queue(func, *args)
                return result

        return await run_in_executor_with_context(None, run)

    def _submit(self, submit: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(self._run_task, current_claim.get(), [partial(func, *args, **kwargs)])

    def _run_task(self, claim: Claim | None, job: list[Callable[[], Any]]) -> Any:
        """Run the one callable in *job*. For a task, it gives a message with the outcome.

        It is taken out of the list, because an error can keep these frames alive.
        """
        messages: list[Any] = []

        def result() -> object:
            messages.append(message := job.pop()())
            return message.get("result") if _is_task_message(message) else message

        try:
            self._on_queue(result)
        except Exception as error:
            if not (messages and _is_task_message(messages[0])):
                raise
            # The task's queued work failed. An error of the task's own comes first.
            if messages[0]["op"] != "task-erred":
                times = {key: messages[0][key] for key in ("start", "stop", "thread")}
                failure = {**error_message(error), "op": "task-erred", "actual_exception": error}
                messages[0] = {**times, **failure}
        message = messages.pop()
        if _is_task_message(message) and message["op"] == "task-erred":
            drop_locals(message["actual_exception"])
            if claim and claim.must_repeat:
                message["actual_exception"] = Reschedule()
        return message

    def _on_queue(self, func: Callable[..., Any], *args: Any) -> Any:
        scheduler = this_thread.scheduler = self._scheduler
        try:
            if scheduler._backend.unified:
                return func(*args)
            queue = self._own_queue()
            this_thread.submitted = {}
            with queue._activate():
                try:
                    result = func(*args)
                finally:
                    # All are waited for even if one raises, or its error would go to another task.
                    with ExitStack() as waits:
                        for event in (queue._record(), *this_thread.submitted.values()):
                            waits.callback(event.wait)
            for part in device_parts(result, scheduler._backend):
                if lease := lease_behind(part, scheduler._memory):
                    lease.settle(queue)
                    lease.forget_queues()
            return result
        finally:
            this_thread.scheduler = this_thread.submitted = None

    def _own_queue(self) -> DeviceQueue:
        """This thread's queue. With more threads than queues, as after `secede`, some share."""
        thread = threading.current_thread()
        with self._lock:
            if thread not in self._queues:
                taken = [queue for other, queue in self._queues.items() if other.is_alive()]
                self._queues[thread] = min(self._scheduler._task_queues, key=taken.count)
            return self._queues[thread]

    async def _execute(self, execute: Any, key: Key, *, stimulus_id: str) -> Any:
        task = self._worker.state.tasks.get(key)
        if task is None:
            return await execute(key, stimulus_id=stimulus_id)
        claim = self._claim(task)
        current_claim.set(claim)
        holder.set(claim.serial)
        while True:
            await self._pressure.admit(claim)
            try:
                event = await self._attempt(execute, claim, stimulus_id)
            finally:
                self._pressure.release(claim)
            if not (claim.must_repeat and type(event) is RescheduleEvent):
                return event
            if task.state == "cancelled":
                return event
            if claim.fragmented:
                self._pressure.clear_device()
            claim.must_repeat, claim.started, claim.alone = False, False, True

    def _claim(self, task: TaskState) -> Claim:
        keys = [dep.key for dep in task.dependencies]
        if self._store is None:
            return Claim(task, _HostSurvey(self._worker, self._scheduler, keys))
        entries, memory = self._store.entries, self._scheduler._memory

        def survey() -> list[Entry]:
            embedded = Entry.of(device_parts(task.run_spec, memory.backend), memory)
            return [embedded, *(entry for key in keys if (entry := entries.get(key)))]

        return Claim(task, survey, {key: entries[key].nbytes for key in keys if key in entries})

    async def _attempt(self, execute: Any, claim: Claim, stimulus_id: str) -> Any:
        task, worker = claim.task, self._worker
        spec = revived = task.run_spec
        try:
            if claim.inputs:
                await self._upload(list(claim.inputs))
            if stand_ins or isinstance(spec, ParkedTask):
                revived = await self._in_task_thread(revive, spec)
        except Exception as error:
            drop_locals(error)
            if claim.must_repeat:
                return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
            return ExecuteFailureEvent.from_exception(
                error, key=task.key, run_id=task.run_id, stimulus_id=stimulus_id
            )

        # The task may have been cancelled while it waited, and its inputs dropped.
        if not all(
            dep.key in worker.data or dep.key in worker.state.actors for dep in task.dependencies
        ):
            return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
        claim.started = True
        # Any other executor may send the task to another process.
        executor = (task.annotations or {}).get("executor", "default")
        if worker.executors.get(executor) in self._executors:
            revived = self._fuser.wrap(revived)
        task.run_spec = revived
        try:
            return await execute(task.key, stimulus_id=stimulus_id)
        finally:
            if task.run_spec is revived:
                task.run_spec = spec

    async def _upload(self, keys: list[Key]) -> None:
        """One at a time, so that what is on disk never fills the host, nor is uploaded twice."""
        store = self._store
        assert store is not None
        for key in keys:
            if store.is_parked(key):
                store.restore(key, await self._in_task_thread(self._open, store.host[key]))

    def _open(self, parcel: Parcel) -> object:
        return parcel.open(self._scheduler)

    async def _in_task_thread(self, func: Callable[..., T], *args: Any) -> T:
        if self._executor is None:
            return await self.call(func, *args)
        # The work item outlives the call, and must keep neither the arguments nor the result.
        slot: list[Any] = [args]
        await run_in_executor_with_context(self._executor, lambda: slot.append(func(*slot.pop())))
        result: T = slot.pop()
        return result

    async def _actor_execute(self, **message: Any) -> Any:
        if stand_ins:
            try:
                message = await self.call(revive, message)
            except Exception as error:
                drop_locals(error)
                return {"status": "error", "exception": to_serialize(error)}
        return await self._worker.actor_execute(**message)


class _HostSurvey:
    """Looks into a task's inputs on the host backend, the first time that anyone asks."""

    __slots__ = ("_found", "_keys", "_scheduler", "_worker")

    def __init__(self, worker: Worker, scheduler: DeviceScheduler, keys: list[Key]) -> None:
        self._worker, self._scheduler, self._keys = worker, scheduler, keys
        self._found: list[Entry] | None = None

    def __call__(self) -> list[Entry]:
        if self._found is None:
            memory, data = self._scheduler._memory, self._worker.data
            parts = (device_parts(peek(data, key), memory.backend) for key in self._keys)
            self._found = [Entry.of(each, memory) for each in parts if each]
        return self._found


def _is_task_message(message: object) -> bool:
    op = message.get("op") if type(message) is dict else None
    return type(op) is str and op in ("task-finished", "task-erred")
