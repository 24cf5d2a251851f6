"""Any value, taken apart into its device arrays and a pickle of the rest.

A parcel is the one form in which device data is sent, spilled and pickled. With its
frames on the host it is also the handle that stands in for a value which has no room
on the device.
"""

from __future__ import annotations

import io
import pickle
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from distributed.utils import ensure_memoryview

from dask_devbuf._backends.hostmem import BYTE, address
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.find import HostHandle, is_device_array
from dask_devbuf._comm.skeleton import Pickler, Unpickler
from dask_devbuf._device import copies
from dask_devbuf._device.copies import Layout
from dask_devbuf._device.queue import this_thread
from dask_devbuf._device.scheduler import DeviceScheduler, scheduler_for, worker_schedulers
from dask_devbuf._errors import OutOfDeviceMemory

#: Users' pickles hold parcels, so every later release must read this version, and must
#: keep `revive` where it is.
FORMAT_VERSION = 1

#: True while a parcel is being made, when `cuda` serializers must give device frames.
parceling: ContextVar[bool] = ContextVar("parceling", default=False)
#: Handles that a deserializer has put in place of device data.
stand_ins: weakref.WeakSet[Parcel] = weakref.WeakSet()


class Parcel(HostHandle):
    """Immutable. Any thread may move or open it, but one with device frames opens once."""

    __slots__ = ("__weakref__", "backend", "extras", "frames", "layouts", "skeleton")

    def __init__(
        self,
        backend: str | None,
        skeleton: bytes | None,
        layouts: Sequence[Layout],
        frames: Sequence[Any],
        extras: Sequence[Any] = (),
    ) -> None:
        #: Whose array type the value holds; None if it holds only buffers, which fit any.
        self.backend = backend
        #: None if the value is just one array.
        self.skeleton = skeleton
        self.layouts = layouts
        #: One for each layout: a device array, or a memoryview of host bytes.
        self.frames = frames
        #: The pickle's own out-of-band buffers, which are host data.
        self.extras = extras

    @classmethod
    def of(cls, value: object, scheduler: DeviceScheduler) -> Parcel:
        """Take *value* apart, copying no device memory."""
        if isinstance(value, Parcel):
            return value
        if is_device_array(value, scheduler._backend):
            array: Any = value
            return cls(scheduler.context.backend, None, [Layout(array.shape, array.dtype)], [array])
        file, extras = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = Pickler(file, scheduler, extras)
        token = parceling.set(True)
        try:
            pickler.dump(value)
        finally:
            parceling.reset(token)
        backend = scheduler.context.backend if pickler.holds_arrays else None
        layouts = [Layout(array.shape, array.dtype) for array in pickler.arrays]
        return cls(backend, file.getvalue(), layouts, pickler.arrays, [b.raw() for b in extras])

    @property
    def array_bytes(self) -> int:
        return sum(layout.nbytes for layout in self.layouts)

    @property
    def holds_buffer(self) -> bool:
        """Whether the value has a DeviceBuffer in it."""
        return b"_device_buffer" in (self.skeleton or b"")

    def __sizeof__(self) -> int:
        return self.array_bytes + len(self.skeleton or b"") + sum(e.nbytes for e in self.extras)

    def _with(self, parts: Sequence[tuple[Layout, Any]]) -> Parcel:
        layouts, frames = [part[0] for part in parts], [part[1] for part in parts]
        return Parcel(self.backend, self.skeleton, layouts, frames, self.extras)

    def gapless(self, scheduler: DeviceScheduler) -> Parcel:
        """With every frame a finished run of bytes, on the device where there is room."""
        parts = []
        for layout, frame in zip(self.layouts, self.frames, strict=True):
            if not isinstance(frame, memoryview):
                layout, frame = _gapless(scheduler, frame)
            parts.append((layout, frame))
        if not scheduler._backend.unified:
            scheduler._downloads.synchronize()
        return self._with(parts)

    def to_host(self, scheduler: DeviceScheduler, *, pinned: bool = True) -> Parcel:
        """With every frame on the host. Allocates nothing on the device."""
        parts = []
        backend = scheduler._backend
        for layout, frame in zip(self.layouts, self.frames, strict=True):
            if not backend.unified and (array := backend.import_frame(frame)) is not None:
                frame = array
            if not isinstance(frame, memoryview):
                found, data = copies.download(scheduler, frame, pinned=pinned)
                # A frame that is plain bytes has its true layout beside it.
                same = (frame.shape, frame.dtype) == layout[:2]
                layout, frame = found if same else layout, data.data
            parts.append((layout, frame))
        return self._with(parts)

    def open(self, scheduler: DeviceScheduler, *, make_room: bool = True) -> Any:
        """The value, on the device. If that raises OutOfDeviceMemory, nothing is lost."""
        arrays = [
            layout.on_device(scheduler, _land(scheduler, frame, layout.nbytes, make_room))
            for layout, frame in zip(self.layouts, self.frames, strict=True)
        ]
        if self.skeleton is None:
            return arrays[0]
        extras = [memoryview(bytearray(e)) if e.readonly else e for e in self.extras]
        return Unpickler(self.skeleton, scheduler, arrays, extras).load()

    def deliver(self) -> Any:
        """The value; or this handle, on a worker's thread that must not fail for lack of room."""
        scheduler = scheduler_for(self.backend)
        try:
            return self.open(scheduler)
        except OutOfDeviceMemory:
            if this_thread.scheduler or scheduler not in worker_schedulers:
                raise
        handle = self.to_host(scheduler)
        stand_ins.add(handle)
        return handle

    def describe(self) -> tuple[Any, ...]:
        """All but the frames, in plain types."""
        return FORMAT_VERSION, self.backend, self.skeleton, [tuple(x) for x in self.layouts]

    @classmethod
    def assemble(cls, description: Sequence[Any], frames: Sequence[Any]) -> Parcel:
        """The inverse of `describe`, given the frames and then the extras."""
        version, *rest = description
        if version != FORMAT_VERSION:
            raise ValueError(f"this data has format {version}: upgrade dask-devbuf to read it")
        backend, skeleton, layouts = rest
        # Comms hand over host frames as several types, and device frames as their own.
        frames = [ensure_memoryview(f) if _is_host_frame(f) else f for f in frames]
        count = len(layouts)
        return cls(backend, skeleton, [Layout(*x) for x in layouts], frames[:count], frames[count:])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle a parcel that is on the host, such that it loads as its value."""
        frames = [np.frombuffer(frame, BYTE) for frame in (*self.frames, *self.extras)]
        return revive, (self.describe(), frames)


def revive(description: Sequence[Any], frames: Sequence[Any]) -> Any:
    return Parcel.assemble(description, frames).deliver()


def _is_host_frame(frame: object) -> bool:
    return isinstance(frame, bytes | bytearray | memoryview | np.ndarray | pickle.PickleBuffer)


def _gapless(scheduler: DeviceScheduler, array: Array) -> tuple[Layout, Any]:
    layout = copies.gapless_layout(array)
    if layout is None:
        compact = copies.try_compact(scheduler, array)
        if compact is None:
            layout, data = copies.download(scheduler, array)
            return layout, data.data
        array, layout = compact, Layout(array.shape, array.dtype)
    copies.order_read(scheduler, array, scheduler._downloads)
    return layout, copies.as_bytes(scheduler, array)


def _land(scheduler: DeviceScheduler, frame: Any, nbytes: int, make_room: bool) -> Array:
    """The bytes of *frame* on the device."""
    memory, backend = scheduler._memory, scheduler._backend
    if not nbytes:
        return memory.empty((0,), BYTE)
    there = backend.import_frame(frame)
    if there is not None and (not backend.unified or memory.owns(memory.lease(there))):
        return there
    pool = memory.pool
    if make_room and not backend.unified:
        lease = pool._allocate(nbytes)
    elif (found := pool._try_allocate(nbytes)) is not None:
        lease = found
    elif there is None:
        raise pool._exhausted(nbytes)
    else:
        # Ordinary memory serves a host device as well as the pool's does.
        usable = there.flags.writeable and address(there) % 16 == 0
        return there if usable and not memory.is_pinned(there) else there.copy()
    copies.upload_into(scheduler, lease.ptr, np.frombuffer(frame, BYTE))
    return memory.device_bytes(lease, nbytes)
