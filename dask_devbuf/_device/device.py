"""One device as the rest of the package uses it: its backend, its two pools and its copies.

>>> from dask_devbuf._device.kinds import create_device
>>> device = create_device(DeviceContext("simulated"))
>>> device.set_limits(pool=2**20, staging=2**20)
>>> device.to_numpy(device.upload(np.arange(3)) * 2)
array([0, 2, 4])
"""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.hostmem import BYTE, host_bytes, host_owner
from dask_devbuf._backends.protocol import Array, Backend, Pools, Shape, Stream
from dask_devbuf._device import copies, ordering
from dask_devbuf._device.block import Block, block_of, whole_block
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.layout import (
    Gather,
    Layout,
    device_dtype,
    gapless_layout,
    repeated_like,
    without_repeats,
)
from dask_devbuf._device.pool import BlockPool, Upstream
from dask_devbuf._device.queue import Mark, Queue
from dask_devbuf._device.slabs import Slabs

T = TypeVar("T")

#: The last event on each queue that the running task has submitted to.
submitted: ContextVar[dict[Queue, Mark] | None] = ContextVar("submitted", default=None)


class Device(ABC):
    """A device, shared by a process's workers. Thread-safe. A copy is complete when it returns.

    The abstract methods depend on whether device memory is host memory; `kinds` has both forms.
    """

    #: Whether buffers travel from device memory, rather than through pinned memory.
    direct: bool
    #: Whether to warn of a function that cannot be compiled, because it is much slower here.
    warns_of_unfused: bool

    def __init__(self, context: DeviceContext, backend: Backend) -> None:
        self.context = context
        self.backend = backend
        name = f"{backend.name}:{backend.device_id}"
        self.pool = BlockPool(
            Upstream(name, backend.allocate, backend.free, backend.foreign_bytes, backend.poison), 0
        )
        # Pinning memory takes longer than copying through it, so it is pinned in large slabs.
        self.slabs = slabs = Slabs(backend.allocate_pinned, backend.free_pinned)
        self.staging = BlockPool(
            Upstream("pinned", slabs.allocate, slabs.free, poison=backend.poison, trim=slabs.trim),
            0,
        )
        self._queues: weakref.WeakValueDictionary[int, Queue] = weakref.WeakValueDictionary()
        # `_queues` holds weak references, so this keeps the current stream's queue alive.
        self._first_queue = self.current_queue()
        self.uploads = self.add_queue("upload")
        self.downloads = self.add_queue("download")
        backend.connect(
            Pools(self._allocate_temporary, self.pool.make_room, self.staging.try_allocate)
        )

    def set_limits(self, pool: int, staging: int) -> None:
        self.pool.reset(pool)
        self.slabs.limit = staging
        self.staging.reset(staging)

    # Queues

    def add_queue(self, name: str, stream: Stream | None = None) -> Queue:
        stream = stream or self.backend.new_stream()
        queue = self._queues[stream.ptr] = Queue(self.backend, name, stream)
        return queue

    def current_queue(self) -> Queue:
        """The queue of this thread's stream, even if the caller made that stream."""
        stream = self.backend.current_stream()
        return self._queues.get(stream.ptr) or self.add_queue("caller", stream)

    @abstractmethod
    def working_queue(self) -> Queue | None:
        """The queue that this thread's work goes to; None on a device that does work at once."""

    @abstractmethod
    def run(self, queue: Queue, func: Callable[..., T], *args: Any) -> T:
        """Call *func* on *queue*, and wait for all the work that it has queued or submitted."""

    def pending_work(self) -> list[Mark]:
        """Events that follow all the work that this thread has queued, or its task submitted."""
        queue = self.working_queue()
        return [queue.record(), *(submitted.get() or {}).values()] if queue else []

    # Memory

    def _allocate_temporary(self, nbytes: int) -> Block:
        return self.pool.allocate(nbytes, self.working_queue())

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> Array:
        """A pooled array for work on the current stream."""
        nbytes = math.prod(shape) * dtype.itemsize
        block = self._allocate_temporary(nbytes) if nbytes else None
        return self.backend.view(block.ptr if block else 0, block, shape, dtype, None)

    def bytes_of(self, block: Block, nbytes: int) -> Array:
        return self.backend.view(block.ptr, block, (nbytes,), BYTE, None)

    def view(self, array: Array, layout: Layout, offset: int = 0) -> Array:
        """View as *layout* the memory that starts *offset* bytes after *array*'s first element."""
        ptr, owner = self.backend.locate(array)
        return self.backend.view(ptr + offset, owner, *layout)

    def try_pinned(self, nbytes: int) -> NDArray[np.uint8] | None:
        block = self.staging.try_allocate(nbytes) if nbytes else None
        return host_bytes(block.ptr, nbytes, block) if block else None

    def host_block(self, nbytes: int) -> NDArray[np.uint8]:
        """*nbytes* of host memory: pinned if the staging pool has room, else pageable."""
        data = self.try_pinned(nbytes)
        return np.empty(nbytes, BYTE) if data is None else data

    def is_pinned(self, view: object) -> bool:
        block = block_of(host_owner(view))
        return block is not None and block.home is self.staging.returns

    def block(self, array: Array) -> Block | None:
        return block_of(self.backend.locate(array)[1])

    def owns(self, block: Block | None) -> bool:
        """Whether *block* is a block of the device pool, or a part of one."""
        return block is not None and whole_block(block).home is self.pool.returns

    @abstractmethod
    def is_array(self, value: object) -> bool:
        """Whether *value* is an array that the plugin sends and spills as device data."""

    @abstractmethod
    def is_resident(self, array: Array) -> bool:
        """Whether *array*, which is of the backend's type, counts as being in device memory."""

    @abstractmethod
    def has_own_serializer(self, kind: type) -> bool:
        """Whether objects of *kind* hold device memory that only their serializer can reach."""

    # Copies

    def order_read(self, array: Array, queue: Queue) -> None:
        """Order later work on *queue* after the writes that are pending on *array*."""
        queue.follow(self.current_queue())
        if block := self.block(array):
            ordering.wait_for_writers(block)
            ordering.order(block, queue, write=False)

    def try_compact(self, array: Array) -> Array | None:
        """A gapless copy of *array* on the device, if there is room without spilling."""
        source = without_repeats(array)
        if (block := self.pool.try_allocate(source.nbytes)) is None:
            return None
        layout = Layout(source.shape, source.dtype)
        compact = self.backend.view(block.ptr, block, *layout)
        self.order_read(source, self.downloads)
        with self.downloads.activate():
            assign(compact, source)
        self.downloads.synchronize()
        return self.view(compact, repeated_like(layout, array))

    def download(self, array: Array, *, pinned: bool = True) -> tuple[Layout, NDArray[np.uint8]]:
        """Copy *array* to the host without its gaps and repeats. Allocates no device memory."""
        allocate = self.host_block if pinned else lambda nbytes: np.empty(nbytes, BYTE)
        self.order_read(array, self.downloads)
        if (layout := gapless_layout(array)) is not None:
            data = allocate(layout.nbytes)
            self.download_into(data, self.backend.locate(array)[0])
            return layout, data
        source = without_repeats(array)
        gather, data = Gather(source), allocate(source.nbytes)
        copies.download_rows(self.downloads, data, self.backend.locate(source)[0], gather.rows())
        if gather.reversed_axes:
            values = gather.layout.on_host(data)
            values[...] = np.flip(values, gather.reversed_axes).copy()
        return repeated_like(gather.layout, array), data

    def to_numpy(self, array: Array) -> NDArray[Any]:
        """A NumPy copy of *array*, in which no two elements share memory."""
        layout, data = self.download(array, pinned=False)
        values = layout.on_host(data)
        return values if values.nbytes == data.nbytes else values.copy()

    def download_into(self, data: NDArray[np.uint8], source: int) -> None:
        """Fill *data* from the device address *source*."""
        copies.download(self.downloads, data, source, self._slots_for(data))

    def upload_into(self, target: int, data: NDArray[np.uint8]) -> None:
        """Copy *data* to the device address *target*."""
        copies.upload(self.uploads, target, data, self._slots_for(data))

    def upload(self, values: NDArray[Any]) -> Array:
        """A pooled, C-ordered copy of the NumPy *values*, in the machine's byte order."""
        dtype = device_dtype(values.dtype)
        if not values.nbytes:
            return self.empty(values.shape, dtype)
        block = self.pool.allocate(values.nbytes)
        array = self.backend.view(block.ptr, block, values.shape, dtype, None)
        self._fill(array, block, values)
        return array

    @abstractmethod
    def from_numpy(self, values: NDArray[Any]) -> Array:
        """*values* as the backend's array type, with no copy if that type is NumPy's."""

    @abstractmethod
    def array_behind(self, frame: Any) -> Array | None:
        """An array over *frame* if that is device memory which the host cannot read, else None."""

    @abstractmethod
    def receive(self, frame: Any) -> Array:
        """A device array with the bytes of *frame*, which comes from a comm or a pickle."""

    @abstractmethod
    def _fill(self, array: Array, block: Block, values: NDArray[Any]) -> None:
        """Copy *values* into the new *array*, which lies in *block*."""

    @abstractmethod
    def _slots_for(self, data: NDArray[np.uint8]) -> list[Block]:
        """The pinned slots that *data* should be copied through."""
