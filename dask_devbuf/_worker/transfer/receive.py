"""The receiver's half of a transfer. `wire` describes the exchange."""

from __future__ import annotations

import asyncio
import math
import time
import weakref
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.core import clean_exception, send_recv

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.skeleton import SMALL_BYTES
from dask_devbuf._device.pool import current_payer
from dask_devbuf._timesheet import (
    AS_SENT,
    NO_ROOM,
    OWN_ROUTE,
    Cause,
    Cost,
    Timesheet,
    begin_step,
    current_clock,
)
from dask_devbuf._tracebacks import clean_up_after_transfer
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.process import Process
from dask_devbuf._worker.transfer import proof, wire
from dask_devbuf._worker.transfer.landing import landing
from dask_devbuf._worker.transfer.links import Link
from dask_devbuf._worker.transfer.messages import Unloaded, taking_unloaded

#: After a direct transfer from a peer has failed, its data is staged for so many seconds.
DISTRUST_SECONDS = 60.0


class Receiver:
    """Fetches results from other workers. Use it on the worker's event loop only."""

    def __init__(
        self,
        worker: Worker,
        process: Process,
        link: Link,
        store: ResultStore,
        traffic: wire.Traffic,
        proofs: proof.Proofs,
        timesheet: Timesheet,
    ) -> None:
        self._worker = worker
        self.process = process
        self._link = link
        self._store = store
        self._traffic = traffic
        self._proofs = proofs
        self._timesheet = timesheet
        self._distrusted: dict[str, float] = {}

    async def fetch(
        self, stock: Any, rpc: Any, keys: Collection[Key], peer: str, **options: Any
    ) -> Any:
        """Takes the place of Dask's ``get_data_from_worker``, which is *stock*."""
        self._hold_until_stored(Holder(f"a transfer from {peer}"))
        clock = self._timesheet.fetch()
        token = current_clock.set(clock)
        try:
            return await self._fetch(stock, rpc, keys, peer, **options)
        except Exception as error:
            if await self.process.faults.has_struck():
                # Dask retries after an OSError. Any other error would fail the dependent tasks.
                raise OSError("this worker's device has had a fault") from error
            raise
        finally:
            clock.stop()
            current_clock.reset(token)

    async def _fetch(
        self, stock: Any, rpc: Any, keys: Collection[Key], peer: str, **options: Any
    ) -> Any:
        # A user who restricts the serializers, as for security, must not get pickled parcels.
        is_restricted = rpc.serializers or rpc.deserializers or options.get("serializers")
        with taking_unloaded():
            if is_restricted:
                response = await stock(rpc, keys, peer, **options)
            else:
                response = await self._ask(keys, peer)
        if response["status"] == "OK":
            await self.settle(response["data"], shared=peer.startswith("inproc://"))
        return response

    def _hold_until_stored(self, holder: Holder) -> None:
        """Register *holder* until Dask's own callback has stored this asyncio task's result."""

        def release(_: object) -> None:
            self.process.arbiter.remove(holder)
            self._store.unpin(())

        running = asyncio.current_task()
        assert running is not None
        running.add_done_callback(release)
        self.process.arbiter.add(holder)
        self._store.pin(())
        current_payer.set(holder)

    async def _ask(self, keys: Collection[Key], peer: str) -> Any:
        now, rpc, device = time.monotonic(), self._worker.rpc, self._link.device
        self._distrusted = {who: end for who, end in self._distrusted.items() if end > now}
        is_trusted = peer not in self._distrusted and peer not in self._proofs.refuted
        route = wire.DIRECT if device.direct and is_trusted else wire.STAGED
        families = ["cuda", *wire.HOST_FAMILIES, wire.BACKEND + device.context.backend, route]
        comm = await rpc.connect(peer)
        comm.name = "Ephemeral Worker->Worker for gather"
        try:
            request: Any = {"op": "get_data", "keys": keys, "who": self._worker.address}
            response = await send_recv(comm, serializers=None, deserializers=families, **request)
            if response["status"] == "offer":
                response = await self._accept(comm, peer, response["frames"], response["ask"])
            if response["status"] == "uncaught-error":
                raise clean_exception(**response)[1] or RuntimeError(response)
            if response["status"] == "OK":
                await comm.write("OK")
            return response
        except BaseException as error:
            # The other side may be in the middle of a message.
            comm.abort()
            response = None
            clean_up_after_transfer(error)
            raise
        finally:
            rpc.reuse(peer, comm)
            # A logged error keeps this frame, and a broken comm keeps what it was reading into.
            del comm

    async def _accept(self, comm: Comm, peer: str, offer: wire.Offer, ask: bool) -> Any:
        direct, frames = await self._link.work(0, self._reserve, offer)
        self._traffic.fallbacks += not direct
        if not direct:
            begin_step(Cost(Cause.STAGED, NO_ROOM))
        elif wire.is_mostly_staged(offer):
            begin_step(Cost(Cause.STAGED, AS_SENT if self._link.device.direct else OWN_ROUTE))
        is_first = ask and direct and peer not in self._proofs.transports
        samples = [f for f in frames if self._link.is_device_frame(f)][:1] if is_first else []
        try:
            if ask:
                await comm.write(proof.PROVE if samples else direct)
            with landing(frames):
                del frames
                response = await comm.read()
            if samples and (sent := response.pop(proof.PROVE, None)):
                device = self._link.device
                evidence = samples.pop(), proof.Sample(*sent), proof.note_transports(device, comm)
                await self._link.work(0, self._proofs.judge, device, peer, *evidence)
            return response
        except Exception:
            if ask and direct:
                # Dask will ask again, and the same failure must not repeat for ever.
                self._distrusted[peer] = time.monotonic() + DISTRUST_SECONDS
                self._traffic.fallbacks += 1
            raise

    def _reserve(self, offer: wire.Offer) -> tuple[bool, list[Any]]:
        """Whether *offer* fits as it is, and memory for its frames, staged if it does not."""
        if (frames := self._link.reserve(offer)) is not None:
            return True, frames
        staged = [(n, wire.PINNED if kind == wire.DEVICE else kind) for n, kind in offer]
        return False, self._link.reserve(staged) or []

    async def settle(self, data: dict[Key, Any], *, shared: bool = False) -> None:
        """Load what has arrived in *data* where it has room, and leave the rest as parcels."""
        cost, keys = 0.0, []
        for key, value in data.items():
            if type(value) is Parcel:
                is_small = len(value.skeleton or b"") < SMALL_BYTES
                cost += self._link.bytes_to_upload(value) if is_small else math.inf
            elif type(value) is Unloaded:
                cost = math.inf
            elif not (shared and self.process.device.pool.stats().in_use):
                continue
            keys.append(key)
        if keys:
            await self._link.work(cost, self._settle, data, keys)
        for key in keys:
            if type(data[key]) is Parcel:
                self._keep_store_for(data[key])

    def _keep_store_for(self, parcel: Parcel) -> None:
        """Keep the store in place while *parcel* lives, or a task could get it still packed."""
        loop, store = asyncio.get_running_loop(), self._store

        def release() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(store.unpin, ())

        store.pin(())
        weakref.finalize(parcel, release)

    async def settle_scattered(self, data: dict[Key, Any]) -> None:
        self._store.pin(())
        try:
            with self.process.holding(Holder("scattered data")):
                await self.settle(data)
        finally:
            self._store.unpin(())

    def _settle(self, data: dict[Key, Any], keys: list[Key]) -> None:
        device = self._link.device
        for key in keys:
            value = data[key]
            if type(value) is Unloaded:
                value = value.as_parcel(device)
            if type(value) is Parcel:
                value = self._link.settle(value)
            if type(value) is not Parcel:
                self.process.surveys.expect(key, value, Footprint.survey(value, device))
            data[key] = value
