"""Compiles CUDA source with g++, and runs it on the stand-in's streams."""

import ctypes
import functools
import inspect
import re
import signal
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import stand_in_log as log
import stand_in_runtime as runtime
from stand_in_native import bridge, build

PRELUDE = Path(__file__).parent.parent / "prelude.h"
#: NVRTC merges products into sums unless it is told not to. g++ has to optimise for that, which is
#: slow, so it does only in those of CuPy's kernels that a fused one must equal.
MERGES_PRODUCTS = re.compile(r"cupy_(remainder|is_close|(multiply|square|true_divide)__.*complex)")
KERNEL_NAME = re.compile(r"__global__\s+void\s+(\w+)")
BOUNDS = re.compile(r"__launch_bounds__\([^)]*\)")
DYNAMIC_SHARED_MEMORY = re.compile(r"extern __shared__ ([^;]*)\[\]")
#: CuPy's headers. Unlike a CPU, a card does not trap when it divides the lowest integer by -1.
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
#: As much of the toolkit's type as CuPy's float16 uses.
HALF = """
struct __half_raw { unsigned short x; };
struct half {
    _Float16 value;
    half() = default;
    half(float number) : value(number) {}
    explicit half(__half_raw raw) : value(bits_as<_Float16>(raw.x)) {}
    operator float() const { return value; }
    operator __half_raw() const { return {bits_as<unsigned short>(value)}; }
};
"""
EXPORTS = """
extern "C" {{
const size_t* argument_sizes = Signature<decltype({name})>::sizes;
void call_kernel(void** arguments) {{ CALL_KERNEL({name}, arguments); }}
}}
"""

ILLEGAL_ADDRESS, LAUNCH_FAILURE, INVALID_HANDLE = 700, 719, 400

#: CuPy's module of the driver, which has the type of its errors.
real = None
FAKES = {}
#: By handle: the compiled `Kernel`, or in counting mode only the kernel's name.
modules = {}
#: CuPy's ``compile_using_nvrtc``.
real_nvrtc = None


class Kernel(NamedTuple):
    call: object
    argument_sizes: list[int]
    has_barriers: bool


def fake(func):
    FAKES[func.__name__] = func
    return func


def load(source, headers, options, flags):
    """Compile *source*, and return the handle that ``Module.load`` takes in place of an image."""
    import cupy

    # CuPy's own headers, without the toolkit's, which need nvcc's.
    includes = [option for option in options if option.startswith(f"-I{cupy.__path__[0]}")]
    name = KERNEL_NAME.findall(BOUNDS.sub("", source))[-1]
    if log.COUNTING:
        return register(name)
    prelude = f"#define GRID_IS_IN_BRIDGE\n{PRELUDE.read_text()}{headers}"
    header = build(prelude, ".gch", *includes, "-x", "c++-header")
    text = f'#include "{header.stem}"\n' + source.replace("#include <cupy/atomics.cuh>", "")
    text = DYNAMIC_SHARED_MEMORY.sub(r"static \1[48 * 1024]", text)
    text += EXPORTS.format(name=name)
    if MERGES_PRODUCTS.match(name):
        flags = [*flags, "-O2", "-march=native", "-fno-tree-vectorize", "-ffp-contract=fast"]
    # Linking to the system's libraries would take nearly as long as compiling.
    path = build(text, ".so", *includes, *flags, "-shared", "-nostdlib", "-x", "c++")
    load_shared_libraries()
    library = ctypes.CDLL(str(path))
    sizes = ctypes.POINTER(ctypes.c_size_t).in_dll(library, "argument_sizes")
    return register(Kernel(library.call_kernel, [*takewhile(bool, sizes)], "_sync" in source))


@functools.cache
def load_shared_libraries():
    bridge()
    for name in ("libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"):
        ctypes.CDLL(name, ctypes.RTLD_GLOBAL)


def register(module):
    handle = runtime.new_handle()
    modules[handle] = module
    return str(handle).encode()


def load_module(source, options=(), use_bundled_headers=False, **settings):
    import cupy

    headers = CUPY_HEADERS
    # Before CuPy 14.3, the options name the headers already, and those have a type ``half``.
    if use_bundled_headers:
        options, headers = cupy._core.core.add_cupy_include_dirs(options), HALF + headers
    module = cupy.cuda.function.Module()
    module.load(load(source, headers, options, []))
    return module


def nvrtc(*args, **kwargs):
    """Compile in NVRTC's place, such that a misaligned load is a fault, as on a card."""
    given = inspect.signature(real_nvrtc).bind(*args, **kwargs).arguments
    source = given["source"]
    headers = CUPY_HEADERS if "#include <cupy/" in source else ""
    checks = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    return load(source, headers, given.get("options", ()), checks), None


def aligned_copy(address, nbytes):
    """Copy *nbytes* to memory that is aligned for any argument of a kernel."""
    copy = (ctypes.c_longdouble * -(-nbytes // ctypes.sizeof(ctypes.c_longdouble)))()
    ctypes.memmove(copy, address, nbytes)
    return copy


def driver_error(status):
    """Make a CUDADriverError without its constructor, which asks the driver for the text."""
    error = real.CUDADriverError.__new__(real.CUDADriverError)
    error.args, error.status = runtime.real.CUDARuntimeError(status).args, status
    return error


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
    # A handle from another process, as in the pickle of a kernel that has run, is not valid here.
    if status := runtime.sticky_error or (INVALID_HANDLE if function not in modules else 0):
        raise driver_error(status)
    if log.COUNTING:
        log.note("launch", stream=stream, kernel=modules[function])
        return
    call, sizes, has_barriers = modules[function]
    # The kernel runs after the launch has returned, so it needs copies of its arguments.
    given = (ctypes.c_void_p * len(sizes)).from_address(arguments)
    copies = [aligned_copy(address, nbytes) for address, nbytes in zip(given, sizes, strict=True)]
    size = (ctypes.c_uint * 6)(gx, gy, gz, bx, by, bz)

    def run():
        addresses = (ctypes.c_void_p * len(copies))(*map(ctypes.addressof, copies))
        if number := bridge().run_guarded(call, addresses, size, has_barriers):
            is_address = number in (signal.SIGSEGV, signal.SIGBUS)
            runtime.sticky_error = ILLEGAL_ADDRESS if is_address else LAUNCH_FAILURE

    runtime.enqueue(stream, run)
