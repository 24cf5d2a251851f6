"""The reductions that are one fold: over axes, or over the windows of ``coarsen``."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from dask_devbuf._fusion.reductions.passes import Reducing, reduced_axes, total_dtype
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import is_plain_fold, label, path_of, record_of


def reduction(call: Call, x: Value, **options: Any) -> Reducing:
    return _single(call.record.fold, x, **options)


def _single(
    name: str, x: Value, *, axis: Any = None, keepdims: bool = False, **options: Any
) -> Reducing:
    if options.keys() - ({"dtype"} if name.endswith(("sum", "prod")) else set()):
        raise TypeError("NumPy refuses these keywords, or a kernel has no use for them")
    total = total_dtype(name, x, options.get("dtype"))
    if name.endswith("prod") and total.kind in "fc":
        # Whether a product overflows on the way depends on its order.
        raise CannotFuse("a product of floats")
    axes = reduced_axes(x, axis, keepdims)
    return Reducing(x, axes, [fold(name, x.element, total)], lambda out: out)


def coarsen(
    _: Call, func: Any, x: Value, factors: dict[int, int], trim_excess: bool, **options: Any
) -> Reducing:
    record, shape = record_of(func), x.layout.shape
    is_mean = path_of(func) == "numpy.mean"
    if not (is_mean or is_plain_fold(record)):
        raise CannotFuse(f"coarsen with {label(func, {})}")
    window = [operator.index(factors.get(axis, 1)) for axis in range(len(shape))]
    for length, side in zip(shape, window, strict=True):
        if not 0 < side <= length or (length % side and not trim_excess):
            raise ValueError("the windows do not fit the chunk")
    steps = [abs(step) for step in x.layout.broadcast(len(shape)).strides if step]
    if len(set(steps)) < len(steps):
        raise CannotFuse("coarsen of overlapping elements")
    windows, axes = x.in_windows(window), tuple(range(1, 2 * len(shape), 2))
    if is_mean:
        dtype = options["dtype"] = total_dtype("mean", x, options.get("dtype"))
        if dtype.kind != "f":
            raise CannotFuse(f"coarsen with a mean of {dtype}")
    kind = "sum" if is_mean else record.fold

    def assemble(out: Any) -> Any:
        out = out.squeeze(axes)
        return np.divide(out, math.prod(window), out=out) if is_mean else out

    return _single(kind, windows, axis=axes, keepdims=True, **options)._replace(assemble=assemble)
