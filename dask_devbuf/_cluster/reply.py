"""The sender's half of a transfer. `transfers` describes the exchange."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dask.sizeof import sizeof
from dask.typing import Key
from distributed.comm import Comm
from distributed.utils import offload

from dask_devbuf._comm.contents import device_parts, on_device
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import exported, serialized
from dask_devbuf._device.scheduler import DeviceScheduler

T = TypeVar("T")

#: A request ends its list of serializers with one of these. A worker without the plugin
#: never gets that far down the list.
DIRECT, STAGED = "devbuf-direct", "devbuf-staged"
#: Smaller host frames are not worth a block from a pool.
LANDING_FROM = 2**16
#: Larger copies leave the event loop.
OFFLOAD_FROM = 2**22

#: A frame's size, and whether it is device memory.
Offer = Sequence[tuple[int, bool]]


class Reply:
    """Stands in for the comm in ``Worker.get_data``, to route the data that it writes."""

    def __init__(self, scheduler: DeviceScheduler, comm: Comm, wanted: str | None) -> None:
        self._comm = comm
        self._scheduler = scheduler
        self._wanted = wanted
        self.moved = {"direct": 0, "staged": 0}
        self.start = time.perf_counter()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    async def write(self, message: dict[str, Any], serializers: Sequence[str] | None) -> Any:
        data = message["data"]
        values = {key: wrapped.data for key, wrapped in data.items()}
        if self._wanted:
            routed = await self._for_peer(values)
        else:
            routed = self._for_others(values)
        return await self._comm.write({**message, "data": {**data, **routed}}, serializers)

    def _for_others(self, values: dict[Key, Any]) -> dict[Key, Any]:
        """A scheduler, a client or a worker without the plugin gets staged, plain values."""
        backend = self._scheduler._backend
        if backend.unified:
            return {}
        self.moved["staged"] = sum(map(sizeof, device_parts(list(values.values()), backend)))
        return {
            key: serialized(value, "dask", deliver=True)
            for key, value in values.items()
            if isinstance(value, Parcel)
        }

    async def _for_peer(self, values: dict[Key, Any]) -> dict[Key, Any]:
        scheduler, unified = self._scheduler, self._scheduler._backend.unified
        direct = self._wanted == DIRECT and scheduler.use_direct_comm()
        shared = direct and self._comm.peer_address.startswith("inproc://")
        ours, total = {}, 0
        for key, value in values.items():
            parts = device_parts(value, scheduler._backend)
            sizes = list(map(sizeof, parts))
            if shared or (direct and unified and max(sizes, default=0) < LANDING_FROM):
                for part, nbytes in zip(parts, sizes, strict=True):
                    self.moved["direct" if on_device(part) else "staged"] += nbytes
            elif parts:
                ours[key] = value
                total += sum(sizes)
        if not ours:
            return {}

        parcels = self._take_apart(ours)
        offer = [frame for parcel in parcels.values() for frame in _offer(parcel, direct)]
        ask = not unified and any(device for _, device in offer)
        if ask or total >= LANDING_FROM:
            await self._comm.write({"status": "offer", "frames": offer, "ask": ask})
        if ask:
            direct = await self._comm.read()
        if not direct:
            staging = dict(parcels)
            parcels = await run_copy(
                total, lambda: {k: p.to_host(scheduler) for k, p in staging.items()}
            )
            staging.clear()

        for parcel in parcels.values():
            for nbytes, device in _offer(parcel, direct):
                self.moved["direct" if device else "staged"] += nbytes
        family = "cuda" if direct else "dask"
        return {key: serialized(exported(p, scheduler), family) for key, p in parcels.items()}

    def _take_apart(self, values: dict[Key, Any]) -> dict[Key, Parcel]:
        parcels = {}
        for key, value in values.items():
            try:
                parcels[key] = Parcel.of(value, self._scheduler).gapless(self._scheduler)
            except Exception:
                # Dask's own attempt will fail too, and it reports that to the receiver.
                continue
        return parcels


def _offer(parcel: Parcel, direct: bool) -> Offer:
    frames = (*parcel.frames, *parcel.extras)
    return [(frame.nbytes, direct and not isinstance(frame, memoryview)) for frame in frames]


async def run_copy(nbytes: int, copy: Callable[[], T]) -> T:
    return await offload(copy) if nbytes >= OFFLOAD_FROM else copy()
