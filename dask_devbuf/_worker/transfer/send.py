"""The sender's half of a transfer. `wire` describes the exchange."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.typing import Key
from distributed import Worker
from distributed.comm import Comm
from distributed.protocol import to_serialize
from distributed.protocol.serialize import Serialized, serialize_and_split
from distributed.sizeof import safe_sizeof

from dask_devbuf._comm.find import GLANCE, find_parts, part_bytes
from dask_devbuf._comm.parcel import MOST_SMALL_FRAMES, Parcel
from dask_devbuf._comm.serializers import serialized, values_are_complete
from dask_devbuf._device.layout import gapless_layout
from dask_devbuf._device.thread import Effort
from dask_devbuf._tracebacks import clean_up_after_transfer, collect_soon, drop_locals
from dask_devbuf._worker.memory.disk import SpillFile
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.memory.holders import Holder, RerunState
from dask_devbuf._worker.memory.store import ResultStore, serving
from dask_devbuf._worker.process import Process, off_loop
from dask_devbuf._worker.transfer import proof, wire
from dask_devbuf._worker.transfer.landing import complete_frames
from dask_devbuf._worker.transfer.links import Link

Values = dict[Key, Any]


class _GaveUp(Exception):
    """A serializer gave up its memory to end a deadlock, so the receiver must ask again."""


class Sender:
    """Answers requests for results. Use it on the worker's event loop only."""

    def __init__(
        self,
        worker: Worker,
        process: Process,
        link: Link,
        store: ResultStore,
        traffic: wire.Traffic,
    ) -> None:
        self._worker = worker
        self._process = process
        self._link = link
        self._store = store
        self._traffic = traffic
        #: By key, the serial of the transfer that gave up, while the request it yielded to waits.
        self._gave_way: dict[Key, int] = {}

    async def get_data(
        self,
        comm: Comm,
        keys: Collection[Key],
        who: str | None = None,
        serializers: Sequence[str] | None = None,
    ) -> Any:
        """Takes the place of Dask's ``get_data`` handler, and routes the data that it sends."""
        if self._gave_way and self._is_giving_way(keys):
            return {"status": "busy"}
        wanted = None
        if serializers and serializers[-1] in (wire.DIRECT, wire.STAGED):
            # A worker with another backend would take our arrays for its own kind.
            is_peer = wire.BACKEND + self._link.device.context.backend in serializers
            wanted, serializers = serializers[-1] if is_peer else None, wire.HOST_FAMILIES
        else:
            serializers = self._link.families_for_others(serializers)
        # A user's serializer may allocate. It can run again, but more room would not help it.
        holder = Holder(
            f"a transfer to {who or 'a client'}",
            rerun=RerunState(obstacle=None, had_empty_device=True),
        )
        reply: Any = Reply(comm, self._link, self._store, holder, wanted)
        was_serving, were_complete = serving.set(True), values_are_complete.set(True)
        try:
            with self._process.holding(holder):
                answer = await self._worker.get_data(reply, keys, who, serializers)
        except _GaveUp as error:
            drop_locals(error)
            self._gave_way.update(dict.fromkeys(keys, holder.serial))
            return {"status": "busy"}
        except BaseException as error:
            clean_up_after_transfer(error)
            if isinstance(error, Exception) and await self._process.faults.has_struck():
                # A broken connection makes the receiver look elsewhere, and not fail its tasks.
                comm.abort()
            raise
        finally:
            serving.reset(was_serving)
            values_are_complete.reset(were_complete)
        if reply.has_left_an_error:
            # Dask's handling of a serializer's error leaves the value in a reference cycle.
            collect_soon()
        self._traffic.count(reply.moved, time.perf_counter() - reply.start)
        return answer

    def _is_giving_way(self, keys: Collection[Key]) -> bool:
        is_outranked = self._process.arbiter.is_outranked
        self._gave_way = {k: serial for k, serial in self._gave_way.items() if is_outranked(serial)}
        return not self._gave_way.keys().isdisjoint(keys)


