"""Runs the calls of one task in order, fusing those that it can.

A known elementwise call is traced and deferred. The deferred calls run together, as one kernel:
either inside the reduction that reads them, or before any other call could see or change their
arrays. Every other call is made exactly once, on real arrays.

So ``sort(2 * a + 1).sum()`` is a kernel for ``2 * a + 1``, NumPy's ``sort``, and a second kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._fallback import operands
from dask_devbuf._fallback.dtypes import cast_operands
from dask_devbuf._fallback.retries import BoundCall, Fallback
from dask_devbuf._fusion import gain, legality
from dask_devbuf._fusion.backlog import Backlog
from dask_devbuf._fusion.legality import NothingToCompile
from dask_devbuf._fusion.memory_limit import FusionMemoryLimit, nbytes
from dask_devbuf._fusion.reductions.passes import Plan
from dask_devbuf._fusion.uncompiled import begin_unfused, begin_unknown
from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._kernels.warning_filters import may_be_error
from dask_devbuf._steps.calls import Call, Slot, flatten
from dask_devbuf._steps.record import Kind
from dask_devbuf._timesheet import begin_step

SMALL_CHUNKS = "small chunks"


class Policy(NamedTuple):
    """Which arrays a worker compiles kernels for, and how it makes the other calls."""

    #: For each type of array that has kernels, what launches them.
    runners: Mapping[type, Runner]
    #: Whether to compile even for chunks that are too small to gain.
    always: bool
    #: None where the device's arrays are NumPy's, so that no step can refuse them.
    fallback: Fallback | None

    def make(self, call: Call) -> Any:
        """Make *call* on real arrays, and return its result."""
        if self.fallback is None:
            return _from_dasks_frame(call) if may_be_error(RuntimeWarning) else call()
        args = cast_operands(call.func, [slot.value for slot in call.args])
        return self.fallback.make(BoundCall(call.func, args, call.keywords()))

    def run_unfused(self, task: Any, data: Mapping[Any, Any]) -> Any:
        if self.fallback is None or not isinstance(task, Task):
            return task(data)
        calls, result = flatten(task, data, on_host=False)
        for call in calls:
            call.result.value = self.make(call)
            call.release()
        return result.value

    def gains(self, array_type: type, size: int) -> bool:
        return gain.is_large_enough(size, self.runners[array_type].target, always=self.always)

    def has_large_array(self, values: Iterable[Any]) -> bool:
        return any(type(x) in self.runners and self.gains(type(x), x.size) for x in values)


def _from_dasks_frame(call: Call) -> Any:
    """Make *call* through Dask, since a warning filter can name the module that calls a ufunc."""
    args = (DataNode(None, slot.value) for slot in call.args)
    return Task(None, partial(call.func, **call.keywords()), *args)()


def _sample_of(value: Any) -> Any:
    """*value*, or for a traced value an empty array of the type and dtype that it will have."""
    return value.trace.target.sample(value.dtype) if type(value) is Value else value


def _lower(call: Call, runner: Runner) -> Value | Plan:
    legality.check_error_state()
    if gain.library_is_as_quick(call):
        raise NothingToCompile
    return legality.lower(call, runner.target)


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
            if self._policy.fallback and call.record.mixes_devices:
                self._upload_operands(call)
            fused = self._try_kernel(call) if call.record.is_compiled else self._try_view(call)
            if not fused:
                self._memory.store(call.result, self._policy.make(call))
            call.release()
            self._backlog.forget_if_done()
        self._backlog.flush()
        if self._saw_small and not self._saw_large:
            tally.note_unfused(SMALL_CHUNKS)
        return result.value

    def _upload_operands(self, call: Call) -> None:
        """If *call* has a device array, upload its host arrays, so that a kernel can read them."""
        arrays = [_sample_of(slot.value) for slot in call.args]
        backend = next(filter(None, map(backend_of, arrays)), None)
        positions = [i for i, x in enumerate(arrays) if operands.can_upload(x) and x.ndim]
        for position in positions if backend else ():
            if type(call.args[position].value) is Value:
                self._backlog.flush()
            array = operands.upload(call.args[position].value, current_device(backend))
            self._memory.store(call.replace(position), array)

    def _try_kernel(self, call: Call) -> bool:
        """Fuse a step that has a kernel. Returns False if the call is to be made as it is."""
        runners, refusal = self._policy.runners, None
        try:
            array_type, size = legality.check_operands(call, runners)
            if array_type and self._policy.gains(array_type, size):
                self._saw_large = True
                self._fuse(call, runners[array_type], size)
                return True
            # After a merge the arrays are small because they are results, whatever the chunks.
            self._saw_merge |= call.record.kind is Kind.MERGE
            self._saw_small |= size > 0 and not self._saw_merge
            if legality.may_overtake(call, runners):
                return False
        except CannotFuse as reason:
            refusal = str(reason)
        except NothingToCompile:
            pass
        self._backlog.flush()
        if refusal is not None:
            (tally.note_unfused if call.record.calls_blas else begin_unfused)(refusal)
        return False

    def _try_view(self, call: Call) -> bool:
        """Defer a step that has no kernel, if it only rearranges a traced value."""
        if (transposed := legality.lower_transpose(call)) is not None:
            self._backlog.add(call, transposed)
            return True
        if not legality.may_overtake(call, self._policy.runners):
            self._backlog.flush()
        if self._policy.has_large_array(args := [slot.value for slot in call.args]):
            begin_unknown(call.record, call.func, args, call.keywords())
        return False

    def _fuse(self, call: Call, runner: Runner, size: int) -> None:
        """Defer an elementwise call, or run the kernel of a reduction."""
        backlog = self._backlog
        if runner is not backlog.runner or not gain.should_join(call, size, backlog.calls):
            backlog.flush()
        backlog.runner = runner

        lowered = _lower(call, runner)
        needed = nbytes(lowered) if isinstance(lowered, Value) else lowered.nbytes
        if not self._memory.allows(call, needed, (each.result for each in backlog.calls)):
            del lowered
            backlog.flush()
            lowered = _lower(call, runner)
        if isinstance(lowered, Value):
            backlog.add(call, lowered)
        else:
            self._memory.store(call.result, lowered.run(runner))
