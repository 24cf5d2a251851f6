"""Decides who gets device memory when there is too little.

An allocation that the pool cannot meet joins the *line* as a `Request`, and its thread calls
`Arbiter.step` until it is served or fails. Admission keeps that rare, by delaying tasks:

>>> from dask_devbuf._device.pool import Upstream
>>> arbiter = Arbiter(BlockPool(Upstream("fake", lambda size: 0, lambda *_: None), limit=1000))
>>> a, b = Holder("a", is_task=True), Holder("b", is_task=True)
>>> for task in a, b:
...     task.admission.expected, task.admission.always_ends = 600, True
>>> [arbiter.try_start(task, wake=lambda: None) is None for task in (a, b)]
[True, False]

Locks, in the order in which a thread may take them:

1. the spiller's lock, held for the copy of one result
2. the store's lock
3. the arbiter's lock
4. the pool's upstream lock, held for a call to RMM or the driver
5. the pool's lock
6. a queue's lock

The lock of `_device.ordering` is held alone. Only the first and the fourth are held for long,
and the event loop takes those only inside a user's async code. No lock is held while a thread
waits for memory, and no waiting thread needs the loop: each spills for itself.
"""

from __future__ import annotations

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty
from typing import Any, Protocol, TypeVar

from dask.utils import format_bytes, format_time

from dask_devbuf._device.pool import NOTHING_TO_SPILL, BlockPool, Obstacle, after_collecting
from dask_devbuf._device.thread import Effort, this_thread
from dask_devbuf._timesheet import Cause, Spending
from dask_devbuf._worker.memory import policy
from dask_devbuf._worker.memory.holders import (
    Holder,
    current_holder,
    describe,
    held_by,
    label,
    reserved_by,
)
from dask_devbuf._worker.memory.request import GIVING_UP, Request, Wait
from dask_devbuf._worker.memory.standoff import Standoff

logger = logging.getLogger(__name__)

T = TypeVar("T")


class SpillSource(Protocol):
    @property
    def obstacle(self) -> Obstacle | None:
        """Why spilling is impossible; None if it works, or if merely no result is left."""

    def spill_one(self) -> bool:
        """Move one result out of the pool, on this thread. False if there is none to move."""


@dataclass
class _DelayedStart:
    """A task that waits for admission."""

    wake: Callable[[], object]
    since: float
    is_logged: bool = False


