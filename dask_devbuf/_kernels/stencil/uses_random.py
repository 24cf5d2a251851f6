"""Recognises and reseeds functions that draw random numbers.

A trace of such a function would freeze one draw, and each task's copy would repeat the others'.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from dask_devbuf._closures import references

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_NAMES = frozenset({"random", "default_rng", "RandomState", "rvs", "urandom"})


def may_draw(func: Any) -> bool:
    """Whether *func* names a generator, or leads to one by the names that its code uses."""
    return any(map(_is_random, references(func)))


def _is_random(value: Any) -> bool:
    if isinstance(value, CodeType):
        return not _NAMES.isdisjoint(value.co_names)
    if isinstance(value, FunctionType | ModuleType):
        return not _NAMES.isdisjoint(value.__name__.split("."))
    return isinstance(value, _GENERATORS)


def _generators(func: Any) -> list[Any]:
    return list({id(x): x for x in references(func) if isinstance(x, _GENERATORS)}.values())


def draw_seed(func: Any) -> tuple[int, ...]:
    """Draw a number from each generator that *func* refers to."""
    return tuple(int(generator.random() * 2**53) for generator in _generators(func))


def reseed(func: Any, seed: Sequence[int]) -> None:
    """Move each generator of *func* to a stream that depends on its state and on *seed*.

    Every task unpickles a copy of the same generator, and would otherwise draw the same numbers.
    """
    for generator in _generators(func):
        entropy = np.random.SeedSequence([int(generator.random() * 2**53), *seed])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(entropy).state
        elif isinstance(generator, np.random.RandomState):
            state: Any = generator.get_state(legacy=False)
            generator.set_state(state | getattr(np.random, state["bit_generator"])(entropy).state)
        else:
            generator.seed(entropy.generate_state(4).tobytes())
