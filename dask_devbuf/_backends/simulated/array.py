"""An array that follows CuPy's rules, with its work deferred on the current stream."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dask_devbuf._backends.array_proxy import WrappedArray, leaves, map_nested, unwrap
from dask_devbuf._backends.cuda_rules import as_scalars
from dask_devbuf._backends.hostmem import host_owner, host_view
from dask_devbuf._backends.protocol import Owner, Shape
from dask_devbuf._backends.simulated import rules
from dask_devbuf._backends.simulated.engine import engine

#: When these return a view they read no elements, so they need not wait for the stream.
_VIEWS = {"transpose", "swapaxes", "moveaxis", "reshape", "ravel", "squeeze", "view"}
_VIEWS |= {"expand_dims", "broadcast_to", "__getitem__"}
_WRITES = {"__setitem__", "fill", "copyto"}


class SimulatedArray(WrappedArray):
    """A simulated device array. As with a kernel, its queued work does not keep its block alive."""

    __slots__ = ("_allocate", "_owner", "base")
    __array_priority__ = 100

    #: Makes an array of a shape and a dtype on the current device. `_device.scheduler` sets it.
    make: ClassVar[Callable[[Shape, np.dtype[Any]], SimulatedArray]]

    base: SimulatedArray | None
    _owner: object
    _allocate: Callable[[int], Owner]

    def __new__(cls, shape: Any, dtype: DTypeLike = float) -> SimulatedArray:
        """Make an uninitialised array, as CuPy's constructor does. flox calls this."""
        return cls.make(np.broadcast_shapes(shape), np.dtype(dtype))

    def get(self) -> NDArray[Any]:
        """Wait for the current stream, and copy to the host."""
        engine.synchronize()
        return self._data.copy()

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.get())

    def __float__(self) -> float:
        return float(self.get())

    def __complex__(self) -> complex:
        return complex(self.get())

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        raise TypeError(
            "a device array is not converted to NumPy implicitly: "
            "use dask_devbuf.array.to_host, or .get()"
        )

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is np.where:
            args = as_scalars(args)
        operands = leaves((args, kwargs))
        if any(map(_is_other_array_type, operands)) or rules.is_missing(func):
            return NotImplemented
        rules.check_call(func, args, kwargs)
        name = func.__name__
        on_host = any(isinstance(operand, np.ndarray) for operand in operands)
        arrays = [operand for operand in operands if isinstance(operand, SimulatedArray)]
        if isinstance(func, np.ufunc) and func.signature is None and func.nout == 1:
            return self._queue_ufunc(func, args, kwargs)

        raw_args, raw_kwargs = unwrap((args, kwargs))
        indexed = name.endswith("item__") and any(np.ndim(i) for i in leaves(raw_args[1]))
        if name == "__setitem__" and not indexed and _is_host_data(args[2]):
            raise ValueError("host data cannot be assigned to a device array: upload it first")
        if name in _WRITES and not (on_host or indexed):
            _check_write(name, raw_args)
            rules.check_dtypes(name, [array for array in arrays if array.dtype.kind != "V"])
            engine.enqueue(engine.current, lambda: func(*raw_args, **raw_kwargs))
            return None
        if name in _VIEWS and not indexed:
            if name == "__getitem__" and not any(i is ... for i in leaves(raw_args[1])):
                # Without this NumPy gives a scalar where CuPy gives a 0-d view.
                index = raw_args[1] if isinstance(raw_args[1], tuple) else (raw_args[1],)
                if not isinstance(raw_args[1], str | list):
                    raw_args = (raw_args[0], (*index, ...))
            if len(arrays) == 1:
                view = self._as_view(func(*raw_args, **raw_kwargs), arrays)
                if view is not None:
                    return view

        # The result's shape may depend on the data, so read now and defer only the write.
        engine.synchronize()
        with np.errstate(all="ignore"):
            result = func(*raw_args, **raw_kwargs)
        if name == "astype" and result.dtype != self.dtype:
            rules.check_dtypes(name, [self, result])
        return map_nested(lambda part: self._wrap(part, arrays), result)

    def _queue_ufunc(self, ufunc: np.ufunc, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (out,) = kwargs.pop("out", (None,))
        raw_args, raw_kwargs = unwrap((args, kwargs))
        shape = np.broadcast_shapes(*map(np.shape, raw_args))
        samples = [np.empty(0, a.dtype) if isinstance(a, np.ndarray) else a for a in raw_args]
        if out is None:
            out = self._empty(shape, ufunc(*samples, **raw_kwargs).dtype)
        else:
            ufunc(*samples, out=np.empty(0, out.dtype), **raw_kwargs)
            np.broadcast_to(np.broadcast_to(0, shape), out.shape)
        target = out._data
        engine.enqueue(engine.current, lambda: ufunc(*raw_args, out=target, **raw_kwargs))
        return out

    def _empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> SimulatedArray:
        nbytes = int(np.prod(shape)) * dtype.itemsize
        owner = self._allocate(nbytes) if nbytes else None
        data = host_view(owner.ptr if owner else 0, object(), shape, dtype, None)
        return array_over(data, owner, self._allocate)

    def _as_view(self, part: Any, arrays: list[SimulatedArray]) -> SimulatedArray | None:
        if isinstance(part, np.ndarray):
            for array in arrays:
                if part is array._data:
                    return array
                if host_owner(part) is host_owner(array._data):
                    base = array if array.base is None else array.base
                    return array_over(part, array._owner, self._allocate, base)
        return None

    def _wrap(self, part: Any, arrays: list[SimulatedArray]) -> Any:
        if not isinstance(part, np.ndarray | np.generic) or part.dtype.kind in "OUS":
            return part
        out = self._as_view(part, arrays)
        if out is None:
            out = self._empty(part.shape, part.dtype)
            target, values = out._data, np.array(part)
            engine.enqueue(engine.current, lambda: np.copyto(target, values))
        return out


@dataclass(frozen=True)
class OnDevice:
    """Wraps a SciPy function to accept only device arrays, as its cupyx counterpart does."""

    func: Callable[..., Any]

    def __call__(self, array: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(array, SimulatedArray):
            raise TypeError(f"{self.func.__name__}: the first argument must be a device array")
        return array._call(self.func, (array, *args), kwargs)


def array_over(
    data: NDArray[Any],
    owner: object,
    allocate: Callable[[int], Owner],
    base: SimulatedArray | None = None,
) -> SimulatedArray:
    array = object.__new__(SimulatedArray)
    array._data, array._owner, array._allocate, array.base = data, owner, allocate, base
    return array


def _is_other_array_type(operand: object) -> bool:
    return (
        getattr(type(operand), "__array_ufunc__", None) is not None
        or hasattr(type(operand), "__array_function__")
    ) and not isinstance(operand, np.ndarray | SimulatedArray)


def _is_host_data(value: Any) -> bool:
    return not isinstance(value, SimulatedArray) and np.size(value) != 1


def _check_write(name: str, args: tuple[Any, ...]) -> None:
    """Raise now, as CuPy would, for a bad index or shape."""
    region, values = (args[0][args[1]], args[2]) if name == "__setitem__" else args[:2]
    if np.ndim(values) <= np.ndim(region):
        np.broadcast_to(np.broadcast_to(0, np.shape(values)), np.shape(region))
