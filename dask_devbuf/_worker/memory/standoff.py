"""Decides from who holds what whether a request can ever be met, and if there is a deadlock."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from dask_devbuf._device.pool import PoolStats
from dask_devbuf._worker.memory.holders import Holder, held_by
from dask_devbuf._worker.memory.request import Request

Waiter = Request[Any]


class Standoff:
    """A snapshot, used under the arbiter's lock. *untracked* tasks may hold uncharged memory."""

    def __init__(
        self,
        stats: PoolStats,
        holders: Collection[Holder],
        waiters: Sequence[Waiter],
        *,
        untracked: Collection[Holder],
    ) -> None:
        self._stats = stats
        self._holders = holders
        self._waiting = {waiter.holder for waiter in waiters}
        self._untracked = untracked
        self._held = min(held_by(holders), stats.in_use)
        #: The most bytes that could be free if every holder ended.
        self._at_best = stats.limit - (stats.in_use - self._held)

    def is_hopeless(self, waiter: Waiter) -> bool:
        """Whether the request would fail even after everyone else had finished."""
        needed = self._needed(waiter)
        if needed > self._stats.limit:
            return True
        others = (holder for holder in self._holders if holder is not waiter.holder)
        return needed > self._at_best and not any(map(self._may_free_more, others))

    def fits_without(self, waiter: Waiter, nbytes: int) -> bool:
        """Whether the request could be met in the end if its holder held *nbytes* less."""
        return self._needed(waiter) - nbytes <= self._at_best

    def is_kept_waiting_by(self, waiter: Waiter, others: Collection[Holder]) -> bool:
        """Whether the request must fail while *others* and the waiters keep their memory."""
        return held_by({*self._waiting, *others}) + waiter.nbytes > self._at_best

    def is_fragmented(self, waiter: Waiter) -> bool:
        """Whether a stuck request failed only because the free bytes are not contiguous."""
        return self._stats.in_use + waiter.nbytes <= self._stats.limit

    def is_deadlock(self, contenders: Sequence[Waiter]) -> bool:
        """Whether none of the *contenders* can go on, whatever the running holders do.

        The answer is certain only if each has failed to get or spill memory since the last change.
        """
        running = [holder for holder in self._holders if holder not in self._waiting]
        if not contenders or any(holder in self._untracked for holder in running):
            return False
        # An actor's method may free what its actor keeps, but it may also never end.
        has_actor = any(holder.memory.may_free_anything for holder in running)
        if has_actor and not self._a_rerun_settles(contenders):
            return False
        stuck_bytes = min(held_by(self._waiting), self._held)

        def may_go_on(waiter: Waiter) -> bool:
            # A hopeless request will fail, which frees its holder's memory.
            if self.is_hopeless(waiter):
                return True
            if self.is_fragmented(waiter):
                return self._held > stuck_bytes
            return stuck_bytes + waiter.nbytes <= self._at_best

        return not any(map(may_go_on, contenders))

    def loser(self, contenders: Sequence[Waiter]) -> Waiter:
        """The contender that should give up: one that would free memory, at the least cost."""
        staying = {holder for holder in self._waiting if holder.rerun.obstacle is not None}

        def adds_to(holder: Holder, others: set[Holder]) -> bool:
            adds = held_by(others | {holder}) > held_by(others - {holder})
            return adds or holder in self._untracked

        def merit(waiter: Waiter) -> tuple[int, ...]:
            holder = waiter.holder
            # Tasks that share an input free it only once they have all given up.
            helps, frees = adds_to(holder, staying), adds_to(holder, self._waiting)
            can_rerun, is_unstarted = holder.rerun.obstacle is None, not holder.rerun.started
            return helps, can_rerun, frees, is_unstarted, not holder.seceded, holder.serial

        return max(contenders, key=merit)

    def _a_rerun_settles(self, contenders: Sequence[Waiter]) -> bool:
        each_fits = all(self.fits_without(waiter, 0) for waiter in contenders)
        return each_fits and self.loser(contenders).holder.rerun.obstacle is None

    def _needed(self, waiter: Waiter) -> int:
        return min(held_by([waiter.holder]), self._held) + waiter.nbytes

    def _may_free_more(self, holder: Holder) -> bool:
        return holder.memory.may_free_anything or holder in self._untracked
