"""One run of a task's calls.

A known elementwise call is traced and put off. Those that wait are carried out together, as one
kernel: by the reduction that takes them, or before anything else could see or change their
arrays. Every other call is made exactly once, on real arrays.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._fallback import operands
from dask_devbuf._fallback.dtypes import cast_operands
from dask_devbuf._fallback.retries import Fallback, Step
from dask_devbuf._fusion import tracing
from dask_devbuf._fusion.backlog import Backlog
from dask_devbuf._fusion.memory_limit import FusionMemoryLimit, nbytes
from dask_devbuf._fusion.tracing import NothingToCompile
from dask_devbuf._fusion.uncompiled import begin_unfused, begin_unknown
from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._kernels.warning_filters import may_be_error
from dask_devbuf._steps import known
from dask_devbuf._steps.calls import Call, Slot, flatten
from dask_devbuf._timesheet import begin_step

#: A longer chain is cut into kernels of this many calls, which compile quickly and can be equal.
MOST_WAITING = 64
SMALL_CHUNKS = "small chunks"


class Policy(NamedTuple):
    """Which arrays are compiled for, and by whom."""

    runners: Mapping[type, Runner]
    #: Whether chunks that are too small to gain are compiled for too.
    always: bool
    #: None where the device's arrays are NumPy's, so that no step refuses them.
    fallback: Fallback | None

    def make(self, call: Call) -> Any:
        """The result of *call*, on real arrays."""
        if self.fallback is None:
            return _from_dasks_frame(call) if may_be_error(RuntimeWarning) else call()
        args = cast_operands(call.func, [slot.value for slot in call.args])
        return self.fallback.make(Step(call.func, args, call.keywords()))

    def run_unfused(self, task: Any, data: Mapping[Any, Any]) -> Any:
        if self.fallback is None or not isinstance(task, Task):
            return task(data)
        calls, result = flatten(task, data, on_host=False)
        for call in calls:
            call.result.value = self.make(call)
            call.release()
        return result.value

    def gains(self, array_type: type, size: int) -> bool:
        return size >= (1 if self.always else self.runners[array_type].target.smallest_gain)

    def has_large_array(self, values: Iterable[Any]) -> bool:
        return any(type(x) in self.runners and self.gains(type(x), x.size) for x in values)


def _from_dasks_frame(call: Call) -> Any:
    """A filter can name the module that a warning comes from, which for a ufunc is its caller."""
    args = (DataNode(None, slot.value) for slot in call.args)
    return Task(None, partial(call.func, **call.keywords()), *args)()


def _sample_of(value: Any) -> Any:
    """*value*, or if it is waiting, an array of the type and dtype that it will have."""
    return value.trace.target.sample(value.dtype) if type(value) is Value else value


class Run:
    def __init__(self, policy: Policy, calls: Sequence[Call]) -> None:
        self._policy = policy
        self._calls = calls
        given = (slot.value for call in calls for slot in call.operands)
        self._memory = FusionMemoryLimit(policy.runners, given)
        self._backlog = Backlog(self._memory, policy.make)
        self._saw_small = self._saw_large = self._saw_merge = False

    def execute(self, result: Slot) -> Any:
        for call in self._calls:
            begin_step()
            if not self._fuse(call):
                self._memory.store(call.result, self._policy.make(call))
            call.release()
            self._backlog.forget_if_done()
        self._backlog.flush()
        if self._saw_small and not self._saw_large:
            tally.note_unfused(SMALL_CHUNKS)
        return result.value

    def _fuse(self, call: Call) -> bool:
        """Take care of *call*; or else get it ready to be made as it is, and give False."""
        if self._policy.fallback and call.name in known.MIXES:
            self._upload_operands(call)
        takes_waiting = any(type(slot.value) is Value for slot in call.operands)
        refusal = None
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
            refusal, harmless = str(reason), False
        except NothingToCompile:
            harmless = False
        if takes_waiting or not harmless:
            self._backlog.flush()
        if refusal is not None and call.name == known.TENSORDOT:
            tally.note_unfused(refusal)  # BLAS loses no time.
        elif refusal is not None:
            begin_unfused(refusal)
        is_unknown = call.name not in known.COMPILED
        if is_unknown and self._policy.has_large_array(args := [slot.value for slot in call.args]):
            begin_unknown(call.name, call.func, args, call.keywords())
        return False

    def _upload_operands(self, call: Call) -> None:
        """Where host arrays meet device arrays, put them in reach of the kernel."""
        arrays = [_sample_of(slot.value) for slot in call.args]
        backend = next(filter(None, map(backend_of, arrays)), None)
        positions = [i for i, x in enumerate(arrays) if operands.can_upload(x) and x.ndim]
        for position in positions if backend else ():
            if type(call.args[position].value) is Value:
                self._backlog.flush()
            array = operands.upload(call.args[position].value, current_device(backend))
            self._memory.store(call.replace(position), array)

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
        if not self._memory.allows(call, needed, (each.result for each in backlog.calls)):
            del traced
            backlog.flush()
            traced = tracing.trace(call, runner.target)
        if isinstance(traced, Value):
            backlog.add(call, traced)
        else:
            self._memory.store(call.result, traced.run(runner))
