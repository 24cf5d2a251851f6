"""Teaches Dask and pickle to move our buffers, device arrays and parcels.

Transfers between workers choose their route in `_worker.transfer`. What is registered
here serves everything else: scatter, gather, disk, and arrays nested in other objects.
"""

from __future__ import annotations

import copyreg
import importlib
import pickle
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
from dask.sizeof import sizeof
from dask.tokenize import normalize_token
from dask.utils import typename
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize
from distributed.protocol.serialize import (
    Serialized,
    dask_deserialize,
    dask_dumps,
    dask_loads,
    dask_serialize,
    register_generic,
    register_serialization_family,
)

from dask_devbuf._backends import cuda_types
from dask_devbuf._backends.discovery import backend_of, can_run
from dask_devbuf._backends.simulated import SimulatedArray
from dask_devbuf._comm.buffer import CommunicationBuffer
from dask_devbuf._comm.parcel import FORMAT_VERSION, Parcel, packing
from dask_devbuf._device.buffer import DeviceBuffer
from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import c_strides
from dask_devbuf._device.scheduler import current_device, device_of, worker_schedulers
from dask_devbuf._device.storage import BufferBase, storage_of
from dask_devbuf._device.thread import DeviceNeeded, Effort, this_thread

Message = tuple[dict[str, Any], list[Any]]

_REGISTRIES = (cuda_serialize, cuda_deserialize, dask_serialize, dask_deserialize)

#: True while stored results are serialized. No device work is pending on those.
values_are_complete: ContextVar[bool] = ContextVar("values_are_complete", default=False)


def _device_of(value: Any) -> Device:
    if isinstance(value, BufferBase):
        return storage_of(value).device
    return current_device(backend_of(value))


def _finished(value: Any, device: Device) -> Parcel:
    """*value* as a gapless parcel, once the work that is pending on it has ended."""
    is_known = this_thread.queue or packing.get() or values_are_complete.get()
    if not is_known and (queue := device.working_queue()):
        # Another thread's task may have written to it, and its block does not say so.
        # An event on the default stream orders the copy after the work of every queue.
        queue.record()
    return Parcel.pack(value, device).gapless(device)


def _staged(value: Any) -> Parcel:
    device = _device_of(value)
    return _finished(value, device).to_host(device).without_repeats()


def _direct(value: Any) -> Parcel:
    """Pack *value* with no copy. NotImplementedError makes Dask use the `dask` family instead."""
    device = _device_of(value)
    # A worker's event loop may be writing to a peer with no GPU, and Dask does not say to whom.
    for_any_peer = not this_thread.scheduler and device in map(device_of, worker_schedulers)
    if not packing.get() and (for_any_peer or not device.direct):
        raise NotImplementedError("this transfer is staged")
    if isinstance(value, BufferBase) and not storage_of(value).on_device:
        raise NotImplementedError("this buffer is staged")
    return _finished(value, device).exported(device)


def _dump_parcel(parcel: Parcel) -> Message:
    # TCP receives the first frame that is not `bytes` into one buffer with the headers.
    # As a bytearray, the description takes that place, and the data stays apart.
    return {}, [bytearray(pickle.dumps(parcel.describe())), *parcel.frames, *parcel.extras]


