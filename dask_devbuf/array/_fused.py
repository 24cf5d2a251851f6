"""One pass of `elementwise` over one chunk: a fused kernel, or else tile by tile."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_devbuf._backends.launch import FOLDS, Launch, count_lanes
from dask_devbuf._backends.protocol import Array
from dask_devbuf._backends.tracing import C_TYPES, CannotFuse, trace
from dask_devbuf._device.scheduler import DeviceScheduler, get_device_scheduler
from dask_devbuf.array._chunks import checked, on_device, row_tile, shape_of, split

#: The functions that this process has warned about, with the reason.
_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class FusedPass:
    func: Callable[..., Any]
    #: The scalar arguments, by position.
    scalars: Mapping[int, Any]
    dtype: np.dtype[Any]
    #: How to reduce over `axes`, which are kept with length 1.
    fold: str | None
    axes: tuple[int, ...]
    #: The dtype of the result.
    total: np.dtype[Any]

    @staticmethod
    def merge(scalars: Mapping[int, Any], arrays: Sequence[Any]) -> list[Any]:
        """The function's arguments, in order."""
        args = list(arrays)
        for position, value in scalars.items():
            args.insert(position, value)
        return args

    def __call__(self, *chunks: Any) -> Array:
        scheduler = get_device_scheduler()
        shape = np.broadcast_shapes(*(np.shape(chunk) for chunk in chunks))
        inputs = [np.broadcast_to(on_device(chunk, scheduler), shape) for chunk in chunks]
        kept = tuple(1 if i in self.axes else length for i, length in enumerate(shape))
        if not math.prod(shape):
            out = scheduler._memory.empty(kept, self.total)
            out[...] = np.zeros((), self.total)[()]
            return out
        if not scheduler._backend.unified:
            try:
                return self._fused(scheduler, inputs, math.prod(kept)).reshape(kept)
            except CannotFuse as reason:
                _warn_once(funcname(self.func), str(reason))
        return self._tiled(scheduler, inputs, kept)

    def _fused(self, scheduler: DeviceScheduler, inputs: list[Array], kept: int) -> Array:
        program = trace(self.func, self.merge(self.scalars, [x.dtype for x in inputs]), self.dtype)
        if self.total not in C_TYPES:
            raise CannotFuse(f"it reduces to {self.total}")
        lanes = count_lanes(inputs[0].shape, self.axes)
        out = scheduler._memory.empty((kept, lanes), self.total)
        scheduler._backend.run_kernel(Launch(program, tuple(inputs), out, self.fold, self.axes))
        return out if lanes == 1 else self.reduce(out, (1,))

    def reduce(self, values: Array, axis: tuple[int, ...], keepdims: bool = True) -> Array:
        options = {"dtype": self.total} if self.fold == "sum" else {}
        return getattr(values, str(self.fold))(axis=axis, keepdims=keepdims, **options)

    def _tiled(
        self, scheduler: DeviceScheduler, inputs: list[Array], kept: tuple[int, ...]
    ) -> Array:
        shape = inputs[0].shape
        out = scheduler._memory.empty(kept, self.total)
        tile = _choose_tile([*inputs, *([] if self.fold else [out])], scheduler._backend.tile_size)
        for box in split(tuple((0, length) for length in shape), tile):
            index = (*(slice(*bounds) for bounds in box), ...)
            values = self.func(*self.merge(self.scalars, [x[index] for x in inputs]))
            values = checked(values, shape_of(box)).astype(self.dtype, copy=False)
            if self.fold is None:
                out[index] = values
                continue
            part = self.reduce(values, self.axes)
            target = out[tuple(slice(None) if i in self.axes else s for i, s in enumerate(index))]
            if any(box[axis][0] for axis in self.axes):
                FOLDS[self.fold](target, part, out=target)
            else:
                target[...] = part
        return out


def _choose_tile(arrays: list[Array], size: int) -> list[int]:
    """A tile of about *size* elements, with long runs along each array's fastest axis."""
    shape = arrays[0].shape
    fastest = set()
    for array in arrays:
        moving = [(abs(s), i) for i, s in enumerate(array.strides) if s and shape[i] > 1]
        if len(moving) > 1:
            fastest.add(min(moving)[1])
    tile = [1] * len(shape)
    for done, axis in enumerate(sorted(fastest, key=shape.__getitem__)):
        tile[axis] = max(1, min(shape[axis], round(size ** (1 / (len(fastest) - done)))))
        size //= tile[axis]
    rest = row_tile([1 if i in fastest else length for i, length in enumerate(shape)], max(size, 1))
    return list(map(max, tile, rest))


def _warn_once(name: str, reason: str) -> None:
    if (name, reason) not in _warned:
        _warned.add((name, reason))
        message = f"elementwise runs {name} unfused, which is slower: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
