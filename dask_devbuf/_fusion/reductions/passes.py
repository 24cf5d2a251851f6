"""One pass of several folds over a traced value, and the rules that all reductions share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import Fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.layout import Layout, of_ufunc
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.tracer import Value


class Plan(Protocol):
    """The kernels of a step that cannot be deferred, because it is not a single expression."""

    @property
    def nbytes(self) -> int:
        """The number of bytes that the kernels write."""

    def run(self, runner: Runner) -> Any:
        """Run the kernels, and return the step's result."""


class Reducing(NamedTuple):
    """One pass over *value*, and the function that makes the step's result from its outputs."""

    value: Value
    axes: tuple[int, ...]
    folds: list[Fold]
    assemble: Callable[..., Any]

    @property
    def layout(self) -> Layout:
        shape, strides = of_ufunc((self.value.layout,), self.value.trace.library.keeps_order)
        kept = tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))
        return Layout(kept, strides)

    @property
    def nbytes(self) -> int:
        return math.prod(self.layout.shape) * sum(each.dtype.itemsize for each in self.folds)

    def run(self, runner: Runner) -> Any:
        outputs = [runner.empty(self.layout, each.dtype) for each in self.folds]
        runner.reduce(self.folds, self.value.layout.shape, self.axes, outputs)
        return self.assemble(*outputs)


def reduced_axes(x: Value, axis: Any, keepdims: bool) -> tuple[int, ...]:
    ndim = len(x.layout.shape)
    given = axis if type(axis) is tuple else () if axis is None else (axis,)
    if any(type(each) is not int and not isinstance(each, np.integer) for each in given):
        raise TypeError("NumPy takes no other axis")
    axes: tuple[int, ...] = normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)
    if keepdims is not True or not axes:
        raise CannotFuse("a reduction that is not a chunk stage")
    return axes


def total_dtype(name: str, x: Value, dtype: Any) -> DType:
    """The dtype that NumPy's reduction *name* gives for *x* and *dtype*, which may be None."""
    if name.startswith("nan") and x.dtype.kind == "c" and not x.trace.library.skips_complex_nans:
        raise CannotFuse(f"{name} of {x.dtype}")
    options = {} if dtype is None else {"dtype": dtype}
    if options and not np.can_cast(x.dtype, dtype, "same_kind"):
        raise CannotFuse(f"{name} of {x.dtype} as {np.dtype(dtype)}")
    total: DType = getattr(np, name)(np.ones(1, x.dtype), keepdims=True, **options).dtype
    x.trace.require(total)
    return total
