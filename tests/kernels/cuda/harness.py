"""Runs generated kernels on NumPy's arrays. Starting g++ takes longer than compiling a kernel, so
the kernels of many cases are found first and then compiled together."""

import ctypes
import importlib.util
import math
import mmap
import shutil
import subprocess
from typing import NamedTuple

import numpy as np

from dask_devbuf._kernels.cuda.code import COMPLEX_HEADER, KERNEL_NAME, header_options
from dask_devbuf._kernels.cuda.generator import Generator
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.tracer import Trace
from tests.backends import stand_in
from tests.support import need

libc = ctypes.CDLL(None)


def fenced(shape, dtype):
    """Return an array of junk, aligned for any load, with unreadable memory just after it."""
    nbytes = -(-math.prod(shape) * np.dtype(dtype).itemsize // 16) * 16
    end = (nbytes // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE, mmap.MAP_PRIVATE), "u1")
    memory[:end] = 0xA5
    assert libc.mprotect(ctypes.c_void_p(memory.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    return np.ndarray(shape, dtype, memory, end - nbytes)


def fenced_copy(values):
    array = fenced(values.shape, values.dtype)
    array[...] = values
    return array


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


class Case(NamedTuple):
    """A test case: *func* applied to *views* of *arrays*, and optionally reductions of that."""

    func: object
    arrays: tuple
    views: object = lambda *arrays: arrays
    reductions: tuple = ()
    axes: tuple | None = None
    library: object = NUMPY

    def inputs(self, upload):
        return as_tuple(self.views(*map(upload, self.arrays)))

    def expected(self):
        with np.errstate(all="ignore"):
            results = as_tuple(self.func(*self.inputs(np.array)))
            if not self.reductions:
                return results
            return [self._reduced(name, results[0]) for name in self.reductions]

    def _reduced(self, name, values):
        if name == "squares":
            wide = values.astype(np.result_type(values, "f8"))
            return (abs(wide - wide.mean(self.axes, keepdims=True)) ** 2).sum(
                self.axes, keepdims=True
            )
        if name == "nancount":
            return (values == values).sum(self.axes, keepdims=True)
        return getattr(np, name)(values, self.axes, keepdims=True)

    def run(self, runner, upload=fenced_copy):
        trace = Trace(runner.target, self.library)
        values = as_tuple(self.func(*map(trace.read, self.inputs(upload))))
        if not self.reductions:
            return runner.evaluate(values)
        (value,) = values
        shape = value.layout.shape
        axes = range(len(shape)) if self.axes is None else self.axes
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        one = np.ones((1,) * len(shape), value.dtype)
        dtypes = [self._reduced(name, one).dtype for name in self.reductions]
        folds = [fold(n, value.element, d) for n, d in zip(self.reductions, dtypes, strict=True)]
        outputs = [runner.allocate(kept, dtype) for dtype in dtypes]
        runner.reduce(folds, shape, axes, outputs)
        return outputs


class NumpyTarget:
    """The CUDA generator, with *build* in place of NVRTC."""

    array_type = np.ndarray
    library = NUMPY

    def __init__(self, build):
        self.run = Generator(build, lambda array: array.ctypes.data).run

    def check(self, array):
        pass


def codes_of(*jobs):
    """The kernels that the *jobs* need, in order. Each job takes a Runner."""
    codes = []

    def note(code):
        codes.append(code)
        return lambda grid, block, arguments: None

    runner = Runner(NumpyTarget(note), fenced)
    for job in jobs:
        job(runner)
    return list(dict.fromkeys(codes))


def joined(codes, after=""):
    """One text, in which the kernels are named kernel0, kernel1 and so on."""
    texts = [code.text for code in codes]
    header = COMPLEX_HEADER if any(COMPLEX_HEADER in text for text in texts) else ""
    texts = (f"{text.replace(COMPLEX_HEADER, '')}\n{after}" for text in texts)
    named = (
        f"namespace n{i} {{\n{t.replace(KERNEL_NAME, f'kernel{i}')}\n}}"
        for i, t in enumerate(texts)
    )
    return "\n".join([header, *named])


def cupy_includes():
    """The options that find CuPy's headers, which need no GPU."""
    spec = importlib.util.find_spec("cupy")
    need("rapids", None if spec else "CuPy is missing")
    return list(header_options(spec.origin))


def compiled_runner(jobs, folder):
    """A Runner for the *jobs*. Their undefined behaviour is a "runtime error" on stderr."""
    includes = cupy_includes()
    need("rapids", None if shutil.which("g++") else "g++ is missing")
    codes = codes_of(*jobs)
    entry = f"""extern "C" void run_{KERNEL_NAME}(void** arguments, unsigned* size, bool sync) {{
        run_grid(bind_kernel({KERNEL_NAME}, arguments), size, sync); }}"""
    checks = "-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift,alignment,bounds"
    options = ["-std=c++17", "-w", "-shared", "-fPIC", "-ffp-contract=off", "-fno-gnu-unique"]
    path = folder / "kernels.so"
    subprocess.run(
        ["g++", *options, checks, *includes, "-o", path, "-x", "c++", "-"],
        input=f'#include "{stand_in.HERE / "prelude.h"}"\n{joined(codes, entry)}',
        text=True,
        check=True,
    )
    library = ctypes.CDLL(str(path))

    def build(code):
        function = library[f"run_kernel{codes.index(code)}"]

        def kernel(grid, block, arguments):
            values = [np.array(argument) for argument in arguments]
            pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
            size = (ctypes.c_uint * 6)(*grid, 1, 1, *block, 1, 1)
            function(pointers, size, "_sync" in code.text)

        return kernel

    return Runner(NumpyTarget(build), fenced)
