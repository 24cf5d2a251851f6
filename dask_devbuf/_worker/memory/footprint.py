"""Measures the device memory that a value holds: its *footprint*."""

from __future__ import annotations

from typing import Any, NamedTuple

import zict
from dask.typing import Key
from distributed.sizeof import safe_sizeof

from dask_devbuf._comm.find import GLANCE, block_behind, find_parts, is_resident, part_bytes
from dask_devbuf._device.block import whole_block
from dask_devbuf._device.device import Device
from dask_devbuf._device.storage import BufferBase
from dask_devbuf._worker.memory.holders import Blocks

MOST_EXPECTED = 1024


class Footprint(NamedTuple):
    #: The bytes of the value's device data, not counting gaps or broadcast repeats.
    nbytes: int
    #: The blocks that the value keeps alive. Memory outside a block is keyed by its object's `id`.
    blocks: Blocks
    #: Whether the value holds a buffer, which tasks may write to or consume.
    mutable: bool = False
    #: How many arrays and buffers the value holds.
    parts: int = 0
    #: The value's size apart from its device data.
    host_bytes: int = 0

    @classmethod
    def of(cls, value: object, parts: list[Any], device: Device) -> Footprint | None:
        """The footprint of *value*, given its *parts*; None with no device memory and no buffer."""
        resident = [part for part in parts if is_resident(part, device)]
        mutable = any(isinstance(part, BufferBase) for part in parts)
        if not (resident or mutable):
            return None
        nbytes, blocks = 0, {}
        for part in resident:
            nbytes += (size := part_bytes(part, device))
            if block := block_behind(part, device):
                block = whole_block(block)
                blocks[block.ptr] = block.size
            elif size:
                blocks[id(part)] = size
        host_bytes = 0 if parts[0] is value else safe_sizeof(value) - nbytes
        return cls(nbytes, blocks, mutable, len(parts), host_bytes)

    @classmethod
    def survey(cls, value: object, device: Device) -> Footprint | None:
        """The footprint of *value*, from a full search, whose time grows with the value's size."""
        return cls.of(value, find_parts(value, device), device)


class Surveys:
    """Keeps footprints that other threads have measured, until the event loop stores the values."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._expected: zict.LRU[Key, tuple[int, Footprint]] = zict.LRU(MOST_EXPECTED, {})

    def expect(self, key: Key, value: object, footprint: Footprint | None) -> None:
        if footprint:
            self._expected[key] = id(value), footprint

    def take(self, key: Key, value: object) -> Footprint | None:
        """The footprint of *value*. If none was kept, a quick look decides whether to search."""
        if key in self._expected:
            identity, footprint = self._expected.pop(key, (0, None))
            if identity == id(value):
                return footprint
        parts = find_parts(value, self._device, GLANCE)
        if (glimpse := Footprint.of(value, parts, self._device)) is None or parts[0] is value:
            return glimpse
        return Footprint.survey(value, self._device)
