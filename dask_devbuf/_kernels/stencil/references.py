"""Finds the objects that a function refers to, without running it."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType
from typing import Any

#: Their functions are not looked into.
_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx")
#: A longer list or dict is taken for data, and is not looked into.
MOST_ITEMS = 64


def references(func: Any) -> Iterator[Any]:
    """*func*, and what its closure, its defaults and the names in its code lead to.

    Each Python function among them is followed by its code objects.
    """
    for value, _ in contents(func, lambda function: True):
        yield value


def contents(func: Any, enters: Callable[[FunctionType], bool]) -> Iterator[tuple[Any, list[Any]]]:
    """Each of the `references`, with those that it leads to. *enters* chooses the functions."""
    pending, seen = [(func, frozenset[str]())], {}
    while pending:
        value, names = pending.pop()
        # A bound method is made anew each time, but equals the earlier ones.
        key = value if isinstance(value, MethodType) else id(value), names
        if key in seen:
            continue
        seen[key] = value
        codes = []
        if isinstance(value, FunctionType):
            if str(value.__module__).partition(".")[0] in _LIBRARIES or not enters(value):
                yield value, []
                continue
            codes, names = list(_codes(value.__code__)), _names(value.__code__)
        yield value, (held := list(_reachable(value, names)))
        yield from ((code, []) for code in codes)
        pending += [(each, names) for each in held]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in _codes(code) for name in each.co_names)


def _reachable(value: Any, names: frozenset[str]) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        yield from (value.__globals__[name] for name in sorted(names & value.__globals__.keys()))
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        # A method's own code says which of its object's attributes matter.
        yield value.__func__
        yield from _attributes(value.__self__, _names(value.__func__.__code__))
    elif callable(value) and hasattr(type(value), "__self__"):
        yield value.__self__
    elif type(value) in (dict, list, tuple):
        if len(value) <= MOST_ITEMS:
            yield from list(value.values() if type(value) is dict else value)
    else:
        yield from _attributes(value, names | {"__call__", "__wrapped__"})


def _attributes(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """Those of these *names*, without running any property."""
    for name in sorted(names):
        found = inspect.getattr_static(value, name, None)
        if isinstance(found, FunctionType) and hasattr(type(value), name):
            yield MethodType(found, value)
        elif found is not None:
            yield found
