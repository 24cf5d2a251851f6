"""Moves vectors of elements between memory and registers."""

from __future__ import annotations

from collections.abc import Sequence

from dask_devbuf._kernels.host.builder import Builder, Integer, Vector, lane_type
from dask_devbuf._kernels.nodes import DType, part_dtype

CACHE_LINE = 64


def _stored_type(dtype: DType) -> str:
    return "i8" if dtype.kind == "b" else lane_type(part_dtype(dtype))


class Memory:
    """Writes loads and stores. A stride is a constant 0 or itemsize, or an LLVM value's name."""

    def __init__(self, builder: Builder, lanes: int) -> None:
        self._builder = builder
        self.lanes = lanes

    def read(self, address: Integer, stride: Integer, dtype: DType) -> list[Vector]:
        """Load elements, and return a vector for each of their parts."""
        builder, lanes, lane = self._builder, self.lanes, _stored_type(dtype)
        count = 2 if dtype.kind == "c" else 1
        if stride == dtype.itemsize:
            whole = Vector(
                builder.load(address, f"<{count * lanes} x {lane}>"), lane, count * lanes
            )
            picks = (range(part, count * lanes, count) for part in range(count))
            parts = [builder.shuffle(whole, whole, each) for each in picks]
        else:
            starts = self._parts(address, dtype)
            parts = [self._gather(start, stride, lane) for start in starts]
        if dtype.kind == "b":
            return [builder.vector(f"icmp ne {parts[0]}, zeroinitializer", parts[0], "i1")]
        return parts

    def write(
        self, address: Integer, stride: Integer, dtype: DType, parts: Sequence[Vector]
    ) -> None:
        """Store elements. With a stride of 0, only the first lane is written."""
        builder, lanes, lane = self._builder, self.lanes, _stored_type(dtype)
        parts = [builder.convert("zext", part, lane) for part in parts]
        if stride == dtype.itemsize:
            picks = [part * lanes + i for i in range(lanes) for part in range(len(parts))]
            whole = builder.shuffle(parts[0], parts[-1], picks)
            builder.store(address, whole.type, whole.name)
            return
        for start, part in zip(self._parts(address, dtype), parts, strict=True):
            for i, each in enumerate(self._elements(start, stride)):
                builder.store(each, lane, builder.extract(part, i))

    def prefetch(self, address: Integer, nbytes: int) -> None:
        """Prefetch *nbytes*. A prefetch never faults, so *address* may lie beyond the array."""
        for offset in range(0, nbytes, CACHE_LINE):
            pointer = self._builder.pointer(self._builder.integer("add", address, offset), "i8")
            for_reading, locality, of_data = ("i32", 0), ("i32", 3), ("i32", 1)
            self._builder.intrinsic(
                "prefetch.p0i8", "void", ("i8*", pointer), for_reading, locality, of_data
            )

    def _parts(self, address: Integer, dtype: DType) -> list[str]:
        offsets = range(0, dtype.itemsize, part_dtype(dtype).itemsize)
        return [self._builder.integer("add", address, offset) for offset in offsets]

    def _elements(self, address: str, stride: Integer) -> list[str]:
        addresses = [address]
        while stride != 0 and len(addresses) < self.lanes:
            addresses.append(self._builder.integer("add", addresses[-1], stride))
        return addresses

    def _gather(self, address: str, stride: Integer, lane: str) -> Vector:
        names = [self._builder.load(each, lane) for each in self._elements(address, stride)]
        if stride == 0:
            return self._builder.splat(names[0], lane, self.lanes)
        return self._builder.gather(names, lane)
