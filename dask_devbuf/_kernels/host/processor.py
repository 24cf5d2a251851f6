"""Compiles LLVM IR for this machine's processor, and finds the system's maths functions."""

from __future__ import annotations

import ctypes
import functools
import platform
from typing import Any, NamedTuple

from dask_devbuf._kernels.errors import CannotFuse

KERNEL_NAME = "devbuf_kernel"
#: For each processor feature: its letter in the names of glibc's vector functions, and the bytes of
#: its vectors. The widest comes first.
_VECTOR_SETS = {
    "avx512f": ("e", 64),
    "avx2": ("d", 32),
    "avx": ("c", 32),
    "sse2": ("b", 16),
    "neon": ("n", 16),
}


class Processor(NamedTuple):
    name: str
    features: frozenset[str]

    @property
    def fuses_products(self) -> bool:
        """Whether the processor multiplies and adds with one rounding."""
        return not self.features.isdisjoint({"fma", "neon"})

    @property
    def register_bytes(self) -> int:
        """The total size of the vector registers, assuming at least AVX or NEON."""
        return 2048 if "avx512f" in self.features else 512


class Function(NamedTuple):
    """A system maths function, and how many numbers it takes at once."""

    address: int
    lanes: int


@functools.cache
def _llvm() -> Any:
    # Importing this takes a tenth of a second, and clients and schedulers never need it.
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@functools.cache
def this_processor() -> Processor:
    llvm = _llvm()
    features = frozenset(name for name, found in llvm.get_host_cpu_features().items() if found)
    return Processor(llvm.get_host_cpu_name(), features)


@functools.cache
def _library(name: str | None) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(name)
    except OSError:
        return None


def _address(library: str | None, symbol: str) -> int | None:
    function = getattr(_library(library), symbol, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def scalar_function(symbol: str) -> Function:
    """Find *symbol* in the maths library that Python itself has loaded."""
    if address := _address(None, symbol):
        return Function(address, 1)
    raise CannotFuse(f"the system has no {symbol}")


def widest_function(processor: Processor, symbol: str, arity: int, itemsize: int) -> Function:
    """Find the widest version of *symbol*. glibc has few before 2.35, and musl only scalar ones."""
    for feature, (letter, width) in _VECTOR_SETS.items():
        lanes = width // itemsize
        name = f"_ZGV{letter}N{lanes}{'v' * arity}_{symbol}"
        if feature in processor.features and (address := _address("libmvec.so.1", name)):
            return Function(address, lanes)
    return scalar_function(symbol)


def passes_complex_as_pair() -> bool:
    """Whether the C ABI passes and returns a complex double as two doubles."""
    return platform.machine() in ("x86_64", "aarch64")


def _machine(processor: Processor) -> Any:
    llvm = _llvm()
    known = {*llvm.get_host_cpu_features(), *processor.features}
    features = ",".join(f"{'+' if f in processor.features else '-'}{f}" for f in sorted(known))
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(processor.name, features, opt=2, jit=True)


def _parse(source: str, context: Any) -> Any:
    module = _llvm().parse_assembly(source, context)
    module.verify()
    return module


class Kernel:
    """Machine code, which is freed with this object. A call releases the GIL."""

    def __init__(self, source: str, processor: Processor) -> None:
        llvm = _llvm()
        # LLVM's shared context never frees its types and constants.
        with (
            _machine(processor) as machine,
            llvm.create_context() as context,
            _parse(source, context) as module,
        ):
            code = machine.emit_object(module)
        # An engine owns its machine, and one that has emitted code holds 700 KiB of tables.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(processor))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(KERNEL_NAME)
        self._function = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(self.address)

    def __call__(self, arguments: bytes) -> None:
        self._function(arguments)
