"""The task of `elementwise` for one chunk: a compiled kernel, or else a loop over tiles."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.host import HostBackend
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._fallback.retries import host_step
from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.layout import c_layout
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.tracer import Trace, Value
from dask_devbuf.array._chunks import (
    always_fits,
    check_dtype,
    checked,
    fits,
    on_host,
    row_tile,
    shape_of,
    slices,
    split,
    to_device,
)
from dask_devbuf.array._elementwise.mixing import require_elementwise
from dask_devbuf.array._elementwise.partials import Partials


@dataclass(frozen=True)
class FusedPass:
    """Applies `func`, and any reduction, to one chunk of each input array."""

    func: Callable[..., Any]
    #: The scalar arguments, by position.
    scalars: Mapping[int, Any]
    dtype: np.dtype[Any]
    #: The name of the reduction over `axes`, if any. Those axes are kept with length 1.
    fold: str | None
    axes: tuple[int, ...]
    #: The dtype of the task's output. `dtype` is that of `func`'s result, before any reduction.
    total: np.dtype[Any]
    #: The dtypes that the arrays declare, if `dtype` was inferred from them.
    declared: tuple[np.dtype[Any], ...] = ()
    #: One number drawn from each random generator that `func` refers to.
    seed: tuple[int, ...] = ()

    @staticmethod
    def bind(scalars: Mapping[int, Any], arrays: Sequence[Any]) -> list[Any]:
        """Interleave *scalars* and *arrays* into the function's positional arguments."""
        args = list(arrays)
        for position, value in scalars.items():
            args.insert(position, value)
        return args

    @property
    def partials(self) -> Partials:
        return Partials(self.fold or "", self.total)

    def __call__(self, *chunks: Any) -> Array:
        device = current_device()
        shape = np.broadcast_shapes(*(np.shape(chunk) for chunk in chunks))
        inputs = [np.broadcast_to(to_device(chunk, device), shape) for chunk in chunks]
        for chunk, declared in zip(inputs, self.declared, strict=False):
            check_dtype(chunk, declared)
        kept = tuple(1 if i in self.axes else length for i, length in enumerate(shape))
        out = device.empty(kept + self.partials.extra_shape, self.total)
        if not math.prod(shape):
            return to_device(np.full(out.shape, self.partials.identity), device)
        runner = Runner(device.backend.kernels, device.empty)
        trace = Trace(runner.target, NUMPY)
        try:
            self._compiled(runner, trace, inputs, out)
        except CannotFuse as refusal:
            reason = str(refusal)
        else:
            return out
        with tally.unfused(f"elementwise: {reason}"):
            out = self._uncompiled(device, inputs, out, reason, trace.missing)
        if device.warns_of_unfused:
            _warn_once(funcname(self.func), reason)
        return out

    def _uncompiled(
        self, device: Device, inputs: list[Array], out: Array, reason: str, missing: str | None
    ) -> Array:
        if all(has_kernels(x.dtype) for x in (*inputs, out)) or not backend_of(out):
            self._tiled(device.backend.tile_size, inputs, out, missing)
            return out
        # A device holds dates and strings, but cannot compute with them.
        with host_step(f"elementwise.{funcname(self.func)}", f"there is no kernel for: {reason}"):
            values = np.empty(out.shape, out.dtype)
            self._tiled(HostBackend.tile_size, list(map(on_host, inputs)), values, missing)
            return to_device(values, device)

    def _call(self, *arrays: Any) -> Any:
        return self.func(*self.bind(self.scalars, arrays))

    def _may_lose_values(self, result: Any) -> bool:
        """Whether the *result* of `func` may not fit a `dtype` that was inferred."""
        return bool(self.declared) and not always_fits(result.dtype, self.dtype)

    def _traced(self, trace: Trace, inputs: list[Array]) -> Value:
        """Trace `func` anew for each chunk: it may draw numbers, or read variables that change."""
        args = [trace.read(x) for x in inputs]
        try:
            result = self._call(*args)
        except Exception as error:
            raise CannotFuse(trace.refusal or f"{type(error).__name__} while tracing") from None
        if trace.refusal or type(result) is not Value:
            raise CannotFuse(trace.refusal or f"a result of type {type(result).__name__}")
        if self._may_lose_values(result):
            raise CannotFuse("a result whose dtype changes")
        if not result.reads_only_from(trace):
            # An earlier call's arrays may have another shape, and a kernel would overrun them.
            raise ValueError("func must not keep its arguments from one call to the next")
        element = trace.element(result, self.dtype)
        return Value(trace, element, self.dtype, c_layout(inputs[0].shape))

    def _compiled(self, runner: Runner, trace: Trace, inputs: list[Array], out: Array) -> None:
        value = self._traced(trace, inputs)
        if self.fold is None:
            runner.evaluate([value.astype(self.total)], [out])
            return
        partials = self.partials
        value.trace.require(self.total)
        folds = partials.folds(value.element)
        runner.reduce(folds, inputs[0].shape, self.axes, partials.outputs(out))

    def _tiled(self, size: int, inputs: list[Array], out: Array, missing: str | None) -> None:
        require_elementwise(self.func, self._call, inputs, missing)
        shape = inputs[0].shape
        tile = _choose_tile([*inputs, *([] if self.fold else [out])], size)
        for box in split(tuple((0, length) for length in shape), tile):
            index = (*slices(box), ...)
            # The function may write to its arguments.
            values = checked(self._call(*(x[index].copy() for x in inputs)), shape_of(box))
            if self._may_lose_values(values) and not fits(values, self.dtype):
                raise TypeError(
                    f"func gave {self.dtype} for a sample, and gives {values.dtype} for the data: "
                    f"pass dtype={values.dtype.name!r}"
                )
            values = values.astype(self.dtype, copy=False)
            if self.fold is None:
                out[index] = values
                continue
            part = self.partials.of_values(values, self.axes)
            target = out[tuple(slice(None) if i in self.axes else s for i, s in enumerate(index))]
            if any(box[axis][0] for axis in self.axes):
                part = self.partials.merge(
                    np.concatenate([target, part], self.axes[0]), self.axes[:1]
                )
            target[...] = part


def _choose_tile(arrays: list[Array], size: int) -> list[int]:
    """Choose a tile of about *size* elements, with long runs along each array's fastest axis."""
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


@functools.lru_cache(maxsize=256)
def _warn_once(name: str, reason: str) -> None:
    message = f"elementwise runs {name} unfused, which is slower; there is no kernel for: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)
