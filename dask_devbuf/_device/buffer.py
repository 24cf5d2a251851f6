"""A typed run of device memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.block import Block
from dask_devbuf._device.copies import device_dtype, download, flat_bytes, plain_dtype, upload_into
from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.scheduler import DeviceScheduler, get_device_scheduler
from dask_devbuf._device.storage import BufferBase, count


class DeviceBuffer(BufferBase):
    """The sole owner of *size* uninitialised elements of *dtype* in a device's pool."""

    __slots__ = ("_dtype",)

    def __init__(
        self, size: int, dtype: DTypeLike = "u1", *, scheduler: DeviceScheduler | None = None
    ) -> None:
        self._dtype = dtype = plain_dtype(dtype)
        nbytes = count("size", size) * dtype.itemsize
        scheduler = scheduler or get_device_scheduler()
        self._own(scheduler, scheduler._memory.pool._allocate(nbytes), nbytes)

    @classmethod
    def _from_lease(
        cls, scheduler: DeviceScheduler, lease: Block, nbytes: int, dtype: np.dtype[Any]
    ) -> DeviceBuffer:
        self = cls.__new__(cls)._own(scheduler, lease, nbytes)
        self._dtype = dtype
        return self

    @classmethod
    def from_host(
        cls, array: ArrayLike, *, scheduler: DeviceScheduler | None = None
    ) -> DeviceBuffer:
        """Upload the elements of *array*, in C order and the machine's byte order."""
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError("a device buffer cannot hold a mask: call .filled() first")
        values = np.asarray(array)
        dtype = device_dtype(values.dtype)
        self = cls(values.size, dtype, scheduler=scheduler)
        upload_into(self._scheduler, self.ptr, flat_bytes(values.astype(dtype, copy=False)))
        return self

    @property
    def size(self) -> int:
        return self._nbytes // self._dtype.itemsize

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def ptr(self) -> int:
        """The address of the first element. Queued work may still be writing there."""
        return self._live_lease().ptr

    @property
    def device_id(self) -> int:
        return self._scheduler.context.device_id

    @property
    def pool(self) -> RecyclingPool:
        return self._scheduler.pool

    def array(self) -> Array:
        """A 1-D view, ordered on the current stream after the work submitted so far."""
        return self._view((self.size,), self._dtype)

    def to_host(self) -> NDArray[Any]:
        """Wait for pending writes, and copy the elements to a new NumPy array."""
        _, data = download(self._scheduler, self._peek((self._nbytes,), BYTE), pinned=False)
        return data.view(self._dtype)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # Off CUDA the view has no such attribute, and so neither has the buffer.
        if not hasattr(self._scheduler._backend.array_type, "__cuda_array_interface__"):
            raise AttributeError("__cuda_array_interface__ needs the cuda backend")
        interface: dict[str, Any] = self.array().__cuda_array_interface__
        return interface

    def __repr__(self) -> str:
        where = f"on {self._scheduler.context.backend}" if self._lease else "closed"
        return f"<DeviceBuffer of {self.size} {self._dtype}, {where}>"
