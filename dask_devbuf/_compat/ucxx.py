"""The plugin's uses of UCXX's private names, other than patches. tests/compat pins each."""

from __future__ import annotations

import asyncio
import ctypes
import functools
import os
import socket
import sys
from ipaddress import IPv4Address, IPv6Address
from typing import Any

from dask_devbuf._compat.patches import Feature, Patch

SCHEMES = ("ucx", "ucxx")

#: These make UCX progress on a thread, and not by spinning. Shared memory and CMA stay off.
#: With shared memory, a peer that is killed as it writes blocks the queue for good. With CMA, a
#: receiver reads whatever the buffer holds after its sender has given up.
TUNING = {"UCXPY_PROGRESS_MODE": "thread", "UCXPY_ENABLE_PYTHON_FUTURE": "1"}
#: ``UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR``, ``UCP_EP_ATTR_FIELD_TRANSPORTS``, and ``UCP_MAX_LANES``.
LOCAL_ADDRESS_FIELD = 2
TRANSPORTS_FIELD = 8
MOST_LANES = 64


def is_ucx(address: str) -> bool:
    """Whether an *address*, or a protocol with or without its ``://``, is UCX's."""
    return address.partition("://")[0] in SCHEMES


def end_reading_on_close(cluster: Any) -> None:
    """Cancel the read on a *cluster*'s status comm when that closes, or the cluster hangs."""
    if not Feature.UCX_CLOSING.is_on(cluster):
        return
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
    """Whether the running UCX may use the transport called *name*."""
    return f" {name}/" in Patch.UCX_SYNC.owner().ucxx.get_ucp_context_info()


def keeps_ipc_mappings() -> bool:
    """Whether UCX runs here with CUDA IPC, and maps a peer's pool until this process ends."""
    is_running = getattr(sys.modules.get(Patch.UCX_SYNC.path), "ucxx", None) is not None
    unmaps = os.environ.get("UCX_CUDA_IPC_CACHE", "").lower() in ("n", "no", "off", "0")
    return is_running and not unmaps and has_transport("cuda_ipc")


class _Transport(ctypes.Structure):
    """``ucp_transport_entry_t``."""

    _fields_ = (("name", ctypes.c_char_p), ("device", ctypes.c_char_p))


class _EndpointQuery(ctypes.Structure):
    """``ucp_ep_attr_t``, as far as its transports."""

    _fields_ = (
        ("wanted", ctypes.c_uint64),
        ("name", ctypes.c_char * 32),
        ("local_address", ctypes.c_ubyte * 128),
        ("remote_address", ctypes.c_ubyte * 128),
        ("transports", ctypes.POINTER(_Transport)),
        ("count", ctypes.c_uint),
        ("entry_size", ctypes.c_size_t),
    )


def transports_of(comm: Any) -> list[str]:
    """The names of the UCX transports of an open *comm*. UCXX has no call for this."""
    entries, size = (_Transport * MOST_LANES)(), ctypes.sizeof(_Transport)
    query = _EndpointQuery(TRANSPORTS_FIELD, transports=entries, count=MOST_LANES, entry_size=size)
    if not _ask(comm, query):
        return []
    return sorted({entry.name.decode() for entry in entries[: query.count]} - {"<unknown>"})


def local_address_of(comm: Any) -> IPv4Address | IPv6Address | None:
    """The address that the peer of an open *comm* has connected to, or None if it has left."""
    query = _EndpointQuery(LOCAL_ADDRESS_FIELD)
    if not _ask(comm, query):
        return None
    sockaddr = bytes(query.local_address)
    if int.from_bytes(sockaddr[:2], sys.byteorder) == socket.AF_INET:
        return IPv4Address(sockaddr[4:8])
    address = IPv6Address(sockaddr[8:24])
    return address.ipv4_mapped or address


def _ask(comm: Any, query: _EndpointQuery) -> bool:
    """Have UCX fill *query* in, and return whether it has."""
    endpoint = ctypes.c_void_p(comm.ep.ucp_endpoint)
    # ucp_ep_query returns a status of one byte, which is 0 for success.
    return bool(endpoint) and not _libucp().ucp_ep_query(endpoint, ctypes.byref(query)) % 256


@functools.cache
def _libucp() -> ctypes.PyDLL:
    return ctypes.PyDLL("libucp.so.0")
