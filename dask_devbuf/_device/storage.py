"""What DeviceBuffer and CommunicationBuffer share: sole ownership of one block."""

from __future__ import annotations

import gc
import operator
import time
import uuid
import weakref
from typing import Any, Self

import numpy as np

from dask_devbuf._backends.protocol import Array, Shape
from dask_devbuf._device.block import AccessLog, Block, ForeignBlock, ViewToken, block_of
from dask_devbuf._device.queue import this_thread
from dask_devbuf._device.scheduler import DeviceScheduler

PROFILER_INTERVAL = 0.01


def count(name: str, value: int) -> int:
    """*value* as a number of elements or bytes."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < 0:
        raise ValueError(f"{name} must not be negative, got {number}")
    return number


def claim(ptr: int, nbytes: int, owner: object) -> Block:
    """A lease on memory that has just arrived, and that nothing else refers to."""
    if isinstance(owner, Block) and owner.ptr == ptr and owner.history is None:
        return owner
    lease = ForeignBlock(ptr, nbytes, owner)
    if lender := block_of(owner):
        # The lender fences its block by this set, so it must see our queues.
        lease.queues = lender.queues
    return lease


class BufferBase:
    """Owns a block until it is closed or consumed. Views keep the block after that."""

    __slots__ = ("__weakref__", "_lease", "_nbytes", "_scheduler", "_token", "_views")

    _lease: Block | None
    _views: weakref.ref[ViewToken] | None
    _token: str | None

    def _own(self, scheduler: DeviceScheduler, lease: Block, nbytes: int) -> Self:
        self._scheduler = scheduler
        self._lease = lease
        self._nbytes = nbytes
        self._views = self._token = None
        return self

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def close(self) -> None:
        """Let go of the memory. Closing twice is harmless."""
        self._lease = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        raise TypeError(f"a {type(self).__name__} is the sole owner of its memory")

    def __sizeof__(self) -> int:
        return self._nbytes if self._lease else 0

    def __dask_tokenize__(self) -> object:
        """An identity that changes whenever the contents may have, with no copy."""
        version = self._history().version
        if self._token is None or self._viewed():
            self._token = uuid.uuid4().hex
        return self._token, version

    def _live_lease(self) -> Block:
        self._history()
        assert self._lease is not None
        return self._lease

    def _history(self) -> AccessLog:
        lease = self._lease
        if lease is None:
            raise ValueError(f"this {type(self).__name__} is closed, or has been consumed")
        return lease.track()

    def _viewed(self) -> bool:
        return self._views is not None and self._views() is not None

    def _viewing(self) -> ViewToken:
        viewing = self._views() if self._views else None
        if viewing is None:
            viewing = ViewToken(self._live_lease())
            self._views = weakref.ref(viewing)
        return viewing

    def _peek(self, shape: Shape, dtype: np.dtype[Any], offset: int = 0) -> Array:
        """A view of the device block. The caller orders the work on it."""
        ptr = self._live_lease().ptr + offset
        return self._scheduler._backend.view(ptr, self._viewing(), shape, dtype, None)

    def _view(self, shape: Shape, dtype: np.dtype[Any], offset: int = 0) -> Array:
        """A view that is safe to use on the current stream."""
        lease, history = self._live_lease(), self._history()
        history.version += 1
        if not self._scheduler._backend.unified and lease not in this_thread.declared:
            queue = self._scheduler._memory.current_queue()
            with history.lock:
                lease.order(queue, write=True)
                history.viewers.add(queue)
                lease.queues.add(queue)
        return self._peek(shape, dtype, offset)

    def _require_no_views(self) -> None:
        self._live_lease()
        if self._viewed():
            # A dead view can linger in a cycle, or in a frame that Dask's profiler samples.
            gc.collect()
            time.sleep(PROFILER_INTERVAL * 2 * self._viewed())
        if self._viewed():
            raise BufferError(
                f"this {type(self).__name__} cannot be consumed while views of it live"
            )

    def _surrender(self) -> Block:
        """Close, and hand the block to a new owner."""
        self._require_no_views()
        lease = self._live_lease()
        self.close()
        return lease
