"""The generated kernels: compiled with NVRTC, and run against NumPy with g++ and on a GPU."""

import ctypes
import importlib.util
import itertools
import math
import shutil
import subprocess
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._backends.launch import (
    BLOCK_THREADS,
    FOLDS,
    KERNEL_NAME,
    NVRTC_OPTIONS,
    RESIDENT_THREADS,
    Launch,
    count_lanes,
)
from dask_devbuf._backends.tracing import C_TYPES, EXPRESSIONS, CannotFuse, trace
from tests.backends import stand_in
from tests.support import CUDA, need, on_host


class Case(NamedTuple):
    func: object
    arrays: tuple
    view: object = lambda x: x
    fold: str | None = None
    axes: tuple = ()

    def inputs(self, upload=np.asarray):
        views = [self.view(upload(array)) for array in self.arrays]
        shape = np.broadcast_shapes(*(view.shape for view in views))
        return tuple(np.broadcast_to(view, shape) for view in views)

    def expected(self):
        with np.errstate(all="ignore"):
            values = self.func(*self.inputs())
        return values, (getattr(np, self.fold)(values, self.axes) if self.fold else values).ravel()

    def launch(self, upload=np.asarray):
        inputs, (values, expected) = self.inputs(upload), self.expected()
        out = np.ones((expected.size, count_lanes(values.shape, self.axes)), expected.dtype)
        program = trace(self.func, [x.dtype for x in inputs], values.dtype)
        return Launch(program, inputs, upload(out), self.fold, self.axes)