class Arbiter:
    """Shares out the memory of one pool. Thread-safe."""

    def __init__(self, pool: BlockPool, clock: Callable[[], float] = time.monotonic) -> None:
        self.pool = pool
        self.spillers: list[SpillSource] = []
        #: Frees other libraries' memory, once no result is left to spill.
        self.last_resort: Callable[[], bool] = lambda: False
        #: Seconds without progress after which a wait ends.
        self.wait_limit = math.inf
        self._clock = clock
        self._lock = threading.Lock()
        self._holders: dict[Holder, None] = {}
        #: The waiting requests: first those whose holders have memory, then by arrival. The tuple
        #: is replaced and never changed, so finalizers may read it without the lock.
        self._line: tuple[Request[Any], ...] = ()
        self._starts: dict[Holder, _DelayedStart] = {}
        self._progress_at = -math.inf
        self.has_waiters = False

    def is_holding(self, holder: Holder | None) -> bool:
        return holder in self._holders

    def holders(self) -> list[Holder]:
        return list(self._holders)

    def waits(self) -> dict[Holder, float]:
        """The seconds that each waiting holder has waited. Spilling for itself does not count."""
        since = {task: start.since for task, start in list(self._starts.items())}
        since |= {
            each.holder: each.since for each in self._line if each.failed or not each.has_turn
        }
        now = self._clock()
        return {holder: now - moment for holder, moment in since.items()}

    def has_holders_beside(self, holder: Holder) -> bool:
        return any(other is not holder and other.is_task for other in list(self._holders))

    def is_outranked(self, serial: int) -> bool:
        """Whether the holder numbered *serial* gave up for a request that is still waiting.

        If it restarted at once, it could meet the same deadlock and give up again without end.
        """
        return any(serial in request.outranks for request in self._line)

    def excess_of_views(self, task: Holder) -> int:
        """The bytes that *task*'s inputs hold beyond their own size, as views of larger blocks."""
        own_size = sum(map(self.pool.size_of, task.admission.inputs.values()))
        return max(0, held_by([task]) - task.account.held - own_size)

    # Events

    def ring(self) -> None:
        """Wake every request in the line. Takes no lock, so it is safe from a finalizer."""
        for request in self._line:
            request.ring()

    def _note_progress(self) -> None:
        self._progress_at = self._clock()
        self.ring()

    def _watch_freed_blocks(self) -> None:
        """Have the pool report freed blocks only while someone waits. Needs the lock."""
        self.has_waiters = bool(self._line)
        self.pool.returns.notify = self._note_progress if self._line or self._starts else None

    def reconsider(self) -> None:
        """Wake every request in the line, and every task that waits for admission."""
        self.ring()
        for start in list(self._starts.values()):
            start.wake()

    def add(self, holder: Holder) -> None:
        with self._lock:
            self._admit(holder)

    def remove(self, holder: Holder) -> None:
        """Forget *holder*, which has released its memory or no longer waits for admission."""
        with self._lock:
            if holder.is_task and holder in self._holders:
                self._progress_at = self._clock()
            self._holders.pop(holder, None)
            self._starts.pop(holder, None)
            self._watch_freed_blocks()
        if self._line or self._starts:
            self.reconsider()

    # Starting tasks

    def try_start(self, task: Holder, wake: Callable[[], object]) -> Wait | None:
        """Admit *task* and return None; or return a `Wait`, and call *wake* later on any thread."""
        with self._lock:
            needs_memory = task.admission.inputs or task.admission.expected
            if not needs_memory or not (rivals := self._rivals_of(task)):
                return self._admit(task)
            start = self._starts.setdefault(task, _DelayedStart(wake, self._clock()))
            self._watch_freed_blocks()
            # The rivals may be waiting for this task, so after `wait_limit` it starts regardless.
            if (seconds := self._time_left(start.since)) <= 0:
                return self._admit(task)
        return self._wait(start, seconds, f"{label(task)} has waited to start", rivals)

    def _admit(self, holder: Holder) -> Wait | None:
        holder.memory.unowned_before = self.pool.unowned_requests
        self._holders[holder] = None
        self._starts.pop(holder, None)
        return None

    def _rivals_of(self, task: Holder) -> list[Holder]:
        """The holders that keep *task* from starting now. Needs the lock."""
        if self.is_outranked(task.serial) and not self._only_seceded_tasks_hold():
            return list(self._holders)
        inputs = task.admission.inputs
        if inputs and not self._may_pass(self._line, task, sum(inputs.values())):
            return list(self._holders)
        earlier = [other for other in self._starts if other.serial < task.serial]
        rivals = [
            other
            for other in (*self._holders, *earlier)
            if other.is_task
            and not other.seceded
            and (other.admission.always_ends or task.admission.cautious)
            and reserved_by([other])
        ]
        return rivals if reserved_by([task, *rivals]) > self.pool.limit else []

    # Requests

    def serve(self, nbytes: int, attempt: Callable[[], T | None]) -> T:
        holder = current_holder()
        if this_thread.effort is not Effort.WAIT or holder is None or not self.is_holding(holder):
            return self._serve_without_waiting(nbytes, attempt)
        with self.in_line(holder, nbytes, attempt) as request:
            while isinstance(outcome := self.step(request), Wait):
                with Spending(Cause.WAITING), suppress(Empty):
                    request.bell.get(timeout=min(outcome.seconds, threading.TIMEOUT_MAX))
            return outcome

    def _serve_without_waiting(self, nbytes: int, attempt: Callable[[], T | None]) -> T:
        may_spill = this_thread.effort in (Effort.SPILL, Effort.WAIT)
        while (found := attempt()) is None:
            if may_spill and self._spill():
                continue
            if may_spill and (found := after_collecting(attempt)) is not None:
                break
            raise self.pool.exhausted(nbytes, self._spill_obstacle())
        return found

    @contextmanager
    def in_line(
        self, holder: Holder, nbytes: int, attempt: Callable[[], T | None]
    ) -> Iterator[Request[T]]:
        holder.rerun.gave_up = False
        self.pool.stats()  # Brings the accounts up to date.
        memory = holder.memory
        memory.recount()
        is_known_to_hold = held_by([holder]) > 0 or memory.may_free_anything
        holds = is_known_to_hold or self._may_hold_untracked_memory(holder)
        request = Request(holder, nbytes, attempt, self._clock(), holds)
        with self._lock:
            self._line = tuple(sorted((*self._line, request), key=lambda each: not each.holds))
            self._watch_freed_blocks()
        try:
            if holds:
                self.reconsider()  # Now only seceded tasks may be left running with memory.
            yield request
        finally:
            with self._lock:
                self._line = tuple(other for other in self._line if other is not request)
                self._watch_freed_blocks()
            self.reconsider()

    def step(self, request: Request[T]) -> T | Wait:
        """Try once, on the requester's thread, to serve *request*. May raise OutOfDeviceMemory."""
        request.failed = False
        while not request.bell.empty():
            request.bell.get()
        request.is_rung = False
        with self._lock:
            request.has_turn = self._has_turn(request)
        if request.has_turn:
            if (found := request.attempt()) is not None:
                return found
            could_fit = held_by([request.holder]) + request.nbytes <= self.pool.limit
            if could_fit and self._spill():
                request.doomed_since = None
                return Wait(0)
            request.failed = True
        with self._lock:
            obstacle = self._reason_to_end(request)
        if obstacle is None:
            return self._keep_waiting(request)
        if obstacle is GIVING_UP:
            return self._give_up(request)
        return self._fail_after_grace(request, obstacle)

    def _has_turn(self, request: Request[Any]) -> bool:
        ahead = self._line[: self._line.index(request)]
        return request.holds or self._may_pass(ahead, request.holder, request.nbytes)

    def _may_pass(self, line: tuple[Request[Any], ...], holder: Holder, nbytes: int) -> bool:
        """Whether *holder* can take *nbytes* and leave room for all in *line*. Needs the lock."""
        if not line or self._only_seceded_tasks_hold():
            return True
        for request in line:
            request.passed_by &= self._holders.keys()
            kept = held_by({request.holder, *request.passed_by} - {holder})
            if kept + self.pool.size_of(request.nbytes) + nbytes > self.pool.limit:
                return False
        for request in line:
            request.passed_by.add(holder)
        return True

    def _only_seceded_tasks_hold(self) -> bool:
        """Whether all running tasks that hold memory have seceded. Needs the lock.

        Seceded tasks usually wait for other tasks, so holding those back would never end.
        """
        waiting = {request.holder for request in self._line}
        holding = [h for h in self._holders if h not in waiting and h.is_task and held_by([h])]
        return bool(holding) and all(holder.seceded for holder in holding)

    def _reason_to_end(self, request: Request[Any]) -> Obstacle | None:
        """Why *request* must fail or give up, or None if it should wait. Needs the lock."""
        stats, holders = self.pool.stats(), self._holders
        untracked = set(filter(self._may_hold_untracked_memory, holders))
        standoff = Standoff(stats, holders, self._line, untracked=untracked)
        # A wake-up delays failure but keeps `doomed_since`, or a busy worker would never fail it.
        if request.failed and standoff.is_hopeless(request):
            return self._reason_for_hopeless(request, standoff) if request.is_stuck else None
        self._recall_for(request, standoff)
        contenders = [other for other in self._line if other.holds or other.has_turn]
        if standoff.is_deadlock(contenders):
            if not all(other.is_stuck for other in contenders):
                return None
            if (loser := standoff.loser(contenders)) is request:
                return request.lose(contenders, standoff.is_fragmented(request))
            loser.ring()
        request.doomed_since = None
        return None

    def _may_hold_untracked_memory(self, holder: Holder) -> bool:
        """Whether *holder* is a task that may hold memory for which it is not charged."""
        pool = self.pool
        has_helpers = pool.unowned.held > 0 and pool.unowned_requests > holder.memory.unowned_before
        return holder.is_task and (pool.foreign > 0 or has_helpers or holder.memory.has_borrowed)

    def _reason_for_hopeless(self, request: Request[Any], standoff: Standoff) -> Obstacle:
        """Why *request* fails, or GIVING_UP if reloading its inputs would make enough room."""
        rerun, obstacle = request.holder.rerun, self._spill_obstacle()
        excess = self.excess_of_views(request.holder)
        may_try = rerun.obstacle is None and not rerun.had_empty_device
        would_fit = obstacle is NOTHING_TO_SPILL and standoff.fits_without(request, excess)
        rerun.fragmented = may_try and would_fit
        return GIVING_UP if rerun.fragmented else obstacle

    def _recall_for(self, request: Request[Any], standoff: Standoff) -> None:
        """Recall queued tasks whose inputs block *request*: they may be waiting for its thread."""
        queued = {holder: recall for holder in self._holders if (recall := holder.admission.recall)}
        is_due = queued and request.holder.rerun.started and request.is_stuck
        if is_due and standoff.is_kept_waiting_by(request, queued):
            for holder, recall in queued.items():
                request.outranks.add(holder.serial)
                recall()

    def _give_up(self, request: Request[T]) -> T | Wait:
        rerun, request.failed = request.holder.rerun, False
        rerun.obstacle = rerun.find_obstacle()
        if rerun.obstacle is not None:
            return Wait(0)
        if (found := request.attempt()) is not None:
            return found
        rerun.gave_up = True
        raise self.pool.exhausted(request.nbytes, GIVING_UP)

    def _fail_after_grace(self, request: Request[Any], obstacle: Obstacle) -> Wait:
        if request.doomed_since is None:
            gc.collect()
            request.doomed_since = self._clock()
        if (seconds := request.doomed_since + policy.LAST_CHANCE - self._clock()) > 0:
            return Wait(seconds)
        raise self.pool.exhausted(request.nbytes, obstacle)

    def _keep_waiting(self, request: Request[T]) -> T | Wait:
        others = [holder for holder in list(self._holders) if holder is not request.holder]
        if (seconds := self._time_left(request.since)) <= 0:
            if (found := after_collecting(request.attempt)) is not None:
                return found
            stalled = f"nothing has been freed for {format_time(self.wait_limit)}"
            remedy = "If they wait for this task, let them hold less; otherwise raise wait_limit"
            reason = f"{stalled}. The holders are {describe(others)}"
            raise self.pool.exhausted(request.nbytes, Obstacle(reason, remedy))
        if self.pool.foreign:
            seconds = min(seconds, policy.FOREIGN_POLL)
        what = f"{label(request.holder)} has waited for {format_bytes(request.nbytes)}"
        return self._wait(request, seconds, what, others)

    def _time_left(self, since: float) -> float:
        return max(since, self._progress_at) + self.wait_limit - self._clock()

    def _wait(
        self, waiter: Request[Any] | _DelayedStart, seconds: float, what: str, holders: list[Holder]
    ) -> Wait:
        if not waiter.is_logged:
            waited = self._clock() - waiter.since
            if waited < policy.LONG_WAIT:
                return Wait(min(seconds, policy.LONG_WAIT - waited))
            waiter.is_logged = True
            logger.warning(
                "Device memory is short: %s for %s. It is held by %s.",
                *(what, format_time(waited), describe(holders)),
            )
        return Wait(seconds)

    # Spilling

    def _spill(self) -> bool:
        with Spending(Cause.SPILLING):
            spillers = tuple(self.spillers)
            return any(spiller.spill_one() for spiller in spillers) or self.last_resort()

    def _spill_obstacle(self) -> Obstacle:
        obstacles = (spiller.obstacle for spiller in tuple(self.spillers))
        return next(filter(None, obstacles), NOTHING_TO_SPILL)

    def clear_device(self) -> None:
        """Spill every result that can be spilled, to defragment the pool. Call it off the loop."""
        while self._spill():
            pass
        self.pool.trim()
