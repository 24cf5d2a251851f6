"""The two kinds of device: one that uses host memory, and one with separate memory."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
from distributed.protocol.cuda import cuda_serialize
from numpy.typing import NDArray

from dask_devbuf._backends.discovery import create_backend
from dask_devbuf._backends.hostmem import BYTE, address, host_owner
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device import copies
from dask_devbuf._device.block import Block, block_of
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.device import Device, submitted
from dask_devbuf._device.layout import flat_bytes
from dask_devbuf._device.queue import Queue, wait_for_all

T = TypeVar("T")

#: An alignment that suits every dtype.
ALIGNMENT = 16


def create_device(context: DeviceContext) -> Device:
    backend = create_backend(context.backend, context.device_id)
    return (HostDevice if backend.unified else SeparateDevice)(context, backend)


class HostDevice(Device):
    direct = True
    warns_of_unfused = False

    def working_queue(self) -> None:
        return None

    def run(self, queue: Queue, func: Callable[..., T], *args: Any) -> T:
        return func(*args)

    def is_array(self, value: object) -> bool:
        # Subclasses and object arrays are left to Dask's own serializer, which handles them better.
        return type(value) is np.ndarray and not value.dtype.hasobject

    def block(self, array: Array) -> Block | None:
        # This runs for every result, so it avoids `locate`: NumPy is slow to give an address.
        return block_of(host_owner(array))

    def is_resident(self, array: Array) -> bool:
        return self.owns(self.block(array))

    def has_own_serializer(self, kind: type) -> bool:
        return False

    def from_numpy(self, values: NDArray[Any]) -> Array:
        return values

    def array_behind(self, frame: Any) -> None:
        return None

    def receive(self, frame: Any) -> Array:
        data = np.frombuffer(frame, BYTE)
        if self.is_resident(data):
            return data
        if block := self.pool.try_allocate(data.nbytes):
            self.upload_into(block.ptr, data)
            return self.bytes_of(block, data.nbytes)
        # The pool is full, but on this device ordinary memory serves as well.
        is_usable = data.flags.writeable and address(data) % ALIGNMENT == 0
        return data if is_usable and not self.is_pinned(data) else data.copy()

    def _fill(self, array: Array, block: Block, values: NDArray[Any]) -> None:
        array[...] = values

    def _slots_for(self, data: NDArray[np.uint8]) -> list[Block]:
        return []


class SeparateDevice(Device):
    direct = False
    warns_of_unfused = True

    def working_queue(self) -> Queue:
        return self.current_queue()

    def run(self, queue: Queue, func: Callable[..., T], *args: Any) -> T:
        token = submitted.set({})
        try:
            with queue.activate():
                try:
                    result = func(*args)
                except BaseException:
                    # The function's own error takes precedence over an error of its queued work.
                    with suppress(Exception):
                        wait_for_all(self.pending_work())
                    raise
                wait_for_all(self.pending_work())
                return result
        finally:
            submitted.reset(token)

    def is_array(self, value: object) -> bool:
        return isinstance(value, self.backend.array_type)

    def is_resident(self, array: Array) -> bool:
        return True

    def has_own_serializer(self, kind: type) -> bool:
        try:
            cuda_serialize.dispatch(kind)
        except (TypeError, ImportError):
            return False
        return True

    def from_numpy(self, values: NDArray[Any]) -> Array:
        return self.upload(values)

    def array_behind(self, frame: Any) -> Array | None:
        return self.backend.import_frame(frame)

    def receive(self, frame: Any) -> Array:
        if (array := self.array_behind(frame)) is not None:
            return array
        data = np.frombuffer(frame, BYTE)
        block = self.pool.allocate(data.nbytes)
        self.upload_into(block.ptr, data)
        return self.bytes_of(block, data.nbytes)

    def _fill(self, array: Array, block: Block, values: NDArray[Any]) -> None:
        self.upload_into(block.ptr, flat_bytes(values.astype(array.dtype, copy=False)))
        block.queues.add(self.current_queue())

    def _slots_for(self, data: NDArray[np.uint8]) -> list[Block]:
        if self.is_pinned(data):
            return []
        return copies.take_slots(data.nbytes, self.staging.try_allocate)
