"""The chunk stage of Dask's reductions, each as the folds of one pass."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import Fold, fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.layout import Layout
from dask_devbuf._kernels.nodes import INT64, DType
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._worker.steps import known


class Reducing(NamedTuple):
    """One pass over *value*, and how the step's result is made of its outputs."""

    value: Value
    axes: tuple[int, ...]
    folds: list[Fold]
    assemble: Callable[..., Any]

    @property
    def layout(self) -> Layout:
        shape, strides = self.value.layout
        kept = tuple(1 if axis in self.axes else length for axis, length in enumerate(shape))
        keeps_order = self.value.trace.library.keeps_order
        return Layout(kept, strides if keeps_order else (0,) * len(kept))

    @property
    def nbytes(self) -> int:
        return math.prod(self.layout.shape) * sum(each.dtype.itemsize for each in self.folds)

    def run(self, runner: Runner) -> Any:
        outputs = [runner.empty(self.layout, each.dtype) for each in self.folds]
        runner.reduce(self.folds, self.value.layout.shape, self.axes, outputs)
        return self.assemble(*outputs)


def plan(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Reducing:
    """What a call of the reduction with this full *name* comes to. Arrays are traced values."""
    func, kwargs = known.unwrapped(func, kwargs)
    if name == known.EINSUM:
        return _einsum(*args, **kwargs)
    if name in known.FOLDS:
        return _single(known.FOLDS[name], *args, **kwargs)
    defaults = _defaults(func)
    return (_mean if name == known.MEAN else _moment)(*args, **defaults | kwargs)


@functools.lru_cache(maxsize=2)
def _defaults(func: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(func).parameters.values()
    return {each.name: each.default for each in parameters if each.default is not each.empty}


def _axes(x: Value, axis: Any, keepdims: bool) -> tuple[int, ...]:
    ndim = len(x.layout.shape)
    if axis is not None and type(axis) not in (int, tuple):
        raise TypeError("NumPy takes no other axis")
    axes: tuple[int, ...] = normalize_axis_tuple(range(ndim) if axis is None else axis, ndim)
    if keepdims is not True or not axes:
        raise CannotFuse("a reduction that is not a chunk stage")
    return axes


def _total_dtype(name: str, x: Value, dtype: Any) -> DType:
    if name.startswith("nan") and x.dtype.kind == "c" and not x.trace.library.skips_complex_nans:
        raise CannotFuse(f"{name} of {x.dtype}")
    options = {} if dtype is None else {"dtype": dtype}
    if options and not np.can_cast(x.dtype, dtype, "same_kind"):
        raise CannotFuse(f"{name} of {x.dtype} as {np.dtype(dtype)}")
    total: DType = getattr(np, name)(np.ones(1, x.dtype), keepdims=True, **options).dtype
    x.trace.require(total)
    return total


def _single(
    name: str, x: Value, *, axis: Any = None, keepdims: bool = False, dtype: Any = None
) -> Reducing:
    total = _total_dtype(name, x, dtype)
    if name.endswith("prod") and total.kind in "fc":
        # Whether a product overflows on the way depends on its order.
        raise CannotFuse("a product of floats")
    return Reducing(x, _axes(x, axis, keepdims), [fold(name, x.element, total)], lambda out: out)


def _prefix(sum: object, numel: object, computing_meta: bool) -> str:
    names: Any = known.full_name(sum), known.full_name(numel)
    if computing_meta or names not in known.SKIPS_NAN:
        raise CannotFuse("a mean with a sum or a count of its own")
    return "nan" if known.SKIPS_NAN[names] else ""


def _mean(
    x: Value, *, sum: Any, numel: Any, dtype: Any, computing_meta: bool, axis: Any, keepdims: bool
) -> Reducing:
    prefix, axes = _prefix(sum, numel, computing_meta), _axes(x, axis, keepdims)
    if dtype is None:
        raise CannotFuse("a mean with no dtype")
    total_dtype, shape = _total_dtype(f"{prefix}sum", x, dtype), x.layout.shape
    folds = [fold(f"{prefix}sum", x.element, total_dtype)]
    if prefix:
        folds.append(fold("nancount", x.element, total_dtype))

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
) -> Reducing:
    prefix, axes = _prefix(sum, numel, computing_meta), _axes(x, axis, keepdims)
    if order != 2:
        raise CannotFuse("a moment above the second")
    if dtype is None or np.dtype(dtype).kind != "f":
        raise CannotFuse("a variance that is not a float")
    total_dtype = _total_dtype(f"{prefix}sum", x, None if implicit_complex_dtype else dtype)
    x.trace.require(np.dtype(dtype))
    shape = x.layout.shape
    folds = [
        fold(f"{prefix}sum", x.element, total_dtype),
        fold(f"{prefix}squares", x.element, np.dtype(dtype)),
    ]
    if prefix:
        folds.append(fold("nancount", x.element, INT64))

    def assemble(total: Any, squares: Any, count: Any = None) -> dict[str, Any]:
        if count is None:
            count = numel(np.broadcast_to(total, shape), axis=axis, keepdims=True).astype(INT64)
        return {"total": total, "n": count, "M": squares[..., None]}

    return Reducing(x, axes, folds, assemble)


def _einsum(
    *operands: Value, subscripts: str, ncontract_inds: int, kernel_dtype: Any, optimize: Any
) -> Reducing:
    """A sum of products in which one operand has every index, as in a weighted mean."""
    given, _, kept = subscripts.partition("->")
    terms = given.split(",")
    indices = max(terms, key=len)
    if optimize or any(len(set(term)) < len(term) or set(term) - set(indices) for term in terms):
        raise CannotFuse("an einsum that is not a weighted sum")
    dtype = np.result_type(*(x.dtype for x in operands))
    if len(kept) == len(indices) or dtype.kind == "b":
        raise CannotFuse("an einsum that is not a weighted sum")
    if kernel_dtype is not None and np.dtype(kernel_dtype) != dtype:
        raise CannotFuse("these arguments of einsum")
    # The kept indices come first, so the outputs have the shape that Dask pads them to.
    ordered = [*kept, *(index for index in indices if index not in kept)]
    aligned = [
        x.astype(dtype).rearranged([term.index(i) if i in term else None for i in ordered])
        for term, x in zip(terms, operands, strict=True)
    ]
    product = functools.reduce(operator.mul, aligned)
    shape = (*product.layout.shape[: len(kept)], *[1] * ncontract_inds)
    axes = tuple(range(len(kept), len(ordered)))
    folds = [fold("sum", product.element, dtype)]
    return Reducing(product, axes, folds, lambda out: out.reshape(shape))
