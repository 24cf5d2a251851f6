"""The target for CuPy's arrays: what it refuses, and how it compiles and keeps its kernels."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

from dask_devbuf._kernels.cuda.code import CudaCode
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from tests.backends.helpers import stand_in_only
from tests.kernels.cuda.harness import Case, codes_of
from tests.support import missing_for

pytestmark = pytest.mark.gpu

if not missing_for("gpu"):
    import cupy

    from dask_devbuf._backends import cuda_kernels


@pytest.fixture
def target():
    return cuda_kernels.CudaTarget(0)


def test_an_array_of_another_device_is_refused():
    with pytest.raises(CannotFuse, match="another device"):
        cuda_kernels.CudaTarget(1).check(cupy.empty(3))


@pytest.mark.parametrize(("dtype", "offset", "stride"), [("f8", 4, 8), ("f8", 0, 12), ("c8", 4, 8)])
def test_an_unaligned_array_is_refused(target, dtype, offset, stride):
    memory = cupy.empty(64, "u1").data
    target.check(cupy.ndarray((3,), dtype, memory + 8))
    with pytest.raises(CannotFuse, match="unaligned"):
        target.check(cupy.ndarray((3,), dtype, memory + offset, (stride,)))


def test_a_sample_has_the_dtype_and_no_elements(target):
    sample = target.sample(np.dtype("c8"))
    assert (type(sample), sample.shape, sample.dtype) == (cupy.ndarray, (0,), "c8")


def test_a_kernel_that_does_not_compile_is_refused(target, monkeypatch):
    broken = CudaCode('extern "C" __global__ void devbuf_kernel() { nonsense; }', ())
    monkeypatch.setattr("dask_devbuf._kernels.cuda.generator.code_of", lambda form: broken)
    with pytest.raises(CannotFuse, match="failed to compile"):
        Case(np.negative, (np.ones(3),)).run(Runner(target, cupy.empty), cupy.asarray)


def test_a_kernel_that_leaves_the_cache_is_unloaded_after_its_work(monkeypatch):
    modules = []

    class Watched(cupy.cuda.Module):
        def __init__(self):
            modules.append(weakref.ref(self))

    monkeypatch.setattr(cupy.cuda, "Module", Watched)
    monkeypatch.setattr("dask_devbuf._kernels.target.KERNELS_KEPT", 1)
    monkeypatch.setattr(cuda_kernels, "KERNELS_KEPT", 1)
    runner = Runner(cuda_kernels.CudaTarget(0), cupy.empty)
    x = cupy.asarray(np.arange(3.0))
    (first,) = Case(np.negative, (x,)).run(runner, cupy.asarray)
    finished = cupy.cuda.get_current_stream().record()
    Case(np.square, (x,)).run(runner, cupy.asarray)
    gc.collect()
    assert finished.done
    assert [module() is None for module in modules] == [True, False]
    assert first.tolist() == [0, -1, -2]


@stand_in_only
@pytest.mark.parametrize("dtype", ["f8", "c16"])
def test_cupys_own_call_of_nvrtc_takes_the_source_and_the_options(target, monkeypatch, dtype):
    """The stand-in replaces that call in every other test."""
    import stand_in_kernels

    images = []

    class Module:
        load = images.append

        def get_function(self, name):
            return name

    monkeypatch.setattr(cupy.cuda.compiler, "compile_using_nvrtc", stand_in_kernels.real_nvrtc)
    monkeypatch.setattr(cupy.cuda, "Module", Module)
    (code,) = codes_of(Case(np.exp, (np.ones(3, dtype),)).run)
    name = target._build(code)
    (image,) = images
    assert image.startswith(b"\x7fELF") and name.encode() in image


@stand_in_only
def test_a_misaligned_wide_load_is_fatal_on_the_stand_in():
    script = """if True:
        import cupy, numpy as np
        from dask_devbuf._backends.cuda_kernels import CudaTarget
        from dask_devbuf._kernels.cuda import generator
        from dask_devbuf._kernels.launch import Runner
        from tests.kernels.cuda.harness import Case

        # Every address now looks aligned to the plan.
        generator.PACK_BYTES = 1
        runner, x = Runner(CudaTarget(0), cupy.empty), cupy.asarray(np.arange(9.0))
        for view in (x[:8], x[1:]):
            print(Case(np.negative, (view,)).run(runner, cupy.asarray)[0][1].get(), flush=True)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, "cudaErrorLaunchFailure" in done.stderr) == ("-1.0\n", True), done.stderr