def _load_parcel(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    parcel = Parcel.assemble(pickle.loads(frames[0]), frames[1:])
    return parcel.deliver() if header.get("deliver") else parcel


def _dump_buffer(parcel: Parcel) -> Message:
    return {"deliver": True}, _dump_parcel(parcel)[1]


def _dump_array(parcel: Parcel) -> Message:
    """Serialize one array as Dask's own CuPy serializer does, so that any receiver can read it."""
    ((shape, dtype, strides),) = parcel.layouts
    strides = c_strides(shape, dtype.itemsize) if strides is None else strides
    header = {"shape": shape, "typestr": dtype.str, "strides": strides}
    if dtype.fields:
        header["dtype"] = pickle.dumps(dtype)
    return header, list(parcel.frames)


def serialized(parcel: Parcel, family: str, *, deliver: bool = False) -> Serialized:
    """*parcel* in a form that comms neither split nor compress.

    It is received as a parcel, or with *deliver* as its value.
    """
    kind: type = Parcel
    header, frames = (_dump_buffer if deliver else _dump_parcel)(parcel)
    if deliver and parcel.skeleton is None:
        kind = current_device(parcel.backend).backend.array_type
        header, frames = _dump_array(parcel.without_repeats())
    outer = {"serializer": family, "type-serialized": pickle.dumps(kind), "sub-header": header}
    outer |= {"type": typename(kind), "compression": (False,) * len(frames)}
    return Serialized(outer, frames)


def reduce_staged(value: Any) -> Any:
    """Pickle a buffer or a device array as a parcel."""
    return _staged(value).__reduce_ex__(5)


def _tokenize_array(array: Any) -> object:
    """A unique token: equal tokens must mean equal contents, and hashing those needs a copy."""
    return ("device array", array.shape, str(array.dtype), uuid.uuid4().hex if array.size else "")


def _load_array(backend: str, header: dict[str, Any], frames: Sequence[Any]) -> Any:
    dtype = pickle.loads(header["dtype"]) if "dtype" in header else np.dtype(header["typestr"])
    layout = (tuple(header["shape"]), dtype, tuple(header["strides"]))
    return Parcel.assemble((FORMAT_VERSION, backend, None, [layout]), frames).deliver()


def _load_without_cupy(header: dict[str, Any], frames: Sequence[Any]) -> Any:
    """Like `dask_loads`, which imports the value's type, but also for a client without CuPy."""
    if header.get("type") == "cupy.ndarray" and not can_run("cuda"):
        return _load_array("cuda", header["sub-header"], frames)
    return dask_loads(header, frames)


def _register_array(kind: type, backend: str) -> None:
    load = partial(_load_array, backend)
    cuda_serialize.register(kind, lambda array: _dump_array(_direct(array)))
    dask_serialize.register(kind, lambda array: _dump_array(_staged(array)))
    cuda_deserialize.register(kind, load)
    dask_deserialize.register(kind, load)


def register_cupy() -> None:
    """Take over CuPy arrays from Dask's serializers, which need numba."""
    # If Dask's module were imported later, it would replace ours.
    with suppress(ImportError):
        importlib.import_module("distributed.protocol.cupy")
    _register_array(cuda_types.cupy_array_type(), "cuda")
    _register_rmm()


def _register_cupyx() -> None:
    register_cupy()
    for sparse in cuda_types.cupy_sparse_types():
        register_generic(sparse, "cuda", cuda_serialize, cuda_deserialize)
        register_generic(sparse, "dask", dask_serialize, dask_deserialize)
        sizeof.register(sparse, lambda matrix: sum(map(sizeof, vars(matrix).values())))


def _register_rmm() -> None:
    def dump_direct(buffer: Any) -> Message:
        return {"shape": (buffer.size,), "typestr": "|u1", "strides": (1,)}, [buffer]

    def dump_staged(buffer: Any) -> Message:
        return dump_direct(buffer)[0], [buffer.copy_to_host().data]

    def load(header: dict[str, Any], frames: Sequence[Any]) -> Any:
        # RMM allocates without asking our pool, so raise what the pool would have raised.
        if this_thread.effort is Effort.FORBIDDEN and not isinstance(frames[0], kind):
            raise DeviceNeeded
        return cuda_types.as_rmm_buffer(frames[0])

    with suppress(ImportError):
        kind = cuda_types.rmm_buffer_type()
        cuda_serialize.register(kind, dump_direct)
        dask_serialize.register(kind, dump_staged)
        for registry in (cuda_deserialize, dask_deserialize):
            registry.register(kind, load)


def register() -> None:
    register_serialization_family("dask", dask_dumps, _load_without_cupy)
    for kind in (DeviceBuffer, CommunicationBuffer):
        cuda_serialize.register(kind, lambda buffer: _dump_buffer(_direct(buffer)))
        dask_serialize.register(kind, lambda buffer: _dump_buffer(_staged(buffer)))
        copyreg.pickle(kind, reduce_staged)
    dask_serialize.register(Parcel, _dump_parcel)
    for registry in (cuda_deserialize, dask_deserialize):
        registry.register((DeviceBuffer, CommunicationBuffer, Parcel), _load_parcel)
    sizeof.register((BufferBase, Parcel), lambda value: value.__sizeof__())

    _register_array(SimulatedArray, "simulated")
    normalize_token.register(SimulatedArray, _tokenize_array)
    sizeof.register(SimulatedArray, lambda array: array.nbytes)
    for registry in _REGISTRIES:
        registry.register_lazy("cupy", register_cupy)
        registry.register_lazy("cupyx", _register_cupyx)
        registry.register_lazy("rmm", _register_rmm)
    sizeof.register_lazy("cupyx", _register_cupyx)
    if sys.modules.get("cupy"):
        register_cupy()
