"""Keeps UCX 1.21 and UCXX 0.52 from crashing a process whose peers come and go.

They use freed memory if a connection is given up during its handshake, or if a listener is
destroyed while a peer connects to it. Dask does both whenever a worker leaves.
"""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from distributed.comm import Comm

from dask_devbuf._compat.patches import Patch

#: How long closing an endpoint may take, in nanoseconds. It is what UCXX allows itself.
CLOSE_PERIOD = 10**10
#: How long a stopped listener turns peers away. Dask tries to connect for half as long.
LINGER_SECONDS = 60.0

#: The stopped listeners, by port.
_lingering: dict[int, Any] = {}


@functools.cache
def guard_connections() -> None:
    """Call this only once the process uses UCX, which reads its settings as it is imported."""
    for_good, listener_class = ExitStack(), Patch.UCX_SYNC.owner().UCXXListener
    Patch.UCX_HANDSHAKE.wrap_everywhere(for_good, _shake_hands)
    Patch.UCX_LISTENER_START.wrap(for_good, _start_listener, listener_class)
    Patch.UCX_LISTENER_STOP.wrap(for_good, _stop_listener, listener_class)


async def _shake_hands(shake: Callable[..., Any], endpoint: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return await shake(endpoint, *args, **kwargs)
    except (asyncio.CancelledError, TimeoutError):
        # Only closing ends the receive. Until then, the error's traceback keeps its buffer.
        endpoint.close_blocking(period=CLOSE_PERIOD, max_attempts=1)
        raise


async def _start_listener(start: Callable[[Any], Any], listener: Any) -> None:
    if holder_of_the_port := _lingering.get(listener._input_port):
        _destroy(holder_of_the_port)
    await start(listener)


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
