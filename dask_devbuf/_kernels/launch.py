"""Turns traced values into a program and its loops, and runs them on a target.

>>> import numpy as np
>>> from dask_devbuf._kernels.host.target import HostTarget
>>> from dask_devbuf._kernels.tracer import Trace
>>> x = Trace(HostTarget(), HostTarget.library).read(np.arange(3.0))
>>> Runner(HostTarget(), np.empty).evaluate([x * x + 1, x > 0])  # One kernel computes both.
[array([1., 2., 5.]), array([False,  True,  True])]
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import Fold, reduction_of
from dask_devbuf._kernels.jobs import Job, boxes_in_order
from dask_devbuf._kernels.layout import Layout, Shape
from dask_devbuf._kernels.nodes import DType, Node, parts
from dask_devbuf._kernels.program import Program, Reduction, lower
from dask_devbuf._kernels.target import Allocate, Launch, Loop, Target
from dask_devbuf._kernels.tracer import Source, Value

#: The time to compile a program grows faster than its length.
MOST_INSTRUCTIONS = 4000


class Runner(NamedTuple):
    """A target, with the allocator for its results and temporaries."""

    target: Target
    allocate: Allocate

    def empty(self, layout: Layout, dtype: DType) -> Any:
        if layout.in_c_order:
            return self.allocate(layout.shape, dtype)
        order = layout.order
        array = self.allocate(tuple(layout.shape[axis] for axis in order), dtype)
        return array.transpose([order.index(axis) for axis in range(len(order))])

    def evaluate(self, values: Sequence[Value], outputs: list[Any] | None = None) -> list[Any]:
        """Compute *values* of one shape in one kernel, into *outputs* or else new arrays."""
        outputs = outputs or [self.empty(value.layout, value.dtype) for value in values]
        nodes = [part for value in values for part in parts(value.element)]
        self._run(nodes, None, values[0].layout.shape, (), outputs)
        return outputs

    def reduce(
        self, folds: Sequence[Fold], shape: Shape, axes: Sequence[int], outputs: Sequence[Any]
    ) -> None:
        """Compute *folds* in one pass, into *outputs* that have *shape* with 1 on the *axes*."""
        nodes = [node for each in folds for node in each.values]
        self._run(nodes, reduction_of(folds), shape, axes, outputs)

    def _run(
        self,
        nodes: Sequence[Node],
        reduction: Reduction | None,
        shape: Shape,
        axes: Sequence[int],
        outputs: Sequence[Any],
    ) -> None:
        sources: list[Source] = []
        positions: dict[tuple[int, Layout], int] = {}

        def position_of(origin: object) -> int:
            source = cast(Source, origin)
            position = positions.setdefault((id(source.array), source.layout), len(sources))
            if position == len(sources):
                sources.append(source)
            return position

        body, scalars = lower(nodes, position_of)
        if len(body.instructions) > MOST_INSTRUCTIONS:
            raise CannotFuse("too many steps")
        inputs = tuple(source.array for source in sources)
        dtypes = (tuple(x.dtype for x in group) for group in (inputs, scalars, outputs))
        program = Program(next(dtypes), next(dtypes), next(dtypes), body, reduction)
        layouts = [source.layout for source in sources]
        layouts += [Layout(output.shape, output.strides) for output in outputs]
        loops = _loops(shape, axes, layouts, reduces=reduction is not None)
        flushes = any(source.trace.library.flushes_denormals for source in sources)
        launch = Launch(program, inputs, scalars, tuple(outputs), loops, self.allocate, flushes)
        self.target.run(launch)
        tally.note_kernel()


def launch_one_by_one(target: Target, jobs: Sequence[Job], allocate: Allocate) -> None:
    """Implement `Target.run_jobs` with a launch for each box. It suits few, large boxes."""
    for gathers, boxes in itertools.groupby(boxes_in_order(jobs), lambda pair: pair[0].gathers):
        if gathers:
            target.copy_all([_copy_of(job, box) for job, box in boxes])
        else:
            for job, box in boxes:
                target.run(_launch_of(target, job, box, allocate))


def _copy_of(job: Job, box: int) -> tuple[Any, Any]:
    shape = job.shapes[box]
    source, target = (
        x.array[(*map(slice, x.starts[box].tolist(), (x.starts[box] + shape).tolist()), ...)]
        for x in job.operands
    )
    return target, source


def _launch_of(target: Target, job: Job, box: int, allocate: Allocate) -> Launch:
    shape, count = tuple(job.shapes[box].tolist()), len(job.program.inputs)
    arrays = tuple(
        x.array[(*(slice(start, None) for start in x.starts[box].tolist()), ...)]
        for x in job.operands
    )
    for array in arrays:
        target.check(array)
    loops = _loops(shape, (), [Layout(shape, x.strides) for x in job.operands], reduces=False)
    return Launch(job.program, arrays[:count], job.scalars, arrays[count:], loops, allocate)


def _loops(
    shape: Shape, axes: Sequence[int], layouts: Sequence[Layout], *, reduces: bool
) -> tuple[Loop, ...]:
    strides = [layout.broadcast(len(shape)).strides for layout in layouts]
    separate = [
        Loop(length, tuple(each[axis] for each in strides), axis in axes)
        for axis, length in enumerate(shape)
        if length != 1
    ]
    loops: list[Loop] = []
    for loop in sorted(separate, key=lambda loop: -sum(map(abs, loop.strides))):
        span = tuple(loop.length * stride for stride in loop.strides)
        if loops and (loops[-1].strides, loops[-1].reduced) == (span, loop.reduced):
            loop = loop._replace(length=loop.length * loops.pop().length)
        loops.append(loop)
    if not any(loop.reduced == reduces for loop in loops):
        loops.insert(0, Loop(1, (0,) * len(layouts), reduces))
    return tuple(loops)
