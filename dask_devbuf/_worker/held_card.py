"""Refuses to start a worker on a GPU whose memory a dead worker's pool still occupies.

The driver frees no memory that a peer has mapped through CUDA IPC, and UCX keeps its mappings.
"""

from __future__ import annotations

from dask.utils import format_bytes

from dask_devbuf._backends.protocol import Gpu
from dask_devbuf._compat import ucxx
from dask_devbuf._device.limits import AUTO_FREE_SHARE

#: At least this share of a limit that the user has set must be free.
LEAST_OF_LIMIT = 0.75
#: Automatic pools leave less than this share of a card free.
LEAST_OF_CARD = 0.25


def refuse_shrunken_pool(gpu: Gpu, limit: int, *, is_automatic: bool) -> None:
    if not ucxx.keeps_ipc_mappings() or gpu.adopts_pool():
        return
    free, total = gpu.capacity() or (limit, limit)
    if is_shrunken(limit, free, total, is_automatic=is_automatic):
        raise ValueError(
            f"only {format_bytes(free)} of the GPU's {format_bytes(total)} is free. If a worker "
            "has died on this GPU, its peers still map its pool through CUDA IPC: restart them, "
            "and then this one. If the memory is in use, set a pool_limit that fits"
        )


def is_shrunken(limit: int, free: int, total: int, *, is_automatic: bool) -> bool:
    if not is_automatic:
        return free < limit * LEAST_OF_LIMIT
    # `choose_limits` cuts a limit that does not fit to AUTO_FREE_SHARE of what is free, and rounds.
    return free < total * LEAST_OF_CARD and limit >= free * (AUTO_FREE_SHARE - 0.01)
