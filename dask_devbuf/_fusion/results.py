"""Memory for the NumPy arrays that kernels make.

Faulting in a fresh array's pages takes about as long as a kernel takes to fill them, so the
memory of results that have died is kept for the next ones. This memory is outside the device's
budget, like the arrays that NumPy would have made.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends import malloc
from dask_devbuf._backends.hostmem import ALIGNMENT, BYTE, address, host_view
from dask_devbuf._device.pool import BlockPool, Upstream

#: The share of the worker's memory limit that these results and their idle memory may take.
#: Beyond that share, NumPy allocates the results.
MEMORY_SHARE = 0.4
#: Below this size malloc is as quick.
SMALLEST_RECYCLED = 2**20
#: Idle memory is freed after one or two periods of this length without a request.
IDLE_SECONDS = 5


class HostResults:
    """A thread-safe pool of host memory for results."""

    def __init__(self, memory_limit: int) -> None:
        self._blocks: dict[int, NDArray[np.uint8]] = {}
        upstream = Upstream("results", self._allocate, self._free)
        self.pool = BlockPool(upstream, int(memory_limit * MEMORY_SHARE))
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
        # The array can outlive this object, so it keeps its own reference to the memory.
        return host_view(block.ptr, (block, self._blocks[block.ptr]), shape, dtype, None)

    def trim_if_unused(self) -> None:
        """Free idle memory if there has been no request since the last call."""
        requests = self.pool.stats().requests
        if requests == self._requests_seen and self.pool.trim():
            # The blocks have gone back to malloc, which must now return them to the system.
            malloc.trim()
        self._requests_seen = requests
