"""Refuses a function that keeps a clock or a counter, which may change its values only later."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Hashable, Iterator
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from dask_devbuf._kernels.stencil.references import MOST_ITEMS, contents
from dask_devbuf._kernels.stencil.refusals import keeps_state

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def require_stateless(func: Any, call_again: Callable[[], object]) -> None:
    """*call_again* repeats the last call of *func*, which has filled any cache by now."""

    def is_users(function: FunctionType) -> bool:
        is_installed = function.__code__.co_filename.startswith(_INSTALLED)
        return not is_installed or function.__module__ == getattr(func, "__module__", None)

    found = list(contents(func, is_users))
    takes_next = any(isinstance(x, CodeType) and "next" in x.co_names for x, _ in found)
    if takes_next and any(isinstance(x, Iterator) for x, _ in found):
        raise keeps_state()
    if before := _numbers(found):
        call_again()
        after = _numbers(list(contents(func, is_users)))
        if any(after.get(place, number) != number for place, number in before.items()):
            raise keeps_state()


def _numbers(found: list[tuple[Any, list[Any]]]) -> dict[Hashable, Hashable]:
    """The numbers and the small arrays, by their holder and their place in it."""
    numbers: dict[Hashable, Hashable] = {}
    for holder, held in found:
        # The parts of a number or of an array are made anew each time, and so is a bound method.
        if isinstance(holder, Number | np.ndarray):
            continue
        name = holder if isinstance(holder, MethodType) else id(holder)
        for place, x in enumerate(held):
            if isinstance(x, Number):
                numbers[name, len(held), place] = repr(x)
            elif type(x) is np.ndarray and x.size <= MOST_ITEMS:
                numbers[name, len(held), place] = x.tobytes()
    return numbers
