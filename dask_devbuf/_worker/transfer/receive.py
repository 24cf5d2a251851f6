"""Moves results between workers, choosing the route for each transfer.

The receiver names the route that it can take. Before it sends, the sender offers the
sizes of its frames, so that the receiver can set memory aside for them. An offer of
device frames needs an answer: with no room for them, the receiver asks for them staged.
"""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.core import clean_exception, send_recv
from distributed.protocol.utils import host_array

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._compat.distributed import put
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._worker.failures import drop_locals
from dask_devbuf._worker.memory.arbiter import Pressure
from dask_devbuf._worker.memory.store import serving
from dask_devbuf._worker.transfer.landing import landing
from dask_devbuf._worker.transfer.send import (
    BACKEND,
    DEVICE,
    DIRECT,
    LANDING_FROM,
    PINNED,
    PLAIN,
    STAGED,
    Offer,
    Reply,
    run_copy,
)

HOST_FAMILIES = ("dask", "pickle", "error")
#: Arrivals that would fill the pool beyond this share wait on the host.
ARRIVAL_SHARE = 0.9
#: After a direct transfer from a peer has failed, its data is staged for so many seconds.
DISTRUST_SECONDS = 60.0
#: Seconds from a failed transfer to a garbage collection, which serves all that fail meanwhile.
COLLECT_AFTER = 0.5


