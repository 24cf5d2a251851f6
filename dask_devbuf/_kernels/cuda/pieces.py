"""Lays out the table with which one launch copies many strided pieces, of any dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.cuda.form import PACK_BYTES, THREADS
from dask_devbuf._kernels.cuda.geometry import NARROW_LIMIT
from dask_devbuf._kernels.cuda.source import Source, template

#: The units that each thread copies.
DEPTH = 4

#: A length, and the strides of the target and of the source in bytes.
_Loop = tuple[int, int, int]


class Copying(NamedTuple):
    """What the kernel is compiled for."""

    loops: int
    #: Whether a piece has too many units for a count of 32 bits.
    wide: bool


class Table(NamedTuple):
    form: Copying
    blocks: int
    #: The struct ``Piece`` in ``pieces.cuh`` describes a row.
    rows: NDArray[np.int64]


def source_of_copying(form: Copying) -> Source:
    numbers = {"THREADS": THREADS, "DEPTH": DEPTH, "LOOPS": form.loops}
    lines = [f"constexpr int {name} = {number};" for name, number in numbers.items()]
    lines.append(f"using Count = unsigned {'long long' if form.wide else 'int'};")
    return Source("\n".join([*lines, "", template("pieces"), ""]), ("--std=c++17",))


def table_of(pairs: Sequence[tuple[Any, Any]], address: Callable[[Any], int]) -> Table:
    """For targets and their sources, none of which is empty."""
    pieces = [_piece(target, source, address) for target, source in pairs]
    depth = max(len(loops) for *_, loops in pieces)
    rows, blocks, most = [], 0, 0
    for target, source, unit, loops in pieces:
        lengths, *strides = zip(*loops, *[(1, 0, 0)] * (depth - len(loops)), strict=True)
        units = math.prod(lengths)
        rows.append([blocks, target, source, unit, units, *lengths, *strides[0], *strides[1]])
        blocks, most = blocks + -(-units // (THREADS * DEPTH)), max(most, units)
    return Table(Copying(depth, most >= NARROW_LIMIT), blocks, np.array(rows, np.int64))


def _piece(
    target: Any, source: Any, address: Callable[[Any], int]
) -> tuple[int, int, int, list[_Loop]]:
    """The two addresses, the widest load that suits them, and the loops in such units."""
    axes = zip(target.shape, target.strides, source.strides, strict=True)
    # The innermost loop is over the bytes that lie together on both sides.
    loops: list[_Loop] = [(target.itemsize, 1, 1)]
    for length, *strides in sorted((x for x in axes if x[0] > 1), key=lambda x: abs(x[1])):
        inner, *steps = loops[-1]
        if strides == [inner * step for step in steps]:
            loops[-1] = inner * length, steps[0], steps[1]
        else:
            loops.append((length, strides[0], strides[1]))
    (run, _, _), *outer = loops
    starts = address(target), address(source)
    unit = math.gcd(PACK_BYTES, run, *starts, *(step for _, *steps in outer for step in steps))
    return *starts, unit, outer if run == unit and outer else [(run // unit, unit, unit), *outer]
