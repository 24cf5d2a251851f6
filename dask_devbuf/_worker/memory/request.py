"""A request for device memory that the pool could not meet at once.

Its thread sleeps until its *bell* rings: when a block is freed, a result is stored, a holder ends
or the line changes. Finalizers ring it too, so a bell is a SimpleQueue, whose `put` is reentrant.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, NamedTuple, TypeVar

from dask_devbuf._device.pool import Obstacle
from dask_devbuf._worker.memory.holders import Holder, describe

T = TypeVar("T")

GIVING_UP = Obstacle("this task gives up, to run again later", "Use fewer threads")


class Wait(NamedTuple):
    """Tells a waiter to try again when it is woken, or after *seconds* at the latest."""

    seconds: float


@dataclass(eq=False)
class Request(Generic[T]):
    holder: Holder
    nbytes: int
    attempt: Callable[[], T | None]
    since: float
    #: Whether the holder had memory when it asked.
    holds: bool
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)
    #: Whether the request was allowed to try the pool in its last step.
    has_turn: bool = False
    failed: bool = False
    #: Whether it was woken since its last step began. The bell is empty while the waiter wakes.
    is_rung: bool = False
    #: The holders that were let ahead of this request because they left it room.
    passed_by: set[Holder] = field(default_factory=set)
    #: The serials of the tasks that have given up for this request.
    outranks: set[int] = field(default_factory=set)
    #: When the request was found unable to succeed. It fails `policy.LAST_CHANCE` later.
    doomed_since: float | None = None
    is_logged: bool = False

    @property
    def is_stuck(self) -> bool:
        return self.failed and not self.is_rung

    def ring(self) -> None:
        self.is_rung = True
        self.bell.put(None)

    def lose(self, contenders: list[Request[Any]], is_fragmented: bool) -> Obstacle:
        """Lose a deadlock: return GIVING_UP, or why the request fails. Needs the arbiter's lock."""
        for other in contenders:
            other.outranks.add(self.holder.serial)
            rerun, admission = other.holder.rerun, other.holder.admission
            rerun.needed = max(rerun.needed, other.holder.account.held + other.nbytes)
            admission.expected = max(admission.expected, rerun.needed)
        rerun = self.holder.rerun
        rerun.fragmented = is_fragmented and len(contenders) == 1
        if rerun.fragmented and rerun.had_empty_device:
            rerun.obstacle = "it has run on an empty device already"
        if rerun.obstacle is None:
            return GIVING_UP
        others = describe(other.holder for other in contenders if other is not self)
        cause = f"its holders wait for each other: {others}"
        if len(contenders) == 1:
            cause = "the rest is not in one piece"
        reason = f"{cause}. This one cannot run again, because {rerun.obstacle}"
        return Obstacle(reason, "Use fewer threads or smaller chunks")