class Reply:
    """Takes the place of the comm in ``Worker.get_data``, to route the data that it writes."""

    def __init__(
        self, comm: Comm, link: Link, store: ResultStore, holder: Holder, wanted: str | None
    ) -> None:
        self.moved = {"direct": 0, "staged": 0}
        self.start = time.perf_counter()
        self.has_left_an_error = False
        self._comm = comm
        self._link = link
        self._device = link.device
        self._store = store
        self._holder = holder
        self._wanted = wanted
        self._footprints: dict[Key, Footprint] = {}
        self._added_fields: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: dict[str, Any], serializers: Sequence[str] | None) -> Any:
        data = message["data"]
        values = {key: wrapped.data for key, wrapped in data.items()}
        for key in values:
            if entry := self._store.entries.get(key):
                self._footprints[key] = entry.footprint
                self._holder.memory.blocks.append(entry.footprint.blocks)
        for key, value in values.items():
            if type(value) is SpillFile:
                values[key] = await off_loop(value.read)
        if self._wanted:
            routed = await self._for_peer(values)
        else:
            routed = await self._for_others(values, serializers)
        # Routed values go first, or another frame of the same size would land in their memory.
        data = routed | {key: wrapped for key, wrapped in data.items() if key not in routed}
        with complete_frames():
            return await self._comm.write(
                {**message, **self._added_fields, "data": data}, serializers
            )

    @property
    def _is_in_process(self) -> bool:
        return bool(self._comm.peer_address.startswith("inproc://"))

    async def _for_others(self, values: Values, serializers: Sequence[str] | None) -> Values:
        """Anyone but a worker with the plugin and our backend gets staged, plain values."""
        routed = {}
        for key, footprint in self._footprints.items():
            is_slow = self._link.is_slow_to_serialize(footprint)
            if is_slow:
                self.moved["staged"] += footprint.nbytes
            if type(values[key]) is Parcel or (is_slow and not self._is_in_process):
                args = values[key], footprint, serializers
                routed[key] = await off_loop(self._plain, *args, effort=Effort.WAIT)
        return routed

    @contextmanager
    def _leaving_errors_to_dask(self) -> Iterator[None]:
        """Swallow a serializer's error. Dask's own attempt fails too, and tells the receiver."""
        try:
            yield
        except Exception as error:
            drop_locals(error)
            if self._holder.rerun.gave_up:
                raise _GaveUp from None
            if self._device.backend.fault():
                raise
            self.has_left_an_error = True

    def _plain(self, value: Any, footprint: Footprint, serializers: Sequence[str] | None) -> Any:
        with self._leaving_errors_to_dask():
            if type(value) is Parcel:
                value = self._link.spilled_for_others(value)
            elif footprint.parts > MOST_SMALL_FRAMES and "pickle" in (serializers or ["pickle"]):
                parcel = Parcel.pack(value, self._device).to_host(self._device)
                value = serialized(parcel, "dask", deliver=True)
            if type(value) is Serialized:
                return value
            header, frames = serialize_and_split(value, serializers, on_error="raise")
            return Serialized({**header, "compression": (None,) * len(frames)}, frames)
        if type(value) is Parcel:
            return serialized(value, "dask", deliver=True)
        return to_serialize(value)

    async def _for_peer(self, values: Values) -> Values:
        direct = self._wanted == wire.DIRECT and self._device.direct
        ours, cost = self._choose(values, direct)
        routed: Values = {}
        if direct and self._is_in_process:
            # The peer shares the objects. Wrap them anew, since some were just read from disk.
            return {key: to_serialize(value) for key, value in ours.items()}
        if not ours:
            return routed
        parcels = await self._link.work(cost, self._pack, ours, effort=Effort.WAIT)
        offer = [frame for parcel in parcels.values() for frame in wire.offer_of(parcel, direct)]
        total = sum(nbytes for nbytes, _ in offer)
        ask = self._link.needs_device_frames and any(kind == wire.DEVICE for _, kind in offer)
        if ask or total >= wire.LANDING_FROM:
            await self._comm.write({"status": "offer", "frames": offer, "ask": ask})
        if ask:
            answer = await self._comm.read()
            direct = bool(answer)
            if answer == proof.PROVE:
                await self._add_sample(parcels)
        if not direct:
            parcels = await self._link.work(total, self._stage, parcels)
        for key, parcel in parcels.items():
            for nbytes, kind in wire.offer_of(parcel, direct):
                if kind != wire.PLAIN:
                    self.moved["direct" if kind == wire.DEVICE else "staged"] += nbytes
            self.moved["staged"] += parcel.inline_bytes
            routed[key] = serialized(parcel.exported(self._device), "cuda" if direct else "dask")
        return routed

    async def _add_sample(self, parcels: dict[Key, Parcel]) -> None:
        frames = (f for parcel in parcels.values() for f in parcel.exported(self._device).frames)
        first = next(filter(self._link.is_device_frame, frames))
        proof.note_transports(self._device, self._comm)
        sample = await self._link.work(0, proof.sample, self._device, first)
        self._added_fields[proof.PROVE] = tuple(sample)

    def _choose(self, values: Values, direct: bool) -> tuple[Values, float]:
        """The values that go as parcels, and the cost of packing them. Counts the others."""
        ours, cost, device = {}, 0.0, self._device
        shared = direct and self._is_in_process
        for key, value in values.items():
            footprint = self._footprints.get(key)
            if type(value) is Parcel:
                ours[key] = value
                self.moved["staged"] += value.array_bytes if shared else 0
            elif footprint and shared:
                self.moved["direct"] += footprint.nbytes
            elif footprint and (footprint.mutable or footprint.parts > MOST_SMALL_FRAMES):
                ours[key], cost = value, math.inf
            elif parts := find_parts(value, device, GLANCE):
                if shared or (direct and not self._link.is_worth_packing(parts)):
                    self.moved["direct"] += sum(part_bytes(part, device) for part in parts)
                else:
                    ours[key] = value
                    cost += self._bytes_to_copy(value, parts)
            elif footprint and footprint.parts:
                ours[key], cost = value, math.inf
        return ours, cost

    def _bytes_to_copy(self, value: Any, parts: list[Any]) -> int:
        """The bytes that packing copies: arrays with gaps, and whatever is not an array."""
        device = self._device
        arrays = filter(device.is_array, parts)
        with_gaps = sum(array.nbytes for array in arrays if gapless_layout(array) is None)
        if parts[0] is value:
            return with_gaps
        rest = safe_sizeof(value) - sum(part_bytes(part, device) for part in parts)
        return with_gaps + max(0, rest)

    def _pack(self, values: Values) -> dict[Key, Parcel]:
        parcels = {}
        for key, value in values.items():
            with self._leaving_errors_to_dask():
                parcels[key] = Parcel.pack(value, self._device).gapless(self._device)
        return parcels

    def _stage(self, parcels: dict[Key, Parcel]) -> dict[Key, Parcel]:
        return {key: parcel.to_host(self._device) for key, parcel in parcels.items()}