def awkward(dtype):
    if dtype.kind == "f":
        small = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7, 20]
        return np.array([*small, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([0, 1, 2, 7, high, high - 1, *([-1, -2, -7, low] if low else [])], dtype)


def one_of(ufuncs):
    """Row i of the result is the ith ufunc's, so that one kernel tests them all."""

    def func(row, *operands):
        results = [ufunc(*operands[: ufunc.nin]) for ufunc in ufuncs]
        chosen = results[0]
        for i, result in enumerate(results):
            chosen = np.where(row == i, result, chosen)
        return chosen

    return func


def expression_cases():
    names = sorted({key.partition(":")[0] for key in EXPRESSIONS})
    for dtype in C_TYPES:
        by_result = defaultdict(list)
        for ufunc in (getattr(np, name) for name in names):
            try:
                step = trace(ufunc, [dtype] * ufunc.nin, dtype).steps[-2]
            except CannotFuse:
                continue
            # Where NumPy computes in another dtype, that dtype's case has the expression.
            if step.operands == tuple(range(ufunc.nin)):
                by_result[step.dtype].append(ufunc)
        for result, ufuncs in by_result.items():
            rows, values = np.arange(len(ufuncs))[:, None, None], awkward(dtype)
            yield f"{dtype} to {result}", Case(one_of(ufuncs), (rows, values[:, None], values))


def casts(x):
    return sum((x.astype(dtype) + dtype.type(1)).astype("f8") for dtype in C_TYPES)


CUBE = np.random.default_rng(0).integers(-50, 50, (4, 9, 70)).astype("f8")
LAYOUTS = {
    "C": lambda x: x,
    "Fortran": lambda x: x.T,
    "permuted": lambda x: x.transpose(1, 2, 0),
    "stepped and reversed": lambda x: x[::-1, 1::2, ::-2],
    "with an axis of one": lambda x: x[:, 3:4],
    "repeated": lambda x: np.broadcast_to(x[:, :1], x.shape),
}


def layout_cases():
    every = [axes for n in (1, 2, 3) for axes in itertools.combinations(range(3), n)]
    for (name, view), axes in itertools.product(LAYOUTS.items(), [(), *every]):
        case = Case(np.subtract, (CUBE, CUBE[::-1] * 3), view, "sum" if axes else None, axes)
        yield f"{name} over {axes}", case
    yield "broadcast", Case(np.subtract, (CUBE[:, :1], CUBE[0, :, :1]))
    yield "0-d", Case(np.subtract, (np.array(3.0), np.array(1.0)))
    yield "casts", Case(casts, (np.array([0, 0.5, 1.5, 100]),))


def reduction_cases():
    holed = np.where(abs(CUBE) == 7, np.nan, CUBE)
    arrays = CUBE > 45, CUBE.astype("i1"), (CUBE + 60).astype("u8"), holed.astype("f4"), holed
    for fold, array in itertools.product(FOLDS, arrays):
        yield f"{fold} of {array.dtype}", Case(lambda x: x, (array,), fold=fold, axes=(2,))
    many = np.arange(8 * RESIDENT_THREADS + 5, dtype="i4")
    yield "more elements than threads", Case(np.negative, (many,))
    yield "a long sum", Case(np.negative, (many,), fold="sum", axes=(0,))


CASES = dict([*expression_cases(), *layout_cases(), *reduction_cases()])


@pytest.fixture(scope="module")
def sources():
    return list(dict.fromkeys(case.launch().source() for case in CASES.values()))


def joined(sources, after=""):
    """One program, since starting a compiler takes longer than a kernel does."""
    return "\n".join(
        f"namespace n{i} {{\n{source}\n{after}\n}}".replace(KERNEL_NAME, f"kernel{i}")
        for i, source in enumerate(sources)
    )


@pytest.fixture(scope="module", params=["g++", CUDA])
def run(request, sources, tmp_path_factory):
    """Runs a case, and gives the kernel's output."""
    if request.param == "cuda":
        import cupy

        backend = create_backend("cuda", 0)

        def run_on_gpu(case):
            backend.run_kernel(launch := case.launch(cupy.asarray))
            return on_host(launch.out)

        return run_on_gpu

    need("rapids", None if shutil.which("g++") else "g++ is missing")
    path = tmp_path_factory.mktemp("kernels") / "kernels.so"
    entry = f"""extern "C" void run_{KERNEL_NAME}(void** arguments, unsigned* size) {{
        run_grid(bind_kernel({KERNEL_NAME}, arguments), size, false); }}"""
    checks = "-fsanitize=signed-integer-overflow,integer-divide-by-zero,alignment"
    command = ["g++", "-std=c++17", "-shared", "-fPIC", checks, "-o", path, "-x", "c++"]
    text = f'#include "{stand_in.HERE / "prelude.h"}"\n{joined(sources, entry)}'
    subprocess.run([*command, "-"], input=text, text=True, check=True)
    library = ctypes.CDLL(str(path))

    def run_on_cpu(case):
        launch = case.launch()
        addresses = [array.ctypes.data for array in (*launch.inputs, launch.out)]
        values = [np.array(argument) for argument in launch.arguments(addresses)]
        arguments = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        size = (ctypes.c_uint * 6)(launch.blocks, 1, 1, BLOCK_THREADS, 1, 1)
        library[f"run_kernel{sources.index(launch.source())}"](arguments, size)
        return launch.out

    return run_on_cpu


def assert_matches(case, out):
    found = FOLDS[case.fold].reduce(out, 1, out.dtype) if case.fold else out.ravel()
    expected = case.expected()[1]
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(found, expected, 8 * np.finfo(found.dtype).eps, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_kernel_gives_numpys_values_with_no_undefined_behaviour(run, case, capfd):
    assert_matches(case, run(case))
    assert "runtime error" not in capfd.readouterr().err


def test_the_simulated_kernel_gives_the_same():
    for case in CASES.values():
        launch = case.launch()
        with np.errstate(all="ignore"):
            launch.run_with_numpy(launch.inputs, launch.out)
        assert_matches(case, launch.out)


def test_the_cases_use_every_expression():
    steps = [step for case in CASES.values() for step in case.launch().program.steps]
    assert set(EXPRESSIONS.values()) <= {step.expression for step in steps}


def test_nvrtc_compiles_every_kernel_and_rejects_a_broken_one(sources):
    need("rapids", None if importlib.util.find_spec("rmm") else "the RAPIDS packages are missing")
    from cuda.bindings import nvrtc

    def compile_log(source):
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
        # CuPy adds the last of these to ours.
        options = [o.encode() for o in (*NVRTC_OPTIONS, "-arch=compute_90", "-ftz=true")]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
        nvrtc.nvrtcGetProgramLog(program, log)
        nvrtc.nvrtcDestroyProgram(program)
        return log.decode() if status else None

    assert compile_log(joined(sources)) is None
    assert "nonsense" in compile_log(sources[0].replace("lane = 0", "lane = nonsense"))


def test_shapes_and_strides_are_arguments_so_chunks_share_a_kernel():
    small, large = (Case(np.negative, (np.ones((n, n + 1)),)).launch() for n in (2, 9))
    assert small.source() == large.source()


@pytest.mark.parametrize("shape", [(1, 1), (3, 31), (3, 10**7), (10**7, 3), (10**6, 10**6)])
def test_no_lane_is_idle_and_partial_results_stay_small(shape):
    lanes = count_lanes(shape, (1,))
    assert 1 <= lanes <= shape[1]
    assert lanes == 1 or math.prod((shape[0], lanes)) <= RESIDENT_THREADS
