"""What DeviceBuffer and CommunicationBuffer share: sole ownership of one block."""

from __future__ import annotations

import gc
import operator
import time
import uuid
import weakref
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import BYTE, host_view
from dask_devbuf._backends.protocol import Array, Shape
from dask_devbuf._device import ordering
from dask_devbuf._device.block import Block, ViewToken
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import Layout
from dask_devbuf._device.thread import this_thread

#: Twice the time for which Dask's profiler holds a sampled stack frame, until its next sample.
PROFILER_SECONDS = 0.02


def check_count(name: str, value: int) -> int:
    """*value* as a non-negative integer. Errors refer to it as *name*."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {number}")
    return number


class Storage:
    """A buffer's private state. It has a block until it is closed; views keep the block longer."""

    __slots__ = (
        "_token",
        "_views",
        "block",
        "device",
        "dtype",
        "index",
        "kind",
        "nbytes",
        "on_device",
    )

    def __init__(
        self,
        device: Device,
        block: Block,
        nbytes: int,
        dtype: np.dtype[Any] = BYTE,
        index: tuple[tuple[int, Layout], ...] = (),
        *,
        on_device: bool = True,
    ) -> None:
        self.device = device
        self.block: Block | None = block
        self.nbytes = nbytes
        self.dtype = dtype
        #: The offset and the layout of each array that is packed in the buffer.
        self.index = index
        #: False if the block is host memory.
        self.on_device = on_device
        #: The name of the buffer's class, for error messages.
        self.kind = "buffer"
        self._views: weakref.ref[ViewToken] | None = None
        self._token: str | None = None

    def live_block(self) -> Block:
        if (block := self.block) is None:
            raise ValueError(f"this {self.kind} is closed, or has been consumed")
        ordering.log_of(block)
        return block

    def note_write(self) -> None:
        ordering.log_of(self.live_block()).version += 1

    def token(self) -> object:
        """A token for Dask that changes whenever the contents may have. It reads no data."""
        version = ordering.log_of(self.live_block()).version
        token = self._token or uuid.uuid4().hex
        # A live view can change the contents unnoticed, so the token is then used only once.
        if self._is_viewed():
            token, self._token = uuid.uuid4().hex, None
        else:
            self._token = token
        return token, version

    def _is_viewed(self) -> bool:
        return self._views is not None and self._views() is not None

    def _view_token(self) -> ViewToken:
        token = self._views() if self._views else None
        if token is None:
            token = ViewToken(self.live_block())
            self._views = weakref.ref(token)
        return token

    def peek(self, start: int = 0, stop: int | None = None) -> Array:
        """A view of a range of the device bytes. The caller must order its work on the view."""
        length = (self.nbytes if stop is None else stop) - start
        ptr = self.live_block().ptr + start
        return self.device.backend.view(ptr, self._view_token(), (length,), BYTE, None)

    def view(self, shape: Shape, dtype: np.dtype[Any], offset: int = 0) -> Array:
        """A view on the device that is safe to use on the current stream."""
        block = self.live_block()
        log = ordering.log_of(block)
        log.version += 1
        if (queue := self.device.working_queue()) and block not in this_thread.declared:
            ordering.order(block, queue, write=True)
            log.viewers.add(queue)
            block.queues.add(queue)
        return self.device.backend.view(block.ptr + offset, self._view_token(), shape, dtype, None)

    def host_bytes(self) -> NDArray[np.uint8]:
        """A NumPy view of the bytes, for a buffer that is in host memory."""
        return host_view(self.live_block().ptr, self._view_token(), (self.nbytes,), BYTE, None)

    def require_no_views(self) -> None:
        self.live_block()
        # A dead view can linger in a cycle, or in a frame that Dask's profiler has sampled.
        if self._is_viewed():
            gc.collect()
        if self._is_viewed():
            time.sleep(PROFILER_SECONDS)
        if self._is_viewed():
            raise BufferError(f"this {self.kind} cannot be consumed while views of it live")

    def surrender(self) -> Block:
        """Close the buffer, and return its block for a new owner."""
        self.require_no_views()
        block, self.block = self.live_block(), None
        return block


class BufferBase:
    """The public base of the buffer classes, which wraps a `Storage`."""

    __slots__ = ("__weakref__", "_storage")

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        storage.kind = type(self).__name__

    @property
    def nbytes(self) -> int:
        return self._storage.nbytes

    def close(self) -> None:
        """Release the memory. Closing twice is harmless."""
        self._storage.block = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        raise TypeError(f"a {type(self).__name__} is the sole owner of its memory")

    def __sizeof__(self) -> int:
        return self._storage.nbytes if self._storage.block else 0

    def __dask_tokenize__(self) -> object:
        return self._storage.token()


Buffer = TypeVar("Buffer", bound=BufferBase)


def storage_of(buffer: BufferBase) -> Storage:
    return buffer._storage  # noqa: SLF001


def buffer_over(kind: type[Buffer], storage: Storage) -> Buffer:
    """A buffer of *kind* over existing *storage*. The public constructors always allocate."""
    buffer = kind.__new__(kind)
    BufferBase.__init__(buffer, storage)
    return buffer
