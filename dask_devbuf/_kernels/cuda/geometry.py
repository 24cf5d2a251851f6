"""The numbers that tell a kernel where its items are, and which of them each thread takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._kernels.target import Loop

#: Counts and offsets below this fit in 32 bits, with room for a block that runs past the end.
NARROW_LIMIT = 2**31 - 2**17


class Lanes(NamedTuple):
    """Which bits of a thread's index choose its kept item, and which its reduced items."""

    kept_shift: int
    kept: int
    reduced_shift: int
    reduced: int


class Geometry(NamedTuple):
    """The struct of this name in ``common.cuh`` describes the fields. Strides are in elements."""

    kept: int
    reduced: int
    columns: int
    rows: int
    lanes: Lanes
    groups: int
    span: int
    across: tuple[int, ...]
    down: tuple[int, ...]
    between_parts: tuple[int, ...]
    loops: tuple[Loop, ...]

    def as_argument(self, wide: bool) -> Any:
        """Pack the fields into an array of one element, which is how CuPy passes a struct."""
        bits = 64 if wide else 32
        numbers = [self.kept, self.reduced, self.columns, self.rows, *self.lanes]
        numbers += [self.groups, self.span, *self.across, *self.down, *self.between_parts]
        for loop in self.loops:
            numbers += [loop.length, *reciprocal(max(loop.length, 1), bits), *loop.strides]
        words = np.array([number % 2**bits for number in numbers], f"u{bits // 8}")
        return words.view((np.void, words.nbytes))


def reciprocal(divisor: int, bits: int) -> tuple[int, int]:
    """Return the multiplier and shift with which ``walk`` divides a number of ``bits - 1`` bits."""
    shift = (divisor - 1).bit_length()
    return 2 ** (bits + shift) // divisor + 1 - 2**bits, shift


def needs_wide_indices(loops: Sequence[Loop]) -> bool:
    """Whether the count of elements, or an offset into an array, needs 64 bits."""
    elements = 1
    reaches = [0] * len(loops[0].strides)
    for length, strides, _ in loops:
        elements *= max(length, 1)
        reaches = [reach + length * abs(s) for reach, s in zip(reaches, strides, strict=True)]
    return max(elements, *reaches) >= NARROW_LIMIT
