"""Keeps device work out of the deserializers of a comm.

Deserializers run on the event loop, or on Dask's one offload thread, where an allocation may
neither wait nor fail. So a part of a message that turns out to need device memory is left
unloaded, and what happens next depends on the part:

- a task stays unloaded until it is about to run
- a result is loaded if there is room, and is stored as a spilled one if there is not
- anything else is loaded on a thread that may wait, before the message is handed on
"""

from __future__ import annotations

import copy
import pickle
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Protocol

from distributed.utils import ensure_memoryview

from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._comm.skeleton import Call, is_host_frame
from dask_devbuf._compat.patches import Patch
from dask_devbuf._compat.wrapping import unpatched
from dask_devbuf._device.device import Device
from dask_devbuf._device.thread import DeviceNeeded, Effort, this_thread

#: The name of the handler `fail`.
FAIL = "devbuf_fail"

#: While a message is read, a list that gets an item for each part that is left unloaded.
_left: ContextVar[list[None] | None] = ContextVar("left_unloaded", default=None)
_caller_takes_unloaded: ContextVar[bool] = ContextVar("caller_takes_unloaded", default=False)


class Unloaded:
    """A part of a message, as the call that loads it."""

    def __init__(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs

    def load(self) -> Any:
        return self._func(*self._args, **self._kwargs)

    def as_parcel(self, device: Device) -> Parcel:
        """A result as a parcel that unpacks by running Dask's deserializer."""
        header, frames = self._args
        frames = [_picklable(frame, device) for frame in frames]
        return Parcel.pack(Call(_load_result, header, frames, self._kwargs), device)


def _picklable(frame: Any, device: Device) -> Any:
    if (array := device.array_behind(frame)) is not None:
        return array
    return pickle.PickleBuffer(ensure_memoryview(frame))


def _load_result(header: dict[str, Any], frames: list[Any], options: dict[str, Any]) -> Any:
    if any(count > 1 for count in header.get("split-num-sub-frames", ())):
        # Dask takes memoryviews for adjacent pieces of one buffer, and these are not adjacent.
        frames = [bytearray(frame) if is_host_frame(frame) else frame for frame in frames]
    return unpatched(Patch.SERIALIZED_PARTS.get())(header, frames, **options)


class UnloadedTask:
    """Takes the place of a task with device data in it."""

    def __init__(self, part: Unloaded) -> None:
        self.load = part.load

    # Dask uses the members below only if the plugin is removed before the task runs.

    @cached_property
    def _task(self) -> Any:
        return self.load()

    @property
    def is_coro(self) -> bool:
        return bool(self._task.is_coro)

    def __call__(self, data: Any) -> Any:
        return self._task(data)


class Reader(Protocol):
    async def settle(self, data: dict[Any, Any]) -> None:
        """Load scattered *data* or pack it as parcels, if a `ResultStore` is sure to get it."""

    async def load(self, func: Callable[[], Any]) -> Any:
        """Call *func* on a thread that may wait for memory."""


@contextmanager
def taking_unloaded() -> Iterator[None]:
    """Have this asyncio task's reads return `Unloaded` parts, for the caller to load."""
    token = _caller_takes_unloaded.set(True)
    try:
        yield
    finally:
        _caller_takes_unloaded.reset(token)


def load_part(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps the functions with which Dask loads each part of a message."""
    left, effort = _left.get(), this_thread.effort
    if left is None or effort is Effort.FORBIDDEN:
        return load(*args, **kwargs)
    this_thread.effort = Effort.FORBIDDEN
    try:
        return load(*map(_copy_header, args), **kwargs)
    except (DeviceNeeded, MemoryError):
        left.append(None)
        return Unloaded(load, args, kwargs)
    finally:
        this_thread.effort = effort


def _copy_header(arg: Any) -> Any:
    """Copy *arg* if it is a header: deserializers change theirs, and a retry needs it intact."""
    is_header = type(arg) is dict and arg.get("serializer") != "pickle"
    return copy.deepcopy(arg) if is_header else arg


async def read_message(
    reader: Reader, from_frames: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any
) -> Any:
    """Wraps ``from_frames``, to deal with the parts that `load_part` has left unloaded."""
    left: list[None] = []
    token = _left.set(left)
    try:
        message = await from_frames(*args, **kwargs)
    finally:
        _left.reset(token)
    if not left:
        return message
    if isinstance(message, tuple | list):
        return [await _finish(each, reader) for each in message]
    return await _finish(message, reader)


async def _finish(message: Any, reader: Reader) -> Any:
    fields = message if type(message) is dict else {}
    op = fields.get("op")
    if op == "compute-task" and type(fields.get("run_spec")) is Unloaded:
        fields["run_spec"] = UnloadedTask(fields["run_spec"])
    elif op == "update_data":
        await reader.settle(fields["data"])
    elif _caller_takes_unloaded.get() and fields.get("status") == "OK":
        return message
    try:
        return await load_all(message, reader)
    except Exception as error:
        if not fields.get("reply"):
            raise
        # Raising would only close the connection, so have a handler give the caller the error.
        return {"op": FAIL, "reply": True, "error": error}


async def load_all(message: Any, reader: Reader) -> Any:
    """*message* with all its parts loaded, on a thread that may wait for memory."""
    return await reader.load(lambda: _loaded(message)) if _has_unloaded(message) else message


def fail(error: Exception) -> None:
    raise error


def _has_unloaded(value: Any) -> bool:
    if type(value) in (dict, tuple, list):
        return any(map(_has_unloaded, value.values() if type(value) is dict else value))
    return type(value) is Unloaded


def _loaded(value: Any) -> Any:
    if type(value) is dict:
        return {key: _loaded(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_loaded, value))
    return value.load() if type(value) is Unloaded else value
