"""Runs a worker's tasks, and sends those that have known steps through fusion.

>>> fuser = Fuser([Runner(HostTarget(), np.empty)], "always", fallback=None)
>>> task = Task("key", np.sqrt, Task(None, np.add, TaskRef("x"), 1))
>>> fuser.run(task, {"x": np.array([3.0, 8.0])})
array([2., 3.])
>>> fuser.tally.figures()["tasks"]
1
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from dask.task_spec import Alias, DataNode, Task, TaskRef
from tornado.ioloop import PeriodicCallback

from dask_devbuf._compat.distributed import NestedContainer
from dask_devbuf._compat.patches import Patch
from dask_devbuf._compat.takeovers import hand_over, patch_imported_libraries
from dask_devbuf._fallback.authors import is_users
from dask_devbuf._fallback.retries import Fallback, current_fallback
from dask_devbuf._fusion.libraries.takeovers import Takeovers
from dask_devbuf._fusion.reductions.merges import first_array
from dask_devbuf._fusion.results import IDLE_SECONDS, HostResults
from dask_devbuf._fusion.run import SMALL_CHUNKS, Policy, Run
from dask_devbuf._fusion.uncompiled import begin_unknown, is_of_collection
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tally import Tally, note_unfused
from dask_devbuf._options import Fuse, Options
from dask_devbuf._steps.calls import contents, flatten, record_of_task
from dask_devbuf._steps.recognition import applied
from dask_devbuf._steps.record import Kind, StepRecord


class Fuser:
    """Each worker has one. It is thread-safe."""

    def __init__(self, runners: Iterable[Runner], fuse: Fuse, fallback: Fallback | None) -> None:
        self.tally = Tally()
        self._enabled = bool(fuse)
        by_type = {runner.target.array_type: runner for runner in runners}
        self._policy = Policy(by_type, fuse == "always", fallback)
        self._handlers = dict(Takeovers(self._policy, self._enabled, self._run).handlers())
        if correlate := self._handlers.get(Patch.CORRELATE_1D):
            # SciPy never warns, and a filter that works in place could not be made again.
            self._handlers[Patch.CORRELATE_1D] = np.errstate(all="ignore")(correlate)

    def host_steps(self) -> dict[str, int]:
        return self._policy.fallback.counts() if self._policy.fallback else {}

    def run(self, task: Any, data: Mapping[Any, Any]) -> Any:
        token = is_of_collection.set(type(task.key) is tuple)
        try:
            return self.tally.count(self.run_uncounted, task, data)
        finally:
            is_of_collection.reset(token)

    def run_uncounted(self, task: Any, data: Mapping[Any, Any]) -> Any:
        """Run a task inside another task, to which the report then attributes its kernels."""
        patch_imported_libraries()
        outer = hand_over(self._handlers)
        token = current_fallback.set(self._policy.fallback)
        try:
            return self._run(task, data)
        finally:
            hand_over(outer)
            current_fallback.reset(token)

    def _run(self, task: Any, data: Mapping[Any, Any]) -> Any:
        if self._enabled and isinstance(task, Task):
            return self._fused(task, data)
        return self._policy.run_unfused(task, data)

    def _fused(self, task: Any, data: Mapping[Any, Any]) -> Any:
        steps, given = [], list(data.values())
        for each in contents(task):
            if isinstance(each, DataNode):
                given.append(each.value)
            elif self._may_compile(record := record_of_task(each), data):
                if each is task and self._is_lone_small_reduction(record, task, data):
                    note_unfused(SMALL_CHUNKS)
                    return self._policy.run_unfused(task, data)
                return self._step_by_step(task, data)
            else:
                steps.append((record, each))
        if _has_users_step_among_others(task, [step for _, step in steps]):
            # Only step by step can the user's step be timed apart from a read or a write.
            return self._step_by_step(task, data)
        if self._policy.has_large_array(given):
            # A step that is given only lists merges partial results, or joins chunks.
            for record, step in steps:
                if any(isinstance(arg, TaskRef | Alias | DataNode) for arg in step.args):
                    begin_unknown(record, step.func, step.args, step.kwargs)
        return self._policy.run_unfused(task, data)

    def _step_by_step(self, task: Task, data: Mapping[Any, Any]) -> Any:
        calls, result = flatten(task, data, on_host=not self._policy.fallback)
        return Run(self._policy, calls).execute(result)

    def _is_lone_small_reduction(
        self, record: StepRecord, task: Task, data: Mapping[Any, Any]
    ) -> bool:
        """Whether *task* only reduces one small chunk, and is too quick to be worth flattening."""
        if record.kind is not Kind.REDUCTION or len(task.args) != 1 or len(data) != 1:
            return False
        (chunk,) = data.values()
        is_array = isinstance(task.args[0], TaskRef | Alias) and type(chunk) in self._policy.runners
        return is_array and chunk.size > 1 and not self._policy.has_large_array([chunk])

    def _may_compile(self, record: StepRecord, data: Mapping[Any, Any]) -> bool:
        # Most merges are of a few numbers, and take less time than flattening would.
        if record.kind is Kind.MERGE:
            return self._policy.has_large_array(map(first_array, data.values()))
        return record.is_compiled


def _has_users_step_among_others(task: Task, steps: list[Task]) -> bool:
    if len(steps) < 2 or type(task.key) is not tuple:
        return False
    calls = [step for step in steps if not isinstance(step, NestedContainer)]
    functions = (applied(call.func, call.args, call.kwargs) for call in calls)
    return len(calls) > 1 and any(map(is_users, functions))


def start_fuser(undo: ExitStack, options: Options, device: Runner, results: HostResults) -> Fuser:
    """Make a fuser for the *device*'s arrays and NumPy's. Call this on the worker's event loop."""
    trimming = PeriodicCallback(results.trim_if_unused, IDLE_SECONDS * 1000)
    trimming.start()
    undo.callback(results.pool.trim)
    undo.callback(trimming.stop)
    is_apart = device.target.array_type is not HostTarget.array_type
    fallback = Fallback(allowed=options.host_fallback) if is_apart else None
    # Where the device's arrays are NumPy's, the second runner takes the first one's place.
    return Fuser([device, Runner(HostTarget(), results.empty)], options.fuse, fallback)
