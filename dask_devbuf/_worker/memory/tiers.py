"""Where results with device data are kept, and where they go when the pool is full."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.device import Device
from dask_devbuf._worker.memory import policy
from dask_devbuf._worker.memory.disk import SpillFile
from dask_devbuf._worker.memory.footprint import Footprint

Spilled = Parcel | SpillFile


class Destination(Protocol):
    def has_host_room(self, nbytes: int) -> bool:
        """Whether Dask's mapping can take *nbytes* more without writing to disk."""

    def write(self, parcel: Parcel) -> SpillFile: ...


class Tier(Protocol):
    #: The share of the limit above which results are spilled before any request fails.
    spill_from: float

    def keeps_from_dask(self, footprint: Footprint) -> bool:
        """Whether a result with *footprint* must stay out of Dask's own mapping."""

    def spill(self, value: object, destination: Destination) -> tuple[Spilled, int]:
        """A copy of *value* outside the pool, and the device bytes in it."""

    def trim(self, in_background: Callable[[Callable[[], object]], object]) -> int:
        """Free idle host memory. Returns the bytes that a background thread is about to free."""


class DeviceTier:
    """For separate device memory, which is kept from Dask. Spills to the host, then to disk."""

    spill_from = policy.SPILL_FROM

    def __init__(self, device: Device) -> None:
        self._device = device

    def keeps_from_dask(self, footprint: Footprint) -> bool:
        return bool(footprint.blocks)

    def spill(self, value: object, destination: Destination) -> tuple[Spilled, int]:
        device, pinned = self._device, self._device.staging.stats()
        parcel = Parcel.pack(value, device)
        room = pinned.in_use + parcel.array_bytes <= pinned.limit * policy.PINNED_SPILL_SHARE
        parcel = parcel.to_host(device, pinned=room)
        if not destination.has_host_room(parcel.__sizeof__()):
            # If the disk is full too, keep the result on the host, to free the device.
            with suppress(OSError):
                return destination.write(parcel), parcel.array_bytes
        return parcel, parcel.array_bytes

    def trim(self, in_background: Callable[[Callable[[], object]], object]) -> int:
        device = self._device
        idle = device.slabs.idle_bytes
        # Unpinning waits for the whole device.
        if idle or device.staging.stats().cached:
            in_background(device.staging.trim_idle)
        return idle if device.staging.stats().in_use else device.slabs.nbytes


class HostTier:
    """For a pool in host memory. Dask counts its results, and they spill straight to disk."""

    spill_from = 1.0

    def __init__(self, device: Device) -> None:
        self._device = device

    def keeps_from_dask(self, footprint: Footprint) -> bool:
        return False

    def spill(self, value: object, destination: Destination) -> tuple[Spilled, int]:
        device = self._device
        # Not in the pool: freeing a temporary would count as progress, and wake waiters for ever.
        parcel = Parcel.pack(value, device).gapless(device, in_pool=False).exported(device)
        return destination.write(parcel), parcel.array_bytes

    def trim(self, in_background: Callable[[Callable[[], object]], object]) -> int:
        self._device.staging.trim_idle()
        self._device.pool.trim_idle()
        return 0
