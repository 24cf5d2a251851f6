"""*Holders*: the tasks, transfers and actor calls that hold device memory for a limited time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from dask.typing import Key
from dask.utils import format_bytes

from dask_devbuf._device.block import Account
from dask_devbuf._device.pool import current_payer

#: The sizes of blocks, by address.
Blocks = dict[int, int]

MOST_NAMED = 8

_serials = itertools.count()


@dataclass(slots=True)
class Admission:
    """What the arbiter needs to decide when a task may start."""

    #: The device bytes of each input, wherever that input is now.
    inputs: Mapping[Key, int] = field(default_factory=dict)
    #: The inputs that the task loads one at a time, and so does not keep in the pool.
    deferred: tuple[Key, ...] = ()
    #: The most bytes that the task is expected to allocate, beside its inputs.
    expected: int = 0
    #: The task never waits for another task, so others may be held back until it ends.
    always_ends: bool = False
    #: The task must not start beside any task with which it might not fit.
    cautious: bool = False
    #: The task was running when a device had a fault, so it now runs alone.
    ran_during_fault: bool = False
    #: Releases a queued task's inputs and requeues it. Set only while it waits for a thread.
    recall: Callable[[], None] | None = None


@dataclass(slots=True)
class HeldMemory:
    """The device memory that cannot be freed until the holder ends."""

    #: The blocks that the holder has allocated.
    account: Account = field(default_factory=Account)
    #: The blocks that the holder keeps alive and did not allocate.
    blocks: list[Blocks] = field(default_factory=list)
    #: Removes from `blocks` the inputs that the holder has closed. Call it on the holder's thread.
    recount: Callable[[], None] = lambda: None
    #: The pool's count of unowned blocks at admission. A task's helper threads add to that count.
    unowned_before: int = 0
    #: The holder may free memory that it did not allocate, as an actor's method may.
    may_free_anything: bool = False
    #: The holder has fetched stored results itself, and may keep them for any length of time.
    has_borrowed: bool = False


@dataclass(slots=True)
class RerunState:
    """Whether a task may give up its memory in a deadlock and run again, and whether it has."""

    #: Returns why the task cannot run again, or None. It is slow, and for the task's own thread.
    find_obstacle: Callable[[], str | None] = lambda: None
    #: Why the task cannot run again, once that is known.
    obstacle: str | None = "it is not a task"
    #: User code has run, so running again costs something.
    started: bool = False
    #: The task's last request was refused so that it would run again.
    gave_up: bool = False
    #: The task gave up with no rival: the pool was fragmented, or its inputs were views.
    fragmented: bool = False
    #: The most bytes that the task has held and asked for together in a deadlock.
    needed: int = 0
    #: The task has already run on an emptied device, so emptying it again would not help.
    had_empty_device: bool = False


@dataclass(eq=False, slots=True)
class Holder:
    #: A task's key, or a description of a transfer or of an actor's call.
    name: Key
    is_task: bool = False
    seceded: bool = False
    #: Lower is older. A task keeps its number when it runs again.
    serial: int = field(default_factory=_serials.__next__)
    admission: Admission = field(default_factory=Admission)
    memory: HeldMemory = field(default_factory=HeldMemory)
    rerun: RerunState = field(default_factory=RerunState)

    @property
    def account(self) -> Account:
        """Where the pool charges this holder's allocations."""
        return self.memory.account

    def next_run(self) -> Holder:
        """The holder of this task's next run, after it has given up."""
        last = self.rerun
        return replace(
            self,
            admission=replace(self.admission, expected=last.needed, cautious=False, recall=None),
            memory=HeldMemory(),
            rerun=RerunState(
                obstacle=None, had_empty_device=last.had_empty_device or last.fragmented
            ),
        )


def current_holder() -> Holder | None:
    payer = current_payer.get()
    return payer if isinstance(payer, Holder) else None


def held_by(holders: Iterable[Holder]) -> int:
    """The bytes that *holders* keep in use, counting a shared block once."""
    shared: dict[int, int] = {}
    own = 0
    for holder in holders:
        own += holder.account.held
        for blocks in tuple(holder.memory.blocks):
            shared.update(blocks)
    return own + sum(shared.values())


def reserved_by(holders: Iterable[Holder]) -> int:
    """The most bytes that the tasks among *holders* are expected to hold together."""
    inputs: dict[Key, int] = {}
    own = 0
    for holder in holders:
        own += max(holder.account.held, holder.admission.expected)
        inputs.update(holder.admission.inputs)
    return own + sum(inputs.values())


def describe(holders: Iterable[Holder]) -> str:
    """List *holders* with their bytes, the largest first, for a message."""
    sizes = [(held_by([holder]), holder) for holder in holders]
    sizes = [(size, holder) for size, holder in sizes if size or holder.memory.may_free_anything]
    sizes.sort(key=lambda pair: -pair[0])
    names = [f"{label(holder)} ({format_bytes(size)})" for size, holder in sizes[:MOST_NAMED]]
    if len(sizes) > MOST_NAMED:
        names.append(f"{len(sizes) - MOST_NAMED} more")
    return ", ".join(names) or "work that allocates through another library"


def label(holder: Holder) -> str:
    return f"task {holder.name!r}" if holder.is_task else str(holder.name)
