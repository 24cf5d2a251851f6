"""What is known of a result that holds device data, wherever that is now."""

from __future__ import annotations

from typing import Any, NamedTuple

from dask.sizeof import sizeof

from dask_devbuf._comm.find import lease_behind, on_device
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.block import ForeignBlock, block_of
from dask_devbuf._device.memory import Memory
from dask_devbuf._device.storage import BufferBase


class Entry(NamedTuple):
    #: Its bytes when it is on the device.
    nbytes: int
    #: While it is on the device, the addresses of its blocks. Memory from outside the
    #: pool stands here under the identity of the object that holds it.
    blocks: frozenset[int]
    #: It holds a buffer, which tasks may write to or consume.
    mutable: bool

    @classmethod
    def of(cls, parts: list[Any], memory: Memory) -> Entry:
        """The entry of a value with these `device_parts`."""
        held = [part for part in parts if on_device(part)]
        parcels = [part for part in parts if isinstance(part, Parcel)]
        return cls(
            sum(map(sizeof, held)) + sum(parcel.array_bytes for parcel in parcels),
            frozenset(_block(part, memory) for part in held),
            any(isinstance(part, BufferBase) for part in parts)
            or any(parcel.holds_buffer for parcel in parcels),
        )


def _block(part: Any, memory: Memory) -> int:
    lease = lease_behind(part, memory)
    if isinstance(lease, ForeignBlock):
        lease = block_of(lease.owner) or lease
    return lease.ptr if lease else id(part)


def uses_pool(parts: list[Any], memory: Memory) -> bool:
    """Whether any of these `device_parts` counts against the budget."""
    held = filter(on_device, parts)
    if not memory.backend.unified:
        return any(map(sizeof, held))
    return any(memory.owns(lease_behind(part, memory)) for part in held)
