"""Runs programs on NumPy's arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from dask_devbuf._kernels.errors import CannotFuseNow
from dask_devbuf._kernels.host import alarms
from dask_devbuf._kernels.host.copying import copy_all
from dask_devbuf._kernels.host.jobs import run_jobs
from dask_devbuf._kernels.host.kernel import source
from dask_devbuf._kernels.host.plan import VECTOR_BYTES, Variant, plan
from dask_devbuf._kernels.host.processor import Kernel, this_processor
from dask_devbuf._kernels.jobs import Job
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.target import Allocate, KernelCache, Launch
from dask_devbuf._kernels.warning_filters import WARNING_IS_ERROR, warnings_raise

Work = TypeVar("Work", Launch, Job)


def _build(variant: Variant) -> Kernel:
    processor = this_processor()
    return Kernel(source(variant, processor), processor)


_kernels = KernelCache(_build)


class HostTarget:
    array_type: type = np.ndarray
    library = NUMPY
    #: Tracing a step takes about as long as NumPy takes over this many elements.
    smallest_gain = 2**17
    calls_are_cheap = True

    def sample(self, dtype: DType) -> Any:
        return np.empty(0, dtype)

    def check(self, array: Any) -> None:
        """Accept any array. Kernels assume no alignment, which arrays from TCP often lack."""

    def run(self, launch: Launch) -> None:
        if not _is_watched():
            return prepare(launch)()
        with alarms.alarm() as address:
            prepare(_watched(launch, address))()

    def run_jobs(self, jobs: Sequence[Job], allocate: Allocate) -> None:
        if not _is_watched():
            return run_jobs(jobs, _kernels.get)
        with alarms.alarm() as address:
            run_jobs([_watched(job, address) for job in jobs], _kernels.get)

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        copy_all(pairs)


def _is_watched() -> bool:
    # An underflow leaves no trace in the values.
    if warnings_raise("under"):
        raise CannotFuseNow(WARNING_IS_ERROR)
    return warnings_raise("divide", "over", "invalid")


def _watched(work: Work, address: np.generic) -> Work:
    return work._replace(program=alarms.watched(work.program), scalars=(*work.scalars, address))


def prepare(launch: Launch) -> Callable[[], None]:
    """Compile the kernel, and return a function that runs it and keeps the arrays alive."""
    found = plan(launch)
    kernel = _kernels.get(found.variant)
    arrays, scalars = (*launch.inputs, *launch.outputs), [x.tobytes() for x in launch.scalars]

    def run() -> None:
        scratch = np.empty(found.scratch_bytes + VECTOR_BYTES, "u1")
        aligned = -(-scratch.ctypes.data // VECTOR_BYTES) * VECTOR_BYTES
        kernel(found.arguments([array.ctypes.data for array in arrays], scalars, aligned))

    return run
