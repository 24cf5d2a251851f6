"""Parcels: a value split into its device arrays (*frames*) and a pickle of the rest (*skeleton*).

Device data is sent, spilled and pickled only in this form. User code never gets a parcel.

>>> device = current_device("simulated")
>>> spilled = Parcel.pack({"x": device.upload(np.arange(3))}, device).to_host(device)
>>> spilled.unpack(device)["x"].get()
array([0, 1, 2])
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from distributed.utils import ensure_memoryview

from dask_devbuf._backends.discovery import can_run
from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import aligned
from dask_devbuf._comm.skeleton import (
    SMALL_BYTES,
    Pickler,
    Place,
    Unpickler,
    bundled,
    is_host_frame,
)
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import Layout, flat_bytes, gapless_layout
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._device.thread import this_thread

#: Users' pickles hold parcels, so every later release must read this version, and must
#: keep `revive` where it is.
FORMAT_VERSION = 1
#: If a value has more small arrays, they share one frame: each frame costs event loop time.
MOST_SMALL_FRAMES = 256

#: True while a value is packed, when `cuda` serializers must give device frames.
packing: ContextVar[bool] = ContextVar("packing", default=False)


class Parcel:
    """An immutable parcel. Any thread may copy or unpack it, but device frames unpack only once."""

    __slots__ = (
        "__weakref__",
        "backend",
        "extras",
        "frames",
        "inline_bytes",
        "layouts",
        "skeleton",
    )

    def __init__(
        self,
        backend: str | None,
        skeleton: bytes | None,
        layouts: Sequence[Layout],
        frames: Sequence[Any],
        extras: Sequence[Any] = (),
        inline_bytes: int = 0,
    ) -> None:
        #: The backend of the value's arrays; None if it holds only buffers, which suit any backend.
        self.backend = backend
        #: The pickle without the device data; None if the value is just one array.
        self.skeleton = skeleton
        self.layouts = layouts
        #: One for each layout: a device array, or a memoryview of its bytes.
        self.frames = frames
        #: The pickle's own out-of-band buffers, which are host data.
        self.extras = extras
        #: The bytes of small staged buffers, which lie in the skeleton itself.
        self.inline_bytes = inline_bytes

    @classmethod
    def pack(cls, value: Any, device: Device) -> Parcel:
        """Split *value*. No device memory is copied, unless many small arrays are bundled."""
        if isinstance(value, Parcel):
            return value
        if device.is_array(value):
            return cls(device.context.backend, None, [Layout(value.shape, value.dtype)], [value])
        file, extras = io.BytesIO(), list[memoryview]()
        pickler = Pickler(file, device, extras)
        token = packing.set(True)
        try:
            pickler.dump(value)
        finally:
            packing.reset(token)
        backend = device.context.backend if pickler.holds_arrays else None
        skeleton, frames = file.getvalue(), pickler.arrays
        if sum(array.nbytes < SMALL_BYTES for array in frames) > MOST_SMALL_FRAMES:
            places, frames = _bundle(frames, device)
            skeleton = bundled(skeleton, places)
        layouts = [Layout(frame.shape, np.dtype(getattr(frame, "dtype", BYTE))) for frame in frames]
        return cls(backend, skeleton, layouts, frames, extras, pickler.inline_bytes)

    @property
    def array_bytes(self) -> int:
        return sum(layout.nbytes for layout in self.layouts)

    def __sizeof__(self) -> int:
        return self.array_bytes + len(self.skeleton or b"") + sum(e.nbytes for e in self.extras)

    def _with(self, parts: Sequence[tuple[Layout, Any]]) -> Parcel:
        layouts, frames = [part[0] for part in parts], [part[1] for part in parts]
        return Parcel(self.backend, self.skeleton, layouts, frames, self.extras, self.inline_bytes)

    def gapless(self, device: Device, *, in_pool: bool = True) -> Parcel:
        """This parcel with each frame one run of bytes, and the work pending on it finished.

        A frame with gaps is compacted on the device if *in_pool* and there is room, else
        downloaded.
        """
        parts = [
            (layout, frame) if isinstance(frame, memoryview) else _gapless(frame, device, in_pool)
            for layout, frame in zip(self.layouts, self.frames, strict=True)
        ]
        device.downloads.synchronize()
        return self._with(parts)

    def exported(self, device: Device) -> Parcel:
        """This gapless parcel, with its device frames in the form that a comm takes."""
        frames = [
            frame if isinstance(frame, memoryview) else _export(frame, device)
            for frame in self.frames
        ]
        return self._with(list(zip(self.layouts, frames, strict=True)))

    def to_host(self, device: Device, *, pinned: bool = True) -> Parcel:
        """This parcel with every frame on the host. Allocates nothing on the device."""
        parts = []
        for layout, frame in zip(self.layouts, self.frames, strict=True):
            if (array := device.array_behind(frame)) is not None:
                frame = array
            if not isinstance(frame, memoryview):
                found, data = device.download(frame, pinned=pinned)
                # If the frame was only a run of bytes, `layout` already describes the array.
                is_whole = layout.strides is None and (frame.shape, frame.dtype) == layout[:2]
                layout, frame = found if is_whole else layout, data.data
            parts.append((layout, frame))
        return self._with(parts)

    def without_repeats(self) -> Parcel:
        """This host parcel with its broadcasts expanded, so that no elements share bytes."""
        parts = []
        for layout, frame in zip(self.layouts, self.frames, strict=True):
            if (values := layout.on_host(frame)).nbytes != layout.nbytes:
                layout, frame = Layout(layout.shape, layout.dtype), flat_bytes(values).data
            parts.append((layout, frame))
        return self._with(parts)

    def arrays(self, device: Device) -> list[Array]:
        """The frames, as arrays on the device that no queue has work on."""
        return [
            device.view(device.receive(frame), layout)
            if layout.nbytes
            else device.empty(layout.shape, layout.dtype)
            for layout, frame in zip(self.layouts, self.frames, strict=True)
        ]

    def unpack(self, device: Device) -> Any:
        """Rebuild the value on *device*. After an OutOfDeviceMemory the parcel is still usable."""
        arrays = self.arrays(device)
        if this_thread.queue is None and (queue := device.working_queue()):
            # No task will wait for the work queued here, so fence the blocks against early reuse.
            for block in filter(None, map(device.block, arrays)):
                block.queues.add(queue)
        if self.skeleton is None:
            return arrays[0]
        extras = [memoryview(bytearray(e)) if e.readonly else e for e in self.extras]
        return Unpickler(self.skeleton, device, arrays, extras).load()

    def deliver(self) -> Any:
        """Rebuild the value on the device that serves its backend in this thread.

        Where there is no GPU, CuPy's arrays become NumPy's.
        """
        return self.unpack(current_device(self.backend if can_run(self.backend) else "host"))

    def describe(self) -> tuple[Any, ...]:
        """Everything except the frames and extras, in plain types."""
        return FORMAT_VERSION, self.backend, self.skeleton, [tuple(x) for x in self.layouts]

    @classmethod
    def assemble(cls, description: Sequence[Any], frames: Sequence[Any]) -> Parcel:
        """The inverse of `describe`, given the frames and then the extras."""
        version, *rest = description
        if version != FORMAT_VERSION:
            raise ValueError(f"this data has format {version}: upgrade dask-devbuf to read it")
        backend, skeleton, layouts = rest
        # Comms hand over host frames as several types, and device frames as their own.
        frames = [ensure_memoryview(f) if is_host_frame(f) else f for f in frames]
        count = len(layouts)
        return cls(backend, skeleton, [Layout(*x) for x in layouts], frames[:count], frames[count:])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle a parcel that is on the host, such that it loads as its value."""
        frames = [np.frombuffer(frame, BYTE) for frame in (*self.frames, *self.extras)]
        return revive, (self.describe(), frames)


