"""Copies between device and host. Each is complete when it returns."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.hostmem import BYTE, address, copy_bytes
from dask_devbuf._backends.protocol import Array, Shape
from dask_devbuf._device.block import Block
from dask_devbuf._device.queue import DeviceQueue, Event
from dask_devbuf._device.scheduler import DeviceScheduler

#: Pageable memory is moved through two pinned slots of this size, so that the host
#: fills or drains one while the device works on the other.
SLOT_BYTES = 8 * 2**20
#: Below this, the driver's own staging of pageable memory is quicker than ours.
PINNING_PAYS_FROM = 2**16


class Layout(NamedTuple):
    """How a gapless run of bytes forms an array."""

    shape: Shape
    dtype: np.dtype[Any]
    #: None for C order.
    strides: Shape | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def on_host(self, data: Any) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, data, strides=self.strides)

    def on_device(self, scheduler: DeviceScheduler, data: Array, offset: int = 0) -> Array:
        ptr, owner = scheduler._backend.locate(data)
        return scheduler._backend.view(ptr + offset, owner, *self)


def gapless_layout(array: Array) -> Layout | None:
    """The layout of *array* if its elements fill a run of bytes, in any order of axes."""
    if array.flags.c_contiguous or not array.size:
        return Layout(array.shape, array.dtype)
    expected = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1:
            if stride != expected:
                return None
            expected *= length
    return Layout(array.shape, array.dtype, tuple(array.strides))


def as_bytes(scheduler: DeviceScheduler, array: Array) -> Array:
    """A 1-D byte view of the gapless *array*."""
    return Layout((array.nbytes,), BYTE).on_device(scheduler, array)


def order_read(scheduler: DeviceScheduler, array: Array, queue: DeviceQueue) -> None:
    """Order later work on *queue* after the writes that are pending on *array*."""
    queue._follow(scheduler._memory.current_queue())
    if lease := scheduler._memory.lease(array):
        lease.order(queue, write=False)


def try_compact(scheduler: DeviceScheduler, array: Array) -> Array | None:
    """A C-ordered copy of *array* on the device, if there is room without spilling."""
    lease = scheduler.pool._try_allocate(array.nbytes)
    if lease is None:
        return None
    compact = scheduler._backend.view(lease.ptr, lease, array.shape, array.dtype, None)
    queue = scheduler._downloads
    order_read(scheduler, array, queue)
    with queue._activate():
        assign(compact, array)
    queue.synchronize()
    return compact


def download(
    scheduler: DeviceScheduler, array: Array, *, pinned: bool = True
) -> tuple[Layout, NDArray[np.uint8]]:
    """Copy *array* to the host, whatever its strides, with no device allocation."""
    allocate = scheduler._memory.host_block if pinned else lambda n: np.empty(n, BYTE)
    ptr, _ = scheduler._backend.locate(array)
    order_read(scheduler, array, scheduler._downloads)
    if (layout := gapless_layout(array)) is not None:
        data = allocate(array.nbytes)
        download_into(scheduler, data, ptr)
        return layout, data

    reach = [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
    before = -sum(step for step in reach if step < 0)
    span = np.empty(sum(map(abs, reach)) + array.itemsize, BYTE)
    download_into(scheduler, span, ptr - before)
    layout, data = Layout(array.shape, array.dtype), allocate(array.nbytes)
    layout.on_host(data)[...] = np.ndarray(array.shape, array.dtype, span, before, array.strides)
    return layout, data


def download_into(scheduler: DeviceScheduler, data: NDArray[np.uint8], source: int) -> None:
    """Fill *data* from the device address *source*, through the download queue."""
    queue, target = scheduler._downloads, address(data)
    slots = _slots(scheduler, data)
    pending: tuple[Event, int, int, int] | None = None
    try:
        if not slots:
            scheduler._backend.copy(target, source, data.nbytes, queue._stream)
            return
        for turn, start in enumerate(range(0, data.nbytes, SLOT_BYTES)):
            slot, count = slots[turn % 2].ptr, min(SLOT_BYTES, data.nbytes - start)
            scheduler._backend.copy(slot, source + start, count, queue._stream)
            previous, pending = pending, (queue._record(), target + start, slot, count)
            if previous:
                previous[0].wait()
                copy_bytes(*previous[1:])
    finally:
        queue.synchronize()
    if pending:
        copy_bytes(*pending[1:])


def upload_into(scheduler: DeviceScheduler, target: int, data: NDArray[np.uint8]) -> None:
    """Copy *data* to the device address *target*, through the upload queue."""
    queue, source = scheduler._uploads, address(data)
    slots = _slots(scheduler, data)
    events: list[Event] = []
    try:
        if not slots:
            scheduler._backend.copy(target, source, data.nbytes, queue._stream)
            return
        for turn, start in enumerate(range(0, data.nbytes, SLOT_BYTES)):
            slot, count = slots[turn % 2].ptr, min(SLOT_BYTES, data.nbytes - start)
            if turn >= 2:
                events[turn - 2].wait()
            copy_bytes(slot, source + start, count)
            scheduler._backend.copy(target + start, slot, count, queue._stream)
            events.append(queue._record())
    finally:
        queue.synchronize()


def _slots(scheduler: DeviceScheduler, data: NDArray[np.uint8]) -> list[Block]:
    """Pinned slots to move *data* through; none if it is better or only possible without."""
    memory = scheduler._memory
    if memory.backend.unified or data.nbytes < PINNING_PAYS_FROM or memory.is_pinned(data):
        return []
    size, count = min(SLOT_BYTES, data.nbytes), 1 + (data.nbytes > SLOT_BYTES)
    slots = [slot for _ in range(count) if (slot := memory.staging._try_allocate(size))]
    return slots if len(slots) == count else []


def upload(scheduler: DeviceScheduler, array: NDArray[Any]) -> Array:
    """A pooled, C-ordered copy of the NumPy *array*, in the machine's byte order."""
    dtype = device_dtype(array.dtype)
    if not array.nbytes:
        return scheduler._memory.empty(array.shape, dtype)
    lease = scheduler.pool._allocate(array.nbytes)
    out = scheduler._backend.view(lease.ptr, lease, array.shape, dtype, None)
    if scheduler._backend.unified:
        out[...] = array
    else:
        upload_into(scheduler, lease.ptr, flat_bytes(array.astype(dtype, copy=False)))
        lease.queues.add(scheduler._memory.current_queue())
    return out


def flat_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of *array* in C order, without a copy if it has that order."""
    return np.ascontiguousarray(array).reshape(-1).view(BYTE)


def plain_dtype(dtype: Any) -> np.dtype[Any]:
    """*dtype*, if its elements are nothing but their own bytes."""
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise TypeError(f"dtype {found} cannot be held in device memory: it is not plain data")
    return found


def device_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype that values of *dtype* have once uploaded: a device knows one byte order."""
    return plain_dtype(dtype).newbyteorder("=")
