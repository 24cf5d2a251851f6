"""Predicts the order in memory of NumPy's results, by asking NumPy about tiny arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

Shape = tuple[int, ...]
#: A half-open range on each axis.
Box = tuple[tuple[int, int], ...]


class Layout(NamedTuple):
    """A shape and its strides. For an array that does not exist yet, they only rank the axes."""

    shape: Shape
    strides: Shape

    def broadcast(self, ndim: int) -> Layout:
        """Pad the layout to *ndim* axes, and give each axis of length 1 a stride of 0."""
        missing = ndim - len(self.shape)
        strides = (stride if length != 1 else 0 for length, stride in zip(*self, strict=True))
        return Layout((1,) * missing + self.shape, (0,) * missing + tuple(strides))

    def rearranged(self, axes: Sequence[int | None]) -> Layout:
        """Select and reorder the *axes*. None adds an axis of length 1."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        return Layout(shape, tuple(0 if axis is None else self.strides[axis] for axis in axes))

    def in_windows(self, shape: Shape, window: Sequence[int]) -> Layout:
        """Broadcast to *shape*, and split each axis in two: over the windows, and within one."""
        pairs = [
            ((length // side, stride * side), (side, stride))
            for length, stride, side in zip(shape, self.strides, window, strict=True)
        ]
        return Layout(*zip(*(axis for pair in pairs for axis in pair), strict=True))

    @property
    def order(self) -> list[int]:
        """The axes, from the slowest in memory to the fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @property
    def in_c_order(self) -> bool:
        moving = [axis for axis in self.order if self.shape[axis] != 1]
        return moving == sorted(moving)


def c_layout(shape: Shape) -> Layout:
    return Layout(shape, tuple(range(len(shape), 0, -1)))


def _miniature(layout: Layout) -> Any:
    """Return a tiny array with the axis order of *layout*. Its elements must never be read."""
    shape = [min(length, 2) for length in layout.shape]
    return as_strided(np.empty(1, "u1"), shape, layout.strides, writeable=False)


@functools.lru_cache(maxsize=1024)
def of_ufunc(operands: tuple[Layout, ...], keeps_order: bool) -> Layout:
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    if not keeps_order:
        return c_layout(shape)
    arrays: Any = [*map(_miniature, operands), None]
    return Layout(shape, np.nditer(arrays, ["zerosize_ok"]).operands[-1].strides)


@functools.lru_cache(maxsize=1024)
def of_copy(layout: Layout) -> Layout:
    return Layout(layout.shape, np.empty_like(_miniature(layout)).strides)
