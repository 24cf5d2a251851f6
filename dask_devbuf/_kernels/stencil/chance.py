"""Tells whether a function may draw random numbers, which one trace would freeze."""

from __future__ import annotations

import functools
import inspect
import random
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NAMES = frozenset({"random", "default_rng", "RandomState", "rvs"})
#: Their functions draw nothing unless they are one of the above, so they are not looked into.
_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx")


def may_draw(func: Any) -> bool:
    """Whether *func* names a generator, or leads to one by the names that its code uses."""
    pending, seen = [(func, frozenset[str]())], {}
    while pending:
        value, names = pending.pop()
        # A bound method is made anew each time, but equals the earlier ones.
        key = value if isinstance(value, MethodType) else id(value), names
        if key in seen:
            continue
        seen[key] = value
        if isinstance(value, FunctionType):
            if (
                str(value.__module__).partition(".")[0] in _LIBRARIES
                and value.__name__ not in _NAMES
            ):
                continue
            names = frozenset(_names(value.__code__))
        if isinstance(value, _GENERATORS) or names & _NAMES:
            return True
        if isinstance(value, ModuleType) and "random" in value.__name__.split("."):
            return True
        pending += [(each, names) for each in _reachable(value, names)]
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _reachable(value: Any, names: frozenset[str]) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (value.__globals__[name] for name in names if name in value.__globals__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        # A method's own code says which of its object's attributes matter.
        yield value.__func__
        yield from _attributes(value.__self__, frozenset(_names(value.__func__.__code__)))
    elif callable(value) and hasattr(type(value), "__self__"):
        yield value.__self__
    else:
        yield from _attributes(value, names | {"__call__"})


def _attributes(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """Those of these *names*, without running any property."""
    for name in names:
        found = inspect.getattr_static(value, name, None)
        is_method = isinstance(found, FunctionType) and hasattr(type(value), name)
        yield MethodType(found, value) if is_method else found
