"""What the layers above may ask of a device."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_devbuf._kernels.target import Target

#: The backend's own array type.
Array = Any
#: An opaque mark in a stream.
Marker = Any
Shape = tuple[int, ...]


class Stream(Protocol):
    @property
    def ptr(self) -> int:
        """The stream's identity; 0 is the default stream."""


class Owner(Protocol):
    """Keeps a block of memory alive for as long as it is referenced."""

    ptr: int


class Pools(NamedTuple):
    """What a backend may ask of the pools above it."""

    #: Device memory for an array.
    allocate: Callable[[int], Owner]
    #: Frees so many bytes for another library that has run out. True if it should try again.
    make_room: Callable[[int], bool]
    #: Pinned memory, if the staging limit leaves room.
    try_pinned: Callable[[int], Owner | None]


class Backend(Protocol):
    """One device. Every method is safe from any thread, and none from a finalizer.

    Streams are blocking, as CUDA uses the word: work on the default stream is ordered
    against the work of every other stream, with no event.
    """

    name: str
    device_id: int
    #: Device memory is ordinary memory, and queued work is done when the call returns.
    unified: bool
    array_type: type
    #: Compiles and runs kernels on arrays of that type.
    kernels: Target
    #: How many elements a NumPy-style function should be given at a time.
    tile_size: int
    #: Overwrites a block that nobody may read, in order with a stream if one is given.
    poison: Callable[[int, int, Stream | None], None] | None

    def describe(self) -> str:
        """The device's name, for people."""

    def identity(self) -> str | None:
        """A name that is the same for all processes on this GPU; None if it is no GPU."""

    def capacity(self) -> tuple[int, int] | None:
        """The bytes that this process could get, and the total; None if it is no GPU."""

    def bandwidth(self) -> float | None:
        """The bytes a second that the GPU's memory is made for; None if it is no GPU."""

    def fault(self) -> Exception | None:
        """The error that has made the device useless to this process, if there has been one."""

    def can_map(self, identity: str | None) -> bool:
        """False if this device is known to have no access to the memory of that other one."""

    def note_exported(self) -> None:
        """Other processes may have mapped the pool, so the driver would not take it back."""

    def connect(self, pools: Pools) -> None:
        """Say where arrays get memory, and whom to ask when another library runs out."""

    def install(self, limit: int) -> None:
        """Make all the process's device allocations draw on one budget of *limit* bytes."""

    def uninstall(self) -> None:
        """Undo `install`. Blocks that are still out can be freed later."""

    def allocate(self, nbytes: int) -> int:
        """An idle block of device memory, or MemoryError."""

    def free(self, ptr: int, nbytes: int) -> None:
        """Give back an idle block."""

    def allocate_pinned(self, nbytes: int) -> int:
        """A block of pinned host memory, or MemoryError."""

    def free_pinned(self, ptr: int, nbytes: int) -> None:
        """Give back an idle pinned block."""

    def foreign_bytes(self) -> int:
        """What other libraries hold of the budget."""

    def trim_host(self) -> None:
        """Return idle host memory that the backend caches to the system."""

    def new_stream(self) -> Stream: ...

    def current_stream(self) -> Stream: ...

    def activate(self, stream: Stream) -> AbstractContextManager[object]:
        """Make *stream* this thread's current one for the length of a ``with`` block."""

    def record(self, stream: Stream) -> Marker:
        """Mark the end of the work that is now on *stream*."""

    def order(self, stream: Stream, marker: Marker) -> None:
        """Make later work on *stream* wait for *marker*."""

    def passed(self, marker: Marker) -> bool: ...

    def wait(self, marker: Marker) -> None:
        """Block until *marker* is passed. Raises if the work before it failed."""

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        """Queue a copy between any two kinds of memory. The caller keeps both alive."""

    def copy_rows(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        stream: Stream,
    ) -> None:
        """Queue a copy of *height* rows of *width* bytes, as `copy` does for one.

        A pitch is the bytes from the start of one row to that of the next, at least *width*.
        """

    def view(
        self, ptr: int, owner: object, shape: Shape, dtype: np.dtype[Any], strides: Shape | None
    ) -> Array:
        """An array over the memory at *ptr*. It and its views keep *owner* alive.

        No stride is negative. They may be 0, overlap or leave gaps; None means C order.
        """

    def locate(self, array: Array) -> tuple[int, object]:
        """The address of *array*'s first element, and the object that keeps it valid."""

    def export_frame(self, array: Array) -> Any:
        """A 1-D byte array in the form in which a comm sends it or receives into it."""

    def import_frame(self, frame: Any) -> Array | None:
        """An array over *frame* if that is device memory, else None."""


class Gpu(Backend, Protocol):
    """A backend whose libraries are open to the user's code."""

    def check_budget(self) -> None:
        """Raise RuntimeError if an allocator has been put in the place of the installed ones."""

    def adopts_pool(self) -> bool:
        """Whether `install` would use a pool that another library has made."""

    def synchronize(self) -> None:
        """Wait for the work on every stream, the non-blocking ones too."""
