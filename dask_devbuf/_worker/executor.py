"""Admits a worker's tasks, brings their inputs back, and runs each on its thread's queue."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from dask.typing import Key
from dask.utils import key_split
from distributed import Worker
from distributed.worker_state_machine import ExecuteFailureEvent, RescheduleEvent, TaskState

from dask_devbuf._compat.distributed import runs_in_a_thread
from dask_devbuf._compat.patches import Patch
from dask_devbuf._device.block import Account
from dask_devbuf._device.pool import current_payer
from dask_devbuf._fusion.fuser import Fuser
from dask_devbuf._timesheet import Cause, Spending
from dask_devbuf._tracebacks import drop_locals
from dask_devbuf._worker import gpu_tasks
from dask_devbuf._worker.attempt import AsyncAttempt, Attempt
from dask_devbuf._worker.faults import SUSPECT
from dask_devbuf._worker.memory import policy
from dask_devbuf._worker.memory.demand import Demand, Demands
from dask_devbuf._worker.memory.holders import (
    Admission,
    HeldMemory,
    Holder,
    RerunState,
    current_holder,
)
from dask_devbuf._worker.memory.lazy_inputs import Deferred, can_load_lazily
from dask_devbuf._worker.memory.store import ResultStore, withheld
from dask_devbuf._worker.process import Process, off_loop
from dask_devbuf._worker.threads import TaskThreads
from dask_devbuf._worker.timing.task_watch import TaskWatch
from dask_devbuf._worker.transfer.messages import UnloadedTask

logger = logging.getLogger(__name__)


class Executor:
    """Use it on the worker's event loop only."""

    def __init__(
        self,
        worker: Worker,
        process: Process,
        threads: TaskThreads,
        store: ResultStore,
        fuser: Fuser,
        watch: TaskWatch,
        *,
        rerun: bool,
    ) -> None:
        #: By task prefix.
        self.reruns: Counter[str] = Counter()
        self._worker = worker
        self._process = process
        self._arbiter = process.arbiter
        self._threads = threads
        self._store = store
        self._run_task: Callable[[Any, Any], Any] = fuser.run
        if process.gpu:
            self._run_task = partial(gpu_tasks.run_task, process.gpu, fuser.run)
        self._watch = watch
        self._rerun = rerun
        self._demands = Demands()
        self._holders = process.tasks.setdefault(worker, {})

    def attach(self, undo: ExitStack) -> None:
        # Dask looks this up one turn of the loop before it calls it. If the plugin is replaced
        # in between, the task would otherwise run under neither.
        next_turn = asyncio.get_running_loop().call_soon
        Patch.EXECUTE.wrap(undo, self._execute, self._worker, defer=next_turn)
        Patch.ACTOR_CALLS.replace(undo, self._call_actor, self._worker)
        Patch.ACTOR_THREAD.wrap(undo, self._submit_for_actor, self._worker)

    def notice(self, key: Key) -> None:
        """A task of this name may have seceded, or have been cancelled."""
        if (holder := self._holders.get(key)) and (task := self._worker.state.tasks.get(key)):
            holder.seceded = "long-running" in (task.state, task.previous)
            if holder.seceded:
                self._watch.note_seceded(key)
            self._arbiter.reconsider()

    async def _execute(self, execute: Any, key: Key, *, stimulus_id: str) -> Any:
        task = self._worker.state.tasks.get(key)
        if task is None:
            return await execute(key, stimulus_id=stimulus_id)
        holder = event = None
        self._watch.begin(key)
        try:
            holder, event = await self._run_to_its_end(execute, task, stimulus_id)
            return event
        finally:
            self._watch.end(task, holder, event)

    async def _run_to_its_end(
        self, execute: Any, task: TaskState, stimulus_id: str
    ) -> tuple[Holder, Any]:
        """The holder of its last run, and Dask's event for how that ended."""
        key = task.key
        inputs = self._store.device_bytes(dep.key for dep in task.dependencies)
        all_bytes = sum(dep.nbytes or 0 for dep in task.dependencies)
        demand = self._demands.of(key, task.run_spec, all_bytes)
        admission = Admission(
            inputs,
            always_ends=type(key) is tuple,
            ran_during_fault=SUSPECT in (task.annotations or {}),
        )
        holder = Holder(key, is_task=True, admission=admission, rerun=RerunState(obstacle=None))
        limit = self._arbiter.pool.limit
        if (
            inputs
            and all_bytes > limit * policy.LAZY_INPUTS_FROM
            and can_load_lazily(task.run_spec)
        ):
            holder.admission.inputs, holder.admission.deferred = {}, tuple(inputs)
            holder.admission.expected = int(limit * policy.LAZY_INPUTS_FROM) + 1
        while True:
            self._holders[key] = holder
            try:
                event = await self._run(execute, task, holder, demand, all_bytes, stimulus_id)
                await self._conclude(holder, event)
            finally:
                del self._holders[key]
            if not holder.rerun.gave_up:
                return holder, event
            if holder.rerun.started:
                self.reruns[key_split(key)] += 1
                logger.warning("Task %r gave up its device memory to others, and runs again.", key)
            if holder.rerun.fragmented:
                await off_loop(self._arbiter.clear_device)
            holder = holder.next_run()

    async def _conclude(self, holder: Holder, event: Any) -> None:
        faults = self._process.faults
        if isinstance(event, ExecuteFailureEvent) and await faults.has_struck():
            await faults.hold_unless_blamed(self._worker, holder.name)

    async def _run(
        self,
        execute: Any,
        task: TaskState,
        holder: Holder,
        demand: Demand,
        all_bytes: int,
        stimulus_id: str,
    ) -> Any:
        if not await self._admit(task, holder, demand):
            return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
        current_payer.set(holder)
        self._store.pin(holder.admission.inputs)
        if holder.admission.inputs:
            holder.memory.recount = partial(self._store.recount, holder.admission.inputs)
        try:
            needs_checksum = partial(self._needs_checksum, holder, demand, all_bytes)
            return await self._attempt(execute, task, holder, needs_checksum, stimulus_id)
        finally:
            if holder.rerun.started:
                demand.record(max(holder.account.peak, holder.rerun.needed))
            demand.has_deadlocked |= holder.rerun.needed > 0
            if holder.rerun.gave_up or not (holder.account.held or holder.admission.inputs):
                self._release(holder)
            else:
                # Dask's own callback comes first, and stores the result, which can then spill.
                running = asyncio.current_task()
                assert running is not None
                running.add_done_callback(lambda _: self._release(holder))

    def _release(self, holder: Holder) -> None:
        # A task that was recalled has been released already.
        if self._arbiter.is_holding(holder):
            self._store.unpin(holder.admission.inputs)
            self._arbiter.remove(holder)

    async def _admit(self, task: TaskState, holder: Holder, demand: Demand) -> bool:
        """Wait until the task is likely to fit. False if it is cancelled before that."""
        loop, least, changed = asyncio.get_running_loop(), holder.admission.expected, None

        def wake() -> None:
            if changed and not loop.is_closed():
                loop.call_soon_threadsafe(changed.set)

        try:
            while task.state != "cancelled":
                if (peak := demand.peak) is None:
                    peak = policy.FIRST_GUESS * sum(holder.admission.inputs.values())
                holder.admission.expected, holder.admission.cautious = (
                    max(peak, least),
                    demand.has_deadlocked,
                )
                if holder.admission.ran_during_fault:
                    holder.admission.expected, holder.admission.cautious = (
                        self._arbiter.pool.limit,
                        True,
                    )
                if (wait := self._arbiter.try_start(holder, wake)) is None:
                    return True
                if changed is None:
                    changed = asyncio.Event()
                    continue
                with Spending(Cause.WAITING), suppress(TimeoutError):
                    async with asyncio.timeout(None if math.isinf(wait.seconds) else wait.seconds):
                        await changed.wait()
                changed.clear()
        except BaseException:
            self._arbiter.remove(holder)
            raise
        self._arbiter.remove(holder)
        return False

    def _needs_checksum(self, holder: Holder, demand: Demand, all_bytes: int) -> bool:
        """Whether the task starts under pressure, and so may have to run again."""
        peak, threads, arbiter = demand.peak, self._process.threads, self._arbiter
        if not self._rerun:
            return False
        has_company = threads > 1 or arbiter.has_holders_beside(holder)
        # The name of a task that was submitted by hand says little of what it will allocate.
        is_uncertain = peak is None or (
            bool(holder.admission.inputs) and not holder.admission.always_ends
        )
        is_cheap = all_bytes <= policy.CHEAP_CHECKSUM
        if is_uncertain and is_cheap and (has_company or arbiter.excess_of_views(holder) > 0):
            return True
        if peak is None:
            peak = policy.FIRST_GUESS * all_bytes if has_company or holder.admission.inputs else 0
        needed = threads * (peak + sum(holder.admission.inputs.values()))
        return peak > 0 and needed > arbiter.pool.limit * policy.PRESSURE_SHARE

    async def _attempt(
        self,
        execute: Any,
        task: TaskState,
        holder: Holder,
        needs_checksum: Callable[[], bool],
        stimulus_id: str,
    ) -> Any:
        worker, spec = self._worker, Patch.RUN_SPEC.get(task)
        try:
            if holder.admission.inputs:
                await self._bring_back(holder)
            loaded = await self._threads.call(spec.load) if type(spec) is UnloadedTask else spec
            # The task may have been cancelled while it waited, and its inputs dropped.
            data, actors = worker.data, worker.state.actors
            if not all(dep.key in data or dep.key in actors for dep in task.dependencies):
                return RescheduleEvent(key=task.key, stimulus_id=stimulus_id)
            attempt = self._prepare(task, loaded, holder, needs_checksum())
        except Exception as error:
            drop_locals(error)
            holder.rerun.gave_up &= isinstance(error, MemoryError)
            return ExecuteFailureEvent.from_exception(
                error, key=task.key, run_id=task.run_id, stimulus_id=stimulus_id
            )
        if attempt:
            loaded = attempt
        token = withheld.set(
            {*holder.admission.inputs, *holder.admission.deferred} if attempt else ()
        )
        Patch.RUN_SPEC.set(loaded, task)
        try:
            return await execute(task.key, stimulus_id=stimulus_id)
        finally:
            withheld.reset(token)
            if task.run_spec is loaded:
                Patch.RUN_SPEC.set(spec, task)
            if attempt:
                attempt.spec = None
                attempt.take_inputs()

    def _prepare(
        self, task: TaskState, spec: Any, holder: Holder, checksum: bool
    ) -> Attempt | None:
        """None if the task's executor may send it to another process."""
        if not self._rerun:
            holder.rerun.obstacle = "rerun is off"
        executor = self._worker.executors.get((task.annotations or {}).get("executor", "default"))
        if not (spec.is_coro or runs_in_a_thread(executor)):
            return None
        kind = AsyncAttempt if spec.is_coro else Attempt
        parts = holder, self._process, self._run_task, self._threads
        attempt = kind(spec, *parts, checksum=checksum)
        deferred = {key: Deferred(self._store, key) for key in holder.admission.deferred}
        attempt.keep({key: self._store[key] for key in holder.admission.inputs} | deferred)
        if holder.admission.inputs:
            holder.admission.recall = partial(
                self._recall, attempt, holder, asyncio.get_running_loop()
            )
            self._arbiter.ring()
        return attempt

    def _recall(self, attempt: Attempt, holder: Holder, loop: asyncio.AbstractEventLoop) -> None:
        """From any thread: release a task that has no thread yet. It is then admitted anew."""
        if attempt.take_inputs() is not None:
            loop.call_soon_threadsafe(self._release, holder)

    async def _bring_back(self, holder: Holder) -> None:
        """Put the task's inputs on the device, one at a time, so that they never fill the host."""
        store = self._store
        for key in sorted(holder.admission.inputs, key=store.is_spilled):
            if store.is_spilled(key):
                await self._restore(key, holder)
            elif entry := store.entries.get(key):
                holder.memory.blocks.append(entry.footprint.blocks)

    async def _restore(self, key: Key, holder: Holder) -> None:
        store = self._store
        try:
            # Dask keeps its own account of the time that it takes to read its disk.
            restoring = self._threads.call(store.restore, key, store.spilled_form(key))
            with Spending(Cause.SPILLING):
                await restoring
        except MemoryError:
            # If another task has brought it back meanwhile, the room was not needed.
            if holder.rerun.gave_up or store.is_spilled(key):
                raise
        if entry := store.entries.get(key):
            # Each running task that reads it keeps it there, even one that waits for another.
            for reader in filter(self._arbiter.is_holding, self._holders.values()):
                if key in reader.admission.inputs:
                    reader.memory.blocks.append(entry.footprint.blocks)
        # What it has just allocated is an input now, which others may share.
        holder.memory.account = Account()
        self._arbiter.ring()

    async def _call_actor(self, **message: Any) -> Any:
        name = f"a method of actor {message.get('actor')!r}"
        with self._process.holding(Holder(name, memory=HeldMemory(may_free_anything=True))):
            answer = await self._worker.actor_execute(**message)
        if answer["status"] == "error":
            drop_locals(answer["exception"].data)
            await self._process.faults.has_struck()
        return answer

    def _submit_for_actor(self, submit: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A call that is queued behind another frees nothing until that has ended.
        holder = current_holder() or Holder("an actor")
        holder.memory.may_free_anything = False
        self._arbiter.ring()

        # The thread's work item can end up in a cycle with an error, and must not keep the actor.
        slot = [partial(func, *args, **kwargs)]
        if gpu := self._process.gpu:
            slot.append(partial(gpu_tasks.run_method, gpu, slot.pop()))

        def call() -> Any:
            holder.memory.may_free_anything = True
            return self._threads.on_own_queue(slot.pop())

        return submit(contextvars.copy_context().run, call)
