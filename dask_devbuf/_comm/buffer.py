"""Bytes that are ready to travel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.hostmem import BYTE, address, host_owner, host_view
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.block import Block
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.copies import Layout, download_into, order_read, upload_into
from dask_devbuf._device.scheduler import DeviceScheduler, get_device_scheduler
from dask_devbuf._device.storage import BufferBase, claim, count

#: Each packed array starts at a multiple of this, which suits every dtype and the GPU.
PACK_ALIGNMENT = 256


class CommunicationBuffer(BufferBase):
    """*nbytes* uninitialised bytes: device memory on the direct route, else pinned memory."""

    __slots__ = ("_contents", "_direct", "_dtype")

    _direct: bool
    #: The element type that `copy_back` and `into_device_buffer` restore.
    _dtype: np.dtype[Any]
    #: The offset and layout of each packed array.
    _contents: tuple[tuple[int, Layout], ...]

    def __init__(self, nbytes: int, *, scheduler: DeviceScheduler | None = None) -> None:
        scheduler = scheduler or get_device_scheduler()
        nbytes, direct = count("nbytes", nbytes), scheduler.use_direct_comm()
        self._hold(scheduler, _allocate(scheduler, nbytes, direct), nbytes, direct)

    def _hold(
        self,
        scheduler: DeviceScheduler,
        lease: Block,
        nbytes: int,
        direct: bool,
        dtype: np.dtype[Any] = BYTE,
        contents: tuple[tuple[int, Layout], ...] = (),
    ) -> CommunicationBuffer:
        self._direct, self._dtype, self._contents = direct, dtype, contents
        return self._own(scheduler, lease, nbytes)

    @classmethod
    def _blank(cls) -> CommunicationBuffer:
        return cls.__new__(cls)

    @classmethod
    def adopt(cls, device_buffer: DeviceBuffer) -> CommunicationBuffer:
        """Consume *device_buffer*. Direct, take its memory; staged, download and free it."""
        if not isinstance(device_buffer, DeviceBuffer):
            raise TypeError(f"expected a DeviceBuffer, got {type(device_buffer).__name__}")
        return cls._adopt(device_buffer, device_buffer._scheduler.use_direct_comm())

    @classmethod
    def _adopt(cls, source: DeviceBuffer, direct: bool) -> CommunicationBuffer:
        scheduler, nbytes = source._scheduler, source.nbytes
        source._require_no_views()
        lease = source._surrender() if direct else _allocate(scheduler, nbytes, direct=False)
        self = cls._blank()._hold(scheduler, lease, nbytes, direct, source.dtype)
        if not direct:
            order_read(scheduler, source._peek((nbytes,), BYTE), scheduler._downloads)
            download_into(scheduler, self._host_bytes(), source.ptr)
            source.close()
        return self

    @property
    def ptr(self) -> int:
        """The address of the bytes, once the work that is pending on them has finished."""
        lease = self._live_lease()
        lease.settle()
        self._history().version += 1
        return lease.ptr

    def duplicate(self) -> CommunicationBuffer:
        """A deep copy, of the same variant."""
        scheduler, nbytes = self._scheduler, self._nbytes
        self._live_lease()
        lease = _allocate(scheduler, nbytes, self._direct)
        twin = self._blank()._hold(
            scheduler, lease, nbytes, self._direct, self._dtype, self._contents
        )
        if self._direct:
            self._copy_on_device(twin)
        else:
            twin._host_bytes()[...] = self._host_bytes()
        return twin

    def copy_back(self) -> DeviceBuffer:
        """A new DeviceBuffer with the same contents."""
        self._live_lease()
        size = self._nbytes // self._dtype.itemsize
        target = DeviceBuffer(size, self._dtype, scheduler=self._scheduler)
        if self._direct:
            self._copy_on_device(target)
        else:
            upload_into(self._scheduler, target.ptr, self._host_bytes())
        return target

    def into_device_buffer(self) -> DeviceBuffer:
        """Consume this buffer. Direct, hand its memory over; staged, upload it."""
        self._require_no_views()
        if self._direct:
            lease = self._surrender()
            return DeviceBuffer._from_lease(self._scheduler, lease, self._nbytes, self._dtype)
        target = self.copy_back()
        self.close()
        return target

    def _copy_on_device(self, target: BufferBase) -> None:
        backend = self._scheduler._backend
        to, source = target._live_lease().ptr, self._live_lease().ptr
        self._scheduler.submit(
            lambda: backend.copy(to, source, self._nbytes, backend.current_stream()),
            reads=[self],
            writes=[target],
        )

    def _host_bytes(self) -> NDArray[np.uint8]:
        """A view of a staged buffer."""
        return host_view(self._live_lease().ptr, self._viewing(), (self._nbytes,), BYTE, None)

    @classmethod
    def _pack(
        cls, arrays: Sequence[Array], scheduler: DeviceScheduler, *, stays_here: bool = False
    ) -> CommunicationBuffer:
        """Copy device *arrays* into one buffer. One that *stays_here* is never staged."""
        contents, end = [], 0
        for array in arrays:
            start = -(-end // PACK_ALIGNMENT) * PACK_ALIGNMENT
            contents.append((start, Layout(array.shape, array.dtype)))
            end = start + array.nbytes
        packed = DeviceBuffer(end, scheduler=scheduler)
        for array, (offset, layout) in zip(arrays, contents, strict=True):
            assign(packed._view(layout.shape, layout.dtype, offset), array)
        # Nobody else has seen those views, but a profiler or a cycle may still hold one.
        packed._views = None
        self = cls._adopt(packed, stays_here or scheduler.use_direct_comm())
        self._contents = tuple(contents)
        return self

    def _unpack(self, index: int) -> Array:
        """A view of one packed array: on the device if direct, else a NumPy array."""
        offset, layout = self._contents[index]
        if self._direct:
            return self._view(layout.shape, layout.dtype, offset)
        return layout.on_host(self._host_bytes()[offset : offset + layout.nbytes])

    def __repr__(self) -> str:
        state = "closed" if not self._lease else "direct" if self._direct else "staged"
        return f"<CommunicationBuffer of {self._nbytes} bytes, {state}>"


def _allocate(scheduler: DeviceScheduler, nbytes: int, direct: bool) -> Block:
    if direct:
        return scheduler.pool._allocate(nbytes)
    return claim_host(scheduler._memory.host_block(nbytes))


def claim_host(data: NDArray[np.uint8]) -> Block:
    return claim(address(data), data.nbytes, host_owner(data))
