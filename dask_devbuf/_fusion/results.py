"""Memory for the NumPy arrays that kernels make.

Faulting in a fresh array's pages takes about as long as a kernel takes to fill them, so the
memory of results that have died is kept for the next ones. It is outside the device's budget,
as the arrays that NumPy would have made are.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends import malloc
from dask_devbuf._backends.hostmem import ALIGNMENT, BYTE, address, host_view
from dask_devbuf._device.pool import BlockPool, Upstream

#: The share of the worker's memory limit that such results and their idle memory may take.
#: Beyond it they are NumPy's own arrays.
MEMORY_SHARE = 0.4
#: malloc does as well below this.
SMALLEST_RECYCLED = 2**20
#: Idle memory is given back once no kernel has asked for any in this time, or in twice this.
IDLE_SECONDS = 5


class HostResults:
    """Thread-safe."""

    def __init__(self, memory_limit: int) -> None:
        self._blocks: dict[int, NDArray[np.uint8]] = {}
        source = Upstream("results", self._allocate, self._free)
        self.pool = BlockPool(source, int(memory_limit * MEMORY_SHARE))
        self._requests_seen = 0

    def _allocate(self, nbytes: int) -> int:
        block = np.empty(nbytes + ALIGNMENT, BYTE)
        ptr = -(-address(block) // ALIGNMENT) * ALIGNMENT
        self._blocks[ptr] = block
        return ptr

    def _free(self, ptr: int, nbytes: int) -> None:
        del self._blocks[ptr]

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        block = self.pool.try_allocate(nbytes) if nbytes >= SMALLEST_RECYCLED else None
        if block is None:
            return np.empty(shape, dtype)
        # The array can outlive this object, and so holds the memory itself.
        return host_view(block.ptr, (block, self._blocks[block.ptr]), shape, dtype, None)

    def trim_if_unused(self) -> None:
        """Call this every `IDLE_SECONDS`."""
        requests = self.pool.stats().requests
        if requests == self._requests_seen and self.pool.trim():
            # The blocks have only gone back to malloc.
            malloc.trim()
        self._requests_seen = requests
