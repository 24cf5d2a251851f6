"""Decides whether a task may run again, because its first run has changed nothing.

A task such as ``(x + 1).sum()`` is safe by its steps' records. For a user's function, checksums
must show that the inputs are unchanged, and `find_handle` must find no queue, file or the like.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from dask.task_spec import DataNode, GraphNode, Task, TaskRef
from dask.typing import Key
from distributed.protocol.cuda import cuda_dumps

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._closures import Walk, captured, held_by
from dask_devbuf._comm.skeleton import is_host_frame
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import flat_bytes, without_repeats
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._device.storage import BufferBase, storage_of
from dask_devbuf._device.thread import Effort, thread_state
from dask_devbuf._fallback.origins import is_copy
from dask_devbuf._steps.calls import contents, record_of_task
from dask_devbuf._worker.memory.handles import find_handle

CHANGED = "it has changed an input"
UNKNOWN = "it is not known whether it has changed an input"

_CONSTANTS = (type(None), int, float, complex, str, bytes, range, type(...), np.generic, np.dtype)
_CODE = (type, ModuleType, FunctionType, np.ufunc)
#: Objects of these packages are not data, and have no checksum. `find_handle` judges them.
_HANDLE_PACKAGES = frozenset({"distributed", "threading", "_thread", "asyncio", "logging"})

_current: ContextVar[InputWatch | None] = ContextVar("input_watch", default=None)


class InputWatch:
    """Watches a task's inputs. Create it on the task's thread, just before the task's code runs."""

    def __init__(self, spec: Any, data: Mapping[Key, Any], device: Device, *, now: bool) -> None:
        """*now* takes checksums. Without them, only a task that can change nothing is safe."""
        self._spec, self._data, self._device = spec, data, device
        self._takes_checksums = now
        #: Values, each with its checksum if it has one.
        self._watched: list[tuple[object, int | None]] = []
        self._has_checksum = now and not _only_reads(spec)
        if self._has_checksum:
            self.add(self._inputs())
        _current.set(self)

    def _inputs(self) -> list[Any]:
        return [*self._data.values(), *_arguments(self._spec)]

    def add(self, value: object) -> None:
        if not any(value is seen for seen, _ in self._watched):
            self._watched.append((value, self._checksum(value) if self._takes_checksums else None))

    def obstacle(self) -> str | None:
        """Why the task must not run again, or None if it may."""
        now = [(self._checksum(v), before) for v, before in self._watched if before is not None]
        if any(checksum != before for checksum, before in now):
            return CHANGED
        try:
            if handle := find_handle(self._spec, self._data):
                return f"it may have used {handle}"
        except Exception:  # The search meets objects of any kind, and some refuse to be looked at.
            return UNKNOWN
        is_safe = self._has_checksum or _only_reads(self._spec) or _are_constants(self._inputs())
        return None if is_safe and len(now) == len(self._watched) else UNKNOWN

    def close(self) -> None:
        """Let go of the inputs. Contexts that were copied from the task's can outlive it."""
        self._spec, self._data, self._watched = None, {}, []
        self._takes_checksums = False
        _current.set(None)

    def _checksum(self, value: object) -> int | None:
        sink = _Sink()
        try:
            with thread_state(effort=Effort.FREE_ONLY, waits_for_buffers=False):
                _Pickler(sink, self._device).dump(value)
        except Exception:
            return None
        return sink.crc


def watch_as_input(value: object) -> None:
    """Count *value* among the running task's inputs, though Dask did not pass it."""
    if watch := _current.get():
        watch.add(value)


def _only_reads(spec: Any) -> bool:
    steps = [node for node in contents(spec) if isinstance(node, Task)]
    return bool(steps) and all(
        record_of_task(step).only_reads
        and not any(isinstance(value, Task) for value in step.kwargs.values())
        for step in steps
    )


def _arguments(node: Any) -> Iterator[Any]:
    """The values that are embedded in a task."""
    if isinstance(node, DataNode):
        yield node.value
    elif isinstance(node, Task):
        for each in (node.func, *node.args, *node.kwargs.values()):
            yield from _arguments(each)
    elif type(node) is dict and node and all(isinstance(v, GraphNode) for v in node.values()):
        for each in node.values():
            yield from _arguments(each)
    elif not isinstance(node, GraphNode | TaskRef):
        yield node


def _is_handle(value: object) -> bool:
    if type(value) is BuiltinFunctionType:
        # A method, such as the ``pop`` of a list, stands for the object that it is bound to.
        return isinstance(value.__self__, ModuleType | type | None)
    package = str(type(value).__module__).partition(".")[0]
    return isinstance(value, _CODE) or package in _HANDLE_PACKAGES


def _pickled_with(func: FunctionType) -> list[Any]:
    """The values that were pickled with *func*. One that was imported by name has none."""
    if not is_copy(func):
        return []
    own = [value for name, value in func.__globals__.items() if not name.startswith("__")]
    return own + captured(func)


def _are_constants(values: list[Any]) -> bool:
    for value in (walk := Walk(values)):
        if isinstance(value, partial):
            walk.follow([value.func, *value.args, *value.keywords.values()])
        elif isinstance(value, tuple | frozenset):
            walk.follow(value)
        elif isinstance(value, FunctionType):
            walk.follow(_pickled_with(value))
        elif not (isinstance(value, _CONSTANTS) or type(value) is slice or _is_handle(value)):
            return False
    return True


class _Sink(io.RawIOBase):
    crc = 0

    def write(self, data: Any) -> int:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.crc = zlib.crc32(data, self.crc)
        return len(data)


class _Pickler(pickle.Pickler):
    """Writes a value's contents for a checksum, not for loading. It copies one array at a time."""

    def __init__(self, sink: _Sink, device: Device) -> None:
        super().__init__(sink, protocol=5)
        self._device = device

    def reducer_override(self, value: Any) -> Any:
        if value is tuple or value is list:
            return NotImplemented
        if isinstance(value, FunctionType):
            # A list is filled after it is made, so a function may refer to itself.
            return list, ((id(value),),), None, iter(_pickled_with(value))
        if _is_handle(value):
            return tuple, ((id(value),),)
        if isinstance(value, BuiltinFunctionType | MethodType):
            return list, ((value.__name__,),), None, iter(held_by(value))
        if isinstance(value, BufferBase):
            storage = storage_of(value)
            if storage.block is None:
                return tuple, ()
            data = storage.peek() if storage.on_device else storage.host_bytes()
            return tuple, ((self._digest(data),),)
        if self._device.is_array(value) or backend_of(value):
            return tuple, ((value.shape, str(value.dtype), self._digest(value)),)
        if self._device.has_own_serializer(type(value)):
            header, frames = cuda_dumps(value)
            return tuple, ((header, *map(self._frame_digest, frames)),)
        return NotImplemented

    def _frame_digest(self, frame: Any) -> int:
        if (array := self._device.array_behind(frame)) is not None:
            return self._digest(array)
        assert is_host_frame(frame)
        return zlib.crc32(frame)

    def _digest(self, array: Any) -> int:
        if backend := backend_of(array):
            return zlib.crc32(current_device(backend).download(array)[1].data)
        return zlib.crc32(flat_bytes(without_repeats(array)).data)
