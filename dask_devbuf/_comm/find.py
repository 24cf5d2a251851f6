"""Finds the device data inside a task's result."""

from __future__ import annotations

import gc
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from distributed.protocol.cuda import cuda_serialize

from dask_devbuf._backends.protocol import Backend
from dask_devbuf._device.block import Block
from dask_devbuf._device.memory import Memory
from dask_devbuf._device.storage import BufferBase

#: How many objects deep, and how many in all, the search looks into what is not a
#: list, tuple, set or dict. Such objects can refer to the whole process.
OBJECT_DEPTH = 4
OBJECT_COUNT = 256

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, bytearray, memoryview})
_CLOSED = (type, ModuleType, FunctionType, MethodType, np.ndarray, np.generic, np.dtype)
#: Objects of these packages hold no device data of their own.
_HOST_PACKAGES = frozenset({"pandas", "pyarrow", "distributed", "threading", "asyncio"})


class HostHandle:
    """Base of whatever stands in for device data that waits on the host."""

    __slots__ = ()


def has_cuda_serializer(kind: type) -> bool:
    try:
        cuda_serialize.dispatch(kind)
    except (TypeError, ImportError):
        return False
    return True


def is_device_array(value: object, backend: Backend) -> bool:
    if not backend.unified:
        return isinstance(value, backend.array_type)
    # Dask's own serializer is better at subclasses, objects and broadcast constants.
    return type(value) is np.ndarray and not (value.dtype.hasobject or 0 in value.strides)


def device_parts(value: object, backend: Backend) -> list[Any]:
    """The arrays, buffers, host handles and other device objects that *value* holds."""
    if type(value) in _ATOMS:
        return []
    found, seen = [], set()
    pending, objects = [(value, 0)], 0
    while pending:
        item, depth = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        kind = type(item)
        if isinstance(item, BufferBase | HostHandle) or is_device_array(item, backend):
            found.append(item)
            continue
        if isinstance(item, dict):
            children: Any = item.values()
        elif isinstance(item, list | tuple | set | frozenset):
            children = item
        elif isinstance(item, _CLOSED) or str(kind.__module__).partition(".")[0] in _HOST_PACKAGES:
            continue
        elif not backend.unified and has_cuda_serializer(kind):
            found.append(item)
            continue
        elif depth < OBJECT_DEPTH and objects < OBJECT_COUNT:
            children, depth, objects = gc.get_referents(item), depth + 1, objects + 1
        else:
            continue
        if not _ATOMS.issuperset(map(type, children)):
            pending += [(child, depth) for child in tuple(children) if type(child) not in _ATOMS]
    return found


def on_device(part: object) -> bool:
    """Whether one of `device_parts` holds device memory now."""
    if isinstance(part, BufferBase):
        return part._lease is not None and getattr(part, "_direct", True)
    return not isinstance(part, HostHandle)


def lease_behind(part: Any, memory: Memory) -> Block | None:
    if isinstance(part, BufferBase):
        return part._lease
    return memory.lease(part) if isinstance(part, memory.backend.array_type) else None
