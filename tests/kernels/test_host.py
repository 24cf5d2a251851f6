"""The host's machine code: on other processors too, and beside other threads."""

import ctypes
import mmap
import platform
import re
import subprocess
import sys
import threading

import numpy as np
import pytest

from dask_devbuf._kernels.host import processor, target
from dask_devbuf._kernels.host.builder import Builder
from dask_devbuf._kernels.host.kernel import source
from dask_devbuf._kernels.host.plan import plan
from dask_devbuf._kernels.host.processor import Processor, this_processor
from dask_devbuf._kernels.target import KernelCache
from tests.kernels import test_exactness, test_ufuncs
from tests.kernels.rig import assert_identical

pytestmark = pytest.mark.parametrize("backend", ["host"], indirect=True)
x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86-64's features")

SSE2 = Processor("x86-64", frozenset({"64bit", "cmov", "sse", "sse2"}))
_SINCE = {"sse3", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma"}
AVX2 = Processor("haswell", SSE2.features | _SINCE)


@pytest.fixture
def launches(monkeypatch):
    seen = []
    monkeypatch.setattr(target.HostTarget, "run", lambda self, launch: seen.append(launch))
    return seen


LOOPS = {
    "chain": lambda x, y: (x * 2 + 1) * x - y * 0.3,
    "clean": lambda x, y: np.where(np.isnan(x), 0, np.where(y > 0.2, x, 1)).clip(0, 1).astype("f4"),
    "root": lambda x, y: np.sqrt(abs(x) / y),
}


@x86_only
@pytest.mark.parametrize(
    "folds", [{}, {"nansum": "f8", "nansquares": "f8"}, {"max": "f8"}], ids=str
)
@pytest.mark.parametrize("func", LOOPS.values(), ids=LOOPS)
def test_common_loops_use_only_vector_arithmetic(rig, launches, func, folds):
    value = rig.trace(func, *np.ones((2, 100, 100)))
    rig.reduce(value, (0,), **folds) if folds else rig.evaluate(value)
    module = processor._llvm().parse_assembly(source(plan(*launches).variant, AVX2))
    code = processor._machine(AVX2).emit_assembly(module)
    assert re.search(r"v(add|mul|div|cmp\w+)pd\s.*ymm", code)
    assert not re.search(r"v(add|sub|mul|div|sqrt|ucomi|max|min)s[sd]|call", code)
    assert folds or "fmadd" not in code


def use(monkeypatch, chosen):
    monkeypatch.setattr(target, "this_processor", lambda: chosen)
    monkeypatch.setattr(target, "_kernels", KernelCache(target._build))


@x86_only
@pytest.mark.parametrize("chosen", [SSE2, AVX2], ids=["SSE2", "AVX2"])
def test_an_older_processor_gets_the_same_values(rig, monkeypatch, chosen):
    if not chosen.features <= this_processor().features:
        pytest.skip("this processor is older still")
    use(monkeypatch, chosen)
    for dtype in ("i2", "f4", "f8"):
        test_ufuncs.test_ufuncs_give_numpys_values_for_special_operands(rig, np.dtype(dtype))
    for dtype in ("f4", "f8"):
        test_exactness.test_a_true_result_that_is_a_float_comes_out_exactly(rig, dtype)


def test_a_system_with_no_vector_maths_gets_the_same_values(rig, monkeypatch):
    use(monkeypatch, this_processor())
    real = processor._library
    monkeypatch.setattr(processor, "_library", lambda name: None if name else real(name))
    assert processor.widest_function(this_processor(), "tan", 1, 8).lanes == 1
    test_ufuncs.test_ufuncs_give_numpys_values_for_special_operands(rig, np.dtype("f8"))


@x86_only
def test_glibcs_vector_maths_is_found(rig):
    if platform.libc_ver()[0] != "glibc":
        pytest.skip("only glibc has it")
    assert processor.widest_function(AVX2, "sinf", 1, 4).lanes == 8


def test_unaligned_data_and_booleans_above_one_are_read_rightly(rig):
    x = np.frombuffer(b"\0" + np.arange(100.0).tobytes(), offset=1)
    mask = np.arange(100, dtype="u1").view(bool)
    assert not x.flags.aligned
    assert_identical(rig.evaluate(rig.trace(lambda x, m: x * m + ~m, x, mask)), np.maximum(x, 1))


@pytest.mark.parametrize("length", [1, 5, 9, 37])
def test_no_kernel_touches_memory_beyond_its_arrays(rig, length):
    """The pages on both sides of the data may not be touched, so a slip would crash."""
    page, protect = mmap.PAGESIZE, ctypes.CDLL(None).mprotect
    everything = np.frombuffer(mmap.mmap(-1, 3 * page))
    for start in (0, 2 * page):
        assert protect(ctypes.c_void_p(everything.ctypes.data + start), page, 0) == 0
    data = everything[page // 8 : 2 * page // 8]
    for x in (data[:length], data[-length:]):
        rig.runner.evaluate([rig.trace(np.negative, np.ones(length))], [x])
        assert rig.reduce(rig.trace(lambda x: x, x), (0,), sum="f8")[0] == -length


def test_a_kernel_releases_the_gil(rig):
    x = np.zeros(2**22)
    out, seen, started = np.zeros_like(x), [], threading.Event()
    value = rig.trace(lambda x: np.tan(x + 1), x)

    def watch():
        started.set()
        while not out[-1]:
            if out[0]:
                return seen.append("a result in the making")
            threading.Event().wait(0.0001)

    for _ in range(20):
        out[...] = 0
        watcher = threading.Thread(target=watch)
        watcher.start()
        started.wait()
        rig.runner.evaluate([value], [out])
        watcher.join()
        if seen:
            break
    assert seen


def test_a_kernel_does_not_keep_the_machine_that_emitted_it(backend, monkeypatch):
    """The tables of an LLVM target machine are over ten times the size of the rest of a kernel."""
    made, make = [], processor._machine
    monkeypatch.setattr(processor, "_machine", lambda p: made.append(make(p)) or made[-1])
    kernel = processor.Kernel(Builder().source(processor.KERNEL_NAME), this_processor())
    assert [machine.closed for machine in made] == [True, False]
    kernel(b"")


def test_llvm_is_imported_only_for_the_first_kernel(backend):
    script = "import sys, dask_devbuf; sys.exit('llvmlite' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
