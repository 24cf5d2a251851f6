"""Carries the device arrays in a graph, such as metas, past a scheduler that has no GPU."""

from __future__ import annotations

import copyreg
import importlib
import pkgutil
import sys
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.array_proxy import map_nested
from dask_devbuf._backends.discovery import backend_of, can_run
from dask_devbuf._backends.simulated import SimulatedArray
from dask_devbuf._comm.serializers import reduce_staged
from dask_devbuf._compat.distributed import has_workers
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._device.scheduler import current_device, worker_schedulers

_sending_graph: ContextVar[bool] = ContextVar("sending_graph", default=False)


class HostCopy(np.ndarray[Any, Any]):
    """A device array as the scheduler holds it. What is computed from it is plain NumPy."""

    #: The backend of the array that was copied. None stands for the receiving worker's.
    backend: str | None = None

    def __array_finalize__(self, source: object) -> None:
        self.backend = getattr(source, "backend", None)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return func(*_plain(args), **_plain(dict(kwargs)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(ufunc, method)(*_plain(args), **_plain(kwargs))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return arrive, (np.asarray(self), self.backend)


@dataclass(frozen=True)
class Named:
    """One of CuPy's functions, which only the process that calls it has to import."""

    module: str
    __name__: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(self.module), self.__name__)(*args, **kwargs)


def _plain(value: Any) -> Any:
    return map_nested(lambda x: np.asarray(x) if isinstance(x, HostCopy) else x, value)


def arrive(values: NDArray[Any], backend: str | None) -> Any:
    """Unpickle a graph's array: upload it on a worker, and else give a `HostCopy`."""
    if not has_workers():
        copy = values.view(HostCopy)
        copy.backend = backend
        return copy
    # A meta must have the type of this worker's chunks, whichever backend the client assumed.
    if (worker_schedulers and values.size <= 1) or not can_run(backend):
        backend = None
    return current_device(backend).from_numpy(values)


def reduce_array(array: Any) -> Any:
    """Pickle a device array: as a call of `arrive` inside a graph, and otherwise as a parcel."""
    backend = backend_of(array)
    if _sending_graph.get():
        if not array.size:
            return arrive, (np.empty(array.shape, array.dtype), backend)
        return arrive, (current_device(backend).to_numpy(array), backend)
    return reduce_staged(array)


def reduce_on_client(array: Any) -> Any:
    """Like `reduce_array`, but outside a graph CuPy pickles any array too large to be a meta."""
    is_ours = _sending_graph.get() or array.size <= 1
    return reduce_array(array) if is_ours else array.__reduce__()


def reduce_ufunc(ufunc: Any) -> Any:
    """Pickle a CuPy ufunc by name. Once it has run, it holds this process's kernel addresses."""
    for module in ("cupy", "cupyx.scipy.special"):
        for name, found in vars(sys.modules.get(module, object)).items():
            if found is ufunc:
                return pkgutil.resolve_name, (f"{module}:{name}",)
    return ufunc.__reduce__()


def _send_graph(send: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    token = _sending_graph.set(True)
    try:
        return send(*args, **kwargs)
    finally:
        _sending_graph.reset(token)


def patch_graphs(undo: ExitStack) -> None:
    """Let `reduce_array` tell that it is pickling a graph. Register it for CuPy separately."""
    if Feature.GRAPHS.is_on():
        Patch.CLIENT_GRAPHS.wrap(undo, _send_graph)


copyreg.pickle(SimulatedArray, reduce_array)
