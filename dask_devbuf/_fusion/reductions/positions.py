"""The chunk stage of ``argmin``, ``argmax`` and their ``nan`` forms."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from dask_devbuf._fusion.reductions.passes import Reducing, reduced_axes
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import fold, position_fold
from dask_devbuf._kernels.nodes import INT64, Node, select
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import unwrapped

#: A kernel reads the positions along an axis from an array, which must stay small.
LONGEST_AXIS = 2**16


def position(call: Call, x: Value, axis: tuple[int, ...], offset_info: Any) -> Reducing:
    """Find the extremes and their positions in one pass, and have Dask's function pack them."""
    arg_chunk = unwrapped(call.func, {})[0].func
    name, shape = call.record.fold, x.layout.shape
    axes = reduced_axes(x, None if len(axis) == len(shape) else axis[0], True)
    if not isinstance(x.element, Node):
        raise CannotFuse(f"{name} of complex numbers")
    if max(shape[each] for each in axes) > LONGEST_AXIS:
        raise CannotFuse("a position along a very long axis")

    count = math.prod(shape[each] for each in axes)
    element, places = x.element, _places(x, axes).element
    assert isinstance(places, Node)
    if name.startswith("nan") and x.dtype.kind == "f":
        missing = element.is_nan()
        element = select(missing, np.inf if name == "nanmin" else -np.inf, element)
        if not x.trace.library.nan_ties_with_infinity:
            # This ranks NaNs after every number. `assemble` removes the offset.
            beyond = x.trace.element(count, INT64)
            assert isinstance(beyond, Node)
            places = select(missing, places + beyond, places)
    folds = [fold(name, x.element, x.dtype), position_fold(name[-3:], element, places)]

    def assemble(extremes: Any, found: Any) -> Any:
        if not x.trace.library.nan_ties_with_infinity:
            found %= count
        stand_in = np.broadcast_to(extremes, shape)
        given = (lambda *_, **__: extremes), (lambda *_, **__: found)
        return arg_chunk(*given, stand_in, axis, offset_info)

    return Reducing(x, axes, folds, assemble)


def _places(x: Value, axes: tuple[int, ...]) -> Value:
    """Each element's position among the elements that it is compared with, in C order."""
    shape, like = x.layout.shape, x.trace.target.sample(INT64)
    along = []
    for axis in axes:
        stride = math.prod(shape[later] for later in axes if later > axis)
        numbers = x.trace.read(np.arange(0, shape[axis] * stride, stride, dtype=INT64, like=like))
        along.append(numbers.rearranged([0 if i == axis else None for i in range(len(shape))]))
    places: Value = functools.reduce(operator.add, along)
    return places
