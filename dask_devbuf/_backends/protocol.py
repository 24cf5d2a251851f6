"""The interface that the CUDA, host and simulated backends implement: raw memory and streams.

>>> from dask_devbuf._backends.host import HostBackend
>>> backend = HostBackend(device_id=0)
>>> ptr = backend.allocate(256)
>>> backend.view(ptr, None, (4, 8), np.dtype("f8"), None).shape
(4, 8)
>>> backend.free(ptr, 256)
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_devbuf._kernels.target import Target

#: The backend's own array type.
Array = Any
#: The backend's own event object, which marks a position in a stream.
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
    """The callbacks through which a backend uses the device's pools."""

    #: Allocates device memory for an array.
    allocate: Callable[[int], Owner]
    #: Frees that many bytes for another library that has run out. True if it should try again.
    make_room: Callable[[int], bool]
    #: Allocates pinned memory, or returns None if the staging limit leaves no room.
    try_pinned: Callable[[int], Owner | None]


class Backend(Protocol):
    """One device. Every method is safe from any thread, and none from a finalizer.

    Streams are blocking, as CUDA uses the word: work on the default stream is ordered
    against the work of every other stream, with no event.
    """

    name: str
    device_id: int
    #: True if device memory is ordinary memory, and queued work is done when the call returns.
    unified: bool
    array_type: type
    #: Compiles and runs kernels on arrays of `array_type`.
    kernels: Target
    #: How many elements a NumPy-style function should be given at a time.
    tile_size: int
    #: Overwrites a freed block to expose late reads, in order on a stream if one is given.
    poison: Callable[[int, int, Stream | None], None] | None

    def describe(self) -> str:
        """The device's name, for display."""

    def identity(self) -> str | None:
        """A name that is the same for all processes on this GPU; None if it is no GPU."""

    def capacity(self) -> tuple[int, int] | None:
        """The bytes that this process could get, and the total; None if it is no GPU."""

    def bandwidth(self) -> float | None:
        """The GPU's nominal memory bandwidth in bytes a second; None if it is no GPU."""

    def fault(self) -> Exception | None:
        """The error that has made the device useless to this process, if there has been one."""

    def can_map(self, identity: str | None) -> bool:
        """False if this device is known to have no access to the memory of the GPU *identity*."""

    def note_exported(self) -> None:
        """Note that other processes may have mapped the pool, so the driver would not free it."""

    def connect(self, pools: Pools) -> None:
        """Set where arrays get their memory, and what to call when another library runs out."""

    def install(self, limit: int) -> None:
        """Make all the process's device allocations draw on one budget of *limit* bytes."""

    def uninstall(self) -> None:
        """Undo `install`. Blocks that are still allocated can be freed later."""

    def allocate(self, nbytes: int) -> int:
        """The address of device memory on which no work is pending. May raise MemoryError."""

    def free(self, ptr: int, nbytes: int) -> None:
        """Free a block on which no work is pending."""

    def allocate_pinned(self, nbytes: int) -> int:
        """The address of new pinned host memory. May raise MemoryError."""

    def free_pinned(self, ptr: int, nbytes: int) -> None:
        """Free a pinned block on which no work is pending."""

    def foreign_bytes(self) -> int:
        """The bytes of the budget that other libraries hold."""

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
        """Convert a 1-D byte *array* to the form that a comm sends, or receives into."""

    def import_frame(self, frame: Any) -> Array | None:
        """An array over *frame* if that is device memory, else None."""


class Gpu(Backend, Protocol):
    """A backend whose GPU libraries the user's code can also call directly."""

    def check_budget(self) -> None:
        """Raise RuntimeError if something has replaced an allocator that `install` set."""

    def adopts_pool(self) -> bool:
        """Whether `install` would use a pool that another library has made."""

    def synchronize(self) -> None:
        """Wait for the work on every stream, the non-blocking ones too."""
