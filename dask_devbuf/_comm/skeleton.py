"""Pickles a value with its device memory left out, and puts that memory back.

Users' pickles refer to this module and to its three stand-in functions by name.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
from distributed.protocol.cuda import cuda_dumps, cuda_loads

from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, claim_host
from dask_devbuf._comm.find import HostHandle, has_cuda_serializer, is_device_array
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.copies import Layout
from dask_devbuf._device.scheduler import DeviceScheduler
from dask_devbuf._device.storage import claim


def _array(index: int) -> Array:
    """Names in a skeleton. `Unpickler` supplies what they stand for."""
    raise pickle.UnpicklingError("a parcel's skeleton loads only with its frames")


def _device_buffer(index: int, dtype: Any) -> DeviceBuffer:
    return _array(index)  # type: ignore[no-any-return]


def _communication_buffer(data: Any, dtype: Any, contents: Any) -> CommunicationBuffer:
    return _array(data)  # type: ignore[no-any-return]


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, scheduler: DeviceScheduler, extras: list[pickle.PickleBuffer]
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=extras.append)
        self.backend = scheduler._backend
        self.arrays: list[Array] = []
        self.holds_arrays = False

    def _take(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def reducer_override(self, value: Any) -> Any:
        if is_device_array(value, self.backend):
            self.holds_arrays = True
            return _array, (self._take(value),)
        if isinstance(value, DeviceBuffer | CommunicationBuffer):
            if value._scheduler.context.backend != self.backend.name:
                return NotImplemented
            if isinstance(value, DeviceBuffer):
                return _device_buffer, (self._take(value._peek((value.nbytes,), BYTE)), value.dtype)
            contents = [(offset, tuple(layout)) for offset, layout in value._contents]
            data: Any = (
                self._take(value._peek((value.nbytes,), BYTE))
                if value._direct
                else pickle.PickleBuffer(value._host_bytes().data)
            )
            return _communication_buffer, (data, value._dtype, contents)
        if not self.backend.unified and not isinstance(value, HostHandle | type):
            reduced = self._reduce_by_serializer(value)
            if reduced is not None:
                return reduced
        return super().reducer_override(value)

    def _reduce_by_serializer(self, value: Any) -> Any:
        if not has_cuda_serializer(type(value)):
            return None
        try:
            header, frames = cuda_dumps(value)
        except NotImplementedError:
            return None
        parts = []
        for frame in frames:
            array = self.backend.import_frame(frame)
            parts.append(pickle.PickleBuffer(frame) if array is None else array)
        return cuda_loads, (header, parts)


class Unpickler(pickle.Unpickler):
    def __init__(
        self, skeleton: bytes, scheduler: DeviceScheduler, arrays: list[Array], extras: list[Any]
    ) -> None:
        super().__init__(io.BytesIO(skeleton), buffers=extras)
        self.builder = _Builder(scheduler, arrays)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and hasattr(self.builder, name):
            return getattr(self.builder, name)
        return super().find_class(module, name)


class _Builder:
    """Apart from `Unpickler`, whose memo would make a cycle that holds the arrays."""

    def __init__(self, scheduler: DeviceScheduler, arrays: list[Array]) -> None:
        self.scheduler = scheduler
        self.arrays = arrays

    def _array(self, index: int) -> Array:
        return self.arrays[index]

    def _claim(self, index: int) -> tuple[DeviceScheduler, Any, int]:
        array = self.arrays[index]
        ptr, owner = self.scheduler._backend.locate(array)
        return self.scheduler, claim(ptr, array.nbytes, owner), array.nbytes

    def _device_buffer(self, index: int, dtype: Any) -> DeviceBuffer:
        return DeviceBuffer._from_lease(*self._claim(index), dtype)

    def _communication_buffer(self, data: Any, dtype: Any, contents: Any) -> CommunicationBuffer:
        contents = tuple((offset, Layout(*layout)) for offset, layout in contents)
        buffer = CommunicationBuffer._blank()
        if isinstance(data, int):
            return buffer._hold(*self._claim(data), True, dtype, contents)
        host = arrived = np.frombuffer(data, BYTE)
        memory = self.scheduler._memory
        if not memory.is_pinned(arrived) or claim_host(arrived).home is None:
            host = memory.host_block(arrived.nbytes)
            host[...] = arrived
        return buffer._hold(self.scheduler, claim_host(host), host.nbytes, False, dtype, contents)
