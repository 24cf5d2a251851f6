"""Merges a stream of a reduction's states pairwise, in scratch memory.

The tree works like a binary counter. Where bit n of the count is set, level n holds 2 ** n merged
states, and a new state carries through the levels that are full.
"""

from __future__ import annotations

import itertools

from dask_devbuf._kernels.host.builder import Builder, Integer, Vector, constant
from dask_devbuf._kernels.host.memory import Memory
from dask_devbuf._kernels.host.operations import Operations
from dask_devbuf._kernels.program import Reduction


class Tree:
    """Writes trees that share a count. *root* is a tree's address, and *apart* a level's size."""

    def __init__(
        self, builder: Builder, operations: Operations, memory: Memory, reduction: Reduction
    ) -> None:
        self._builder = builder
        self._call = operations.call
        self._memory = memory
        self._reduction = reduction
        self._dtypes = reduction.empty.result_dtypes
        #: The loops around a call of `count` must carry this value.
        self.counter = [constant([0], "i64")]

    def count(self) -> None:
        """Advance the count. Call this after each tree has been given one state."""
        (counter,) = self.counter
        self.counter[:] = [self._builder.vector(f"add {counter}, <i64 1>", counter)]

    def insert(self, root: Integer, apart: Integer, state: list[Vector]) -> None:
        builder, state = self._builder, list(state)
        flipped = builder.integer("xor", builder.extract(self.counter[0], 0), -1)
        full = builder.intrinsic("cttz.i64", "i64", ("i64", flipped), ("i1", 0))
        with builder.loop(0, full, carried=state) as level:
            earlier = self._read(builder.moved(root, level, apart))
            state[:] = self._call(self._reduction.merge, earlier, state)
        addresses = self._addresses(builder.moved(root, full, apart))
        for address, dtype, vector in zip(addresses, self._dtypes, state, strict=True):
            self._memory.write(address, dtype.itemsize, dtype, [vector])

    def total(self, root: Integer, apart: Integer) -> list[Vector]:
        builder, count = self._builder, self._builder.extract(self.counter[0], 0)
        zeros = builder.intrinsic("ctlz.i64", "i64", ("i64", count), ("i1", 0))
        state = self._call(self._reduction.empty)
        with builder.loop(0, builder.integer("sub", 64, zeros), carried=state) as level:
            is_full = builder.integer("and", builder.integer("lshr", count, level), 1)
            with builder.loop(0, is_full, carried=state):
                earlier = self._read(builder.moved(root, level, apart))
                state[:] = self._call(self._reduction.merge, earlier, state)
        return state

    def _addresses(self, level: str) -> list[str]:
        sizes = (self._memory.lanes * dtype.itemsize for dtype in self._dtypes[:-1])
        offsets = itertools.accumulate(sizes, initial=0)
        return [self._builder.integer("add", level, offset) for offset in offsets]

    def _read(self, level: str) -> list[Vector]:
        pairs = zip(self._addresses(level), self._dtypes, strict=True)
        return [self._memory.read(address, dtype.itemsize, dtype)[0] for address, dtype in pairs]
