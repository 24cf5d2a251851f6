"""Reads from a function's bytecode which things outside it the function names."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator, MutableSequence, MutableSet
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dask_devbuf._backends.array_proxy import leaves
from dask_devbuf._fallback.origins import codes_in

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTIONS = (MutableSequence, MutableSet, dict)
_CHANGING = "add append appendleft clear discard extend insert pop popitem popleft remove rotate"


def words_in(func: FunctionType) -> set[object]:
    """The names, keywords and strings in its code."""
    codes = list(codes_in(func.__code__))
    strings = (each for each in leaves([code.co_consts for code in codes]) if type(each) is str)
    return {*strings, *(name for code in codes for name in code.co_names)}


def values_named_by(func: FunctionType, held: list[Any]) -> list[Any]:
    """Its globals, and what it takes from a module: a global, one it imports, or one it *held*."""
    names = {name for code in codes_in(func.__code__) for name in code.co_names}
    scope = {**getattr(func, "__builtins__", {}), **func.__globals__}
    found = [scope[step.argval] for step in _steps(func, "LOAD_GLOBAL") if step.argval in scope]
    for step in _steps(func, "IMPORT_NAME"):
        found += [sys.modules.get(step.argval), sys.modules.get(step.argval.partition(".")[0])]
    modules, seen = [each for each in (*found, *held) if isinstance(each, ModuleType)], set()
    while modules:
        if (module := modules.pop()) not in seen:
            seen.add(module)
            taken = [vars(module)[name] for name in names & vars(module).keys()]
            modules += [each for each in taken if isinstance(each, ModuleType)]
            found += taken
    return found


def changed_global(func: FunctionType) -> str | None:
    """The name of a global that it counts up, or of a collection that it adds to or takes from."""
    for code in codes_in(func.__code__):
        for step, after in pairwise(_instructions(code)):
            if step.opname == "BINARY_OP" and after.opname == "STORE_GLOBAL":
                return str(after.argval)
            is_change = after.opname in _ATTRIBUTES and after.argval in _CHANGING.split()
            is_global = is_change and step.opname == "LOAD_GLOBAL"
            if is_global and isinstance(func.__globals__.get(step.argval), _COLLECTIONS):
                return str(step.argval)
    return None


def _steps(func: FunctionType, opname: str) -> Iterator[dis.Instruction]:
    for code in codes_in(func.__code__):
        yield from (step for step in _instructions(code) if step.opname == opname)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
