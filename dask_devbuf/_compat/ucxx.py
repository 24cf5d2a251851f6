"""What the plugin needs of UCXX that has no public name. tests/compat pins each."""

from __future__ import annotations

import asyncio
import ctypes
from typing import Any

from dask_devbuf._compat.patches import Patch

SCHEMES = ("ucx", "ucxx")

#: One copy between processes of a host, and progress on a thread in place of a spinning loop.
#: Shared memory is as quick, but a peer that is killed as it writes blocks the queue for good.
TUNING = {
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    "UCXPY_PROGRESS_MODE": "thread",
    "UCXPY_ENABLE_PYTHON_FUTURE": "1",
}
#: ``UCP_EP_ATTR_FIELD_TRANSPORTS``, and ``UCP_MAX_LANES``.
TRANSPORTS_FIELD = 8
MOST_LANES = 64


def is_ucx(address: str) -> bool:
    """Whether an *address*, or a protocol with or without its ``://``, is UCX's."""
    return address.partition("://")[0] in SCHEMES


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
    # Without it UCX would read a device address as the host's, and crash. UCXX's own
    # `cuda_support` looks only at the settings, and not at what has been loaded.
    if needs_cuda and not has_transport("cuda_copy"):
        return "UCX has no CUDA transport: it needs a build with CUDA, and cuda_copy in UCX_TLS"
    return None


def has_transport(name: str) -> bool:
    """Whether the running UCX may use that transport."""
    return f" {name}/" in Patch.UCX_SYNC.owner().ucxx.get_ucp_context_info()


class _Transport(ctypes.Structure):
    """``ucp_transport_entry_t``."""

    _fields_ = (("name", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointQuery(ctypes.Structure):
    """``ucp_ep_attr_t``, as far as its transports."""

    _fields_ = (
        ("wanted", ctypes.c_uint64),
        ("name_and_two_addresses", ctypes.c_char * (32 + 2 * 128)),
        ("transports", ctypes.POINTER(_Transport)),
        ("count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
    )


def transports_of(comm: Any) -> list[str]:
    """Those that UCX has connected an open *comm* by. UCXX has no call for this."""
    entries = (_Transport * MOST_LANES)()
    query = _EndpointQuery(TRANSPORTS_FIELD, b"", entries, MOST_LANES, ctypes.sizeof(_Transport))
    endpoint = ctypes.c_void_p(comm.ep.ucp_endpoint)
    # Its status is one byte.
    if (
        not endpoint
        or ctypes.PyDLL("libucp.so.0").ucp_ep_query(endpoint, ctypes.byref(query)) % 256
    ):
        return []
    return sorted({entry.name.decode() for entry in entries[: query.count]} - {"<unknown>"})
