"""Runs each task on its thread's queue, with its inputs on the device and its result complete."""

from __future__ import annotations

import threading
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import cloudpickle
from dask.typing import Key
from distributed import Reschedule, Worker
from distributed.core import error_message
from distributed.utils import run_in_executor_with_context
from distributed.worker_state_machine import ExecuteFailureEvent, RescheduleEvent

from dask_devbuf._cluster.dask_internals import as_worker, put, wrap
from dask_devbuf._cluster.pressure import Claim, Pressure, current_claim
from dask_devbuf._cluster.store import DeviceStore
from dask_devbuf._comm.contents import device_parts, lease_behind
from dask_devbuf._comm.parcel import stand_ins
from dask_devbuf._device.queue import DeviceQueue, this_thread
from dask_devbuf._device.scheduler import DeviceScheduler

T = TypeVar("T")


class TaskRunner:
    def __init__(
        self,
        undo: ExitStack,
        worker: Worker,
        scheduler: DeviceScheduler,
        pressure: Pressure,
        store: DeviceStore | None,
    ) -> None:
        self._worker = worker
        self._scheduler = scheduler
        self._pressure = pressure
        self._store = store
        self._queues: weakref.WeakKeyDictionary[threading.Thread, DeviceQueue]
        self._queues = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        # The same test as Dask's own, for whether tasks run in this process.
        self._executor = worker.executor if "ThreadPool" in type(worker.executor).__name__ else None
        if self._executor is not None:
            wrap(undo, self._executor, "submit", self._submit)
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
        claim = current_claim.get()
        return submit(self._run_task, claim, lambda: func(*args, **kwargs))

    def _run_task(self, claim: Claim | None, run: Callable[[], Any]) -> Any:
        """Dask's *run* gives a message with the task's result or its error."""
        messages: list[Any] = []

        def result() -> object:
            messages.append(message := run())
            return message.get("result") if isinstance(message, dict) else None

        try:
            self._on_queue(result)
        except Exception as error:
            if not (messages and _is_task_message(messages[0])):
                raise
            # The task's queued work failed.
            times = {key: messages[0][key] for key in ("start", "stop", "thread")}
            failure = {**error_message(error), "op": "task-erred", "actual_exception": error}
            messages[0] = {**times, **failure}
        message = messages.pop()
        if _is_task_message(message) and message["op"] == "task-erred":
            _drop_locals(message["actual_exception"])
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
                    for event in (queue._record(), *this_thread.submitted.values()):
                        event.wait()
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
        claim = Claim(task)
        if self._store is not None:
            entries = self._store.entries
            inputs = {dep.key: entries[dep.key] for dep in task.dependencies if dep.key in entries}
            claim.inputs = {key: entry.nbytes for key, entry in inputs.items()}
            claim.repeatable = not any(entry.mutable for entry in inputs.values())
        else:
            # On a host device inputs are not tracked, so any of them may be a buffer.
            claim.repeatable = not task.dependencies
        current_claim.set(claim)
        while True:
            await self._pressure.admit(claim)
            try:
                event = await self._attempt(execute, claim, stimulus_id)
            finally:
                self._pressure.release(claim)
            if not (claim.must_repeat and isinstance(event, RescheduleEvent)):
                return event
            claim.must_repeat, claim.alone = False, True

    async def _attempt(self, execute: Any, claim: Claim, stimulus_id: str) -> Any:
        task, store, spec = claim.task, self._store, claim.task.run_spec
        repeatable, claim.repeatable = claim.repeatable, True
        try:
            while store is not None and (parked := list(filter(store.is_parked, claim.inputs))):
                parcels = [store.host[key] for key in parked]
                values = await self._in_task_thread(self._open, parcels)
                for key in reversed(parked):
                    store.restore(key, values.pop())
                del parcels
            if stand_ins:
                task.run_spec = await self._in_task_thread(_revive, spec)
        except Exception as error:
            _drop_locals(error)
            if claim.must_repeat:
                return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
            return ExecuteFailureEvent.from_exception(
                error, key=task.key, run_id=task.run_id, stimulus_id=stimulus_id
            )
        finally:
            claim.repeatable = repeatable

        worker, revived = self._worker, task.run_spec
        try:
            # The task may have been cancelled while it waited, and its inputs dropped.
            keys = (dep.key for dep in task.dependencies)
            if not all(key in worker.data or key in worker.state.actors for key in keys):
                return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
            return await execute(task.key, stimulus_id=stimulus_id)
        finally:
            if task.run_spec is revived:
                task.run_spec = spec

    def _open(self, parcels: list[Any]) -> list[object]:
        return [parcel.open(self._scheduler) for parcel in parcels]

    async def _in_task_thread(self, func: Callable[..., T], *args: Any) -> T:
        if self._executor is None:
            return await self.call(func, *args)
        return await run_in_executor_with_context(self._executor, func, *args)

    async def _actor_execute(self, **message: Any) -> Any:
        if stand_ins:
            try:
                message = await self.call(_revive, message)
            except Exception as error:
                return {"status": "error", "exception": error_message(error)["exception"]}
        return await self._worker.actor_execute(**message)


def _revive(value: T) -> T:
    """*value* with real arrays for any handles in it, which load as what they stand for."""
    revived: T = cloudpickle.loads(cloudpickle.dumps(value))
    return revived


def _is_task_message(message: object) -> bool:
    return isinstance(message, dict) and message.get("op") in ("task-finished", "task-erred")


def _drop_locals(error: BaseException | None) -> None:
    """Dask keeps a failed task's exception, whose frames would keep its arrays."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__
