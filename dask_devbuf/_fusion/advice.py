"""Guesses whether ``elementwise`` or ``stencil`` could compile a user's function.

The function must not run an extra time, so this reads its bytecode. Only advice depends on the
answer, and a function that uses anything unknown gets no advice.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterable, Mapping
from inspect import getattr_static
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._closures import Walk, captured, instructions, named_globals
from dask_devbuf._kernels.ufuncs import REAL

#: A function that leads to more functions than this is not looked into.
MOST_FUNCTIONS = 16

_COMPUTING = {name for name, _ in REAL} | {"abs", "where", "clip", "round", "diff", "gradient"}
_HARMLESS = """astype copy real imag conj angle around select isclose nan_to_num roll pad empty_like
    zeros_like ones_like full_like dtype shape ndim pi e inf nan newaxis float32 float64 int8 int16
    int32 int64 uint8 uint16 uint32 uint64 complex64 complex128 float int bool range"""
_NAMES = _COMPUTING | set(_HARMLESS.split())
_LIBRARIES = ("numpy", "cupy")
_NUMBERS = (int, float, complex, np.number, np.bool, np.dtype, type(None))


class _Code(NamedTuple):
    #: The attributes that the code reads, calls or imports.
    attributes: frozenset[str]
    has_arithmetic: bool
    #: The code indexes with more than slices, multiplies matrices or defines a function.
    is_opaque: bool


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> _Code:
    ops = instructions(code)
    operators = {op.argrepr for op in ops if op.opname in ("BINARY_OP", "COMPARE_OP")}
    opnames = {op.opname for op in ops}
    indexes = "[]" in operators or not opnames.isdisjoint({"BINARY_SUBSCR", "STORE_SUBSCR"})
    slices = any("SLICE" in op.opname or "slice(" in op.argrepr for op in ops)
    reads = "LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM"
    return _Code(
        frozenset(op.argval for op in ops if op.opname in reads),
        bool(operators - {"[]"}),
        (indexes and not slices) or bool(operators & {"@", "@="}) or "MAKE_FUNCTION" in opnames,
    )


def could_be_compiled(func: Any, args: Iterable[Any]) -> bool:
    """Whether *func* does arithmetic, using only operators, slices and functions with kernels.

    Any functions among its *args* are held to the same rule.
    """
    functions, computes = 0, False
    for value in (walk := Walk([func, *filter(callable, args)])):
        if isinstance(value, _NUMBERS):
            continue
        if name := _library_name(value):
            if name not in _NAMES and name not in _LIBRARIES:
                return False
            computes |= name in _COMPUTING
            continue
        function, own = _function_of(value)
        if function is None or (functions := functions + 1) > MOST_FUNCTIONS:
            return False
        code = _read(function.__code__)
        if code.is_opaque or code.attributes.difference(_NAMES, _LIBRARIES, own):
            return False
        computes |= code.has_arithmetic or not code.attributes.isdisjoint(_COMPUTING)
        walk.follow(captured(function) + named_globals(function))
        walk.follow(own[name] for name in code.attributes if name in own)
    return computes


def _library_name(value: Any) -> str | None:
    """The name of a module, a ufunc, or a function or type that is built in or NumPy's."""
    if type(value) in (ModuleType, np.ufunc, type(abs), type(np.sum), type):
        name: str = value.__name__
        homes = builtins, np
        if type(value) is ModuleType or any(vars(home).get(name) is value for home in homes):
            return name
    return None


def _function_of(value: Any) -> tuple[FunctionType | None, Mapping[str, Any]]:
    """The function that calling *value* runs, and the attributes of its ``self``."""
    if type(value) is FunctionType:
        return value, {}
    if type(value) is MethodType:
        function, owner = value.__func__, value.__self__
    else:
        function, owner = getattr_static(type(value), "__call__", None), value
    if type(function) is not FunctionType:
        return None, {}
    try:
        return function, object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return function, {}
