"""CUB's reductions and scans, which CuPy prefers to its own kernels, and ships as machine code.

CuPy still decides when to use them, checks the arguments and makes the result. NumPy fills it.
"""

import ctypes

import numpy as np
import stand_in_log as log
import stand_in_runtime as runtime

FUNCTIONS = {
    "CUPY_CUB_SUM": np.sum,
    "CUPY_CUB_PROD": np.prod,
    "CUPY_CUB_MIN": np.min,
    "CUPY_CUB_MAX": np.max,
    "CUPY_CUB_ARGMIN": np.argmin,
    "CUPY_CUB_ARGMAX": np.argmax,
    "CUPY_CUB_CUMSUM": np.cumsum,
    "CUPY_CUB_CUMPROD": np.cumprod,
}


def patch_cub(module):
    functions = {getattr(module, name): function for name, function in FUNCTIONS.items()}

    def reducing(real, whole):
        def call(x, op, axes, *others):
            result = real(x, op, axes, *others)
            launch(functions[op], x, result, axis=None if whole else axes)
            return result

        return call

    def scan(x, op):
        launch(functions[op], x, x, dtype=x.dtype)
        return x

    module.device_reduce = reducing(module.device_reduce, True)
    module.device_segmented_reduce = reducing(module.device_segmented_reduce, False)
    module.device_scan = scan
    module.device_histogram = lambda *args: None


def patch_accelerators(module):
    """Turn off CUB's reductions within a block, whose headers g++ cannot compile."""
    module.set_reduction_accelerators([])


def launch(function, source, target, **options):
    import cupy

    runtime.check()
    stream = cupy.cuda.get_current_stream().ptr
    log.note("launch", stream=stream, kernel=f"cub_{function.__name__}")
    if log.COUNTING or not target.size:
        return
    source, target = on_host(source), on_host(target)

    def work():
        target[...] = np.reshape(function(source, **options), target.shape)

    runtime.enqueue(stream, work)


def on_host(array):
    """A NumPy view that, like a kernel, does not keep the memory alive."""
    first = np.frombuffer(
        (ctypes.c_char * array.itemsize).from_address(array.data.ptr), array.dtype
    )
    return np.lib.stride_tricks.as_strided(first, array.shape, array.strides)
