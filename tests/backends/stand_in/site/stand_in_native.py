"""Builds with g++, and replaces functions that Cython modules call in each other."""

import ctypes
import fcntl
import functools
import hashlib
import inspect
import os
import subprocess
from pathlib import Path

BRIDGE = Path(__file__).parent.parent / "bridge.cpp"
FLAGS = ["-std=c++17", "-w", "-fPIC", "-fpermissive", "-ffp-contract=off", "-fno-gnu-unique"]
# Each of these saves a little time on every kernel.
FLAGS += ["-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-use-linker-plugin"]
C_TYPES = {
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
    "cudaMemcpyKind": ctypes.c_int,
    "CUresult": ctypes.c_int,
    "CUcontext *": ctypes.POINTER(ctypes.c_void_p),
}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
set_pointer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetPointer", ctypes.pythonapi)
)
keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def build(text, suffix, *options):
    """Compile *text* with g++, and return the output's path. All processes share one cache."""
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


@functools.cache
def bridge():
    # The cache goes by the text alone, so a change to the header must show in the text.
    text = BRIDGE.read_text().replace('#include "grid.h"', BRIDGE.with_name("grid.h").read_text())
    path = str(build(text, ".so", "-O1", "-shared", "-x", "c++"))
    # Kernels take `threadIdx`, `__syncthreads` and the like from this library.
    library = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)
    library.leave_error.argtypes = [ctypes.py_object] * 2
    library.relay_to.restype = ctypes.c_void_p
    # A kernel runs without the GIL.
    library.run_guarded = ctypes.CDLL(path).run_guarded
    return library


def replace(module, fakes):
    """Put *fakes* into a Cython module's ``__pyx_capi__``, through which other modules call it."""
    for name, fake in fakes.items():
        capsule = module.__pyx_capi__[name]
        result, _, rest = ctypes.string_at(capsule_name(capsule)).decode().partition("(")
        declared = rest.partition("int __pyx_skip_dispatch")[0].rstrip(")").split(",")
        kinds = [kind for kind in map(str.strip, declared) if kind not in ("", "void")]
        types = [C_TYPES.get(kind, ctypes.py_object) for kind in kinds]
        inspect.signature(fake).bind(*types)
        prototype = ctypes.PYFUNCTYPE(C_TYPES.get(result.strip(), ctypes.py_object), *types)
        callback = prototype(_leaving_errors(fake))
        keep_for_ever(callback)
        set_pointer(capsule, bridge().relay_to(callback))
        if hasattr(module, name):
            setattr(module, name, _checked(fake, types))


def _leaving_errors(fake):
    def call(*args):
        try:
            return fake(*args)
        except BaseException as error:
            bridge().leave_error(type(error), error)
            return 0

    return call


def _checked(fake, types):
    """Wrap *fake* for callers in Python, refusing what the real function's C types would refuse."""

    def call(*args):
        for kind, value in zip(types, args, strict=True):
            if kind is not ctypes.py_object and kind(value).value != value:
                raise OverflowError(f"{fake.__name__}: {value} is no {kind.__name__}")
        return fake(*args)

    return call
