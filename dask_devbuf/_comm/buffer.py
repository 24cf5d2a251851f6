"""`CommunicationBuffer`, and *packs*: such buffers that hold several arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import address, host_owner
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device import ordering
from dask_devbuf._device.block import Block, adopt_block
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import Layout
from dask_devbuf._device.scheduler import DeviceScheduler, device_of, get_device_scheduler
from dask_devbuf._device.storage import BufferBase, Storage, buffer_over, check_count, storage_of

#: Each packed array starts at a multiple of this, which suits every dtype and the GPU.
PACK_ALIGNMENT = 256


class CommunicationBuffer(BufferBase):
    """*nbytes* uninitialised bytes: device memory on the direct route, else pinned memory."""

    __slots__ = ()

    def __init__(self, nbytes: int, *, scheduler: DeviceScheduler | None = None) -> None:
        device = device_of(scheduler or get_device_scheduler())
        nbytes, direct = check_count("nbytes", nbytes), device.direct
        block = _allocate(device, nbytes, on_device=direct)
        super().__init__(Storage(device, block, nbytes, on_device=direct))

    @classmethod
    def adopt(cls, device_buffer: DeviceBuffer) -> CommunicationBuffer:
        """Consume *device_buffer*: take its memory if direct, or download and free it if staged."""
        if not isinstance(device_buffer, DeviceBuffer):
            raise TypeError(f"expected a DeviceBuffer, got {type(device_buffer).__name__}")
        source = storage_of(device_buffer)
        return buffer_over(cls, _moved(source, on_device=source.device.direct))

    @property
    def ptr(self) -> int:
        """The address of the bytes, once the work that is pending on them has finished."""
        block = self._storage.live_block()
        block.settle()
        self._storage.note_write()
        return block.ptr

    def duplicate(self) -> CommunicationBuffer:
        """A deep copy, in the same kind of memory: direct or staged."""
        return buffer_over(type(self), _copied(self._storage, on_device=self._storage.on_device))

    def copy_back(self) -> DeviceBuffer:
        """A new DeviceBuffer with the same contents."""
        return buffer_over(DeviceBuffer, _copied(self._storage, on_device=True))

    def into_device_buffer(self) -> DeviceBuffer:
        """Consume this buffer: hand its memory over if it is direct, or upload it if staged."""
        return buffer_over(DeviceBuffer, _moved(self._storage, on_device=True))

    def __repr__(self) -> str:
        storage = self._storage
        state = "closed" if not storage.block else "direct" if storage.on_device else "staged"
        return f"<CommunicationBuffer of {self.nbytes} bytes, {state}>"


def aligned(offset: int) -> int:
    return -(-offset // PACK_ALIGNMENT) * PACK_ALIGNMENT


def empty_pack(layouts: Sequence[Layout], device: Device) -> CommunicationBuffer:
    """An uninitialised pack for arrays of *layouts*. It is in device memory on either route.

    A staged transfer then downloads and uploads it once, however many tasks read it, and tasks on
    the same worker need neither copy.
    """
    index, end = [], 0
    for layout in layouts:
        index.append((aligned(end), layout))
        end = aligned(end) + layout.nbytes
    storage = Storage(device, device.pool.allocate(end), end, index=tuple(index))
    return buffer_over(CommunicationBuffer, storage)


def packed_array(buffer: CommunicationBuffer, position: int) -> Array:
    """A view of one array of a pack."""
    storage = storage_of(buffer)
    offset, layout = storage.index[position]
    if not storage.on_device:
        # Only a stored pickle of format 1 can hold a pack in host memory.
        return storage.device.upload(layout.on_host(storage.host_bytes()[offset:][: layout.nbytes]))
    return storage.view(layout.shape, layout.dtype, offset)


def pack_arrays(arrays: Sequence[Array], device: Device) -> CommunicationBuffer:
    """Copy device *arrays* into a new pack."""
    buffer = empty_pack([Layout(array.shape, array.dtype) for array in arrays], device)
    device.backend.kernels.copy_all([(packed_array(buffer, i), x) for i, x in enumerate(arrays)])
    return buffer


def adopt_host(data: NDArray[np.uint8]) -> Block:
    return adopt_block(address(data), data.nbytes, host_owner(data))


def _allocate(device: Device, nbytes: int, *, on_device: bool) -> Block:
    return device.pool.allocate(nbytes) if on_device else adopt_host(device.host_block(nbytes))


def _like(source: Storage, block: Block, on_device: bool) -> Storage:
    device, nbytes = source.device, source.nbytes
    return Storage(device, block, nbytes, source.dtype, source.index, on_device=on_device)


def _copied(source: Storage, *, on_device: bool) -> Storage:
    device, block = source.device, source.live_block()
    target = _like(source, _allocate(device, source.nbytes, on_device=on_device), on_device)
    new_block = target.live_block()
    if source.on_device and on_device:
        queue = device.current_queue()
        with ordering.take_turn({block: False, new_block: True}, queue):
            device.backend.copy(new_block.ptr, block.ptr, source.nbytes, queue.stream)
    elif source.on_device:
        device.order_read(source.peek(), device.downloads)
        device.download_into(target.host_bytes(), block.ptr)
    elif on_device:
        device.upload_into(new_block.ptr, source.host_bytes())
    else:
        target.host_bytes()[...] = source.host_bytes()
    return target


def _moved(source: Storage, *, on_device: bool) -> Storage:
    """Consume *source*. Its block is kept if it is in the right kind of memory."""
    if source.on_device == on_device:
        return _like(source, source.surrender(), on_device)
    source.require_no_views()
    target = _copied(source, on_device=on_device)
    source.block = None
    return target
