"""The interface between the tracer and a code generator, and the cache of compiled kernels."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import zict

from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse, CannotFuseNow
from dask_devbuf._kernels.jobs import Job
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.library import Library
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.program import Program

logger = logging.getLogger(__name__)

#: How many compiled kernels a process keeps for each target.
KERNELS_KEPT = 512
#: The errors of a build that are passed on, and not cached as a refusal. The tests add
#: `InvalidProgram`, so that a malformed program fails a test but never a user's job.
UNCAUGHT: tuple[type[Exception], ...] = (CannotFuseNow,)

#: Returns an uninitialised array in C order.
Allocate = Callable[[Shape, DType], Any]
Key = TypeVar("Key", bound=Hashable)
Kernel = TypeVar("Kernel")


class Loop(NamedTuple):
    length: int
    #: In bytes, for each input and then each output. In a reduced loop, the outputs' are 0.
    strides: tuple[int, ...]
    reduced: bool


class Launch(NamedTuple):
    """One run of a program. No output shares memory with an input or with another output."""

    program: Program
    inputs: tuple[Any, ...]
    scalars: tuple[np.generic, ...]
    outputs: tuple[Any, ...]
    #: Sorted by stride, outermost first, and merged where the strides allow. There is always a
    #: loop, and a reduced one if the program reduces. Only a loop added for that may have length 1.
    loops: tuple[Loop, ...]
    #: Allocates the target's temporaries, which stay valid for work queued on the current stream.
    allocate: Allocate
    #: See `Library`. Only the CUDA target is ever asked for this.
    flushes_denormals: bool = False


class Target(Protocol):
    """Compiles and runs programs on one type of array. Thread-safe."""

    array_type: type
    #: The library of `array_type`, whose results a user's unchanged program expects.
    library: Library
    #: With fewer elements than this, the library is as quick as tracing and running a kernel.
    smallest_gain: int
    #: Whether a box costs so little to run that a job may have one for every plane.
    calls_are_cheap: bool

    def sample(self, dtype: DType) -> Any:
        """Return an empty 1-d array, on which a library call cheaply shows its dtype or error."""

    def check(self, array: Any) -> None:
        """Raise CannotFuse if a kernel cannot read *array*, which has a supported dtype."""

    def run(self, launch: Launch) -> None:
        """Run the kernel, or queue it on the current stream. CannotFuse comes before either.

        Unless ``np.errstate`` ignores everything, the host may also raise it after writing the
        outputs, if NumPy would have warned and a filter would make that an error.
        """

    def run_jobs(self, jobs: Sequence[Job], allocate: Allocate) -> None:
        """Run or queue each box of each job. CannotFuse may come after some have run."""

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        """Copy the second array of each pair into the first. A device does so in one launch.

        A pair has one shape and one dtype, which may be any. No copy reads what another writes.
        """


class KernelCache(Generic[Key, Kernel]):
    """Compiles each key once, and caches refusals and failures to compile too. Thread-safe."""

    def __init__(self, build: Callable[[Key], Kernel]) -> None:
        self._build = build
        self._kernels: zict.LRU[Key, Kernel | str] = zict.LRU(KERNELS_KEPT, {})
        self._compiling = threading.Lock()

    def get(self, key: Key) -> Kernel:
        if (found := self._kernels.get(key)) is None:
            # The threads of a worker all want the same kernel at the same moment.
            with self._compiling:
                if (found := self._kernels.get(key)) is None:
                    found = self._kernels[key] = self._compile(key)
        if isinstance(found, str):
            raise CannotFuse(found)
        return found

    def _compile(self, key: Key) -> Kernel | str:
        start = time.perf_counter()
        try:
            kernel = self._build(key)
        except UNCAUGHT:
            raise
        except CannotFuse as refusal:
            return str(refusal)
        except Exception as error:
            logger.warning("A kernel failed to compile, so its steps run unfused: %r", error)
            return f"failed to compile: {type(error).__name__}"
        tally.note_compiled(time.perf_counter() - start)
        return kernel
