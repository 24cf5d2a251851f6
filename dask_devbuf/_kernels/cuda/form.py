"""All that decides a kernel's code. Lengths, strides and scalars are its arguments instead."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields
from enum import Enum

from dask_devbuf._kernels.program import Program

#: In a block. The templates also rely on its being a power of two.
THREADS = 256
WARP = 32
#: The side of a tile, in elements.
TILE = 32
#: The widest load or store.
PACK_BYTES = 16


class Access(Enum):
    """How a thread gets at its elements of one item in one array."""

    #: With one aligned load or store.
    PACKED = "PACKED"
    #: They are all the same element.
    REPEATED = "REPEATED"
    #: One by one.
    STRIDED = "STRIDED"
    #: By way of shared memory, since the array is transposed against the tile.
    TURNED = "TURNED"


@dataclass(frozen=True)
class Form:
    """A kernel works through items, which are either packs of neighbouring elements or tiles."""

    program: Program
    #: For each input and then each output.
    accesses: tuple[Access, ...]
    #: The elements that a thread takes from an item.
    width: int
    #: The items that a thread has in flight.
    depth: int
    #: The states that a thread has: `width` if its elements are of different results, else 1.
    states: int
    kept_loops: int
    reduced_loops: int
    #: Of a tile's columns and of its rows, the position among the loops. None for packs.
    tile_loops: tuple[int, int] | None
    #: Whether elements may be left over after the last pack.
    has_tail: bool
    #: Whether offsets or counts need 64 bits.
    wide: bool
    flushes_denormals: bool

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The cache of kernels asks several times for each launch, and a program is long."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))
