"""Refuses a function that keeps a clock or a counter, whose effect a short trial may not show."""

from __future__ import annotations

import sysconfig
from collections.abc import Callable, Hashable, Iterator
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from dask_devbuf._closures import MOST_ITEMS, reference_graph
from dask_devbuf._kernels.stencil.refusals import keeps_state

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def require_stateless(func: Any, call_again: Callable[[], object]) -> None:
    """Raise if calling *func* changes a number that it refers to, or advances an iterator.

    *call_again* repeats the last call, so a cache that *func* fills once is not taken for state.
    """

    def is_users(function: FunctionType) -> bool:
        is_installed = function.__code__.co_filename.startswith(_INSTALLED)
        return not is_installed or function.__module__ == getattr(func, "__module__", None)

    found = list(reference_graph(func, is_users))
    takes_next = any(isinstance(x, CodeType) and "next" in x.co_names for x, _ in found)
    if takes_next and any(isinstance(x, Iterator) for x, _ in found):
        raise keeps_state()
    if before := _numbers(found):
        call_again()
        after = _numbers(list(reference_graph(func, is_users)))
        if any(after.get(place, number) != number for place, number in before.items()):
            raise keeps_state()


def _numbers(found: list[tuple[Any, list[Any]]]) -> dict[Hashable, Hashable]:
    """A snapshot of the numbers and small arrays, keyed by their owner and their place in it."""
    numbers: dict[Hashable, Hashable] = {}
    for owner, held in found:
        # The parts of a number or of an array are made anew each time, and so is a bound method.
        if isinstance(owner, Number | np.ndarray):
            continue
        name = owner if isinstance(owner, MethodType) else id(owner)
        for place, x in enumerate(held):
            if isinstance(x, Number):
                numbers[name, len(held), place] = repr(x)
            elif type(x) is np.ndarray and x.size <= MOST_ITEMS:
                numbers[name, len(held), place] = x.tobytes()
    return numbers
