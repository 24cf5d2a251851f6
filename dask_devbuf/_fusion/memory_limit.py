"""Keeps a fused task within the memory that it would have needed unfused.

A deferred call keeps its operands alive. That costs nothing for the task's own inputs, which live
until the task ends, but an array that the task has made would have been freed after its last use.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from typing import Any

from dask_devbuf._kernels.program import LONGEST_CHAIN
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call, Slot

#: The most axes of a compiled merge. Its partial results are nested in one list for each axis.
MOST_AXES = 5


def nbytes(value: Value) -> int:
    return math.prod(value.layout.shape) * value.dtype.itemsize


class FusionMemoryLimit:
    def __init__(self, array_types: Container[type], given: Iterable[Any]) -> None:
        """*given* are the values that the task starts with."""
        self._array_types = array_types
        self._given = {id(owner) for value in given for owner in self._owners(value)}
        self._made: list[Slot] = []
        #: The most bytes that the task would have held so far without fusion.
        self._peak = 0

    def store(self, slot: Slot, value: Any) -> None:
        """Put a real *value* that the task has made in its *slot*."""
        slot.value = value
        if any(id(owner) not in self._given for owner in self._owners(value)):
            self._made.append(slot)

    def _owners(self, value: Any, depth: int = MOST_AXES + 1) -> Iterator[Any]:
        """The arrays that own the memory of *value*, or of the partial results in it."""
        if type(value) in self._array_types:
            yield value.base if type(value.base) is type(value) else value
        elif type(value) in (list, dict) and depth and len(value) <= LONGEST_CHAIN:
            for each in value.values() if type(value) is dict else value:
                yield from self._owners(each, depth - 1)

    def _bytes(self, slots: Iterable[Slot]) -> int:
        owners = {id(owner): owner for slot in slots for owner in self._owners(slot.value)}
        return sum(int(owner.nbytes) for key, owner in owners.items() if key not in self._given)

    def allows(self, call: Call, result_bytes: int, waiting: Iterable[Slot]) -> bool:
        """Whether deferring *call* beside the *waiting* values stays within the unfused peak."""
        self._made = [slot for slot in self._made if slot.value is not None]
        if not self._made:
            return True
        live = [slot for slot in waiting if slot.uses]
        unfused = self._bytes(slot for slot in self._made if slot.uses)
        unfused += sum(nbytes(slot.value) for slot in live)
        self._peak = max(self._peak, unfused + result_bytes)
        later = (slot for slot in live if slot.uses > call.operands.count(slot))
        fused = self._bytes(self._made) + sum(nbytes(slot.value) for slot in later)
        return fused + result_bytes <= self._peak
