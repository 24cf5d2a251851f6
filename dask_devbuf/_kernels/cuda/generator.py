"""Compiles the kernels of a launch, or finds them in its cache, and queues them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dask_devbuf._kernels.cuda.code import CudaCode, code_of
from dask_devbuf._kernels.cuda.form import PACK_BYTES, THREADS, Form
from dask_devbuf._kernels.cuda.pieces import CopyForm, code_of_copying, table_of
from dask_devbuf._kernels.cuda.plan import plan_of
from dask_devbuf._kernels.target import KernelCache, Launch

#: Queues a kernel on the current stream, given the grid, the block and the arguments.
Kernel = Callable[[tuple[int], tuple[int], tuple[Any, ...]], None]

_BYTE = np.dtype("u1")


class Generator:
    """Thread-safe. *build* compiles and loads a kernel, and *address* gets an array's pointer."""

    def __init__(self, build: Callable[[CudaCode], Kernel], address: Callable[[Any], int]) -> None:
        self._kernels: KernelCache[Form | CopyForm, Kernel] = KernelCache(
            lambda key: build(code_of_copying(key) if isinstance(key, CopyForm) else code_of(key))
        )
        self._address = address

    def run(self, launch: Launch) -> None:
        """Queue the launch's kernels. Anything that can fail does so before the first is queued."""
        inputs = [*map(self._address, launch.inputs)]
        outputs = [*map(self._address, launch.outputs)]
        misalignments = tuple([address % PACK_BYTES for address in inputs + outputs])
        plan = plan_of(launch.program, launch.loops, misalignments, launch.flushes_denormals)
        kernels = [self._kernels.get(stage.form) for stage in plan.stages]
        scratch = launch.allocate((plan.scratch_bytes,), _BYTE) if plan.scratch_bytes else None

        scalars = launch.scalars
        for kernel, stage in zip(kernels, plan.stages, strict=True):
            written = [self._address(scratch) + start for start in stage.partials] or outputs
            pointers = map(np.uint64, inputs + written)
            kernel((stage.blocks,), (THREADS,), (*pointers, *scalars, stage.geometry))
            inputs, scalars = written, ()

    def copy_all(self, pairs: Sequence[tuple[Any, Any]], upload: Callable[[Any], Any]) -> None:
        """Queue one kernel for all *pairs*. *upload* copies the table for use on this stream."""
        if pairs := [(target, source) for target, source in pairs if target.size]:
            table = table_of(pairs, self._address)
            kernel, rows = self._kernels.get(table.form), upload(table.rows)
            arguments = np.uint64(self._address(rows)), np.uint32(len(pairs))
            kernel((table.blocks,), (THREADS,), arguments)
