"""Cuts a launch's loops into the items that threads read: packs where possible, or tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_devbuf._kernels.cuda.expressions import code_size
from dask_devbuf._kernels.cuda.form import PACK_BYTES, THREADS, TILE, Access
from dask_devbuf._kernels.program import LONGEST_CHAIN, Program
from dask_devbuf._kernels.target import Loop

#: The bytes that a thread tries to have in flight. A GPU of 132 multiprocessors that moves 3 TB/s
#: with a latency of 700 ns needs 16 KiB from each. This reaches that at an eighth of occupancy.
BYTES_IN_FLIGHT = 64
#: The most bytes that a thread holds in loaded elements, and again in states: 32 registers.
MOST_BYTES_HELD = 128
MOST_DEPTH = 8
#: The most machine instructions in all unrolled copies of a body. More is not bound by memory.
MOST_UNROLLED = 1000
#: With a shorter side, most threads of a tile would be idle.
SHORTEST_TILE_SIDE = TILE // 2
TILE_WIDTH = TILE * TILE // THREADS


class Items(NamedTuple):
    """How a launch is cut into items. The strides of the loops are in elements."""

    #: Innermost first. Packs lie along the first, and tiles along the first two.
    loops: tuple[Loop, ...]
    tiled: bool
    accesses: tuple[Access, ...]
    width: int
    depth: int
    states: int
    has_tail: bool

    def counted(self) -> list[Loop]:
        """Return the loops with their lengths counted in items, and their strides item to item."""
        loops = list(self.loops)
        for position in range(2 if self.tiled else 1):
            length, strides, reduced = loops[position]
            side = TILE if self.tiled else self.width
            count = -(-length // side) if self.tiled else length // side
            loops[position] = Loop(count, tuple(stride * side for stride in strides), reduced)
        return loops


def items_of(program: Program, loops: Sequence[Loop], misalignments: Sequence[int]) -> Items:
    """Choose the items. *loops* are innermost first, and *misalignments* as in `plan_of`."""
    loops = list(loops)
    loops.insert(0, loops.pop(_fastest_loop(loops, _leading_array(program, loops))))
    crossing = _crossing_loop(program, loops)
    if crossing:
        loops.insert(1, loops.pop(crossing))
        if _suits_tiles(program, loops):
            tiles = _tiles(program, loops.copy())
            if Access.TURNED in tiles.accesses:
                return tiles
        if loops[1].length < min(loops[0].length, SHORTEST_TILE_SIDE):
            # A warp then covers the short loop, and a stretch of the long one.
            loops[:2] = loops[1], loops[0]
    return _packs(program, loops, misalignments)


def single_elements(program: Program, loops: Sequence[Loop]) -> Items:
    """Return items of one element, which suit any strides, so a program needs only one kernel."""
    accesses = (Access.STRIDED,) * len(loops[0].strides)
    return Items(tuple(loops), False, accesses, 1, _depth(program, accesses, 1, 1), 1, False)


def _leading_array(program: Program, loops: Sequence[Loop]) -> int:
    """Choose the array whose order in memory the threads follow."""
    if not program.reduction:
        # Scattered writes cost more than scattered reads.
        return len(program.inputs)

    def nbytes(array: int) -> int:
        lengths = (loop.length for loop in loops if loop.strides[array])
        return program.inputs[array].itemsize * math.prod(lengths)

    return max(range(len(program.inputs)), key=nbytes, default=0)


def _fastest_loop(loops: Sequence[Loop], array: int) -> int:
    """Return the position of the loop with the smallest stride in *array*.

    The two loops of a sliding window tie. The kept one wins, so that threads need not merge.
    """
    moving = (position for position, loop in enumerate(loops) if loop.strides[array])
    return min(moving, key=lambda i: (abs(loops[i].strides[array]), loops[i].reduced), default=0)


def _crossing_loop(program: Program, loops: Sequence[Loop]) -> int:
    """Return the fastest loop of an input that is transposed relative to the first loop, or 0."""
    moving = (array for array in range(len(program.inputs)) if loops[0].strides[array])
    return next(filter(None, (_fastest_loop(loops, array) for array in moving)), 0)


def _state_bytes(program: Program) -> int:
    dtypes = program.reduction.empty.result_dtypes if program.reduction else ()
    return sum(max(dtype.itemsize, 4) for dtype in dtypes)


def _code_size(program: Program) -> int:
    return code_size(program.body) + (code_size(program.reduction.add) if program.reduction else 0)


def _suits_tiles(program: Program, loops: Sequence[Loop]) -> bool:
    held = sum(dtype.itemsize for dtype in program.inputs)
    if not (loops[0].reduced or loops[1].reduced):
        held = max(held, _state_bytes(program))
    # Without tiles, only an eighth of each read would be used, so tiles get higher limits.
    fits = TILE_WIDTH * held <= 4 * MOST_BYTES_HELD
    fits &= TILE_WIDTH * _code_size(program) <= 4 * MOST_UNROLLED
    return fits and min(loops[0].length, loops[1].length) >= SHORTEST_TILE_SIDE


def _tiles(program: Program, loops: list[Loop]) -> Items:
    if loops[0].reduced and not loops[1].reduced:
        # A thread stays in one column, so it needs only one state if the columns are kept.
        loops[:2] = loops[1], loops[0]
    across, down = loops[0].strides, loops[1].strides
    accesses = tuple(
        Access.TURNED
        if array < len(program.inputs) and 0 < abs(down[array]) < abs(across[array])
        else Access.STRIDED
        for array in range(len(across))
    )
    states = TILE_WIDTH if program.reduction and not loops[1].reduced else 1
    return Items(tuple(loops), True, accesses, TILE_WIDTH, 1, states, False)


def _packs(program: Program, loops: list[Loop], misalignments: Sequence[int]) -> Items:
    alone = all(loop.length == 1 for loop in loops[1:])
    takes_tail = alone and loops[0].reduced == bool(program.reduction)
    # The width ignores alignment, so that alignment cannot change the order of a sum.
    width = _widest_pack(program, loops[0])
    while not takes_tail and loops[0].length % width:
        width //= 2
    if width == 1:
        return single_elements(program, loops)

    def access(array: int, itemsize: int) -> Access:
        stride = loops[0].strides[array]
        if stride == 0 and array < len(program.inputs):
            return Access.REPEATED
        starts = [misalignments[array], *(loop.strides[array] * itemsize for loop in loops[1:])]
        aligned = not any(start % min(width * itemsize, PACK_BYTES) for start in starts)
        return Access.PACKED if stride == 1 and aligned else Access.STRIDED

    dtypes = (*program.inputs, *program.outputs)
    accesses = tuple(access(array, dtype.itemsize) for array, dtype in enumerate(dtypes))
    states = width if program.reduction and not loops[0].reduced else 1
    depth = _depth(program, accesses, width, states)
    return Items(tuple(loops), False, accesses, width, depth, states, takes_tail)


def _widest_pack(program: Program, loop: Loop) -> int:
    # A reduction's outputs are written once for many reads, so they do not limit the width.
    dtypes = program.inputs if program.reduction else (*program.inputs, *program.outputs)
    strides = loop.strides[: len(dtypes)]
    moving = [dtype.itemsize for dtype, stride in zip(dtypes, strides, strict=True) if stride]
    if not moving or not {0, 1}.issuperset(strides):
        return 1
    held = max(sum(moving), 0 if loop.reduced else _state_bytes(program))
    limits = PACK_BYTES // max(moving), MOST_BYTES_HELD // held
    return power_of_two_below(min(*limits, MOST_UNROLLED // _code_size(program)))


def _depth(program: Program, accesses: Sequence[Access], width: int, states: int) -> int:
    item_bytes = sum(
        dtype.itemsize * (1 if access is Access.REPEATED else width)
        for dtype, access in zip(program.inputs, accesses, strict=False)
    )
    item_bytes = max(item_bytes, 1)
    wanted = power_of_two_above(-(-BYTES_IN_FLIGHT // item_bytes))
    unrolled = MOST_UNROLLED // (width * _code_size(program))
    return power_of_two_below(min(wanted, MOST_DEPTH, unrolled, LONGEST_CHAIN * states // width))


def power_of_two_below(number: int) -> int:
    """Return the largest power of two that is at most *number*, or 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_of_two_above(number: int) -> int:
    """Return the smallest power of two that is at least *number*."""
    return 1 << max(number - 1, 0).bit_length()
