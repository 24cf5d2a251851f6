"""What holds device memory for a while and then lets go: a task, a transfer, an actor's call."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from dask.typing import Key
from dask.utils import format_bytes

from dask_devbuf._device.block import Account
from dask_devbuf._device.pool import current_payer

#: Sizes by address.
Blocks = dict[int, int]

MOST_NAMED = 8

_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Holder:
    #: A task's key, or words for what else it is.
    name: Key
    is_task: bool = False
    #: The device bytes of each input, wherever that is now.
    inputs: Mapping[Key, int] = field(default_factory=dict)
    #: The inputs that it takes in turn instead, and so does not keep in the pool.
    deferred: tuple[Key, ...] = ()
    #: What it is expected to allocate at most, beside its inputs.
    expected: int = 0
    #: It cannot be waiting for another task, so others may be kept from starting until it ends.
    always_ends: bool = False
    #: It is kept from starting beside any task that it may not fit beside.
    cautious: bool = False
    #: It was running at an earlier fault of a device.
    is_suspect: bool = False
    seceded: bool = False
    #: It may free memory that it did not allocate, as an actor's method may.
    may_free_anything: bool = False
    #: It has gathered stored results, and nobody knows for how long it keeps them.
    has_borrowed: bool = False

    #: What it has allocated.
    account: Account = field(default_factory=Account)
    #: The blocks that it keeps alive and did not allocate.
    blocks: list[Blocks] = field(default_factory=list)
    #: Takes out of those the blocks of inputs that it has closed. For its own thread only.
    recount: Callable[[], None] = lambda: None
    #: The pool's count of unowned blocks when it was admitted. Its helper threads add to that.
    unowned_before: int = 0
    #: Set while it waits for a thread. Has it let go of its inputs, to be admitted again later.
    recall: Callable[[], None] | None = None

    #: Finds out why it cannot run again; None if it can. Slow, and for its own thread only.
    check_rerun: Callable[[], str | None] = lambda: None
    #: That reason, once it is known.
    no_rerun: str | None = "it is not a task"
    #: Whether user code has run, so that running again costs something.
    started: bool = False
    #: Its last request was refused so that it would run again.
    gave_up: bool = False
    #: It gave up with no rival: the free bytes were not in one piece, or its inputs were views.
    fragmented: bool = False
    #: The most that it has held and asked for together in a deadlock.
    needed: int = 0
    #: Lower is older. A task keeps it when it runs again.
    serial: int = field(default_factory=_serials.__next__)
    #: Whether it has been given an empty device to run on, which a second time would not help.
    had_empty_device: bool = False

    def next_run(self) -> Holder:
        """The holder of this task's next run, after it has given up."""
        return Holder(
            self.name,
            is_task=True,
            inputs=self.inputs,
            deferred=self.deferred,
            expected=self.needed,
            always_ends=self.always_ends,
            is_suspect=self.is_suspect,
            seceded=self.seceded,
            no_rerun=None,
            serial=self.serial,
            had_empty_device=self.had_empty_device or self.fragmented,
        )


def current_holder() -> Holder | None:
    payer = current_payer.get()
    return payer if isinstance(payer, Holder) else None


def held_by(holders: Iterable[Holder]) -> int:
    """The bytes that cannot be freed before one of *holders* lets go."""
    shared: dict[int, int] = {}
    own = 0
    for holder in holders:
        own += holder.account.held
        for blocks in tuple(holder.blocks):
            shared.update(blocks)
    return own + sum(shared.values())


def reserved_by(holders: Iterable[Holder]) -> int:
    """The most that the tasks among *holders* are expected to hold together."""
    inputs: dict[Key, int] = {}
    own = 0
    for holder in holders:
        own += max(holder.account.held, holder.expected)
        inputs.update(holder.inputs)
    return own + sum(inputs.values())


def describe(holders: Iterable[Holder]) -> str:
    """Who holds how much, the largest first."""
    sizes = [(held_by([holder]), holder) for holder in holders]
    sizes = [(size, holder) for size, holder in sizes if size or holder.may_free_anything]
    sizes.sort(key=lambda pair: -pair[0])
    names = [f"{label(holder)} ({format_bytes(size)})" for size, holder in sizes[:MOST_NAMED]]
    if len(sizes) > MOST_NAMED:
        names.append(f"{len(sizes) - MOST_NAMED} more")
    return ", ".join(names) or "work that allocates through another library"


def label(holder: Holder) -> str:
    return f"task {holder.name!r}" if holder.is_task else str(holder.name)
