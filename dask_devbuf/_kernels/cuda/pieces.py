"""Lays out the table with which one launch copies many strided pieces, of any dtypes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.cuda.code import CudaCode, template
from dask_devbuf._kernels.cuda.form import PACK_BYTES, THREADS
from dask_devbuf._kernels.cuda.geometry import NARROW_LIMIT
from dask_devbuf._kernels.pieces import CopyLoop, byte_loops

#: How many units each thread copies. A unit is one load of up to `PACK_BYTES`.
DEPTH = 4


class CopyForm(NamedTuple):
    """Everything that the copy kernel's code depends on."""

    loops: int
    #: Whether a piece has too many units for a count of 32 bits.
    wide: bool


class CopyTable(NamedTuple):
    form: CopyForm
    blocks: int
    #: The struct ``Piece`` in ``pieces.cuh`` describes a row.
    rows: NDArray[np.int64]


def code_of_copying(form: CopyForm) -> CudaCode:
    numbers = {"THREADS": THREADS, "DEPTH": DEPTH, "LOOPS": form.loops}
    lines = [f"constexpr int {name} = {number};" for name, number in numbers.items()]
    lines.append(f"using Count = unsigned {'long long' if form.wide else 'int'};")
    return CudaCode("\n".join([*lines, "", template("pieces"), ""]), ("--std=c++17",))


def table_of(pairs: Sequence[tuple[Any, Any]], address: Callable[[Any], int]) -> CopyTable:
    """Build the table for *pairs* of a target and a source, none of which is empty."""
    pieces = [_piece(target, source, address) for target, source in pairs]
    depth = max(len(loops) for *_, loops in pieces)
    rows, blocks, most = [], 0, 0
    for target, source, unit, loops in pieces:
        lengths, *strides = zip(*loops, *[(1, 0, 0)] * (depth - len(loops)), strict=True)
        units = math.prod(lengths)
        rows.append([blocks, target, source, unit, units, *lengths, *strides[0], *strides[1]])
        blocks, most = blocks + -(-units // (THREADS * DEPTH)), max(most, units)
    return CopyTable(CopyForm(depth, most >= NARROW_LIMIT), blocks, np.array(rows, np.int64))


def _piece(
    target: Any, source: Any, address: Callable[[Any], int]
) -> tuple[int, int, int, list[CopyLoop]]:
    """Return both addresses, the widest load that suits them, and the loops in such units."""
    (run, outer), starts = byte_loops(target, source), (address(target), address(source))
    unit = math.gcd(PACK_BYTES, run, *starts, *(n for _, *strides in outer for n in strides))
    inner = [] if run == unit and outer else [CopyLoop(run // unit, unit, unit)]
    return *starts, unit, inner + outer
