"""One worker's copy of a StretchedBuffer, and the exchange of ranges between copies."""

from __future__ import annotations

import asyncio
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle
import numpy as np
from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import BYTE, address
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import serialized
from dask_devbuf._compat.wrapping import put
from dask_devbuf._device import ordering
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.layout import Layout, flat_bytes
from dask_devbuf._device.storage import storage_of
from dask_devbuf._stretched.ranges import Ranges
from dask_devbuf._worker.agent import Agent, agents
from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.rerun import watch_as_input
from dask_devbuf._worker.transfer.landing import complete_frames, landing

#: How often a copy asks the scheduler whether its client is still there.
WATCH_SECONDS = 1.0


def find_replica(worker: Worker, name: str) -> Replica:
    try:
        replica: Replica = agents[worker.address].replicas[name]
    except KeyError:
        raise RuntimeError(
            f"worker {worker.address} has no copy of this StretchedBuffer: "
            "it is closed, or the worker joined or restarted after it was made"
        ) from None
    return replica


class Replica:
    """A device copy and its host mirror. Coroutines run on the event loop, the rest on threads."""

    def __init__(self, agent: Agent, size: int, dtype: np.dtype[Any], ranges: Ranges) -> None:
        self.agent = agent
        self.ranges = ranges
        self._device = agent.device
        self._work = agent.link.work
        self._own = agent.worker.address
        self._buffer = DeviceBuffer(size, dtype, scheduler=agent.threads.scheduler)
        self._storage = storage_of(self._buffer)
        self._mirror = agent.device.host_block(self._buffer.nbytes)
        self.whole = slice(0, self._buffer.nbytes)
        #: `allgather` may bypass the mirror, which is then refreshed before either copy is used.
        self._mirror_is_behind = False
        self._lock = threading.Lock()
        self._mirror[...] = 0
        self.write_to_device()

    def device_array(self) -> Array:
        self.catch_up()
        watch_as_input(self._buffer)
        return self._buffer.array()

    def host_array(self) -> NDArray[Any]:
        self.catch_up()
        watch_as_input(self._mirror)
        return self._mirror.view(self._buffer.dtype)

    def set(self, values: NDArray[Any]) -> None:
        self._mirror_is_behind = False
        self._mirror[...] = flat_bytes(values)
        self.write_to_device()

    def run(self, call: bytes) -> object:
        # Loaded here, so that device arrays among the arguments can wait for room.
        func, args = cloudpickle.loads(call)
        return func(self.device_array(), *self.ranges[self._own], *args)

    def get(self, first: str) -> NDArray[Any]:
        """Download this worker's range. The worker *first* sends all, to cover unowned elements."""
        span = self.whole if self._own == first else self._span(self._own)
        return self._device.to_numpy(self._device_bytes(span)).view(self._buffer.dtype)

    def catch_up(self) -> None:
        with self._lock:
            if self._mirror_is_behind:
                self._download(self.whole)
                self._mirror_is_behind = False

    def write_to_device(self) -> None:
        self.catch_up()
        self._upload(self.whole)

    def read_from_device(self) -> None:
        self.catch_up()
        self._download(self._span(self._own))

    def _span(self, worker: str) -> slice:
        start, stop = self.ranges[worker]
        return slice(start * self._buffer.dtype.itemsize, stop * self._buffer.dtype.itemsize)

    def _device_bytes(self, span: slice) -> Array:
        return self._storage.peek(span.start, span.stop)

    def _download(self, span: slice) -> None:
        self._device.order_read(self._device_bytes(span), self._device.downloads)
        self._device.download_into(self._mirror[span], self._buffer.ptr + span.start)

    def _upload(self, span: slice) -> None:
        ordering.order(self._storage.live_block(), self._device.uploads, write=True)
        self._device.upload_into(self._buffer.ptr + span.start, self._mirror[span])

    async def register(self, name: str) -> None:
        """Register as *name*, until closed or until the scheduler drops the key of that name."""
        worker = self.agent.worker
        self.agent.replicas[name] = self
        if "devbuf_range" not in worker.handlers:
            put(self.agent.undo, worker.handlers, "devbuf_range", _range_handler(worker))
        self._watcher = asyncio.create_task(self._watch(name))

    async def _watch(self, name: str) -> None:
        try:
            while agents.get(self._own) is self.agent:
                await asyncio.sleep(WATCH_SECONDS)
                with suppress(OSError):
                    if not (await self.agent.worker.scheduler.who_has(keys=[name]))[name]:
                        break
        finally:
            self._drop(name)

    def _drop(self, name: str) -> None:
        self.agent.replicas.pop(name, None)
        self._buffer.close()
        self._mirror = np.empty(0, BYTE)

    async def close(self, name: str) -> None:
        self._drop(name)
        self._watcher.cancel()

    async def send(self, comm: Comm, span: slice, *, on_device: bool, direct: bool) -> None:
        """Write the bytes *span*, from the device copy or from the mirror."""
        device, start = self._device, time.perf_counter()
        nbytes = span.stop - span.start
        direct = direct and device.direct
        if direct:
            parcel = await self._work(
                0, Parcel.pack(self._device_bytes(span), device).gapless, device
            )
        else:
            if on_device:
                await self._work(nbytes, self._download, span)
            elif self._mirror_is_behind:
                await self._work(self._buffer.nbytes, self.catch_up)
            parcel = Parcel(None, None, [Layout((nbytes,), BYTE)], [self._mirror[span].data])
        frames = serialized(parcel.exported(device), "cuda" if direct else "dask")
        with complete_frames():
            await comm.write({"status": "OK", "data": frames})
        # TCP still reads the memory after `write` returns.
        await comm.read()
        route = "direct" if direct else "staged"
        self.agent.traffic.count({route: nbytes}, time.perf_counter() - start)

    def foreign_spans(self) -> dict[str, slice]:
        return {worker: self._span(worker) for worker in self.ranges if worker != self._own}

    async def receive(self, name: str, spans: dict[str, slice], *, on_device: bool) -> None:
        """Fetch a span of bytes from each of some workers, into the device copy or the mirror."""
        if on_device:
            await self._work(0, self._storage.live_block().settle)
        elif self._mirror_is_behind:
            await self._work(self._buffer.nbytes, self.catch_up)
        others = [owner for owner, span in spans.items() if span.start < span.stop]
        fetches = [self._receive_from(name, owner, spans[owner], on_device) for owner in others]
        # Wait for every fetch before raising, so that none writes after the call has returned.
        outcomes = await asyncio.gather(*fetches, return_exceptions=True)
        self._mirror_is_behind |= on_device
        lost = []
        for owner, outcome in zip(others, outcomes, strict=True):
            if isinstance(outcome, BaseException):
                traceback.clear_frames(outcome.__traceback__)
                lost.append(f"the range of worker {owner} did not arrive: {outcome!r}")
        if lost:
            raise RuntimeError("; ".join(lost))

    async def _receive_from(self, name: str, owner: str, span: slice, on_device: bool) -> None:
        backend, direct = self._device.backend, on_device and self._device.direct
        rpc = self.agent.worker.rpc
        # Take views only once connected: a dead owner may be retried until long after `close`.
        comm = await rpc.connect(owner)
        try:
            device, mirror = self._device_bytes(span), self._mirror[span]
            request = {"name": name, "span": (span.start, span.stop), "on_device": on_device}
            await comm.write({"op": "devbuf_range", "reply": True, "direct": direct, **request})
            # If the owner answers a direct request with staged data, that lands in the mirror.
            with landing([backend.export_frame(device), mirror.data] if direct else [mirror.data]):
                response = await comm.read()
            if response["status"] != "OK":
                raise RuntimeError(response["exception_text"])
            (frame,) = response["data"].frames
            await self._work(mirror.nbytes * (not direct), self._place, frame, span, on_device)
            await comm.write("OK")
        except BaseException:
            comm.abort()
            raise
        finally:
            rpc.reuse(owner, comm)

    def _place(self, frame: Any, span: slice, on_device: bool) -> None:
        """Copy a received *frame* into *span*, unless it was received in place."""
        backend, target = self._device.backend, self._buffer.ptr + span.start
        there = backend.import_frame(frame) if on_device else None
        if there is not None:
            source, queue = backend.locate(there)[0], self._device.uploads
            if source != target:
                backend.copy(target, source, there.nbytes, queue.stream)
                queue.synchronize()
            return
        arrived = np.frombuffer(frame, BYTE)
        if address(arrived) != address(self._mirror[span]):
            self._mirror[span] = arrived
        if on_device:
            self._upload(span)


