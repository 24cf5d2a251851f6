"""A request for device memory that the pool could not meet at once."""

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
    """Look again when the bell rings, or after so many seconds."""

    seconds: float


@dataclass(eq=False)
class Request(Generic[T]):
    holder: Holder
    nbytes: int
    attempt: Callable[[], T | None]
    since: float
    #: Whether its holder had memory when it asked.
    holds: bool
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)
    #: Whether it was allowed to try when it last looked.
    has_turn: bool = False
    failed: bool = False
    #: Set before the bell rings, because the bell is empty again while the waiter wakes.
    is_rung: bool = False
    #: Those who went ahead of it because they left it room.
    passed_by: set[Holder] = field(default_factory=set)
    #: The serials of the tasks that have given up for it.
    outranks: set[int] = field(default_factory=set)
    doomed_since: float | None = None
    is_logged: bool = False

    @property
    def is_stuck(self) -> bool:
        return self.failed and not self.is_rung

    def ring(self) -> None:
        self.is_rung = True
        self.bell.put(None)

    def lose(self, contenders: list[Request[Any]], is_fragmented: bool) -> Obstacle:
        """How *request* is to end the deadlock of the *contenders*."""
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
