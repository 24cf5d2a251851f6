"""One run of a task's calls.

A known elementwise call is traced and put off. Those that wait are carried out together, as one
kernel: by the reduction that takes them, or before anything else could see or change their
arrays. Every other call is made exactly once, on real arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._worker.steps import known, tracing
from dask_devbuf._worker.steps.backlog import Backlog
from dask_devbuf._worker.steps.calls import Call, Slot
from dask_devbuf._worker.steps.footprint import Footprint, nbytes
from dask_devbuf._worker.steps.tracing import NothingToCompile

#: A longer chain is cut into kernels of this many calls, which compile quickly and can be equal.
MOST_WAITING = 64
SMALL_CHUNKS = "small chunks"


class Policy(NamedTuple):
    """Which arrays are compiled for, and by whom."""

    runners: Mapping[type, Runner]
    #: Whether chunks that are too small to gain are compiled for too.
    always: bool

    def gains(self, array_type: type, size: int) -> bool:
        return size >= (1 if self.always else self.runners[array_type].target.smallest_gain)

    def has_large_array(self, values: Iterable[Any]) -> bool:
        return any(type(x) in self.runners and self.gains(type(x), x.size) for x in values)


def note_unknown(name: str | None, func: Any, kwargs: dict[str, Any]) -> None:
    if name not in known.MOVES and not known.is_ours(func):
        tally.note_unfused(f"unknown step {known.label(func, kwargs)}")


class Run:
    def __init__(self, policy: Policy, calls: Sequence[Call]) -> None:
        self._policy = policy
        self._calls = calls
        given = (slot.value for call in calls for slot in call.operands)
        self._footprint = Footprint(policy.runners, given)
        self._backlog = Backlog(self._footprint)
        self._saw_small = self._saw_large = self._saw_merge = False

    def execute(self, result: Slot) -> Any:
        for call in self._calls:
            if not self._fuse(call):
                self._footprint.store(call.result, call())
            for slot in call.operands:
                slot.uses -= 1
                slot.drop_if_unused()
            self._backlog.forget_if_done()
        self._backlog.flush()
        if self._saw_small and not self._saw_large:
            tally.note_unfused(SMALL_CHUNKS)
        return result.value

    def _fuse(self, call: Call) -> bool:
        """Take care of *call*; or else get it ready to be made as it is, and give False."""
        takes_waiting = any(type(slot.value) is Value for slot in call.operands)
        try:
            if call.name in known.COMPILED:
                array_type, size = tracing.survey(call, self._policy.runners)
                if array_type and self._policy.gains(array_type, size):
                    self._saw_large = True
                    self._compile(call, self._policy.runners[array_type], size)
                    return True
                # What follows a merge is small because it is a result, whatever the chunks.
                self._saw_merge |= call.name in known.MERGES
                self._saw_small |= size > 0 and not self._saw_merge
                harmless = call.name not in known.TAKE_OBJECTS
            elif (transposed := tracing.transpose(call)) is not None:
                self._backlog.add(call, transposed)
                return True
            else:
                harmless = call.name in known.VIEWS and not any(map(self._is_foreign, call.args))
        except CannotFuse as reason:
            tally.note_unfused(str(reason))
            harmless = False
        except NothingToCompile:
            harmless = False
        if takes_waiting or not harmless:
            self._backlog.flush()
        is_unknown = call.name not in known.COMPILED
        if is_unknown and self._policy.has_large_array(slot.value for slot in call.args):
            note_unknown(call.name, call.func, call.keywords())
        return False

    def _is_foreign(self, slot: Slot) -> bool:
        return type(slot.value) not in self._policy.runners and tracing.is_array(slot.value)

    def _compile(self, call: Call, runner: Runner, size: int) -> None:
        backlog = self._backlog
        # A kernel would compute a smaller value anew for each element that it is broadcast to.
        takes_smaller = any(
            type(slot.value) is Value and math.prod(slot.value.layout.shape) < size
            for slot in call.args
        )
        if takes_smaller or runner is not backlog.runner or len(backlog.calls) >= MOST_WAITING:
            backlog.flush()
        backlog.runner = runner

        traced = tracing.trace(call, runner.target)
        needed = nbytes(traced) if isinstance(traced, Value) else traced.nbytes
        if not self._footprint.allows(call, needed, (each.result for each in backlog.calls)):
            del traced
            backlog.flush()
            traced = tracing.trace(call, runner.target)
        if isinstance(traced, Value):
            backlog.add(call, traced)
        else:
            self._footprint.store(call.result, traced.run(runner))
