"""Cuts a launch's loops into the items that threads read: packs where possible, or tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dask_devbuf._kernels.cuda.expressions import code_size
from dask_devbuf._kernels.cuda.form import PACK_BYTES, THREADS, TILE, Access
from dask_devbuf._kernels.program import LONGEST_CHAIN, Program
from dask_devbuf._kernels.target import Loop

#: What a thread has in flight, if it can. A card of 132 multiprocessors that moves 3 TB/s with a
#: latency of 700 ns needs 16 KiB from each, which is then reached at an eighth of full occupancy.
BYTES_IN_FLIGHT = 64
#: What a thread may hold in loaded elements, and again in states: 32 registers.
MOST_BYTES_HELD = 128
MOST_DEPTH = 8
#: The instructions of all unrolled copies of a body. A longer one is not bound by memory.
MOST_UNROLLED = 1000
#: With a shorter side, most threads of a tile would be idle.
SHORTEST_TILE_SIDE = TILE // 2
TILE_WIDTH = TILE * TILE // THREADS


class Items(NamedTuple):
    """The strides of its loops are in elements."""

    #: Innermost first. Packs lie along the first, and tiles along the first two.
    loops: tuple[Loop, ...]
    tiled: bool
    accesses: tuple[Access, ...]
    width: int
    depth: int
    states: int
    has_tail: bool

    def counted(self) -> list[Loop]:
        """The loops, with steps of one item."""
        loops = list(self.loops)
        for position in range(2 if self.tiled else 1):
            length, strides, reduced = loops[position]
            side = TILE if self.tiled else self.width
            count = -(-length // side) if self.tiled else length // side
            loops[position] = Loop(count, tuple(stride * side for stride in strides), reduced)
        return loops


def items_of(program: Program, loops: Sequence[Loop], misalignments: Sequence[int]) -> Items:
    """*loops* are innermost first. *misalignments* are the addresses modulo `PACK_BYTES`."""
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
    """The items that suit any strides, so that a program needs only one kernel."""
    accesses = (Access.STRIDED,) * len(loops[0].strides)
    return Items(tuple(loops), False, accesses, 1, _depth(program, accesses, 1, 1), 1, False)


def _leading_array(program: Program, loops: Sequence[Loop]) -> int:
    """The array whose order in memory the threads follow."""
    if not program.reduction:
        # Scattered writes cost more than scattered reads.
        return len(program.inputs)

    def nbytes(array: int) -> int:
        lengths = (loop.length for loop in loops if loop.strides[array])
        return program.inputs[array].itemsize * math.prod(lengths)

    return max(range(len(program.inputs)), key=nbytes, default=0)


def _fastest_loop(loops: Sequence[Loop], array: int) -> int:
    """The position of the loop that takes the shortest steps through *array*.

    The two loops of a sliding window tie. The kept one wins, so that threads need not merge.
    """
    moving = (position for position, loop in enumerate(loops) if loop.strides[array])
    return min(moving, key=lambda i: (abs(loops[i].strides[array]), loops[i].reduced), default=0)


def _crossing_loop(program: Program, loops: Sequence[Loop]) -> int:
    """The fastest loop of an input that is transposed against the first loop; 0 if none is."""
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
    # The alternative is to use an eighth of each read, so tiles get more room than packs.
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
    # Alignment has no say in the width, and so none in the order in which a sum is added up.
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
    # A reduction's outputs are written once for many reads, so they have no say.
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
    """The largest that is at most *number*, and at least 1."""
    return 1 << max(number, 1).bit_length() - 1


def power_of_two_above(number: int) -> int:
    """The smallest that is at least *number*."""
    return 1 << max(number - 1, 0).bit_length()
