"""Finds the objects that a function can reach, without running the function.

Every such search is a `Walk`. The caller judges each object, and says what to follow from it:

>>> def make(limit):
...     return lambda x, scale=2: min(x * scale, limit)
>>> for value in (walk := Walk([make(10)])):
...     walk.follow(captured(value) if callable(value) else [])
...     print(value if type(value) is int else "a function")
a function
2
10

A search that must prove something safe follows `held_by`, which misses nothing that an object
holds. A search for evidence uses `references`, which follows only the names in the code.
"""

from __future__ import annotations

import builtins
import dis
import functools
import gc
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

#: `references` does not look into the functions of these packages.
_LIBRARIES = ("numpy", "scipy", "cupy", "cupyx")
#: `references` takes a longer list or dict for data, and does not look into it.
MOST_ITEMS = 64
#: SciPy's distributions hold no user's code, but have methods that belong to no module.
_SEALED = ("scipy.stats._continuous_distns", "scipy.stats._discrete_distns")
#: The descriptors of slots and of a named tuple's fields. Reading one runs no user's code.
_FIELDS = (MemberDescriptorType, type(dis.Positions.lineno))


class Walk:
    """Yields each of the *roots*, and each object given to `follow`, once and depth first."""

    def __init__(self, roots: Iterable[Any], key: Callable[[Any], Hashable] = id) -> None:
        self._pending = list(roots)
        self._key = key
        #: The objects are kept, so that no other can take the id of one.
        self._seen: dict[Hashable, Any] = {}

    def follow(self, values: Iterable[Any]) -> None:
        self._pending += values

    def __iter__(self) -> Iterator[Any]:
        while self._pending:
            if (key := self._key(value := self._pending.pop())) not in self._seen:
                self._seen[key] = value
                yield value


def is_function(value: object) -> bool:
    return type(value) is FunctionType or type(value).__name__ == "cython_function_or_method"


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """*code*, and the code of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def names_in(code: CodeType) -> frozenset[str]:
    """The names of the globals, attributes and imports that *code* uses."""
    return frozenset(name for each in codes_in(code) for name in each.co_names)


@functools.lru_cache(maxsize=256)
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """The bytecode of *code*, followed by that of the functions inside it."""
    found = (each for inner in codes_in(code) for each in dis.get_instructions(inner))
    return tuple(each for each in found if each.opname != "EXTENDED_ARG")


def captured(func: Any) -> list[Any]:
    """The values in the closure of *func*, and the defaults of its parameters."""
    values = []
    for cell in func.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [*values, *(func.__defaults__ or ()), *(func.__kwdefaults__ or {}).values()]


def named_globals(func: FunctionType) -> list[Any]:
    """The values of the globals and the built-in names that *func* reads."""
    loads = "LOAD_GLOBAL", "LOAD_NAME"
    names = sorted({each.argval for each in instructions(func.__code__) if each.opname in loads})
    own, others = func.__globals__, vars(builtins)
    return [own[n] if n in own else others[n] for n in names if n in own or n in others]


def held_by(value: Any) -> list[Any]:
    """All that *value* holds, but for a function's globals and the members of a class or module."""
    if is_function(value):
        return captured(value)
    if isinstance(value, type | ModuleType) or type(value).__module__ in _SEALED:
        return []
    if type(value) is type(np.sum):
        return [inspect.unwrap(value)]
    return gc.get_referents(value)


def references(func: Any) -> Iterator[Any]:
    """*func*, and what its closure, its defaults and the names in its code lead to.

    Each Python function among them is followed by its code objects.
    """
    return (value for value, _ in reference_graph(func, lambda function: True))


def reference_graph(
    func: Any, enters: Callable[[FunctionType], bool]
) -> Iterator[tuple[Any, list[Any]]]:
    """Each of the `references` with its own, looking only into the functions that it *enters*."""
    # An object is paired with the names in the code that led to it, which choose its attributes.
    # A bound method is a new object each time, but equals the earlier ones.
    walk = Walk(
        [(func, frozenset())],
        key=lambda pair: (pair[0] if isinstance(pair[0], MethodType) else id(pair[0]), pair[1]),
    )
    for value, names in walk:
        codes = []
        if isinstance(value, FunctionType):
            if str(value.__module__).partition(".")[0] in _LIBRARIES or not enters(value):
                yield value, []
                continue
            codes, names = list(codes_in(value.__code__)), names_in(value.__code__)
        yield value, (named := _named_parts(value, names))
        yield from ((code, []) for code in codes)
        walk.follow((each, names) for each in named)


def _named_parts(value: Any, names: frozenset[str]) -> list[Any]:
    if isinstance(value, FunctionType):
        # Attributes' names count too, since ``model.rng`` may be this module's own ``rng``.
        scope = value.__globals__
        return captured(value) + [scope[name] for name in sorted(names & scope.keys())]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, MethodType) and isinstance(value.__func__, FunctionType):
        # A method's own code says which of its object's attributes matter.
        return [value.__func__, *_attributes(value.__self__, names_in(value.__func__.__code__))]
    if callable(value) and hasattr(type(value), "__self__"):
        return [value.__self__]
    if type(value) in (dict, list, tuple):
        items = value.values() if type(value) is dict else value
        return list(items) if len(items) <= MOST_ITEMS else []
    return list(_attributes(value, names | {"__call__", "__wrapped__"}))


def _attributes(value: Any, names: frozenset[str]) -> Iterator[Any]:
    """The attributes of *value* that have these *names*, found without running any property."""
    for name in sorted(names):
        found: Any = inspect.getattr_static(value, name, None)
        if isinstance(found, FunctionType) and hasattr(type(value), name):
            yield MethodType(found, value)
        elif type(found) in _FIELDS and not isinstance(value, type | ModuleType):
            with suppress(AttributeError, TypeError):  # The slot is empty, or another class's.
                yield found.__get__(value)
        elif found is not None:
            yield found