def _range_handler(worker: Worker) -> Callable[..., Any]:
    async def send_range(comm: Comm, name: str, span: Any, on_device: bool, direct: bool) -> Status:
        await find_replica(worker, name).send(
            comm, slice(*span), on_device=on_device, direct=direct
        )
        return Status.dont_reply

    return send_range


async def _as_a_task(agent: Agent, func: Callable[..., Any], *args: Any) -> Any:
    with agent.process.holding(Holder("a call of a StretchedBuffer")):
        return await agent.threads.call(func, *args)


async def create(
    name: str, size: int, dtype: np.dtype[Any], ranges: Ranges, dask_worker: Worker
) -> None:
    agent = agents.get(dask_worker.address)
    if agent is None:
        raise RuntimeError(f"worker {dask_worker.address} does not have the DevbufPlugin")
    replica = await _as_a_task(agent, Replica, agent, size, dtype, ranges)
    await replica.register(name)


async def call(name: str, method: str, *args: Any, dask_worker: Worker) -> Any:
    """Run a synchronous method of the replica *name* on a thread, accounted for like a task."""
    replica = find_replica(dask_worker, name)
    try:
        return await _as_a_task(replica.agent, getattr(replica, method), *args)
    except Exception as error:
        # The traceback would otherwise keep the device copy past `close`, until garbage collection.
        traceback.clear_frames(error.__traceback__)
        raise


async def allgather(name: str, dask_worker: Worker) -> None:
    replica = find_replica(dask_worker, name)
    await replica.receive(name, replica.foreign_spans(), on_device=True)


async def combine(name: str, dask_worker: Worker) -> None:
    replica = find_replica(dask_worker, name)
    await replica.receive(name, replica.foreign_spans(), on_device=False)


async def copy_mirror(name: str, source: str, dask_worker: Worker) -> None:
    replica = find_replica(dask_worker, name)
    if source != dask_worker.address:
        await replica.receive(name, {source: replica.whole}, on_device=False)


async def close(name: str, dask_worker: Worker) -> None:
    agent = agents.get(dask_worker.address)
    if agent and (replica := agent.replicas.get(name)):
        await replica.close(name)
