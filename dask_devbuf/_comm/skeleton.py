"""Pickles a value without its device memory, as a *skeleton*, and rebuilds the value from that.

Users' stored pickles name this module's `_array`, `_device_buffer` and `_communication_buffer`.
"""

from __future__ import annotations

import array as arrays_module
import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from distributed.protocol.cuda import cuda_dumps, cuda_loads
from distributed.protocol.serialize import dask_dumps, dask_loads, dask_serialize
from distributed.utils import ensure_memoryview

from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, adopt_host
from dask_devbuf._device.block import adopt_block
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import Layout
from dask_devbuf._device.storage import BufferBase, Storage, buffer_over, storage_of

#: Data smaller than this is not worth a frame of its own.
SMALL_BYTES = 2**16
#: Pickle handles these types as well as Dask's own serializers do.
_PICKLED = (type, np.ndarray, memoryview, arrays_module.array)

#: Where a bundled array is: the index of its own frame, or an offset and a layout in frame 0.
Place = int | tuple[int, tuple[Any, ...]]


def _array(*args: Any) -> Any:
    """A placeholder, like the next three. `Unpickler` swaps each for a method of `_Builder`."""
    raise pickle.UnpicklingError("a parcel's skeleton loads only with its frames")


def _device_buffer(*args: Any) -> Any:
    return _array()


def _communication_buffer(*args: Any) -> Any:
    return _array()


def _bundle(*args: Any) -> Any:
    return _array()


class Call:
    """An object whose pickle loads as ``func(*args)``."""

    def __init__(self, func: Any, *args: Any) -> None:
        self._reduced = func, args

    def __reduce__(self) -> Any:
        return self._reduced


def bundled(skeleton: bytes, places: Sequence[Place]) -> bytes:
    """A skeleton for the same value, once its arrays have been moved to *places*."""
    return pickle.dumps(Call(_bundle, skeleton, places), protocol=5)


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, device: Device, extras: list[memoryview]) -> None:
        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if (data := buffer.raw()).nbytes < SMALL_BYTES:
                return True
            extras.append(data)
            return False

        super().__init__(file, protocol=5, buffer_callback=set_aside)
        self.arrays: list[Array] = []
        self.holds_arrays = False
        self.inline_bytes = 0
        self._device = device
        self._serializers: dict[type, list[tuple[Any, Any]]] = {}

    def _take(self, array: Array) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def reducer_override(self, value: Any) -> Any:
        if self._device.is_array(value):
            self.holds_arrays = True
            return _array, (self._take(value),)
        if isinstance(value, BufferBase):
            return self._reduce_buffer(value, storage_of(value))
        if (kind := type(value)) not in self._serializers:
            self._serializers[kind] = self._serializers_of(kind)
        for dump, load in self._serializers[kind]:
            try:
                header, frames = dump(value)
            except NotImplementedError:
                continue
            return load, (header, list(map(self._frame, frames)))
        return super().reducer_override(value)

    def _reduce_buffer(self, buffer: BufferBase, storage: Storage) -> Any:
        if storage.device.backend.name != self._device.backend.name:
            return NotImplemented
        if isinstance(buffer, DeviceBuffer):
            return _device_buffer, (self._take(storage.peek()), storage.dtype)
        index = [(offset, tuple(layout)) for offset, layout in storage.index]
        if storage.on_device:
            data: Any = self._take(storage.peek())
        else:
            data = pickle.PickleBuffer(storage.host_bytes().data)
            if storage.nbytes < SMALL_BYTES:
                self.inline_bytes += storage.nbytes
        return _communication_buffer, (data, storage.dtype, index)

    def _serializers_of(self, kind: type) -> list[tuple[Any, Any]]:
        """The serializers that are registered with Dask for *kind*, each with its deserializer."""
        if issubclass(kind, _PICKLED):
            return []
        found = [(cuda_dumps, cuda_loads)] if self._device.has_own_serializer(kind) else []
        try:
            dask_serialize.dispatch(kind)
        except (TypeError, ImportError):
            return found
        return [*found, (dask_dumps, _load_with_dask)]

    def _frame(self, frame: Any) -> Any:
        array = self._device.array_behind(frame)
        return pickle.PickleBuffer(ensure_memoryview(frame)) if array is None else array


def _load_with_dask(header: dict[str, Any], frames: list[Any]) -> Any:
    return dask_loads(header, [ensure_memoryview(f) if is_host_frame(f) else f for f in frames])


def is_host_frame(frame: object) -> bool:
    return isinstance(frame, bytes | bytearray | memoryview | np.ndarray | pickle.PickleBuffer)


class Unpickler(pickle.Unpickler):
    def __init__(
        self, skeleton: bytes, device: Device, arrays: list[Array], extras: list[Any]
    ) -> None:
        super().__init__(io.BytesIO(skeleton), buffers=extras)
        self._builder = _Builder(device, arrays, extras)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and hasattr(self._builder, f"make{name}"):
            return getattr(self._builder, f"make{name}")
        return super().find_class(module, name)


class _Builder:
    """Rebuilds device objects. As part of `Unpickler` it would be in a cycle, through the memo."""

    def __init__(self, device: Device, arrays: list[Array], extras: list[Any]) -> None:
        self._device = device
        self._arrays = arrays
        self._extras = extras

    def make_array(self, position: int) -> Array:
        return self._arrays[position]

    def make_device_buffer(self, position: int, dtype: Any) -> DeviceBuffer:
        return buffer_over(DeviceBuffer, self._storage(position, dtype))

    def make_communication_buffer(self, data: Any, dtype: Any, index: Any) -> CommunicationBuffer:
        index = tuple((offset, Layout(*layout)) for offset, layout in index)
        if isinstance(data, int):
            return buffer_over(CommunicationBuffer, self._storage(data, dtype, index))
        device = self._device
        host = arrived = np.frombuffer(data, BYTE)
        if not device.is_pinned(arrived) or adopt_host(arrived).home is None:
            host = device.host_block(arrived.nbytes)
            host[...] = arrived
        storage = Storage(device, adopt_host(host), host.nbytes, dtype, index, on_device=False)
        return buffer_over(CommunicationBuffer, storage)

    def make_bundle(self, skeleton: bytes, places: Sequence[Place]) -> Any:
        arrays = [
            self._arrays[place]
            if isinstance(place, int)
            else self._device.view(self._arrays[0], Layout(*place[1]), place[0])
            for place in places
        ]
        return Unpickler(skeleton, self._device, arrays, self._extras).load()

    def _storage(self, position: int, dtype: Any, index: Any = ()) -> Storage:
        array = self._arrays[position]
        ptr, owner = self._device.backend.locate(array)
        block = adopt_block(ptr, array.nbytes, owner)
        return Storage(self._device, block, array.nbytes, dtype, index)
