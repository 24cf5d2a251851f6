"""Keeps a fused task within the memory that it would have needed unfused.

A kernel that waits holds on to its inputs. That costs nothing for the task's own inputs, which
live until it ends, but an array that the task has made would have been freed after its last use.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from typing import Any

from dask_devbuf._kernels.tracer import Value
from dask_devbuf._worker.steps.calls import Call, Slot


def nbytes(value: Value) -> int:
    return math.prod(value.layout.shape) * value.dtype.itemsize


def _owner(array: Any) -> Any:
    return array.base if type(array.base) is type(array) else array


class Footprint:
    def __init__(self, array_types: Container[type], given: Iterable[Any]) -> None:
        """*given* are the values that the task starts with."""
        self._array_types = array_types
        self._given = {id(_owner(value)) for value in given if type(value) in array_types}
        self._made: list[Slot] = []
        #: The most that the unfused task is known to have held so far.
        self._peak = 0

    def store(self, slot: Slot, value: Any) -> None:
        """Put a real *value* that the task has made in its *slot*."""
        slot.value = value
        if type(value) in self._array_types and id(_owner(value)) not in self._given:
            self._made.append(slot)

    def allows(self, call: Call, result_bytes: int, waiting: Iterable[Slot]) -> bool:
        """Whether the *waiting* values could all still be computed at once after *call*."""
        self._made = [slot for slot in self._made if slot.value is not None]
        if not self._made:
            return True
        live = [slot for slot in waiting if slot.uses]
        unfused = _bytes(slot for slot in self._made if slot.uses)
        unfused += sum(nbytes(slot.value) for slot in live)
        self._peak = max(self._peak, unfused + result_bytes)
        later = (slot for slot in live if slot.uses > call.operands.count(slot))
        fused = _bytes(self._made) + sum(nbytes(slot.value) for slot in later)
        return fused + result_bytes <= self._peak


def _bytes(slots: Iterable[Slot]) -> int:
    owners = (_owner(slot.value) for slot in slots)
    return sum({id(owner): int(owner.nbytes) for owner in owners}.values())
