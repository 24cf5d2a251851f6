"""RMM, CuPy, CUDA streams and events. Each line of logic here is one that CI cannot run."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
import rmm.mr
from cupy.cuda import runtime
from rmm.pylibrmm.stream import Stream as RmmStream

from dask_devbuf._backends import malloc
from dask_devbuf._backends.launch import BLOCK_THREADS, KERNEL_NAME, NVRTC_OPTIONS, Launch
from dask_devbuf._backends.protocol import Array, Marker, Owner, Shape, Stream
from dask_devbuf._backends.rmm_budget import Budget, idle_pool_bytes

CUDA_SUCCESS = 0
CUDA_ERROR_MEMORY_ALLOCATION = 2
CUDA_ERROR_NOT_READY = 600


class _OwnedMemory(cupy.cuda.UnownedMemory):  # type: ignore[misc]
    """Carries the owner, because arrays take no attributes. Views reach it as ``.data.mem``."""

    __slots__ = ("owner",)


class CudaBackend:
    name = "cuda"
    unified = False
    array_type: type = cupy.ndarray
    #: Large enough to hide the cost of a launch, small enough to bound temporaries.
    tile_size = 2**25
    poison: Callable[[int, int, Stream | None], None] | None = None

    def __init__(self, device_id: int) -> None:
        if os.environ.get("CUPY_CUDA_PER_THREAD_DEFAULT_STREAM", "0") not in ("", "0"):
            raise ValueError(
                "backend='cuda' relies on the ordering of CUDA's legacy default stream: "
                "unset CUPY_CUDA_PER_THREAD_DEFAULT_STREAM"
            )
        count = runtime.getDeviceCount()
        if not 0 <= device_id < count:
            raise ValueError(f"device_id={device_id}, but this process sees {count} GPUs")
        self.device_id = device_id
        self._budget: Budget | None = None
        #: The resource that each block came from. It must outlive the block.
        self._sources: dict[int, rmm.mr.DeviceMemoryResource] = {}
        with self._device():
            # Only RMM's own reuse events are queued here, so waiting for it is cheap.
            self._allocation_stream = RmmStream(cupy.cuda.Stream(non_blocking=True))

    def _device(self) -> Any:
        return cupy.cuda.Device(self.device_id)

    def describe(self) -> str:
        name = runtime.getDeviceProperties(self.device_id)["name"].decode()
        return f"cuda:{self.device_id} {name}"

    def identity(self) -> str | None:
        # The slices of a MIG card share a bus, so add their own name.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0].strip()
        bus: str = runtime.deviceGetPCIBusId(self.device_id)
        return f"{bus} {visible}" if visible.startswith("MIG-") else bus

    def capacity(self) -> tuple[int, int] | None:
        with self._device():
            cupy.get_default_memory_pool().free_all_blocks()
            free, total = runtime.memGetInfo()
            resource = self._budget.pool if self._budget else self._current_resource()
        return free + idle_pool_bytes(resource), total

    def _current_resource(self) -> rmm.mr.DeviceMemoryResource:
        return rmm.mr.get_per_device_resource(self.device_id)

    def connect(self, allocate: Callable[[int], Owner], make_room: Callable[[int], bool]) -> None:
        self._allocate_array = allocate
        self._make_room = make_room

    def install(self, limit: int) -> None:
        self._previous_resource = self._current_resource()
        self._previous_allocator = cupy.cuda.get_allocator()
        with self._device():
            free, _ = runtime.memGetInfo()
            self._budget = Budget(self._previous_resource, limit, free, self._make_room)
        rmm.mr.set_per_device_resource(self.device_id, self._budget.resource)
        cupy.cuda.set_allocator(self._cupy_allocator)

    def uninstall(self) -> None:
        cupy.cuda.set_allocator(self._previous_allocator)
        rmm.mr.set_per_device_resource(self.device_id, self._previous_resource)
        self._budget = None

    def _cupy_allocator(self, nbytes: int) -> Any:
        if runtime.getDevice() != self.device_id:
            return self._previous_allocator(nbytes)
        if not nbytes:
            return self._pointer(0, 0, None)
        owner = self._allocate_array(nbytes)
        return self._pointer(owner.ptr, nbytes, owner)

    def _pointer(self, ptr: int, nbytes: int, owner: object) -> Any:
        memory = _OwnedMemory(ptr, nbytes, None, self.device_id)
        memory.owner = owner
        return cupy.cuda.MemoryPointer(memory, 0)

    def allocate(self, nbytes: int) -> int:
        source = self._budget.limited if self._budget else self._current_resource()
        with self._device():
            ptr = source.allocate(nbytes, self._allocation_stream)
            self._sources[ptr] = source
            if self._budget:
                self._budget.own_bytes += nbytes
            # The last owner's work may be pending; RMM has ordered this stream behind it.
            self._allocation_stream.synchronize()
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        source = self._sources.pop(ptr)
        with self._device():
            source.deallocate(ptr, nbytes, self._allocation_stream)
        if self._budget and source is self._budget.limited:
            self._budget.own_bytes -= nbytes

    def allocate_pinned(self, nbytes: int) -> int:
        try:
            with self._device():
                return int(runtime.hostAlloc(nbytes, runtime.hostAllocPortable))
        except runtime.CUDARuntimeError as error:
            if error.status == CUDA_ERROR_MEMORY_ALLOCATION:
                raise MemoryError(str(error)) from error
            raise

    def free_pinned(self, ptr: int, nbytes: int) -> None:
        runtime.freeHost(ptr)

    def foreign_bytes(self) -> int:
        return self._budget.foreign_bytes() if self._budget else 0

    def trim_host(self) -> None:
        cupy.get_default_pinned_memory_pool().free_all_blocks()
        malloc.trim()

    def new_stream(self) -> Stream:
        with self._device():
            stream: Stream = cupy.cuda.Stream(non_blocking=False)
        return stream

    def current_stream(self) -> Stream:
        stream: Stream = cupy.cuda.get_current_stream(self.device_id)
        return stream

    @contextmanager
    def activate(self, stream: Any) -> Iterator[None]:
        with self._device(), stream:
            yield

    def record(self, stream: Any) -> Marker:
        with self._device():
            return stream.record(cupy.cuda.Event(disable_timing=True))

    def order(self, stream: Any, marker: Marker) -> None:
        with self._device():
            stream.wait_event(marker)

    def passed(self, marker: Marker) -> bool:
        # Event.done is False after an error too, so polling it could spin for ever.
        status = runtime.eventQuery(marker.ptr)
        if status not in (CUDA_SUCCESS, CUDA_ERROR_NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return bool(status == CUDA_SUCCESS)

    def wait(self, marker: Marker) -> None:
        marker.synchronize()

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        if nbytes:
            with self._device():
                runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

    def view(
        self, ptr: int, owner: object, shape: Shape, dtype: np.dtype[Any], strides: Shape | None
    ) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        pointer = self._pointer(ptr, nbytes, owner)
        return cupy.ndarray(shape, dtype, pointer, strides if nbytes else None)

    def locate(self, array: Array) -> tuple[int, object]:
        memory = array.data.mem
        return array.data.ptr, memory.owner if isinstance(memory, _OwnedMemory) else memory

    def export_frame(self, array: Array) -> Any:
        return array

    def import_frame(self, frame: Any) -> Array | None:
        if isinstance(frame, cupy.ndarray):
            return frame
        return cupy.asarray(frame) if hasattr(frame, "__cuda_array_interface__") else None

    def run_kernel(self, launch: Launch) -> None:
        addresses = [array.data.ptr for array in (*launch.inputs, launch.out)]
        _compile(launch.source())((launch.blocks,), (BLOCK_THREADS,), launch.arguments(addresses))


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Any:
    return cupy.RawKernel(source, KERNEL_NAME, options=NVRTC_OPTIONS)
