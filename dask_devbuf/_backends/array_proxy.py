"""The base of an array type that wraps a NumPy array and intercepts every use of it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

_METHODS = """all any argmax argmin argpartition argsort astype byteswap choose clip compress conj
    conjugate copy cumprod cumsum diagonal dot fill flatten max mean min nonzero partition prod put
    ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take tobytes trace
    transpose var view __getitem__ __setitem__"""


def map_nested(func: Callable[[Any], Any], value: Any) -> Any:
    """Apply *func* to the leaves of nested lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(map_nested(func, item) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_nested(func, item) for item in value))
    if type(value) is dict:
        return {key: map_nested(func, item) for key, item in value.items()}
    return func(value)


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    map_nested(found.append, value)
    return found


def unwrap(value: Any) -> Any:
    return map_nested(lambda leaf: leaf._data if isinstance(leaf, WrappedArray) else leaf, value)


def _attribute(name: str) -> Any:
    return property(lambda self: getattr(self._data, name))


class WrappedArray(NDArrayOperatorsMixin):
    """Sends NumPy's functions, ufuncs and methods through `_call`."""

    __slots__ = ("__weakref__", "_data")

    _data: NDArray[Any]

    shape = _attribute("shape")
    dtype = _attribute("dtype")
    ndim = _attribute("ndim")
    size = _attribute("size")
    nbytes = _attribute("nbytes")
    itemsize = _attribute("itemsize")
    strides = _attribute("strides")
    flags = _attribute("flags")

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __array_function__(
        self, func: Any, types: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return self._call(func, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    @property
    def T(self) -> Any:
        return self._call(np.transpose, (self,), {})

    @property
    def real(self) -> Any:
        return self._call(np.real, (self,), {})

    @property
    def imag(self) -> Any:
        return self._call(np.imag, (self,), {})

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (self._call(np.ndarray.__getitem__, (self, i), {}) for i in range(len(self)))

    def __copy__(self) -> Any:
        return self._call(np.ndarray.copy, (self,), {})

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


def _forward(func: Any) -> Any:
    return lambda self, *args, **kwargs: self._call(func, (self, *args), kwargs)


for _name in _METHODS.split():
    setattr(WrappedArray, _name, _forward(getattr(np.ndarray, _name)))
