"""The sender's half of a transfer. `transfers` describes the exchange."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from dask.sizeof import sizeof
from dask.typing import Key
from distributed.comm import Comm
from distributed.utils import offload

from dask_devbuf._backends.hostmem import host_owner
from dask_devbuf._comm.find import device_parts, lease_behind, on_device
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import exported, serialized
from dask_devbuf._device.block import block_of
from dask_devbuf._device.copies import gapless_layout
from dask_devbuf._device.scheduler import DeviceScheduler

T = TypeVar("T")

#: A request ends its list of serializers with one of these. A worker without the plugin
#: never gets that far down the list.
DIRECT, STAGED = "devbuf-direct", "devbuf-staged"
#: Just before it, this and the name of the receiver's backend.
BACKEND = "devbuf-backend-"
#: On the host backend, a longer list of other things is not searched for arrays.
SEARCHED_ITEMS = 1024
#: Smaller host frames are not worth a block from a pool.
LANDING_FROM = 2**16
#: Larger copies leave the event loop.
OFFLOAD_FROM = 2**22

#: What a frame holds: device data as it is or staged, or the host part of a value.
DEVICE, PINNED, PLAIN = "device", "pinned", "plain"
#: Each frame's size and kind.
Offer = Sequence[tuple[int, str]]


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
        # Ours go first, or another frame of the same size would land in their memory.
        data = routed | {key: wrapped for key, wrapped in data.items() if key not in routed}
        return await self._comm.write({**message, "data": data}, serializers)

    def _for_others(self, values: dict[Key, Any]) -> dict[Key, Any]:
        """Anyone but a worker with the plugin and our backend gets staged, plain values."""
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
        ours, total, slow = {}, 0, False
        for key, value in values.items():
            if unified and _is_long_collection(value):
                continue
            parts = device_parts(value, scheduler._backend)
            sizes = list(map(sizeof, parts))
            if shared or (direct and unified and max(sizes, default=0) < LANDING_FROM):
                for part, nbytes in zip(parts, sizes, strict=True):
                    self.moved["direct" if on_device(part) else "staged"] += nbytes
            elif parts:
                ours[key] = value
                total += sum(sizes)
                slow = slow or any(map(self._may_block, parts))
        if not ours:
            return {}

        parcels = await offload(self._take_apart, ours) if slow else self._take_apart(ours)
        offer = [frame for parcel in parcels.values() for frame in _offer(parcel, direct)]
        ask = not unified and any(kind == DEVICE for _, kind in offer)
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
            for nbytes, kind in _offer(parcel, direct):
                if kind != PLAIN:
                    self.moved["direct" if kind == DEVICE else "staged"] += nbytes
        family = "cuda" if direct else "dask"
        return {key: serialized(exported(p, scheduler), family) for key, p in parcels.items()}

    def _may_block(self, part: Any) -> bool:
        """Whether making *part* ready could hold the event loop up."""
        memory = self._scheduler._memory
        large = isinstance(part, memory.backend.array_type) and sizeof(part) >= OFFLOAD_FROM
        if large and gapless_layout(part) is None:
            return True
        if memory.backend.unified:
            return False
        # A task can hold a buffer's lock while it waits for the loop to spill.
        lease = lease_behind(part, memory)
        return lease is not None and lease.history is not None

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
    staged = (not direct or isinstance(frame, memoryview) for frame in parcel.frames)
    return [
        *((f.nbytes, PINNED if s else DEVICE) for f, s in zip(parcel.frames, staged, strict=True)),
        *((e.nbytes, PINNED if _is_staged_buffer(e) else PLAIN) for e in parcel.extras),
    ]


def _is_staged_buffer(extra: memoryview) -> bool:
    return block_of(host_owner(extra)) is not None


def _is_long_collection(value: object) -> bool:
    return (
        isinstance(value, list | tuple | set)
        and len(value) > SEARCHED_ITEMS
        and not hasattr(next(iter(value)), "nbytes")
    )


async def run_copy(nbytes: int, copy: Callable[[], T]) -> T:
    return await offload(copy) if nbytes >= OFFLOAD_FROM else copy()
