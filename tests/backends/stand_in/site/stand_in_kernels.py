"""Compiles CUDA source with g++, and runs it on the stand-in's streams."""

import ctypes
import fcntl
import hashlib
import inspect
import os
import re
import subprocess
from pathlib import Path

import stand_in_log as log
import stand_in_runtime as runtime

PRELUDE = Path(__file__).parent.parent / "prelude.h"
FLAGS = ["-std=c++17", "-w", "-fPIC", "-fpermissive", "-ffp-contract=off", "-fno-gnu-unique"]
#: NVRTC merges products into sums unless it is told not to. g++ has to optimise for that, which is
#: slow, so it does only in those of CuPy's kernels that a fused one must equal.
MERGES_PRODUCTS = re.compile(r"cupy_(remainder|is_close|(multiply|square|true_divide)__.*complex)")
#: A card does not trap on the lowest integer over -1.
CUPY_HEADERS = """
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
template <class T> auto floor_divide_with_no_trap(T a, T b) -> decltype(_floor_divide(a, b)) {
    if constexpr (std::is_integral_v<T> && std::is_signed_v<T>)
        if (b == -1) return 0ull - a;
    return _floor_divide(a, b);
}
#define _floor_divide floor_divide_with_no_trap
"""
BINDER = """
extern "C" Bound* bind_arguments(void** arguments) {{ return bind_kernel({name}, arguments); }}
extern "C" void run_bound(Bound* bound, const unsigned* size) {{ run_grid(bound, size, {sync}); }}
"""

FAKES = {}
#: By handle: the compiled library, or in counting mode only the kernel's name.
modules = {}
#: CuPy's ``compile_using_nvrtc``.
real_nvrtc = None


def fake(func):
    FAKES[func.__name__] = func
    return func


def build(text, suffix, *options):
    """The file that g++ makes of *text*. All processes share one cache."""
    folder = Path(os.environ["DEVBUF_STAND_IN"])
    folder.mkdir(exist_ok=True)
    source = folder / (hashlib.sha256(repr((text, options)).encode()).hexdigest()[:24] + ".h")
    target = Path(f"{source}{suffix}")
    with source.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if not target.exists():
            source.write_text(text)
            command = ["g++", *FLAGS, *options, str(source), "-o", f"{target}.new"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise RuntimeError(f"g++ cannot stand in for NVRTC here:\n{done.stderr[:2000]}")
            Path(f"{target}.new").rename(target)
    return target


def load(source, headers, options, flags):
    """What ``Module.load`` takes. Only a Python caller can be given an error, so this compiles."""
    import cupy

    # CuPy's own headers, without the toolkit's, which need nvcc's.
    includes = [option for option in options if option.startswith(f"-I{cupy.__path__[0]}")]
    name = re.findall(r"__global__\s+void\s+(?:__launch_bounds__\(\w+\)\s+)?(\w+)", source)[-1]
    if log.COUNTING:
        return register(name)
    header = build(PRELUDE.read_text() + headers, ".gch", *includes, "-x", "c++-header")
    text = f'#include "{header.stem}"\n' + source.replace("#include <cupy/atomics.cuh>", "")
    text += BINDER.format(name=name, sync=int("_sync" in source))
    if MERGES_PRODUCTS.match(name):
        flags = [*flags, "-O2", "-march=native", "-fno-tree-vectorize", "-ffp-contract=fast"]
    library = ctypes.CDLL(str(build(text, ".so", *includes, *flags, "-shared", "-x", "c++")))
    library.bind_arguments.restype = ctypes.c_void_p
    return register(library)


def register(module):
    handle = next(runtime.handles)
    modules[handle] = module
    return str(handle).encode()


def load_module(source, options=(), **settings):
    import cupy

    module = cupy.cuda.function.Module()
    module.load(load(source, CUPY_HEADERS, options, []))
    return module


def nvrtc(*args, **kwargs):
    """A misaligned load ends the process, as on a card it ends the context."""
    given = inspect.signature(real_nvrtc).bind(*args, **kwargs).arguments
    source = given["source"]
    headers = CUPY_HEADERS if "#include <cupy/" in source else ""
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    return load(source, headers, given.get("options", ()), checks), None


@fake
def moduleLoadData(image):
    return int(image)


@fake
def moduleUnload(module):
    pass


@fake
def moduleGetFunction(module, name):
    return module


@fake
def funcGetAttribute(attribute, function):
    return 1024


@fake
def launchKernel(function, gx, gy, gz, bx, by, bz, shared, stream, arguments, extra):
    if log.COUNTING:
        log.note("launch", stream=stream, kernel=modules[function])
        return
    library = modules[function]
    bound = ctypes.c_void_p(library.bind_arguments(ctypes.c_void_p(arguments)))
    size = (ctypes.c_uint * 6)(gx, gy, gz, bx, by, bz)
    runtime.engine.enqueue(runtime.streams[stream], lambda: library.run_bound(bound, size))
