"""Chooses how a launch's loops are nested, and which of them runs along the vectors' lanes.

From the outside in, a kernel has `outer` loops, a loop over tiles of the vector loop, `inner`
loops, and the vectors of the tile. Between the last two, a reduction that keeps the vector loop has
its `reduced` loops. Tiling keeps the data that the inner loops reuse in the cache.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

from dask_devbuf._kernels.host.processor import this_processor
from dask_devbuf._kernels.nodes import part_dtype
from dask_devbuf._kernels.ops import FUNCTIONS
from dask_devbuf._kernels.program import LONGEST_CHAIN, Program
from dask_devbuf._kernels.target import Launch, Loop

#: The size of a cache line and of the widest register. Other processors use several registers.
VECTOR_BYTES = 64
#: Strided elements are moved one by one, so more lanes would only make more code.
MOST_STRIDED_LANES = 16
#: The shortest loops worth vectorising. A reduced loop needs more, as its lanes must be merged.
SHORTEST_KEPT, SHORTEST_REDUCED = 8, 32
#: The elements of a tile. Where an operand is strided, each may be in a cache line of its own.
STRIDED_TILE = 512
#: The bytes of a tile's states, at each level of a reduction's tree.
STATE_TILE_BYTES = 2**16

Access = Literal["contiguous", "constant", "strided"]


class Variant(NamedTuple):
    """Everything that a kernel's code depends on, and so the key of the kernel cache."""

    program: Program
    lanes: int
    #: How the vector loop moves through each input, and then each output.
    accesses: tuple[Access, ...]
    reduces_lanes: bool
    #: Whether each result folds so few elements that it needs no tree.
    is_short: bool
    #: Whether the last inner loop is long, and an operand is denser along it, as in a transpose.
    crosses: bool
    #: How many loops there are of each kind.
    outer: int
    inner: int
    reduced: int
    #: For the short rows of a tile: the operands whose next row is prefetched, rather than the rest
    #: of the current row. The stores of such a row are also aligned.
    next_rows: tuple[int, ...] | None = None


class Plan(NamedTuple):
    variant: Variant
    #: The vector loop, then the outer, the inner and the reduced ones.
    loops: tuple[Loop, ...]
    #: The vectors in a tile.
    tile: int
    scratch_bytes: int

    def arguments(self, addresses: Sequence[int], scalars: Sequence[bytes], scratch: int) -> bytes:
        """Pack the kernel's arguments, eight bytes each, in the order `KernelWriter` reads them."""
        numbers = [*addresses, scratch, self.tile]
        for loop in self.loops:
            numbers += [loop.length, *loop.strides]
        padded = (scalar.ljust(8, b"\0") for scalar in scalars)
        return struct.pack(f"{len(numbers)}q", *numbers) + b"".join(padded)

    def length_position(self, loop: Loop) -> int:
        """Return the position among the `arguments` of the length of *loop*, found by identity."""
        before = next(i for i, each in enumerate(self.loops) if each is loop)
        return len(loop.strides) + 2 + before * (1 + len(loop.strides))


def state_bytes(program: Program, lanes: int) -> int:
    """Return the bytes that a vector of states takes in scratch memory."""
    dtypes = program.reduction.empty.result_dtypes if program.reduction else ()
    return lanes * sum(dtype.itemsize for dtype in dtypes)


def plan(launch: Launch) -> Plan:
    program, loops = launch.program, list(launch.loops)
    position = _vector_position(loops)
    vector = loops.pop(position)
    operands = zip(vector.strides, (*program.inputs, *program.outputs), strict=True)
    accesses = tuple(_access(stride, dtype.itemsize) for stride, dtype in operands)
    lanes = _lanes(program, vector.length, strided="strided" in accesses)
    vectors = -(-vector.length // lanes)

    outer, inner, reduced = list[Loop](), list[Loop](), list[Loop]()
    for loop in loops:
        if vector.reduced:
            (inner if loop.reduced else outer).append(loop)
        elif loop.reduced:
            reduced.append(loop)
        else:
            (inner if _shares_cache_lines(loop, vector) else outer).append(loop)
    tile = vectors
    if any(_shares_cache_lines(loop, vector) for loop in (*inner, *reduced)):
        tile = min(tile, STRIDED_TILE // lanes)
    count = math.prod(loop.length for loop in launch.loops if loop.reduced)
    is_short = bool(reduced) and count <= LONGEST_CHAIN
    if reduced and not is_short:
        tile = min(tile, max(1, STATE_TILE_BYTES // state_bytes(program, lanes)))

    levels = 0 if is_short else count.bit_length()
    scratch = levels * state_bytes(program, lanes) * (tile if reduced else 1)
    counts = len(outer), len(inner), len(reduced)
    long_inner = [loop for loop in inner[-1:] if loop.length >= SHORTEST_REDUCED]
    crosses = any(_shares_cache_lines(loop, vector) for loop in long_inner)
    variant = Variant(program, lanes, accesses, vector.reduced, is_short, crosses, *counts)
    return Plan(variant, (vector, *outer, *inner, *reduced), tile, scratch)


def _vector_position(loops: Sequence[Loop]) -> int:
    """Choose the loop to vectorise: the innermost that is long enough, or else the longest."""
    for position, loop in reversed(list(enumerate(loops))):
        if loop.length >= (SHORTEST_REDUCED if loop.reduced else SHORTEST_KEPT):
            return position
    return max(range(len(loops)), key=lambda position: loops[position].length)


def _access(stride: int, itemsize: int) -> Access:
    return "contiguous" if stride == itemsize else "strided" if stride else "constant"


def _shares_cache_lines(loop: Loop, vector: Loop) -> bool:
    """Whether an operand's elements lie closer along *loop* than along the vector loop."""
    pairs = zip(loop.strides, vector.strides, strict=True)
    return any(0 < abs(stride) < abs(along) for stride, along in pairs)


def _lanes(program: Program, length: int, *, strided: bool) -> int:
    """Choose the lanes: at most *length*, since the last vector moves back to stay in the loop."""
    routines = (program.body, *(program.reduction or ()))
    dtypes = {each.dtype for routine in routines for each in routine.instructions}
    lanes: int = VECTOR_BYTES // max(part_dtype(dtype).itemsize for dtype in dtypes)
    if state_bytes(program, lanes) > this_processor().register_bytes // 2:
        # A variance's state would leave no registers to work in.
        lanes //= 2
    if any(each.op in FUNCTIONS for each in program.body.instructions):
        # A maths function is a chain of dependent instructions, so a second vector fills the gaps.
        lanes *= 2
    return min(lanes, MOST_STRIDED_LANES if strided else lanes, 1 << (length.bit_length() - 1))
