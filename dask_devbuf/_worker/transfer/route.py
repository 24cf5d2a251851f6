"""Finds out, by trying, whether device memory can cross this worker's comms."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

import numpy as np
from distributed.comm import Comm, connect, listen
from distributed.comm.addressing import get_address_host, parse_address

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import serialized
from dask_devbuf._compat import ucxx
from dask_devbuf._compat.patches import Feature
from dask_devbuf._device.device import Device
from dask_devbuf._worker.transfer.landing import landing
from dask_devbuf._worker.transfer.links import Link

#: Large enough for UCX to use the protocol that it uses for real chunks.
PATTERN_BYTES = 2**20
PROBE_TIMEOUT = 10.0


class Route(NamedTuple):
    direct: bool
    reason: str
    #: The route has worked within this process, and has yet to be proved with each peer.
    is_provisional: bool = False

    @property
    def name(self) -> str:
        return "direct" if self.direct else "staged"


async def choose_route(option: str, link: Link, address: str) -> Route:
    """The route of a worker that listens at *address*. Raises if a forced one cannot work."""
    if option == "staged":
        return Route(False, "route='staged' was asked for")
    route = await _best_route(link, address)
    if option == "direct" and not route.direct:
        raise ValueError(f"route='direct' cannot work: {route.reason}")
    return route


async def _best_route(link: Link, address: str) -> Route:
    device, (scheme, _) = link.device, parse_address(address)
    feature = Feature.UCX_TRANSFERS if scheme in ucxx.SCHEMES else Feature.TRANSFERS
    if problem := feature.problem():
        return Route(False, problem)
    if not link.needs_device_frames:
        return Route(True, "every comm can send host memory")
    if scheme == "inproc":
        return Route(True, "the workers share one process")
    if scheme not in ucxx.SCHEMES:
        return Route(False, f"{scheme} cannot carry device memory; protocol='ucx' can")
    if problem := ucxx.direct_problem(needs_cuda=device.backend.identity() is not None):
        return Route(False, problem)
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            await _send_pattern(device, f"{scheme}://{get_address_host(address)}:0")
    except Exception as error:
        return Route(False, f"a test transfer of device memory failed: {error!r}")
    finally:
        device.pool.trim()
    return Route(True, "a test pattern crossed UCX from device memory", is_provisional=True)


async def _send_pattern(device: Device, address: str) -> None:
    """Send device memory to ourselves. The worker's listener is silent until it has started."""
    nbytes = min(PATTERN_BYTES, device.pool.limit // 4)
    # A new pattern each time, since the target may be memory that still holds the last one.
    pattern = np.random.default_rng().integers(0, 256, nbytes, dtype=np.uint8)
    sent = [Parcel.pack(device.upload(pattern), device).gapless(device).exported(device)]
    target = device.bytes_of(device.pool.allocate(nbytes), nbytes)

    async def send(comm: Comm) -> None:
        try:
            if sent:
                await comm.write({"data": serialized(sent.pop(), "cuda")})
                await comm.read()
        except OSError:
            pass  # The receiving side reports the failure.
        finally:
            comm.abort()

    listener = await listen(address, send)
    try:
        comm = await connect(listener.contact_address)
        try:
            with landing([device.backend.export_frame(target)]):
                await comm.read()
            await comm.write("OK")
        finally:
            await comm.close()
    finally:
        listener.stop()
        sent.clear()
    if not np.array_equal(device.to_numpy(target), pattern):
        raise OSError("the pattern arrived changed")
