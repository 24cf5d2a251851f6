"""Reads, from who holds what, whether a request can ever be met and whether there is a deadlock."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Protocol, TypeVar

from dask_devbuf._device.pool import PoolStats
from dask_devbuf._worker.memory.holders import Holder, held_by


class Waiter(Protocol):
    holder: Holder
    nbytes: int


W = TypeVar("W", bound=Waiter)


class Standoff:
    """A snapshot. *foreign* says that other libraries hold memory, for whom is not known."""

    def __init__(
        self,
        stats: PoolStats,
        holders: Collection[Holder],
        waiters: Sequence[Waiter],
        *,
        foreign: bool,
    ) -> None:
        self._stats = stats
        self._holders = holders
        self._waiting = {waiter.holder for waiter in waiters}
        self._foreign = foreign
        self._held = min(held_by(holders), stats.in_use)
        #: The most that could be free if every holder let go.
        self._at_best = stats.limit - (stats.in_use - self._held)

    def is_hopeless(self, waiter: Waiter) -> bool:
        """Whether the request would fail even after everyone else had finished."""
        needed = min(held_by([waiter.holder]), self._held) + waiter.nbytes
        if needed > self._stats.limit:
            return True
        others = (holder for holder in self._holders if holder is not waiter.holder)
        return needed > self._at_best and not any(map(self._may_free_more, others))

    def is_fragmented(self, waiter: Waiter) -> bool:
        """Whether a stuck request has bytes enough, but not in one piece."""
        return self._stats.in_use + waiter.nbytes <= self._stats.limit

    def is_deadlock(self, contenders: Sequence[Waiter]) -> bool:
        """Whether none of the *contenders* can go on, whatever those who are running do.

        That is certain only if each has failed to get or spill memory since the last change.
        """
        if not contenders or any(
            self._may_free_more(h) for h in self._holders if h not in self._waiting
        ):
            return False
        stuck_bytes = min(held_by(self._waiting), self._held)

        def may_go_on(waiter: Waiter) -> bool:
            # One that is hopeless will fail, and so let go.
            if self.is_hopeless(waiter):
                return True
            if self.is_fragmented(waiter):
                return self._held > stuck_bytes
            return stuck_bytes + waiter.nbytes <= self._at_best

        return not any(map(may_go_on, contenders))

    def loser(self, contenders: Sequence[W]) -> W:
        """The one whose giving up would free something, at the least cost."""
        staying = {holder for holder in self._waiting if holder.no_rerun is not None}

        def adds_to(holder: Holder, others: set[Holder]) -> bool:
            return self._foreign or held_by(others | {holder}) > held_by(others - {holder})

        def merit(waiter: Waiter) -> tuple[int, ...]:
            holder = waiter.holder
            # Tasks that share an input free it only once they have all given up.
            helps, frees = adds_to(holder, staying), adds_to(holder, self._waiting)
            can_rerun = holder.no_rerun is None
            return helps, can_rerun, frees, not holder.started, not holder.seceded, holder.serial

        return max(contenders, key=merit)

    def _may_free_more(self, holder: Holder) -> bool:
        return holder.may_free_anything or (self._foreign and holder.is_task)
