"""Everything that a kernel's code depends on. Lengths, strides and scalars are arguments."""

from __future__ import annotations

import functools
from dataclasses import dataclass, fields
from enum import Enum

from dask_devbuf._kernels.program import Program

#: The threads in a block. The templates need this to be a power of two.
THREADS = 256
WARP = 32
#: The side of a tile, in elements.
TILE = 32
#: The widest load or store.
PACK_BYTES = 16


class Access(Enum):
    """How a thread reads or writes its elements of one item in one array."""

    #: With one aligned load or store.
    PACKED = "PACKED"
    #: With one load, since the array is broadcast and they are all the same element.
    REPEATED = "REPEATED"
    #: One by one.
    STRIDED = "STRIDED"
    #: Through shared memory, since the array is transposed relative to the tile.
    TURNED = "TURNED"


@dataclass(frozen=True)
class Form:
    """A kernel's cache key. A kernel works on items: packs of adjacent elements, or tiles."""

    program: Program
    #: For each input and then each output.
    accesses: tuple[Access, ...]
    #: How many elements a thread takes from an item.
    width: int
    #: How many items a thread loads before it waits for the first.
    depth: int
    #: A thread's reduction states: `width` if its elements belong to different results, else 1.
    states: int
    kept_loops: int
    reduced_loops: int
    #: The positions among the loops of a tile's columns and rows. None for packs.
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
        """Cached, since each launch hashes its form several times and a program is long."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))
