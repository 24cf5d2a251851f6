"""Writes a kernel's loops, as `plan` has nested them.

No vector is partial. The last one of a loop moves back to end where the loop does, and so writes
some results twice, or masks out of a reduction the lanes that were counted before. A reduction
folds a few vectors in registers. If there are more, it puts that state into a `Tree`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from dask_devbuf._kernels.host.builder import Builder, Integer, Vector, constant
from dask_devbuf._kernels.host.memory import Memory
from dask_devbuf._kernels.host.operations import Operations
from dask_devbuf._kernels.host.plan import Variant, state_bytes
from dask_devbuf._kernels.host.processor import KERNEL_NAME, Processor
from dask_devbuf._kernels.host.tree import Tree
from dask_devbuf._kernels.program import LONGEST_CHAIN, Reduction
from dask_devbuf._kernels.verifier import verify

#: How many rows a reduction reads side by side. A processor prefetches only a few streams.
ROWS_AT_ONCE = 8
#: How many bytes ahead to prefetch. The processor's own prefetcher stops at the end of a page.
AHEAD = 2048
AHEAD_IN_ROWS = 512

#: The address of each input, and then of each output.
Addresses = Sequence[Integer]


class _Loop(NamedTuple):
    length: str
    strides: Sequence[Integer]


def source(variant: Variant, processor: Processor) -> str:
    verify(variant.program, "host")
    return KernelWriter(variant, processor).write()


class KernelWriter:
    def __init__(self, variant: Variant, processor: Processor) -> None:
        self._variant, self._program, self._lanes = variant, variant.program, variant.lanes
        self._builder = builder = Builder()
        self._operations = Operations(builder, processor, variant.lanes)
        self._memory = Memory(builder, variant.lanes)
        self._dtypes = (*self._program.inputs, *self._program.outputs)

        first, offsets = builder.value("ptrtoint i8* %arguments to i64"), itertools.count(0, 8)

        def slot() -> str:
            return builder.integer("add", first, next(offsets))

        def argument() -> str:
            return builder.load(slot(), "i64")

        def loops(count: int) -> list[_Loop]:
            return [_Loop(argument(), [argument() for _ in self._dtypes]) for _ in range(count)]

        self._addresses = [argument() for _ in self._dtypes]
        self._scratch, self._tile = argument(), argument()
        (vector,) = loops(1)
        self._outer, self._inner = loops(variant.outer), loops(variant.inner)
        self._reduced = loops(variant.reduced)
        #: The counter of the last inner loop, while its body is being written.
        self._row: Integer = 0
        self._scalars = [self._memory.read(slot(), 0, dtype)[0] for dtype in self._program.scalars]
        self._operations.alarm_slot = slot()

        along = zip(variant.accesses, self._dtypes, vector.strides, strict=True)
        self._strides: list[Integer] = [
            {"contiguous": dtype.itemsize, "constant": 0}.get(access, stride)
            for access, dtype, stride in along
        ]
        self._last_start = builder.integer("sub", vector.length, self._lanes)
        rounded_up = builder.integer("add", vector.length, self._lanes - 1)
        self._vectors = builder.integer("udiv", rounded_up, self._lanes)

    def write(self) -> str:
        reduction = self._program.reduction
        with self._nest(self._outer, self._addresses) as addresses:
            if self._variant.next_rows is not None:
                self._map_aligned(addresses)
            elif reduction is None or self._variant.is_short:
                self._map(reduction, addresses)
            elif self._variant.reduces_lanes:
                self._reduce_lanes(reduction, addresses)
            else:
                self._reduce_rows(reduction, addresses)
        return self._builder.source(KERNEL_NAME)

    def _moved(self, addresses: Addresses, count: str, strides: Sequence[Integer]) -> Addresses:
        pairs = zip(addresses, strides, strict=True)
        return [self._builder.moved(address, count, stride) for address, stride in pairs]

    @contextmanager
    def _nest(
        self, loops: Sequence[_Loop], addresses: Addresses, carried: list[Vector] | None = None
    ) -> Iterator[Addresses]:
        with ExitStack() as nest:
            for loop in loops:
                counter = nest.enter_context(self._builder.loop(0, loop.length, carried=carried))
                addresses = self._moved(addresses, counter, loop.strides)
                if loops is self._inner:
                    self._row = counter
            yield addresses

    @contextmanager
    def _pieces(
        self, start: Integer, stop: Integer, size: Integer, carried: list[Vector] | None = None
    ) -> Iterator[tuple[str, str]]:
        """Loop over a range in pieces of at most *size*, and yield each piece's start and stop."""
        builder = self._builder
        with builder.loop(start, stop, size, carried) as first:
            yield first, builder.lesser(builder.integer("add", first, size), stop)

    def _start_of(self, vector: str) -> str:
        """Return the index of the first element of the vector with this number."""
        start = self._builder.integer("mul", vector, self._lanes)
        return self._builder.lesser(start, self._last_start)

    def _prefetch(self, addresses: Addresses, ahead: int) -> None:
        """Prefetch the memory that later vectors need, *ahead* bytes from this one."""
        builder, crosses = self._builder, self._variant.crosses
        if self._variant.next_rows is not None:
            for i in self._variant.next_rows:
                address = builder.integer("add", addresses[i], self._outer[-1].strides[i])
                self._memory.prefetch(address, self._lanes * self._dtypes[i].itemsize)
            return
        count = len(self._program.inputs if self._program.reduction else self._dtypes)
        for i, access in enumerate(self._variant.accesses[:count]):
            row = self._inner[-1].strides[i] if crosses else 0
            if access == "contiguous":
                # Where the loops cross, a tile's rows are short, and the next ones come first.
                address = builder.moved(addresses[i], *((2, row) if crosses else (1, ahead)))
                self._memory.prefetch(address, self._lanes * self._dtypes[i].itemsize)
            elif access == "strided" and crosses:
                # Each row prefetches the next cache line of another lane.
                lane = builder.integer("and", self._row, self._lanes - 1)
                address = builder.moved(addresses[i], lane, self._strides[i])
                self._memory.prefetch(builder.moved(address, self._lanes, row), 1)

    def _body(self, addresses: Addresses, ahead: int) -> list[Vector]:
        self._prefetch(addresses, ahead)
        elements = [
            self._memory.read(addresses[i], self._strides[i], dtype)
            for i, dtype in enumerate(self._program.inputs)
        ]
        return self._operations.run(self._program.body, self._scalars, elements)

    def _store(self, addresses: Addresses, results: Sequence[Vector]) -> None:
        remaining = iter(results)
        for i, dtype in enumerate(self._program.outputs, len(self._program.inputs)):
            parts = list(itertools.islice(remaining, 2 if dtype.kind == "c" else 1))
            self._memory.write(addresses[i], self._strides[i], dtype, parts)

    def _map(self, reduction: Reduction | None, outer: Addresses) -> None:
        with (
            self._pieces(0, self._vectors, self._tile) as tile,
            self._nest(self._inner, outer) as row,
            self._builder.loop(*tile) as vector,
        ):
            addresses = self._moved(row, self._start_of(vector), self._strides)
            if reduction is None:
                self._store(addresses, self._body(addresses, AHEAD))
            else:
                self._store(addresses, self._fold_in_registers(reduction, addresses))

    def _map_aligned(self, row: Addresses) -> None:
        """Map over a row. The second vector moves back, so no later store spans two cache lines."""
        builder, lanes = self._builder, self._lanes
        element = builder.integer("udiv", row[-1], self._dtypes[-1].itemsize)
        back = builder.integer("sub", 0, builder.integer("and", element, lanes - 1))
        with builder.loop(back, builder.integer("add", self._last_start, lanes), lanes) as start:
            start = builder.lesser(builder.greater(start, 0), self._last_start)
            addresses = self._moved(row, start, self._strides)
            self._store(addresses, self._body(addresses, AHEAD))

    def _fold_in_registers(self, reduction: Reduction, first: Addresses) -> list[Vector]:
        call = self._operations.call
        state = call(reduction.empty)
        with self._nest(self._reduced, first, state) as addresses:
            state[:] = call(reduction.add, state, self._body(addresses, AHEAD))
        return call(reduction.finish, state)

    def _reduce_lanes(self, reduction: Reduction, outer: Addresses) -> None:
        builder, call, lanes = self._builder, self._operations.call, self._lanes
        tree = Tree(builder, self._operations, self._memory, reduction)
        size = state_bytes(self._program, self._lanes)
        with (
            self._pieces(0, self._vectors, self._tile, tree.counter) as tile,
            self._nest(self._inner, outer, tree.counter) as row,
            self._pieces(*tile, LONGEST_CHAIN, tree.counter) as chain,
        ):
            state = call(reduction.empty)
            with builder.loop(*chain, carried=state) as vector:
                start = self._start_of(vector)
                values = self._body(self._moved(row, start, self._strides), AHEAD)
                before, state[:] = list(state), call(reduction.add, state, values)
                repeated = builder.integer("sub", builder.integer("mul", vector, lanes), start)
                # This loop runs once for a vector that has moved back, and never for the others.
                if_repeated = builder.loop(0, repeated, lanes, carried=state)
                # Masking every vector of a simple state costs less than that branch.
                with if_repeated if len(state) > 1 else nullcontext():
                    fresh, pairs = self._lanes_from(repeated), zip(state, before, strict=True)
                    state[:] = [builder.select(fresh, added, old) for added, old in pairs]
            tree.insert(self._scratch, size, state)
            tree.count()
        state = tree.total(self._scratch, size)
        for shift in (lanes >> n for n in range(1, lanes.bit_length())):
            picks = [(lane + shift) % lanes for lane in range(lanes)]
            state = call(reduction.merge, state, [builder.shuffle(v, v, picks) for v in state])
        self._store(outer, call(reduction.finish, state))

    def _lanes_from(self, lane: str) -> Vector:
        """Return a mask that is true in *lane* and in all later lanes."""
        builder, lanes = self._builder, self._lanes
        first = builder.splat(builder.value(f"trunc i64 {lane} to i8"), "i8", lanes)
        return builder.vector(f"icmp sle {first}, {constant(range(lanes), 'i8').name}", first, "i1")

    def _reduce_rows(self, reduction: Reduction, outer: Addresses) -> None:
        """Reduce across rows. Each lane has its own result, so each vector of a tile has a tree."""
        builder, call = self._builder, self._operations.call
        *planes, rows = self._reduced
        size = state_bytes(self._program, self._lanes)
        level_bytes = builder.integer("mul", self._tile, size)
        with (
            self._pieces(0, self._vectors, self._tile) as tile,
            self._nest(self._inner, outer) as kept,
        ):
            tree = Tree(builder, self._operations, self._memory, reduction)

            def root(vector: str) -> str:
                return builder.moved(self._scratch, builder.integer("sub", vector, tile[0]), size)

            with (
                self._nest(planes, kept, tree.counter) as plane,
                self._pieces(0, rows.length, ROWS_AT_ONCE, tree.counter) as chain,
            ):
                with builder.loop(*tile) as vector:
                    column = self._moved(plane, self._start_of(vector), self._strides)
                    state = call(reduction.empty)
                    with builder.loop(*chain, carried=state) as row:
                        values = self._body(self._moved(column, row, rows.strides), AHEAD_IN_ROWS)
                        state[:] = call(reduction.add, state, values)
                    tree.insert(root(vector), level_bytes, state)
                tree.count()
            with builder.loop(*tile) as vector:
                results = call(reduction.finish, tree.total(root(vector), level_bytes))
                self._store(self._moved(kept, self._start_of(vector), self._strides), results)
