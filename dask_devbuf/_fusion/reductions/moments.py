"""The chunk stage of means, variances and higher moments."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._fusion.reductions.passes import Plan, Reducing, reduced_axes, total_dtype
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.nodes import INT64, DType
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import path_of, unwrapped

#: The pairs of functions that Dask gives these steps to sum and to count with, and whether each
#: pair skips NaN.
SKIPS_NAN = {
    ("numpy.sum", "dask.array.reductions.numel"): False,
    ("numpy.nansum", "dask.array.reductions.nannumel"): True,
}


def mean(call: Call, x: Value, **options: Any) -> Plan:
    return _mean(x, **_defaults(unwrapped(call.func, {})[0]) | options)


def moment(call: Call, x: Value, **options: Any) -> Plan:
    return _moment(x, **_defaults(unwrapped(call.func, {})[0]) | options)


@functools.lru_cache(maxsize=2)
def _defaults(func: Any) -> dict[str, Any]:
    parameters = inspect.signature(func).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _prefix(sum: object, numel: object, computing_meta: bool) -> str:
    """The prefix of the folds' names: ``nan`` if the step skips NaN."""
    names: Any = path_of(sum), path_of(numel)
    if computing_meta or names not in SKIPS_NAN:
        raise CannotFuse("a mean with a sum or a count of its own")
    return "nan" if SKIPS_NAN[names] else ""


def _mean(
    x: Value, *, sum: Any, numel: Any, dtype: Any, computing_meta: bool, axis: Any, keepdims: bool
) -> Reducing:
    prefix, axes = _prefix(sum, numel, computing_meta), reduced_axes(x, axis, keepdims)
    if dtype is None:
        raise CannotFuse("a mean with no dtype")
    summed, shape = total_dtype(f"{prefix}sum", x, dtype), x.layout.shape
    folds = [fold(f"{prefix}sum", x.element, summed)]
    if prefix:
        folds.append(fold("nancount", x.element, summed))

    def assemble(total: Any, count: Any = None) -> dict[str, Any]:
        if count is None:
            count = numel(np.broadcast_to(total, shape), dtype=dtype, axis=axis, keepdims=True)
        return {"n": count, "total": total}

    return Reducing(x, axes, folds, assemble)


def _moment(
    x: Value,
    *,
    order: int,
    sum: Any,
    numel: Any,
    dtype: Any,
    computing_meta: bool,
    implicit_complex_dtype: bool,
    axis: Any,
    keepdims: bool,
) -> Plan:
    prefix, axes = _prefix(sum, numel, computing_meta), reduced_axes(x, axis, keepdims)
    if dtype is None or np.dtype(dtype).kind != "f":
        raise CannotFuse("a variance that is not a float")
    summed = total_dtype(f"{prefix}sum", x, None if implicit_complex_dtype else dtype)
    x.trace.require(np.dtype(dtype))
    shape = x.layout.shape
    folds = [
        fold(f"{prefix}sum", x.element, summed),
        fold(f"{prefix}squares", x.element, np.dtype(dtype)),
    ]
    if prefix:
        folds.append(fold("nancount", x.element, INT64))

    def assemble(total: Any, squares: Any, count: Any = None) -> dict[str, Any]:
        if count is None:
            count = numel(np.broadcast_to(total, shape), axis=axis, keepdims=True).astype(INT64)
        return {"total": total, "n": count, "M": squares[..., None]}

    variance = Reducing(x, axes, folds, assemble)
    if order == 2:
        return variance
    if order < 2 or x.dtype.kind == "c":
        raise CannotFuse(f"this moment of {x.dtype}")
    return _HigherMoment(variance, order, f"{prefix}sum", np.dtype(dtype))


class _HigherMoment(NamedTuple):
    """A second pass sums the powers of the distances from the mean that the first pass found."""

    variance: Reducing
    order: int
    sum: str
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.variance.nbytes * self.order

    def run(self, runner: Runner) -> dict[str, Any]:
        found: dict[str, Any] = self.variance.run(runner)
        x = self.variance.value
        distance = x - x.trace.read(found["total"]) / x.trace.read(found["n"])
        powers = (distance**power for power in range(2, self.order + 1))
        folds = [fold(self.sum, power.element, self.dtype) for power in powers]
        second = self.variance._replace(folds=folds, assemble=lambda *sums: np.stack(sums, -1))
        return found | {"M": second.run(runner)}
