"""Holds a UCX listener to the address that it was given. UCXX binds it to every address.

Each connection is checked before Dask reads from it. Where the system allows, the kernel also
drops the packets for other addresses, so that UCX never sees them.
"""

from __future__ import annotations

import ctypes
import functools
import socket
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

import psutil
from distributed.comm import Comm, CommClosedError

from dask_devbuf._compat.ucxx import local_address_of

Addresses = frozenset[IPv4Address | IPv6Address]

SO_ATTACH_FILTER = 26
#: Instructions of classic BPF.
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
#: Where a filter finds a packet's IPv4 destination: 16 bytes past ``SKF_NET_OFF``.
DESTINATION = 2**32 - 2**20 + 16


def addresses_of(host: str) -> Addresses | None:
    """The addresses that *host* stands for, or None if that is all of them."""
    if not host:
        return None
    found = frozenset(ip_address(each[4][0]) for each in socket.getaddrinfo(host, None))
    return None if any(address.is_unspecified for address in found) else found


def hold(listener: Any, addresses: Addresses, comms: Iterable[Comm] = ()) -> None:
    """Have a started *listener* serve only *addresses*, and abort its *comms* to any other."""
    listener.on_connection = functools.partial(_admit, listener.on_connection, addresses)
    _drop_other_packets(listener.port, addresses)
    for comm in comms:
        if local_address_of(comm) not in addresses:
            comm.abort()


def is_held(listener: Any) -> bool:
    return "on_connection" in vars(listener)


async def _admit(greet: Callable[..., Any], addresses: Addresses, comm: Comm, *args: Any) -> None:
    if local_address_of(comm) not in addresses:
        comm.abort()
        raise CommClosedError("the peer did not connect to the listener's address")
    await greet(comm, *args)


def _drop_other_packets(port: int, addresses: Addresses) -> None:
    for entry in psutil.Process().net_connections("tcp4"):
        if entry.status == psutil.CONN_LISTEN and entry.laddr == ("0.0.0.0", port):
            with socket.fromfd(entry.fd, entry.family, entry.type) as listening:
                _restrict(listening, addresses)


def _restrict(listening: socket.socket, addresses: Addresses) -> None:
    try:
        _attach_filter(listening, [int(each) for each in addresses if each.version == 4])
    except OSError:
        # Recent kernels want CAP_NET_ADMIN for a filter on a TCP socket.
        if all(address.is_loopback for address in addresses):
            with suppress(OSError):
                listening.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _attach_filter(listening: socket.socket, destinations: list[int]) -> None:
    # An instruction is a code, how far to jump if true and if false, and an operand.
    program = [
        (LOAD_WORD, 0, 0, DESTINATION),
        *((JUMP_IF_EQUAL, len(destinations) - i, 0, each) for i, each in enumerate(destinations)),
        (RETURN, 0, 0, 0),  # Drop the packet.
        (RETURN, 0, 0, 2**32 - 1),  # Keep all of it.
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    listening.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, header)
