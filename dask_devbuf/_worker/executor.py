"""Admits a worker's tasks, brings their inputs back, and runs each on its thread's queue.

`Executor` wraps ``Worker.execute``. For ``client.submit(f, x)``, where ``x`` has been spilled::

    _admit        waits until the pool is likely to hold x, and what f allocates
    _bring_back   uploads x, which stays in the pool until the task ends
    _attempt      swaps the task's run_spec for an `Attempt`, and calls Dask's own execute

If ``f`` gives up its memory to end a deadlock, `_run_to_its_end` repeats those steps.
"""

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
from dask_devbuf._compat.patches import Feature, Patch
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
    """Runs one worker's tasks and actors' methods. Use it on the worker's event loop only."""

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
        #: How many tasks have run again, by task prefix.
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
        # Dask looks `execute` up one turn of the loop before it calls it. Without `defer`, a task
        # would run with no plugin if the plugin were replaced in between.
        next_turn = asyncio.get_running_loop().call_soon
        Patch.EXECUTE.wrap(undo, self._execute, self._worker, defer=next_turn)
        if Feature.ACTORS.is_on(self._worker):
            Patch.ACTOR_CALLS.replace(undo, self._call_actor, self._worker)
            Patch.ACTOR_THREAD.wrap(undo, self._submit_for_actor, self._worker)

    def notice(self, key: Key) -> None:
        """Tell the arbiter that the task *key* may have seceded, or have been cancelled."""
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
        """Run *task* until it does not give up. Returns its last holder, and Dask's event."""
        key = task.key
        inputs = self._store.device_bytes(dep.key for dep in task.dependencies)
        all_bytes = sum(dep.nbytes or 0 for dep in task.dependencies)
        demand = self._demands.of(key, task.run_spec, all_bytes)
        is_suspect = SUSPECT in (task.annotations or {})
        admission = Admission(inputs, always_ends=type(key) is tuple, ran_during_fault=is_suspect)
        lazy_from = self._arbiter.pool.limit * policy.LAZY_INPUTS_FROM
        if inputs and all_bytes > lazy_from and can_load_lazily(task.run_spec):
            admission.inputs, admission.deferred = {}, tuple(inputs)
            admission.expected = int(lazy_from) + 1
        holder = Holder(key, is_task=True, admission=admission, rerun=RerunState(obstacle=None))
        faults = self._process.faults
        while True:
            self._holders[key] = holder
            try:
                event = await self._run(execute, task, holder, demand, all_bytes, stimulus_id)
                if isinstance(event, ExecuteFailureEvent) and await faults.has_struck():
                    await faults.hold_unless_blamed(self._worker, key)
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
        inputs, rerun = holder.admission.inputs, holder.rerun
        current_payer.set(holder)
        self._store.pin(inputs)
        if inputs:
            holder.memory.recount = partial(self._store.recount, inputs)
        try:
            needs_checksum = partial(self._needs_checksum, holder, demand, all_bytes)
            return await self._attempt(execute, task, holder, needs_checksum, stimulus_id)
        finally:
            if rerun.started:
                demand.record(max(holder.account.peak, rerun.needed))
            demand.has_deadlocked |= rerun.needed > 0
            if rerun.gave_up or not (holder.account.held or inputs):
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
        admission = holder.admission
        loop, least, changed = asyncio.get_running_loop(), admission.expected, None

        def wake() -> None:
            if changed and not loop.is_closed():
                loop.call_soon_threadsafe(changed.set)

        try:
            while task.state != "cancelled":
                if (peak := demand.peak) is None:
                    peak = policy.FIRST_GUESS * sum(admission.inputs.values())
                admission.expected, admission.cautious = max(peak, least), demand.has_deadlocked
                if admission.ran_during_fault:
                    admission.expected, admission.cautious = self._arbiter.pool.limit, True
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
        inputs = holder.admission.inputs
        has_company = threads > 1 or arbiter.has_holders_beside(holder)
        # The name of a task that was submitted by hand says little of what it will allocate.
        is_uncertain = peak is None or (bool(inputs) and not holder.admission.always_ends)
        is_cheap = all_bytes <= policy.CHEAP_CHECKSUM
        if is_uncertain and is_cheap and (has_company or arbiter.excess_of_views(holder) > 0):
            return True
        if peak is None:
            peak = policy.FIRST_GUESS * all_bytes if has_company or inputs else 0
        needed = threads * (peak + sum(inputs.values()))
        return peak > 0 and needed > arbiter.pool.limit * policy.PRESSURE_SHARE

    async def _attempt(
        self,
        execute: Any,
        task: TaskState,
        holder: Holder,
        needs_checksum: Callable[[], bool],
        stimulus_id: str,
    ) -> Any:
        worker, admission = self._worker, holder.admission
        spec: Any = task.run_spec
        try:
            if admission.inputs:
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
        token = withheld.set({*admission.inputs, *admission.deferred} if attempt else ())
        # This is `Patch.RUN_SPEC`, applied by hand because it is done for every task.
        runnable: Any = attempt or loaded
        task.run_spec = runnable
        try:
            return await execute(task.key, stimulus_id=stimulus_id)
        finally:
            withheld.reset(token)
            if task.run_spec is runnable:
                task.run_spec = spec
            if attempt:
                attempt.spec = None
                attempt.take_inputs()

    def _prepare(
        self, task: TaskState, spec: Any, holder: Holder, checksum: bool
    ) -> Attempt | None:
        """Wrap *spec* in an `Attempt`; None if its executor may send it to another process."""
        if not self._rerun:
            holder.rerun.obstacle = "rerun is off"
        executor = self._worker.executors.get((task.annotations or {}).get("executor", "default"))
        if not (spec.is_coro or runs_in_a_thread(executor)):
            return None
        kind = AsyncAttempt if spec.is_coro else Attempt
        parts = holder, self._process, self._run_task, self._threads
        attempt = kind(spec, *parts, checksum=checksum)
        admission, store = holder.admission, self._store
        deferred = {key: Deferred(store, key) for key in admission.deferred}
        attempt.keep({key: store[key] for key in admission.inputs} | deferred)
        if admission.inputs:
            admission.recall = partial(self._recall, attempt, holder, asyncio.get_running_loop())
            self._arbiter.ring()
        return attempt

    def _recall(self, attempt: Attempt, holder: Holder, loop: asyncio.AbstractEventLoop) -> None:
        """Release the inputs of a task that has no thread yet, and requeue it. Thread-safe."""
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
            # If another task has restored the input meanwhile, the room was not needed.
            if holder.rerun.gave_up or store.is_spilled(key):
                raise
        if entry := store.entries.get(key):
            # Every admitted task that reads this input keeps it in the pool, so charge them all.
            for reader in filter(self._arbiter.is_holding, self._holders.values()):
                if key in reader.admission.inputs:
                    reader.memory.blocks.append(entry.footprint.blocks)
        # The blocks just allocated now count as a shared input, and not as this task's own.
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
        # A method that is queued behind another can free nothing until it starts.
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
