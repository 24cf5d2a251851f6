"""The elementwise calls of a task that have been traced and deferred."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from dask_devbuf._fusion.memory_limit import FusionMemoryLimit
from dask_devbuf._fusion.uncompiled import begin_unfused
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call
from dask_devbuf._timesheet import begin_step


class Backlog:
    """Deferred calls keep their operands, so that they can still be made if compiling fails."""

    def __init__(self, memory: FusionMemoryLimit, make: Callable[[Call], Any]) -> None:
        self._make = make
        self._memory = memory
        self.calls: list[Call] = []
        #: The runner that all the deferred calls share.
        self.runner: Runner | None = None

    def add(self, call: Call, value: Value) -> None:
        call.result.value = value
        self.calls.append(call)
        for slot in call.operands:
            slot.pins += 1

    def forget_if_done(self) -> None:
        """Drop the deferred calls if nothing uses their results, as is usual after a reduction."""
        if self.calls and not any(call.result.uses for call in reversed(self.calls)):
            self.flush()

    def flush(self) -> None:
        """Run the deferred calls, and give an array to each result that is still needed."""
        if not self.calls:
            return
        calls, self.calls = self.calls, []
        begin_step()
        compiled = self._run_kernels(calls)
        if not compiled:
            for call in calls:
                call.result.value = None
        for call in calls:
            if not compiled:
                self._memory.store(call.result, self._make(call))
            for slot in call.operands:
                slot.pins -= 1
                slot.drop_if_unused()
            call.result.drop_if_unused()
        begin_step()

    def _run_kernels(self, calls: list[Call]) -> bool:
        by_shape = defaultdict(list)
        for call in calls:
            if call.result.uses:
                by_shape[call.result.value.layout.shape].append(call.result)
        try:
            for slots in by_shape.values():
                assert self.runner is not None
                arrays = self.runner.evaluate([slot.value for slot in slots])
                for slot, array in zip(slots, arrays, strict=True):
                    self._memory.store(slot, array)
        except CannotFuse as reason:
            begin_unfused(str(reason))
            return False
        return True