def revive(description: Sequence[Any], frames: Sequence[Any]) -> Any:
    return Parcel.assemble(description, frames).deliver()


def _export(array: Array, device: Device) -> Any:
    return device.backend.export_frame(array) if array.size else memoryview(b"")


def _gapless(array: Array, device: Device, in_pool: bool) -> tuple[Layout, Any]:
    if (layout := gapless_layout(array)) is None:
        if in_pool and (compact := device.try_compact(array)) is not None:
            return _gapless(compact, device, in_pool)
        layout, data = device.download(array)
        return layout, data.data
    device.order_read(array, device.downloads)
    return layout, device.view(array, Layout((layout.nbytes,), BYTE))


def _bundle(arrays: list[Array], device: Device) -> tuple[list[Place], list[Any]]:
    """Frames in which the first has all the small *arrays*, and where each array is."""
    data = np.zeros(sum(aligned(a.nbytes) for a in arrays if a.nbytes < SMALL_BYTES), BYTE)
    places: list[Place] = []
    frames, offset = [data.data], 0
    for array in arrays:
        if array.nbytes < SMALL_BYTES:
            layout, values = device.download(array, pinned=False)
            data[offset : offset + values.nbytes] = values
            places.append((offset, tuple(layout)))
            offset += aligned(array.nbytes)
        else:
            places.append(len(frames))
            frames.append(array)
    return places, frames
