"""What differs in a transfer between the host backend and a device with memory of its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from dask_devbuf._comm.find import block_behind, part_bytes
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.serializers import serialized
from dask_devbuf._device.kinds import HostDevice, SeparateDevice
from dask_devbuf._device.thread import Effort
from dask_devbuf._worker.memory import policy
from dask_devbuf._worker.memory.footprint import Footprint
from dask_devbuf._worker.process import Process, off_loop
from dask_devbuf._worker.transfer.wire import DEVICE, HOST_FAMILIES, LANDING_FROM, PLAIN, Offer

T = TypeVar("T")

#: On the host backend, larger copies leave the event loop.
OFFLOAD_FROM = 2**22
#: An array outside the pool must be this large to gain more from landing than an offer costs.
UNPOOLED_LANDING_FROM = 2**18


class Link(ABC):
    """A *peer* is a worker that has the plugin, and the same backend as this one."""

    #: Whether direct data needs a comm that carries device memory, and room in the pool.
    needs_device_frames: bool

    def __init__(self, process: Process) -> None:
        self.device = process.device
        self._arbiter = process.arbiter

    @abstractmethod
    async def work(
        self, nbytes: float, func: Callable[..., T], *args: Any, effort: Effort = Effort.FREE_ONLY
    ) -> T:
        """Call *func*, which copies about *nbytes* at most, where it cannot hold the loop up."""

    @abstractmethod
    def is_worth_packing(self, parts: list[Any]) -> bool:
        """Whether a value with these *parts* should go to a peer as a parcel."""

    @abstractmethod
    def families_for_others(self, asked: Sequence[str] | None) -> Sequence[str] | None:
        """The serializers to use for a receiver that is not a peer."""

    @abstractmethod
    def is_slow_to_serialize(self, footprint: Footprint) -> bool:
        """Whether Dask's own serializers would copy a result with this *footprint*, or block."""

    @abstractmethod
    def spilled_for_others(self, parcel: Parcel) -> Any:
        """A spilled result, in a form that anyone can load."""

    @abstractmethod
    def reserve(self, offer: Offer) -> list[Any] | None:
        """Memory for the frames of *offer*; None if there is no room for its device frames."""

    @abstractmethod
    def settle(self, parcel: Parcel) -> object:
        """The value of a *parcel* that has arrived; or, with no room, the parcel on the host."""

    def bytes_to_upload(self, parcel: Parcel) -> int:
        arrays = ((frame, self.device.backend.import_frame(frame)) for frame in parcel.frames)
        return sum(f.nbytes for f, a in arrays if a is None or not self.device.is_resident(a))

    def is_device_frame(self, frame: Any) -> bool:
        """Whether *frame* has any bytes, and those lie in the device's own memory."""
        return bool(frame.nbytes) and self.device.array_behind(frame) is not None

    def _device_frame(self, nbytes: int) -> Any:
        block = self.device.pool.try_allocate(nbytes)
        return block and self.device.backend.export_frame(self.device.bytes_of(block, nbytes))

    def _host_frame(self, nbytes: int, kind: str) -> Any:
        is_plain = kind == PLAIN or nbytes < LANDING_FROM
        pinned = None if is_plain else self.device.try_pinned(nbytes)
        return (np.empty(nbytes, np.uint8) if pinned is None else pinned).data


class HostLink(Link):
    needs_device_frames = False

    async def work(
        self, nbytes: float, func: Callable[..., T], *args: Any, effort: Effort = Effort.FREE_ONLY
    ) -> T:
        if nbytes < OFFLOAD_FROM:
            return func(*args)
        return await off_loop(func, *args, effort=effort)

    def is_worth_packing(self, parts: list[Any]) -> bool:
        device = self.device
        return any(
            part_bytes(part, device)
            >= (LANDING_FROM if block_behind(part, device) else UNPOOLED_LANDING_FROM)
            for part in parts
        )

    def families_for_others(self, asked: Sequence[str] | None) -> Sequence[str] | None:
        return asked

    def is_slow_to_serialize(self, footprint: Footprint) -> bool:
        return footprint.mutable

    def spilled_for_others(self, parcel: Parcel) -> Any:
        return parcel.deliver()

    def reserve(self, offer: Offer) -> list[Any]:
        frames = []
        for nbytes, kind in offer:
            if nbytes >= LANDING_FROM:
                frame = self._device_frame(nbytes) if kind == DEVICE else None
                # Frames are matched by size and in order, so each needs its place.
                frames.append(frame or self._host_frame(nbytes, PLAIN if kind == DEVICE else kind))
        return frames

    def settle(self, parcel: Parcel) -> object:
        # Dask would hang on an error here. The task that needs the value will meet it.
        with suppress(Exception):
            return parcel.unpack(self.device)
        return parcel


class DeviceLink(Link):
    needs_device_frames = True

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._unpacking = self.device.add_queue("unpack")

    async def work(
        self, nbytes: float, func: Callable[..., T], *args: Any, effort: Effort = Effort.FREE_ONLY
    ) -> T:
        # Even the smallest copy waits for all the work that is ahead of it on its stream.
        return await off_loop(func, *args, effort=effort)

    def is_worth_packing(self, parts: list[Any]) -> bool:
        return bool(parts)

    def families_for_others(self, asked: Sequence[str] | None) -> Sequence[str]:
        return [name for name in asked or HOST_FAMILIES if name != "cuda"]

    def is_slow_to_serialize(self, footprint: Footprint) -> bool:
        return True

    def spilled_for_others(self, parcel: Parcel) -> Any:
        return serialized(parcel, "dask", deliver=True)

    def reserve(self, offer: Offer) -> list[Any] | None:
        device_bytes = sum(nbytes for nbytes, kind in offer if kind == DEVICE)
        if device_bytes and not self._has_room(device_bytes):
            return None
        frames = []
        for nbytes, kind in offer:
            if nbytes and kind == DEVICE:
                if (frame := self._device_frame(nbytes)) is None:
                    return None
                frames.append(frame)
            elif nbytes >= LANDING_FROM or (nbytes and device_bytes):
                # Frames are matched by size and in order, so each needs its place.
                frames.append(self._host_frame(nbytes, kind))
        return frames

    def settle(self, parcel: Parcel) -> object:
        if not (needed := self.bytes_to_upload(parcel)) or self._has_room(needed):
            # Dask would hang on an error here. The task that needs the value will meet it.
            with suppress(Exception):
                return self._unpack(parcel)
        return parcel.to_host(self.device)

    def _unpack(self, parcel: Parcel) -> object:
        """Unpack on a queue and wait, since a deserializer may compute. A bare array has none."""
        if parcel.skeleton is None:
            return parcel.arrays(self.device)[0]
        return self.device.run(self._unpacking, parcel.unpack, self.device)

    def _has_room(self, nbytes: int) -> bool:
        stats = self.device.pool.stats()
        fits = stats.in_use + nbytes <= stats.limit * policy.ARRIVAL_SHARE
        return fits and not self._arbiter.has_waiters


def link_for(process: Process) -> Link:
    links: dict[type, Callable[[Process], Link]] = {
        HostDevice: HostLink,
        SeparateDevice: DeviceLink,
    }
    return links[type(process.device)](process)
