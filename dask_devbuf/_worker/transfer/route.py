"""Finds out, by trying, whether device memory can cross this worker's comms."""

from __future__ import annotations

import asyncio
from typing import NamedTuple

import numpy as np
from distributed.comm import Comm, connect, listen
from distributed.comm.addressing import get_address_host, parse_address

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import exported, serialized
from dask_devbuf._compat import ucxx as ucxx_internals
from dask_devbuf._device.copies import download, upload
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._worker.transfer.landing import landing

#: Large enough for UCX to use the protocol that it uses for real chunks.
PATTERN_BYTES = 2**20
PROBE_TIMEOUT = 10.0


class Route(NamedTuple):
    direct: bool
    reason: str

    @property
    def name(self) -> str:
        return "direct" if self.direct else "staged"


async def choose_route(option: str, scheduler: DeviceScheduler, address: str) -> Route:
    """The route of a worker that listens at *address*. Raises if a forced one cannot work."""
    if option == "staged":
        return Route(False, "route='staged' was asked for")
    route = await _best_route(scheduler, address)
    if option == "direct" and not route.direct:
        raise ValueError(f"route='direct' cannot work: {route.reason}")
    return route


async def _best_route(scheduler: DeviceScheduler, address: str) -> Route:
    scheme, _ = parse_address(address)
    if scheduler._backend.unified:
        return Route(True, "every comm can send host memory")
    if scheme == "inproc":
        return Route(True, "the workers share one process")
    if scheme not in ucxx_internals.SCHEMES:
        return Route(False, f"{scheme} cannot carry device memory; protocol='ucx' can")
    needs_cuda = hasattr(scheduler._backend.array_type, "__cuda_array_interface__")
    if problem := ucxx_internals.direct_problem(needs_cuda=needs_cuda):
        return Route(False, problem)
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            await _send_pattern(scheduler, f"{scheme}://{get_address_host(address)}:0")
    except Exception as error:
        return Route(False, f"a test transfer of device memory failed: {error!r}")
    finally:
        scheduler.pool.trim()
    return Route(True, "a test pattern crossed UCX from device memory")


async def _send_pattern(scheduler: DeviceScheduler, address: str) -> None:
    """The worker's own listener answers nobody until it has started, so use another."""
    memory = scheduler._memory
    nbytes = min(PATTERN_BYTES, memory.pool.limit // 4)
    pattern = np.random.default_rng(0).integers(0, 256, nbytes, dtype=np.uint8)
    sent = [
        exported(Parcel.of(upload(scheduler, pattern), scheduler).gapless(scheduler), scheduler)
    ]
    target = memory.device_bytes(memory.pool._allocate(nbytes), nbytes)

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
            with landing([memory.backend.export_frame(target)]):
                await comm.read()
            await comm.write("OK")
            await ucxx_internals.handlers_done(listener)
        finally:
            await comm.close()
    finally:
        listener.stop()
        sent.clear()
    if not np.array_equal(download(scheduler, target, pinned=False)[1], pattern):
        raise OSError("the pattern arrived changed")
