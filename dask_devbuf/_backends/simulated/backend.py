"""The simulated device's memory, streams and copies."""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dask_devbuf._backends import hostmem
from dask_devbuf._backends.host import HostBackend
from dask_devbuf._backends.hostmem import BYTE, address, host_bytes, host_owner, host_view
from dask_devbuf._backends.protocol import Array, Marker, Pools, Shape, Stream
from dask_devbuf._backends.simulated.array import SimulatedArray, array_over
from dask_devbuf._backends.simulated.engine import engine
from dask_devbuf._backends.simulated.kernels import SimulatedTarget

#: Reads as NaN in every float type and as -1 in every signed one.
POISON = 0xFF


class _DeviceFrame:
    """Marks a memoryview as device memory, which a GPU-aware comm reads and writes."""

    def __init__(self, array: SimulatedArray) -> None:
        self.array = array


class SimulatedBackend(HostBackend):
    name = "simulated"
    unified = False
    array_type: type = SimulatedArray
    tile_size = 2**25

    def __init__(self, device_id: int) -> None:
        super().__init__(device_id)
        self.poison = self._poison
        self.kernels = SimulatedTarget(lambda dtype: self.view(0, None, (0,), dtype, None))
        # dask.array is slow to import, and only this backend needs it here.
        importlib.import_module("dask_devbuf._backends.simulated.dispatch")

    def describe(self) -> str:
        return "simulated:0"

    def connect(self, pools: Pools) -> None:
        self._allocate_array = pools.allocate

    def install(self, limit: int) -> None:
        """Do nothing: simulated arrays use the pool already, and no other library allocates."""

    def uninstall(self) -> None:
        pass

    def allocate(self, nbytes: int) -> int:
        ptr = super().allocate(nbytes)
        self._poison(ptr, nbytes, None)
        return ptr

    def free(self, ptr: int, nbytes: int) -> None:
        self._poison(ptr, nbytes, None)
        engine.outlive_work(self._pages.free(ptr))

    def _poison(self, ptr: int, nbytes: int, stream: Any) -> None:
        block = host_bytes(ptr, nbytes, None)
        if stream is None:
            # On a GPU the next user's stream is ordered behind the default stream.
            engine.drain_default()
            block.fill(POISON)
        else:
            engine.enqueue(stream, lambda: block.fill(POISON))

    def new_stream(self) -> Stream:
        return engine.new_stream()

    def current_stream(self) -> Stream:
        return engine.current

    def activate(self, stream: Any) -> AbstractContextManager[object]:
        return engine.activate(stream)

    def record(self, stream: Any) -> Marker:
        return engine.enqueue(stream, None)

    def order(self, stream: Any, marker: Marker) -> None:
        engine.enqueue(stream, None, marker)

    def passed(self, marker: Marker) -> bool:
        return engine.poll(marker)

    def wait(self, marker: Marker) -> None:
        engine.wait(marker)

    def copy(self, target: int, source: int, nbytes: int, stream: Any) -> None:
        engine.enqueue(stream, lambda: hostmem.copy_bytes(target, source, nbytes))

    def copy_rows(
        self,
        target: int,
        target_pitch: int,
        source: int,
        source_pitch: int,
        width: int,
        height: int,
        stream: Any,
    ) -> None:
        rows = target, target_pitch, source, source_pitch, width, height
        engine.enqueue(stream, lambda: hostmem.copy_rows(*rows))

    def view(
        self, ptr: int, owner: object, shape: Shape, dtype: np.dtype[Any], strides: Shape | None
    ) -> Array:
        data = host_view(ptr, object(), shape, dtype, strides)
        return array_over(data, owner, self._allocate_array)

    def locate(self, array: Array) -> tuple[int, object]:
        return address(array._data), array._owner

    def export_frame(self, array: Array) -> Any:
        return host_view(address(array._data), _DeviceFrame(array), array.shape, BYTE, None).data

    def import_frame(self, frame: Any) -> Array | None:
        if isinstance(frame, SimulatedArray):
            return frame
        owner = host_owner(frame)
        return owner.array if isinstance(owner, _DeviceFrame) else None
