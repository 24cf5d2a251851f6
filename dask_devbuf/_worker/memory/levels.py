"""Counts the host memory that spilled results take, so that a heartbeat need not walk them."""

from __future__ import annotations

from dask.typing import Key

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.device import Device


class HostLevels:
    """The pinned and pageable bytes of spilled results. Change it only under the store's lock."""

    def __init__(self) -> None:
        self.pinned = self.pageable = 0
        self._sizes: dict[Key, tuple[int, int]] = {}

    def add(self, key: Key, parcel: Parcel, device: Device) -> None:
        self.discard(key)
        pinned = sum(frame.nbytes for frame in parcel.frames if device.is_pinned(frame))
        pageable = sum(frame.nbytes for frame in parcel.frames) - pinned
        self._sizes[key] = pinned, pageable
        self.pinned += pinned
        self.pageable += pageable

    def discard(self, key: Key) -> None:
        pinned, pageable = self._sizes.pop(key, (0, 0))
        self.pinned -= pinned
        self.pageable -= pageable
