"""The CUDA backend, on RMM and CuPy. The logic that needs no GPU library is in `cuda_rules`."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from rmm.pylibrmm.stream import Stream as RmmStream

from dask_devbuf._backends import cuda_rules, malloc
from dask_devbuf._backends.cuda_allocators import (
    CupyAllocators,
    OwnedMemory,
    pointer,
    release_pinned,
)
from dask_devbuf._backends.cuda_kernels import CudaTarget
from dask_devbuf._backends.hostmem import span
from dask_devbuf._backends.protocol import Array, Marker, Pools, Shape, Stream
from dask_devbuf._backends.rmm_budget import RmmBudget
from dask_devbuf._kernels.target import Target

#: CUDA refuses a two-dimensional copy whose rows start further apart than this.
MAX_PITCH = 2**31 - 1


#: One for each device, so that all backends of a process share their compiled kernels.
_kernel_target = functools.cache(CudaTarget)


class CudaBackend:
    name = "cuda"
    unified = False
    array_type: type = cupy.ndarray
    #: Large enough to hide the cost of a launch, small enough to bound temporaries.
    tile_size = 2**25
    poison: Callable[[int, int, Stream | None], None] | None = None

    def __init__(self, device_id: int) -> None:
        cuda_rules.check_settings(device_id, runtime.getDeviceCount())
        self.device_id = device_id
        properties = runtime.getDeviceProperties(device_id)
        self._card: str = properties["name"].decode()
        self._total_bytes: int = properties["totalGlobalMem"]
        with self._device():
            # Only RMM's own reuse events are queued here, so waiting for it is cheap.
            self._allocation_stream = cupy.cuda.Stream(non_blocking=True)
        self._budget = RmmBudget(device_id, RmmStream(self._allocation_stream))
        self._allocators: CupyAllocators | None = None
        #: Keeps `check_budget` from seeing half of an `install` or of an `uninstall`.
        self._installing = threading.Lock()
        self.kernels: Target = _kernel_target(device_id)

    def _device(self) -> Any:
        return cupy.cuda.Device(self.device_id)

    def describe(self) -> str:
        return f"cuda:{self.device_id} {self._card}"

    def identity(self) -> str | None:
        return cuda_rules.gpu_identity(runtime.deviceGetPCIBusId(self.device_id), self.device_id)

    def capacity(self) -> tuple[int, int] | None:
        with self._device():
            cupy.get_default_memory_pool().free_all_blocks()
            free, total = runtime.memGetInfo()
        return free + self._budget.pooled_bytes(), total

    def bandwidth(self) -> float | None:
        kilohertz = runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryClockRate, self.device_id)
        bits = runtime.deviceGetAttribute(runtime.cudaDevAttrGlobalMemoryBusWidth, self.device_id)
        # The memory moves data on both edges of its clock.
        return float(2 * kilohertz * 1000 * bits / 8) or None

    def fault(self) -> Exception | None:
        # An error of a single call has been cleared by now, but every call reports a fault.
        status = runtime.streamQuery(self._allocation_stream.ptr)
        return runtime.CUDARuntimeError(status) if cuda_rules.is_fault(status) else None

    def can_map(self, identity: str | None) -> bool:
        try:
            other = runtime.deviceGetByPCIBusId((identity or "").partition(" ")[0])
        except runtime.CUDARuntimeError:
            return True  # That card is hidden from this process, which does not rule IPC out.
        return bool(other == self.device_id or runtime.deviceCanAccessPeer(self.device_id, other))

    def note_exported(self) -> None:
        # A kept pool cannot grow, so keep it only if it is larger than the rest of the card.
        self._budget.keep_own_pool(self._total_bytes // 2)

    def connect(self, pools: Pools) -> None:
        self._pools = pools

    def install(self, limit: int) -> None:
        with self._installing, self._device():
            self._budget.install(limit, runtime.memGetInfo()[0], self._pools.make_room)
            self._allocators = CupyAllocators(self.device_id, self._pools)

    def uninstall(self) -> None:
        with self._installing, self._device():
            if self._allocators:
                self._allocators.uninstall(rmm_has_the_card=self._budget.keeps_own_pool)
            self._allocators = None
            self._budget.uninstall()

    def check_budget(self) -> None:
        with self._installing:
            if self._budget.is_replaced():
                replaced = "RMM's memory resource has been replaced, as rmm.reinitialize does"
            elif self._allocators and self._allocators.is_replaced():
                replaced = "CuPy's allocator has been replaced, as cupy.cuda.set_allocator does"
            else:
                return
        raise RuntimeError(
            f"On this worker {replaced}, so pool_limit no longer holds. Remove that call, or make "
            "it before the plugin is registered. Registering the plugin again restores its own."
        )

    def adopts_pool(self) -> bool:
        return self._budget.adopts_pool()

    def synchronize(self) -> None:
        with self._device():
            runtime.deviceSynchronize()

    def allocate(self, nbytes: int) -> int:
        with self._device():
            try:
                ptr = self._budget.allocate(nbytes)
            except MemoryError as error:
                # RMM raises MemoryError for every error, and making room would not cure a fault.
                if fault := self.fault():
                    raise fault from error
                raise
            # The last owner's work may be pending; RMM has ordered this stream behind it.
            # Wait through CuPy: on a CUDA error, RMM's synchronize aborts the process.
            self._allocation_stream.synchronize()
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        with self._device():
            self._budget.free(ptr, nbytes)

    def allocate_pinned(self, nbytes: int) -> int:
        try:
            with self._device():
                return int(runtime.hostAlloc(nbytes, runtime.hostAllocPortable))
        except runtime.CUDARuntimeError as error:
            # Where locked memory is limited, the driver may call the size an invalid argument.
            raise self.fault() or MemoryError(str(error)) from error

    def free_pinned(self, ptr: int, nbytes: int) -> None:
        with self._device():
            runtime.freeHost(ptr)

    def foreign_bytes(self) -> int:
        return self._budget.foreign_bytes()

    def trim_host(self) -> None:
        release_pinned()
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
        if status not in (cuda_rules.SUCCESS, cuda_rules.NOT_READY):
            raise runtime.CUDARuntimeError(status)
        return bool(status == cuda_rules.SUCCESS)

    def wait(self, marker: Marker) -> None:
        marker.synchronize()

    def copy(self, target: int, source: int, nbytes: int, stream: Stream) -> None:
        if nbytes:
            with self._device():
                runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, stream.ptr)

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
        if not (width and height):
            return
        kind = runtime.memcpyDefault
        with self._device():
            if height == 1 or target_pitch == source_pitch == width:
                runtime.memcpyAsync(target, source, width * height, kind, stream.ptr)
            elif max(target_pitch, source_pitch) <= MAX_PITCH:
                runtime.memcpy2DAsync(
                    target, target_pitch, source, source_pitch, width, height, kind, stream.ptr
                )
            else:
                for row in range(height):
                    into, out_of = target + row * target_pitch, source + row * source_pitch
                    runtime.memcpyAsync(into, out_of, width, kind, stream.ptr)

    def view(
        self, ptr: int, owner: object, shape: Shape, dtype: np.dtype[Any], strides: Shape | None
    ) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes and strides is not None:
            nbytes = span(shape, strides, dtype.itemsize)
        memory = pointer(ptr, nbytes, owner, self.device_id)
        return cupy.ndarray(shape, dtype, memory, strides if nbytes else None)

    def locate(self, array: Array) -> tuple[int, object]:
        memory = array.data.mem
        return array.data.ptr, memory.owner if isinstance(memory, OwnedMemory) else memory

    def export_frame(self, array: Array) -> Any:
        return array

    def import_frame(self, frame: Any) -> Array | None:
        if isinstance(frame, cupy.ndarray):
            return frame
        return cupy.asarray(frame) if hasattr(frame, "__cuda_array_interface__") else None
