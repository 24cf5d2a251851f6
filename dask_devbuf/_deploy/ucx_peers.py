"""Has a worker's nanny and scheduler guard their UCX listeners, since they get no plugin."""

from __future__ import annotations

import asyncio
import logging

from distributed import Worker
from distributed.core import Status, rpc
from distributed.protocol.pickle import dumps

from dask_devbuf._compat.ucx_guards import guard_connections
from dask_devbuf._compat.ucxx import is_ucx
from dask_devbuf._worker.agent import Agent

logger = logging.getLogger(__name__)

#: The event loop keeps only weak references to its tasks.
_requests: set[asyncio.Task[None]] = set()


def guard_peers(agent: Agent) -> None:
    """Send the requests in the background, since a worker may start before its scheduler."""
    worker = agent.worker
    peers = {}
    if is_ucx(nanny := str(worker.nanny)):
        peers[nanny] = "run"
    # A scheduler may listen on UCX beside the protocol that this worker reaches it by.
    if is_ucx(worker.address) or is_ucx(worker.scheduler.address):
        peers[worker.scheduler.address] = "run_function"
    for address, handler in peers.items():
        request = asyncio.create_task(_ask(worker, address, handler))
        _requests.add(request)
        request.add_done_callback(_requests.discard)


async def _ask(worker: Worker, address: str, handler: str) -> None:
    while worker.status in (Status.init, Status.running, Status.paused):
        try:
            async with rpc(address, connection_args=worker.connection_args) as peer:
                await getattr(peer, handler)(function=dumps(guard_connections))
        except OSError:
            await asyncio.sleep(1)
            continue
        except Exception as error:
            logger.error(
                "A UCX listener of the process at %s would answer on every address, because "
                "dask-devbuf could not guard it: %r. Start it with dask_devbuf.preload.",
                address,
                error,
            )
        return
