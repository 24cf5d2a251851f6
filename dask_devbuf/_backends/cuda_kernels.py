"""The kernel target for CuPy's arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
from cupy.cuda import compiler, runtime

from dask_devbuf._backends.cuda_rules import OUT_OF_MEMORY, assign
from dask_devbuf._kernels.cuda.code import COMPLEX_HEADER, KERNEL_NAME, CudaCode, header_options
from dask_devbuf._kernels.cuda.cupy_library import CUPY
from dask_devbuf._kernels.cuda.generator import Generator, Kernel
from dask_devbuf._kernels.errors import CannotFuse, CannotFuseNow
from dask_devbuf._kernels.jobs import Job
from dask_devbuf._kernels.launch import launch_one_by_one
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.tally import unfused
from dask_devbuf._kernels.target import KERNELS_KEPT, Allocate, Launch


class CudaTarget:
    """Runs kernels on one device. Thread-safe."""

    array_type: type = cupy.ndarray
    library = CUPY
    #: An estimate. Tracing a step and trying it on samples costs about 30 µs more than CuPy's own
    #: launch. Fusing it saves writing and reading a temporary, 8 to 16 bytes an element, which at
    #: 1 to 3 TB/s takes that long for about 2 ** 22 elements.
    smallest_gain = 2**22
    calls_are_cheap = False

    def __init__(self, device_id: int) -> None:
        self._device_id = device_id
        self._generator = Generator(self._build, lambda array: array.data.ptr)
        self._built = 0

    def sample(self, dtype: DType) -> Any:
        with cupy.cuda.Device(self._device_id):
            return cupy.empty(0, dtype)

    def check(self, array: Any) -> None:
        if array.size and array.data.device_id != self._device_id:
            raise CannotFuse("array on another device")
        # A GPU loads a number, complex or not, only from a multiple of its size.
        itemsize = array.itemsize
        if array.data.ptr % itemsize or any(stride % itemsize for stride in array.strides):
            raise CannotFuse("unaligned array")

    def run_jobs(self, jobs: Sequence[Job], allocate: Allocate) -> None:
        launch_one_by_one(self, jobs, allocate)

    def run(self, launch: Launch) -> None:
        with cupy.cuda.Device(self._device_id):
            self._generator.run(launch)

    def copy_all(self, pairs: Sequence[tuple[Any, Any]]) -> None:
        with cupy.cuda.Device(self._device_id):
            # A kernel cannot read another GPU's memory.
            pairs = [(target, cupy.asarray(source)) for target, source in pairs]
            try:
                self._generator.copy_all(pairs, cupy.asarray)
            except CannotFuse as refusal:
                with unfused(str(refusal)):
                    for target, source in pairs:
                        assign(target, source)

    def _build(self, code: CudaCode) -> Kernel:
        """Compile and load *code*. A ``RawKernel`` would be kept for ever, and flush denormals."""
        options = code.options
        if COMPLEX_HEADER in code.text:
            options += header_options(cupy.__file__)
        binary, _ = compiler.compile_using_nvrtc(code.text, options, cache_in_memory=True)
        module = cupy.cuda.Module()
        try:
            module.load(binary)
        except cupy.cuda.driver.CUDADriverError as error:
            # Loaded code takes memory outside the pool, which other processes may hold for a while.
            if error.status == OUT_OF_MEMORY:
                raise CannotFuseNow("no memory to load the kernel in") from error
            raise
        self._built += 1
        if self._built > KERNELS_KEPT:
            # The cache is about to unload its oldest kernel, which may still be queued.
            runtime.deviceSynchronize()
        kernel: Kernel = module.get_function(KERNEL_NAME)
        return kernel
