"""What the plugin needs of UCXX that has no public name. tests/compat pins each."""

from __future__ import annotations

import asyncio
from typing import Any

from dask_devbuf._compat.patches import Patch

SCHEMES = ("ucx", "ucxx")

#: Shared memory between processes, and progress on a thread in place of a spinning loop.
TUNING = {
    "UCX_MM_ERROR_HANDLING": "y",
    "UCXPY_PROGRESS_MODE": "thread",
    "UCXPY_ENABLE_PYTHON_FUTURE": "1",
}


def is_ucx(address: str) -> bool:
    """Whether an *address*, or a protocol with or without its ``://``, is UCX's."""
    return address.partition("://")[0] in SCHEMES


async def handlers_done(listener: Any) -> None:
    """Wait until *listener* serves nobody. UCXX complains if it is stopped before that."""
    while listener.ucxx_server.active_clients:
        await asyncio.sleep(0.001)


def end_reading_on_close(cluster: Any) -> None:
    """Closing a comm may leave its read pending, and a cluster waits for that one for ever."""
    close = Patch.CLUSTER_STATUS_CLOSE.get(cluster)
    reading = cluster._watch_worker_status_task

    async def close_and_cancel() -> None:
        await close()
        if asyncio.current_task() is not reading and not reading.done():
            reading.cancel()
            await asyncio.wait([reading])
            cluster._watch_worker_status_task = None

    Patch.CLUSTER_STATUS_CLOSE.set(close_and_cancel, cluster)


def direct_problem(*, needs_cuda: bool) -> str | None:
    """Why the running UCX cannot carry device frames, or None if it may."""
    module = Patch.UCX_SYNC.owner()
    if module.multi_buffer:
        return "distributed-ucxx.multi-buffer allocates received frames outside the budget"
    # Without this check a send fails after its header has gone out, with no way back.
    if needs_cuda and not module.ucxx.core._get_ctx().context.cuda_support:
        return "UCX has no CUDA transport: add cuda_copy to UCX_TLS"
    return None
