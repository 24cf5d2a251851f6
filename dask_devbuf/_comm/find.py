"""Finds the *parts* of a value: the device arrays, buffers and other device objects in it."""

from __future__ import annotations

import gc
import itertools
import math
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.sizeof import sizeof

from dask_devbuf._device.block import Block
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import real_bytes
from dask_devbuf._device.storage import BufferBase, storage_of

#: A bound on the items searched, for a quick look whose time does not grow with the value.
GLANCE = 256

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, memoryview})
#: Never searched: they hold no device data that moves with them, or they reach the whole process.
_OPAQUE = (type, ModuleType, FunctionType, MethodType, FrameType, np.ndarray, np.generic, np.dtype)
_OPAQUE_PACKAGES = frozenset(
    {"pandas", "pyarrow", "distributed", "threading", "asyncio", "logging", "tornado"}
)


def find_parts(value: object, device: Device, most: float = math.inf) -> list[Any]:
    """The parts of *value*, searching no more than its first *most* items."""
    if type(value) in _ATOMS:
        return []
    if device.is_array(value):
        return [value]
    found, seen, pending = [], {id(value)}, [value]
    # For each type: True if it is a part, False if it is opaque, and None if it is searched.
    roles: dict[type, bool | None] = {dict: None, list: None, tuple: None}
    while pending:
        item = pending.pop()
        if (kind := type(item)) not in roles:
            roles[kind] = _role(kind, device)
        if roles[kind] or device.is_array(item):
            found.append(item)
        elif roles[kind] is None and most > 0:
            children = _children(item, most)
            most -= len(children)
            for child in () if _ATOMS.issuperset(map(type, children)) else children:
                if type(child) not in _ATOMS and id(child) not in seen:
                    seen.add(id(child))
                    pending.append(child)
    return found


def _role(kind: type, device: Device) -> bool | None:
    if issubclass(kind, BufferBase):
        return True
    if issubclass(kind, _OPAQUE) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES:
        return False
    is_container = issubclass(kind, dict | list | tuple | set | frozenset)
    return True if not is_container and device.has_own_serializer(kind) else None


def _children(item: Any, most: float) -> list[Any]:
    if isinstance(item, dict):
        children: Any = dict.values(item)
    elif isinstance(item, list | tuple | set | frozenset):
        children = item
    else:
        children = gc.get_referents(item)
    return list(children if most == math.inf else itertools.islice(children, int(most)))


def is_resident(part: Any, device: Device) -> bool:
    """Whether *part* holds device memory now."""
    if isinstance(part, BufferBase):
        storage = storage_of(part)
        if storage.block is None or not storage.on_device:
            return False
        return device.owns(storage.block) or device.is_resident(storage.peek())
    return not device.is_array(part) or device.is_resident(part)


def block_behind(part: Any, device: Device) -> Block | None:
    if isinstance(part, BufferBase):
        return storage_of(part).block
    return device.block(part) if device.is_array(part) else None


def part_bytes(part: Any, device: Device) -> int:
    """The bytes that *part* takes when it is sent or spilled."""
    return real_bytes(part) if device.is_array(part) else int(sizeof(part))
