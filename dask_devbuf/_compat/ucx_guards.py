"""Guards the listeners and the handshakes of UCX 1.21 and UCXX 0.52.

They use freed memory if a connection is given up during its handshake, or if a listener is
destroyed while a peer connects to it. Dask does both whenever a worker leaves. A listener also
answers on every address, whichever it is given.
"""

from __future__ import annotations

import asyncio
import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from distributed import Nanny, Scheduler, Worker
from distributed.comm import Comm
from distributed.comm.registry import get_backend

from dask_devbuf._compat import ucx_address
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._compat.ucxx import SCHEMES

#: How long closing an endpoint may take, in nanoseconds. It is what UCXX allows itself.
CLOSE_PERIOD = 10**10
#: How long a stopped listener turns peers away. Dask tries to connect for half as long.
LINGER_SECONDS = 60.0

#: The stopped listeners, by port.
_lingering: dict[int, Any] = {}


def guard_connections() -> None:
    """Guard the UCX listeners that this process has, and those that it starts from now on."""
    if problem := Feature.UCX_LISTENERS.problem():
        # Unguarded, a listener would take anyone's tasks on every address.
        for scheme in SCHEMES if "distributed_ucxx" in sys.modules else ():
            with suppress(ValueError):  # This release does not register the scheme.
                vars(get_backend(scheme))["get_listener"] = functools.partial(_refuse, problem)
        return
    _guard_listeners()
    module = Patch.UCX_SYNC.owner()
    if module.ucxx is None:  # UCX has not started.
        return
    _guard_handshakes()
    for server in (*Scheduler._instances, *Nanny._instances, *Worker._instances):
        for listener in server.listeners:
            if isinstance(listener, module.UCXXListener):
                _hold_late(server, listener)


def _refuse(problem: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(f"dask-devbuf cannot listen over UCX, since {problem}. Use TCP or TLS.")


@functools.cache
def _guard_listeners() -> None:
    Patch.UCX_LISTENER_START.wrap(ExitStack(), _start_listener)
    Patch.UCX_LISTENER_STOP.wrap(ExitStack(), _stop_listener)


@functools.cache
def _guard_handshakes() -> None:
    """Call this only once UCX has started, because importing ucxx fixes its settings."""
    if Feature.UCX_HANDSHAKES.is_on():
        Patch.UCX_HANDSHAKE.wrap_everywhere(ExitStack(), _shake_hands)


def _hold_late(server: Any, listener: Any) -> None:
    """Hold to its address a listener that started before the guards were applied."""
    if listener.ucxx_server is None or ucx_address.is_held(listener):
        return
    if addresses := ucx_address.addresses_of(listener.ip):
        own = [c for c in server._comms if not c.closed() and c.local_address == listener.address]
        ucx_address.hold(listener, addresses, own)


async def _shake_hands(shake: Callable[..., Any], endpoint: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await shake(endpoint, *args, **kwargs)
    except (asyncio.CancelledError, TimeoutError):
        # Only closing the endpoint ends the receive, whose buffer the traceback keeps until then.
        endpoint.close_blocking(period=CLOSE_PERIOD, max_attempts=1)
        raise


async def _start_listener(start: Callable[[Any], Any], listener: Any) -> None:
    if holder_of_the_port := _lingering.get(listener._input_port):
        _destroy(holder_of_the_port)
    addresses = ucx_address.addresses_of(listener.ip)
    # This never yields to the event loop, so no peer is served before the guards are on.
    await start(listener)
    _guard_handshakes()
    if addresses:
        ucx_address.hold(listener, addresses)


def _stop_listener(stop: Callable[[Any], None], listener: Any) -> None:
    server = listener.ucxx_server
    stop(listener)
    if server is not None:
        listener.ucxx_server, listener.comm_handler = server, _turn_away
        _lingering[server.port] = listener
        with suppress(RuntimeError):
            asyncio.get_running_loop().call_later(LINGER_SECONDS, _destroy, listener)


async def _turn_away(comm: Comm) -> None:
    comm.abort()


def _destroy(listener: Any) -> None:
    if listener.ucxx_server is not None:
        del _lingering[listener.port]
        listener.ucxx_server = None
