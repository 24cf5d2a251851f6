"""Guesses whether ``elementwise`` or ``stencil`` could compile a user's function.

The function must not run an extra time, so this reads its bytecode. Only advice depends on the
answer, and a function that uses anything unknown gets no advice.
"""

from __future__ import annotations

import builtins
import dis
import functools
from collections.abc import Iterable, Mapping
from inspect import getattr_static, getclosurevars
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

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
    #: The attributes that it reads, calls or imports.
    attributes: frozenset[str]
    has_arithmetic: bool
    #: It indexes with more than slices, multiplies matrices or defines a function.
    is_opaque: bool


@functools.lru_cache(maxsize=256)
def _read(code: CodeType) -> _Code:
    steps = list(dis.get_instructions(code))
    operators = {step.argrepr for step in steps if step.opname in ("BINARY_OP", "COMPARE_OP")}
    opnames = {step.opname for step in steps}
    indexes = "[]" in operators or not opnames.isdisjoint({"BINARY_SUBSCR", "STORE_SUBSCR"})
    slices = any("SLICE" in step.opname or "slice(" in step.argrepr for step in steps)
    reads = "LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM"
    return _Code(
        frozenset(step.argval for step in steps if step.opname in reads),
        bool(operators - {"[]"}),
        (indexes and not slices) or bool(operators & {"@", "@="}) or "MAKE_FUNCTION" in opnames,
    )


def could_be_compiled(func: Any, args: Iterable[Any]) -> bool:
    """Whether *func* computes, and only with operators, slices and functions that have kernels.

    *args* are its arguments, among which may be further functions.
    """
    pending, seen, computes = [func, *filter(callable, args)], set[int](), False
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, _NUMBERS):
            continue
        if name := _library_name(value):
            if name not in _NAMES and name not in _LIBRARIES:
                return False
            computes |= name in _COMPUTING
            continue
        seen.add(id(value))
        function, own = _function_of(value)
        if function is None or len(seen) > MOST_FUNCTIONS:
            return False
        code = _read(function.__code__)
        if code.is_opaque or code.attributes.difference(_NAMES, _LIBRARIES, own):
            return False
        computes |= code.has_arithmetic or not code.attributes.isdisjoint(_COMPUTING)
        try:
            pending += _values_in(function)
        except ValueError:
            return False  # A variable of its closure has no value yet.
        pending += (own[name] for name in code.attributes if name in own)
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


def _values_in(function: FunctionType) -> list[Any]:
    """What the names of *function* stand for, other than those of its arguments."""
    names = getclosurevars(function)
    used = set(function.__code__.co_names) - _read(function.__code__).attributes
    outer = {**names.builtins, **names.globals}
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*names.nonlocals.values(), *(outer[n] for n in used if n in outer), *defaults]
