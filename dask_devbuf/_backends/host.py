"""The host backend: NumPy in ordinary memory. Work runs at once, so streams do nothing."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._backends import hostmem, malloc
from dask_devbuf._backends.hostmem import BYTE, Pages, address, host_owner, host_view
from dask_devbuf._backends.protocol import Array, Marker, Pools, Shape, Stream
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.target import Target


class _Stream(NamedTuple):
    ptr: int


_DEFAULT_STREAM = _Stream(0)
_stream_ids = itertools.count(1)


class HostBackend:
    name = "host"
    unified = True
    array_type: type = np.ndarray
    kernels: Target = HostTarget()
    #: A few float64 temporaries of this length fit in cache, and their work outweighs Python's.
    tile_size = 2**17
    poison: Callable[[int, int, Stream | None], None] | None = None

    def __init__(self, device_id: int) -> None:
        if device_id != 0:
            raise ValueError(f"device_id={device_id}: the {self.name} backend has only device 0")
        self.device_id = device_id
        self._pages = Pages()

    def describe(self) -> str:
        return "cpu"

    def identity(self) -> str | None:
        return None

    def capacity(self) -> tuple[int, int] | None:
        return None

    def bandwidth(self) -> float | None:
        return None

    def fault(self) -> Exception | None:
        return None

    def can_map(self, identity: str | None) -> bool:
        return False

    def note_exported(self) -> None:
        pass

    def connect(self, pools: Pools) -> None:
        """Do nothing: NumPy allocates with malloc, which `install` tunes to recycle memory."""

    def install(self, limit: int) -> None:
        malloc.keep_temporaries()

    def uninstall(self) -> None:
        malloc.restore()

    def allocate(self, nbytes: int) -> int:
        return self._pages.allocate(nbytes)

    def free(self, ptr: int, nbytes: int) -> None:
        self._pages.free(ptr)

    def allocate_pinned(self, nbytes: int) -> int:
        return self.allocate(nbytes)

    def free_pinned(self, ptr: int, nbytes: int) -> None:
        self.free(ptr, nbytes)

    def foreign_bytes(self) -> int:
        return 0

    def trim_host(self) -> None:
        malloc.trim()

    def new_stream(self) -> Stream:
        return _Stream(next(_stream_ids))

    def current_stream(self) -> Stream:
        return _DEFAULT_STREAM

    def activate(self, stream: Stream) -> AbstractContextManager[object]:
        return nullcontext()

    def record(self, stream: Stream) -> Marker:
        return None

    def order(self, stream: Stream, marker: Marker) -> None:
        pass

    def passed(self, marker: Marker) -> bool:
        return True

    def wait(self, marker: Marker) -> None:
        pass

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        hostmem.copy_bytes(target, source, nbytes)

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
        hostmem.copy_rows(target, target_pitch, source, source_pitch, width, height)

    def view(
        self, ptr: int, owner: object, shape: Shape, dtype: np.dtype[Any], strides: Shape | None
    ) -> Array:
        return host_view(ptr, owner, shape, dtype, strides)

    def locate(self, array: Array) -> tuple[int, object]:
        return address(array), host_owner(array)

    def export_frame(self, array: Array) -> Any:
        return array.data

    def import_frame(self, frame: Any) -> Array | None:
        return np.frombuffer(frame, BYTE)
