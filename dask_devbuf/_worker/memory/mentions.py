"""Reads from a function's bytecode which things outside it the function names."""

from __future__ import annotations

import sys
from collections.abc import MutableSequence, MutableSet
from itertools import pairwise
from types import FunctionType, ModuleType
from typing import Any

from dask_devbuf._backends.array_proxy import leaves
from dask_devbuf._closures import Walk, codes_in, instructions, named_globals, names_in

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_COLLECTIONS = (MutableSequence, MutableSet, dict)
_CHANGING = "add append appendleft clear discard extend insert pop popitem popleft remove rotate"


def words_in(func: FunctionType) -> set[object]:
    """The names, keywords and strings in the code of *func*."""
    codes = list(codes_in(func.__code__))
    strings = (each for each in leaves([code.co_consts for code in codes]) if type(each) is str)
    return {*strings, *names_in(func.__code__)}


def values_named_by(func: FunctionType, held: list[Any]) -> list[Any]:
    """The globals that *func* reads, and what it takes from a global, imported or *held* module."""
    found, names = named_globals(func), names_in(func.__code__)
    for op in instructions(func.__code__):
        if op.opname == "IMPORT_NAME":
            found += [sys.modules.get(op.argval), sys.modules.get(op.argval.partition(".")[0])]
    for module in (walk := Walk([*found, *held])):
        if isinstance(module, ModuleType):
            found += (taken := [vars(module)[name] for name in names & vars(module).keys()])
            walk.follow(taken)
    return found


def changed_global(func: FunctionType) -> str | None:
    """The name of a global counter or collection that *func* changes, if there is one."""
    for op, after in pairwise(instructions(func.__code__)):
        if op.opname == "BINARY_OP" and after.opname == "STORE_GLOBAL":
            return str(after.argval)
        is_change = after.opname in _ATTRIBUTES and after.argval in _CHANGING.split()
        is_global = is_change and op.opname == "LOAD_GLOBAL"
        if is_global and isinstance(func.__globals__.get(op.argval), _COLLECTIONS):
            return str(op.argval)
    return None
