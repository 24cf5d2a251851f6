"""The simulated device's kernel target. It queues the host's kernels on the current stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dask_devbuf._backends.array_proxy import unwrap
from dask_devbuf._backends.simulated.array import SimulatedArray
from dask_devbuf._backends.simulated.engine import engine
from dask_devbuf._kernels.host.copying import copy_all
from dask_devbuf._kernels.host.target import HostTarget, prepare
from dask_devbuf._kernels.jobs import Job
from dask_devbuf._kernels.launch import launch_one_by_one
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.target import Allocate, Launch


class SimulatedTarget:
    array_type: type = SimulatedArray
    #: Simulated arrays compute with NumPy, but their results are in C order, as CuPy's are.
    library = replace(NUMPY, keeps_order=False)
    smallest_gain = HostTarget.smallest_gain
    calls_are_cheap = False

    def __init__(self, sample: Callable[[DType], Any]) -> None:
        self._sample = sample

    def sample(self, dtype: DType) -> Any:
        return self._sample(dtype)

    def check(self, array: Any) -> None:
        """Accept any array, since there is only one simulated device."""

    def run_jobs(self, jobs: Sequence[Job], allocate: Allocate) -> None:
        launch_one_by_one(self, jobs, allocate)

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        engine.enqueue(engine.current, partial(copy_all, unwrap(list(pairs))))

    def run(self, launch: Launch) -> None:
        inputs, outputs = unwrap((launch.inputs, launch.outputs))
        engine.enqueue(engine.current, prepare(launch._replace(inputs=inputs, outputs=outputs)))
