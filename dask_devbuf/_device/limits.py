"""Turns the options into the limits of a device's two pools."""

from __future__ import annotations

import logging

from dask.utils import format_bytes

from dask_devbuf._device.pool import GRANULE
from dask_devbuf._options import Options, to_bytes

logger = logging.getLogger(__name__)

AUTO_GPU_SHARE = 0.85
AUTO_HOST_SHARE = 0.60
AUTO_STAGING_SHARE = 0.10
#: If other processes leave too little of a GPU, an automatic limit is this share of what is free.
AUTO_FREE_SHARE = 0.90
#: A kernel on a chunk of this size outlasts the millisecond that Dask spends on its task.
CARD_CHUNK_BYTES = 2**30
#: A pool holds at least this many chunks of a size that we choose or advise.
CHUNKS_PER_POOL = 16


def choose_limits(
    options: Options,
    capacity: tuple[int, int] | None,
    host_memory: int,
    sharers: int = 1,
    usable: int | None = None,
) -> tuple[int, int]:
    """The device pool's limit and the staging limit, for one of *sharers* processes on a device.

    Without a GPU's *capacity*, an automatic pool is a share of the *usable* part of *host_memory*.
    """
    host = "the worker's memory limit"
    wanted = options.pool_limit
    if capacity is None:
        automatic = int(AUTO_HOST_SHARE * (usable or host_memory))
        pool = to_bytes("pool_limit", wanted or automatic, host_memory, host)
    elif wanted is not None:
        pool = to_bytes("pool_limit", wanted, capacity[1], "the GPU's memory")
    else:
        available, total = capacity
        pool = int(total * AUTO_GPU_SHARE / sharers)
        if pool > available:
            pool = int(available * AUTO_FREE_SHARE)
            logger.warning(
                "Other processes hold much of the GPU, so pool_limit is only %s. If this worker "
                "was restarted, its peers over UCX may still map its old pool: restart them too.",
                format_bytes(pool),
            )
    staging = AUTO_STAGING_SHARE if options.staging_limit is None else options.staging_limit
    return pool // GRANULE * GRANULE, to_bytes("staging_limit", staging, host_memory, host)
