"""Layouts, which map an array's elements to bytes, and plans for copying strided arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import BYTE, span
from dask_devbuf._backends.protocol import Array, Shape


class Layout(NamedTuple):
    """How a run of bytes forms an array. Elements may share bytes, as in a broadcast."""

    shape: Shape
    dtype: np.dtype[Any]
    #: None for C order. Never negative.
    strides: Shape | None = None

    @property
    def nbytes(self) -> int:
        """The length of the run of bytes."""
        if self.strides is None or 0 in self.shape:
            return math.prod(self.shape) * self.dtype.itemsize
        return span(self.shape, self.strides, self.dtype.itemsize)

    def on_host(self, data: Any) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, data, strides=self.strides)


def gapless_layout(array: Array) -> Layout | None:
    """The layout of *array*, or None unless it covers a run of bytes from its first element on."""
    if array.flags.c_contiguous or not array.size:
        return Layout(array.shape, array.dtype)
    strides = tuple(s if n > 1 else 0 for s, n in zip(array.strides, array.shape, strict=True))
    covered = array.itemsize
    for stride, length in sorted(zip(strides, array.shape, strict=True)):
        if not 0 <= stride <= covered:
            return None
        covered += stride * (length - 1)
    kept = (s if n > 1 else abs(s) for s, n in zip(array.strides, array.shape, strict=True))
    return Layout(array.shape, array.dtype, tuple(kept))


def without_repeats(array: Array) -> Array:
    """A view of *array* that has length one on the axes along which it is broadcast."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]


def repeated_like(layout: Layout, array: Array) -> Layout:
    """The *layout* of a copy of `without_repeats`, broadcast again to the shape of *array*."""
    if layout.shape == array.shape:
        return layout
    strides = layout.strides or c_strides(layout.shape, layout.dtype.itemsize)
    pairs = zip(strides, layout.shape, strict=True)
    return Layout(array.shape, array.dtype, tuple(s if n > 1 else 0 for s, n in pairs))


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def real_bytes(array: Array) -> int:
    """The bytes that *array* takes when it is moved, not counting gaps or broadcast repeats."""
    layout = gapless_layout(array)
    return int(without_repeats(array).nbytes) if layout is None else layout.nbytes


class Rows(NamedTuple):
    """A two-dimensional copy: *height* rows of *width* bytes, which start a pitch apart."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


class Gather:
    """Plans the copy of a view's elements, and of nothing between them, into a gapless run."""

    def __init__(self, array: Array) -> None:
        shape, strides = array.shape, array.strides
        #: The offset of the lowest address from the first element.
        self._start = sum(s * (n - 1) for s, n in zip(strides, shape, strict=True) if s < 0)
        self._width = packed = array.itemsize
        #: The length, source stride and target stride of each axis that is not part of a row.
        self._axes: list[tuple[int, int, int]] = []
        target_strides = [0] * len(shape)
        for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
            stride, length = abs(strides[axis]), shape[axis]
            target_strides[axis] = packed
            if stride == self._width and not self._axes:
                self._width *= length
            elif length > 1:
                self._axes.append((length, stride, packed))
            packed *= length
        self.layout = Layout(shape, array.dtype, tuple(target_strides))
        #: The copy goes by rising address, so it reverses these axes, whose strides are negative.
        self.reversed_axes = tuple(axis for axis, s in enumerate(strides) if s < 0)

    def rows(self) -> Iterator[Rows]:
        """The copies. Source offsets are from the first element, and target offsets from 0."""
        apart = [axis for axis in self._axes if axis[1] >= self._width]
        longest = max(apart, default=(1, self._width, self._width))
        others = [axis for axis in self._axes if axis is not longest]
        height, source_pitch, target_pitch = longest
        for index in itertools.product(*(range(length) for length, _, _ in others)):
            source = self._start + sum(i * axis[1] for i, axis in zip(index, others, strict=True))
            target = sum(i * axis[2] for i, axis in zip(index, others, strict=True))
            yield Rows(target, target_pitch, source, source_pitch, self._width, height)


def flat_bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    """The bytes of *array* in C order, without a copy if it has that order."""
    return np.ascontiguousarray(array).reshape(-1).view(BYTE)


def plain_dtype(dtype: Any) -> np.dtype[Any]:
    """*dtype* as a NumPy dtype. Raises TypeError unless its elements are plain bytes."""
    found: np.dtype[Any] = np.dtype(dtype)
    if found.hasobject or not found.itemsize or found.subdtype:
        raise TypeError(f"dtype {found} cannot be held in device memory: it is not plain data")
    return found


def device_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype that values of *dtype* have once uploaded: devices use the native byte order."""
    return plain_dtype(dtype).newbyteorder("=")
