"""The ``meta`` of our arrays, which needs no GPU and knows no backend.

Dask makes new chunks ``like=meta``. With a NumPy meta those would be host arrays among
device arrays; with a CuPy meta the client and the scheduler would need GPUs.
"""

from __future__ import annotations

from typing import Any

import dask.array as da
import numpy as np
from dask.array.dispatch import empty_lookup, to_numpy_dispatch
from distributed import Client, get_worker
from numpy.typing import NDArray

from dask_devbuf._backends.array_proxy import WrappedArray, leaves, map_nested, unwrap
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.simulated import SimulatedArray
from dask_devbuf._compat.local_scheduler import in_local_task
from dask_devbuf._device.scheduler import current_device


class Placeholder(WrappedArray):
    """Acts as a NumPy array while a graph is built. In a task, it gives device arrays."""

    __array_priority__ = 10

    def __init__(self, data: NDArray[Any]) -> None:
        self._data = data

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._data, dtype, copy=copy)

    def __cupy_get_ndarray__(self) -> Any:
        """CuPy's hook for operands of other types."""
        return _land(self._data, "cuda")

    def __dask_tokenize__(self) -> object:
        return "devbuf placeholder", self.shape, self.dtype.str, self._data.tobytes()

    def __bool__(self) -> bool:
        return bool(self._data)

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = leaves((args, kwargs))
        if any(isinstance(operand, da.Array) for operand in operands):
            return NotImplemented
        if backend := next(filter(None, map(backend_of, operands)), None):
            args, kwargs = map_nested(
                lambda x: _land(unwrap(x), backend) if isinstance(x, Placeholder) else x,
                (args, kwargs),
            )
            return func(*args, **kwargs)
        return map_nested(_place, func(*unwrap(args), **unwrap(kwargs)))


def _land(values: NDArray[Any], backend: str | None) -> Any:
    return values if values.dtype.kind in "OUS" else current_device(backend).from_numpy(values)


def _place(result: Any) -> Any:
    if not isinstance(result, np.ndarray | np.generic):
        return result
    values = np.asarray(result)
    try:
        get_worker()
    except ValueError:
        # Outside a task, Dask asks for at most one element, to work out a meta.
        if (values.size <= 1 or _has_client()) and not in_local_task():
            return Placeholder(values)
    return _land(values, None)


def _has_client() -> bool:
    try:
        Client.current()
    except ValueError:
        return False
    return True


def placeholder(ndim: int, dtype: np.dtype[Any]) -> Placeholder:
    return Placeholder(np.zeros((0,) * ndim, dtype))


da.register_chunk_type(Placeholder)
empty_lookup.register(Placeholder, lambda *args, **kwargs: _place(np.empty(*args, **kwargs)))
empty_lookup.register(
    SimulatedArray, lambda *args, **kwargs: _land(np.empty(*args, **kwargs), "simulated")
)
to_numpy_dispatch.register(Placeholder, np.asarray)