class Transfers:
    """One worker's side of its transfers. Use it on the event loop only."""

    #: Bytes, and seconds, by route.
    sent: dict[str, int]
    seconds: dict[str, float]
    #: Fetches that were meant to be direct and were staged, or that failed.
    fallbacks: int

    def __init__(
        self, undo: ExitStack, worker: Worker, scheduler: DeviceScheduler, pressure: Pressure
    ) -> None:
        self.sent = {"direct": 0, "staged": 0}
        self.seconds = {"direct": 0.0, "staged": 0.0}
        self.fallbacks = 0
        self.scheduler = scheduler
        self._worker = worker
        self._pressure = pressure
        self._backend_tag = BACKEND + scheduler.context.backend
        self._collection: asyncio.TimerHandle | None = None
        self._distrusted: dict[str, float] = {}
        put(undo, worker.handlers, "get_data", self._get_data)

    def count(self, moved: dict[str, int], seconds: float) -> None:
        """Record a transfer of so many bytes by each route."""
        for route, nbytes in moved.items():
            if nbytes:
                self.sent[route] += nbytes
                self.seconds[route] += seconds * nbytes / sum(moved.values())

    async def _get_data(
        self,
        comm: Comm,
        keys: Collection[Key],
        who: str | None = None,
        serializers: Sequence[str] | None = None,
    ) -> Any:
        wanted = None
        if serializers and serializers[-1] in (DIRECT, STAGED):
            # A worker with another backend would take our arrays for its own kind.
            wanted = serializers[-1] if self._backend_tag in serializers else None
            serializers = HOST_FAMILIES
        elif not self.scheduler._backend.unified:
            serializers = [name for name in serializers or HOST_FAMILIES if name != "cuda"]
        reply: Any = Reply(self.scheduler, comm, wanted)
        token = serving.set(True)
        try:
            with self._pressure.transferring():
                answer = await self._worker.get_data(reply, keys, who, serializers)
        except BaseException as error:
            self._clean_up_after(error)
            raise
        finally:
            serving.reset(token)
        self.count(reply.moved, time.perf_counter() - reply.start)
        return answer

    async def fetch(self, keys: Collection[Key], peer: str) -> Any:
        """Dask's ``get_data_from_worker``, for this worker."""
        now, rpc = time.monotonic(), self._worker.rpc
        self._distrusted = {who: end for who, end in self._distrusted.items() if end > now}
        direct = self.scheduler.use_direct_comm() and peer not in self._distrusted
        comm = await rpc.connect(peer)
        comm.name = "Ephemeral Worker->Worker for gather"
        route = DIRECT if direct else STAGED
        try:
            response = await send_recv(
                comm,
                op="get_data",
                keys=keys,
                who=self._worker.address,
                serializers=None,
                deserializers=["cuda", *HOST_FAMILIES, self._backend_tag, route],
            )
            with self._pressure.transferring():
                if response["status"] == "offer":
                    response = await self._accept(comm, peer, response["frames"], response["ask"])
                if response["status"] == "uncaught-error":
                    raise clean_exception(**response)[1] or RuntimeError(response)
                if response["status"] == "OK":
                    await comm.write("OK")
                    await self._open(response["data"])
            return response
        except BaseException as error:
            # The other side may be in the middle of a message.
            comm.abort()
            response = None
            self._clean_up_after(error)
            raise
        finally:
            rpc.reuse(peer, comm)
            # A logged error keeps this frame, and a broken comm keeps what it was reading into.
            del comm

    def _clean_up_after(self, error: BaseException) -> None:
        """Dask's log keeps the *error*, and a broken comm keeps its frames in a cycle."""
        drop_locals(error)
        # The socket's own error leads, through its callers' frames, to the stream's buffer.
        if (real_error := getattr(error.__cause__, "real_error", None)) is not None:
            real_error.__traceback__ = None
        if self._collection is None:
            self._collection = asyncio.get_running_loop().call_later(COLLECT_AFTER, self._collect)

    def _collect(self) -> None:
        self._collection = None
        gc.collect()

    async def _accept(self, comm: Comm, peer: str, offer: Offer, ask: bool) -> Any:
        frames = self._reserve(offer)
        direct = frames is not None
        if frames is None:
            self.fallbacks += 1
            frames = self._reserve([(n, PINNED if kind == DEVICE else kind) for n, kind in offer])
        try:
            if ask:
                await comm.write(direct)
            with landing(frames or ()):
                del frames
                return await comm.read()
        except Exception:
            if ask and direct:
                # Dask will ask again, and the same failure must not repeat for ever.
                self._distrusted[peer] = time.monotonic() + DISTRUST_SECONDS
                self.fallbacks += 1
            raise

    def _has_room(self, nbytes: int) -> bool:
        stats = self.scheduler.pool.stats()
        return stats.in_use + nbytes <= stats.limit * ARRIVAL_SHARE and not self._pressure.short

    def _reserve(self, offer: Offer) -> list[Any] | None:
        """Memory for the frames of *offer*; None if a device has no room for its part."""
        memory, frames = self.scheduler._memory, []
        must_fit = not memory.backend.unified
        device_bytes = sum(nbytes for nbytes, kind in offer if kind == DEVICE)
        if must_fit and device_bytes and not self._has_room(device_bytes):
            return None
        for nbytes, kind in offer:
            small = nbytes < LANDING_FROM and not (kind == DEVICE and must_fit)
            if not nbytes or (small and not (device_bytes and must_fit)):
                continue
            if kind != DEVICE:
                pinned = None if small or kind == PLAIN else memory.try_pinned(nbytes)
                # Frames are matched by size and in order, so each needs its place.
                frames.append(host_array(nbytes) if pinned is None else pinned.data)
            elif lease := memory.pool._try_allocate(nbytes):
                frames.append(memory.backend.export_frame(memory.device_bytes(lease, nbytes)))
            elif must_fit:
                return None
            else:
                frames.append(host_array(nbytes))
        return frames

    async def _open(self, data: dict[Key, object]) -> None:
        """Replace each parcel in *data* by its value, if that has room on the device."""
        keys = [key for key, value in data.items() if isinstance(value, Parcel)]
        if not keys:
            return
        copied = sum(_host_frame_bytes(data[key], self.scheduler) for key in keys)

        def open_all() -> None:
            for key in keys:
                data[key] = self._open_one(data[key])

        await run_copy(copied, open_all)

    def _open_one(self, parcel: Any) -> object:
        scheduler = self.scheduler
        needed = _host_frame_bytes(parcel, scheduler)
        if scheduler._backend.unified:
            return parcel.open(scheduler, make_room=False)
        if not needed or self._has_room(needed):
            # Dask would hang on an error here. The task that needs the value will meet it.
            with suppress(Exception):
                return parcel.open(scheduler, make_room=False)
        return parcel.to_host(scheduler)


def _host_frame_bytes(parcel: Any, scheduler: DeviceScheduler) -> int:
    """How much of *parcel* must be copied to reach the pool."""
    memory = scheduler._memory
    arrays = ((frame, memory.backend.import_frame(frame)) for frame in parcel.frames)
    return sum(f.nbytes for f, a in arrays if a is None or not memory.owns(memory.lease(a)))
