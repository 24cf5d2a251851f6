"""What a value holds of a device."""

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
    #: Its device data, with no gaps and no repeats.
    nbytes: int
    #: The blocks that it keeps alive. Other memory stands under the identity of its object.
    blocks: Blocks
    #: It holds a buffer, which tasks may write to or consume.
    mutable: bool = False
    #: How many arrays and buffers it holds.
    parts: int = 0
    #: Its size beside those.
    host_bytes: int = 0

    @classmethod
    def of(cls, value: object, parts: list[Any], device: Device) -> Footprint | None:
        """That of a *value* with these *parts*; None if it holds nothing that needs watching."""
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
        """Look at all of *value*, which takes as long as it is large."""
        return cls.of(value, find_parts(value, device), device)


class Surveys:
    """Footprints that a thread has found, until the event loop stores their values."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._expected: zict.LRU[Key, tuple[int, Footprint]] = zict.LRU(MOST_EXPECTED, {})

    def expect(self, key: Key, value: object, footprint: Footprint | None) -> None:
        if footprint:
            self._expected[key] = id(value), footprint

    def take(self, key: Key, value: object) -> Footprint | None:
        """The footprint of *value*. If none was found before, a glance decides whether to look."""
        if key in self._expected:
            identity, footprint = self._expected.pop(key, (0, None))
            if identity == id(value):
                return footprint
        parts = find_parts(value, self._device, GLANCE)
        if (glimpse := Footprint.of(value, parts, self._device)) is None or parts[0] is value:
            return glimpse
        return Footprint.survey(value, self._device)
