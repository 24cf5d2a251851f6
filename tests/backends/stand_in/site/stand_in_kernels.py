"""Compiles CUDA source with g++, and runs it on the stand-in's streams."""

import ctypes
import fcntl
import hashlib
import os
import re
import subprocess
from pathlib import Path

import stand_in_runtime as runtime

PRELUDE = Path(__file__).parent.parent / "prelude.h"
FLAGS = ["-std=c++17", "-w", "-fPIC", "-fpermissive", "-ffp-contract=off"]
BINDER = """
extern "C" Bound* bind_arguments(void** arguments) {{ return bind_kernel({name}, arguments); }}
extern "C" void run_bound(Bound* bound, const unsigned* size) {{ run_grid(bound, size, {sync}); }}
"""

FAKES = {}
modules = {}


def fake(func):
    FAKES[func.__name__] = func
    return func


def build(text, suffix, *options):
    """The file that g++ makes of *text*. All processes share one cache."""
    folder = Path(os.environ["DEVBUF_STAND_IN"])
    folder.mkdir(exist_ok=True)
    source = folder / (hashlib.sha256(text.encode()).hexdigest()[:24] + ".h")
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


def load_module(source, options=(), **settings):
    import cupy

    # CuPy's own headers, without the toolkit's, which need nvcc's.
    includes = [option for option in options if option.startswith(f"-I{cupy.__path__[0]}")]
    # Only a Python caller can be given an error, so compile here rather than on first use.
    name = re.findall(r"__global__\s+void\s+(\w+)", source)[-1]
    headers = "#include <cupy/complex.cuh>\n#include <cupy/carray.cuh>\n"
    header = build(PRELUDE.read_text() + headers, ".gch", *includes, "-x", "c++-header")
    text = f'#include "{header.stem}"\n' + source.replace("#include <cupy/atomics.cuh>", "")
    text += BINDER.format(name=name, sync=int("_sync" in source))
    library = ctypes.CDLL(str(build(text, ".so", *includes, "-shared", "-x", "c++")))
    library.bind_arguments.restype = ctypes.c_void_p
    handle = next(runtime.handles)
    modules[handle] = library
    module = cupy.cuda.function.Module()
    module.load(str(handle).encode())
    return module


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
    library = modules[function]
    bound = ctypes.c_void_p(library.bind_arguments(ctypes.c_void_p(arguments)))
    size = (ctypes.c_uint * 6)(gx, gy, gz, bx, by, bz)
    runtime.engine.enqueue(runtime.streams[stream], lambda: library.run_bound(bound, size))
