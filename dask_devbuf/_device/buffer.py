"""`DeviceBuffer`: a typed, one-dimensional allocation of device memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.layout import device_dtype, flat_bytes, plain_dtype
from dask_devbuf._device.plain import plain
from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.scheduler import DeviceScheduler, device_of, get_device_scheduler
from dask_devbuf._device.storage import BufferBase, Storage, check_count, storage_of


class DeviceBuffer(BufferBase):
    """The sole owner of *size* uninitialised elements of *dtype* in a device's pool."""

    __slots__ = ()

    def __init__(
        self, size: int, dtype: DTypeLike = "u1", *, scheduler: DeviceScheduler | None = None
    ) -> None:
        dtype = plain_dtype(dtype)
        nbytes = check_count("size", size) * dtype.itemsize
        device = device_of(scheduler or get_device_scheduler())
        super().__init__(Storage(device, device.pool.allocate(nbytes), nbytes, dtype))

    @classmethod
    def from_host(
        cls, array: ArrayLike, *, scheduler: DeviceScheduler | None = None
    ) -> DeviceBuffer:
        """Upload the elements of *array*, in C order and the machine's byte order."""
        values = np.asarray(plain(array, "the array"))
        dtype = device_dtype(values.dtype)
        buffer = cls(values.size, dtype, scheduler=scheduler)
        data = flat_bytes(values.astype(dtype, copy=False))
        storage_of(buffer).device.upload_into(buffer.ptr, data)
        return buffer

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._storage.dtype

    @property
    def ptr(self) -> int:
        """The address of the first element. Queued work may still be writing there."""
        return self._storage.live_block().ptr

    @property
    def device_id(self) -> int:
        return self._storage.device.context.device_id

    @property
    def pool(self) -> RecyclingPool:
        return self._storage.device.pool

    def array(self) -> Array:
        """A 1-D view, ordered on the current stream after the work submitted so far."""
        return self._storage.view((self.size,), self.dtype)

    def to_host(self) -> NDArray[Any]:
        """Wait for pending writes, and copy the elements to a new NumPy array."""
        return self._storage.device.to_numpy(self._storage.peek()).view(self.dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Off CUDA the view has no such attribute, and so neither has the buffer.
        if not hasattr(self._storage.device.backend.array_type, "__cuda_array_interface__"):
            raise AttributeError("__cuda_array_interface__ needs the cuda backend")
        interface: dict[str, Any] = self.array().__cuda_array_interface__
        return interface

    def __repr__(self) -> str:
        where = f"on {self._storage.device.context.backend}" if self._storage.block else "closed"
        return f"<DeviceBuffer of {self.size} {self.dtype}, {where}>"
