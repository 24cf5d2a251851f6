"""Sums of products in which one operand has every index, as in a weighted mean."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from dask_devbuf._fusion.reductions.passes import Reducing
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.layout import c_layout
from dask_devbuf._kernels.tracer import Value
from dask_devbuf._steps.calls import Call

#: A name for each axis.
Indices = Sequence[Hashable]

NOT_WEIGHTED = "a product that is not a weighted sum"


def einsum(
    _: Call,
    *operands: Value,
    subscripts: str,
    ncontract_inds: int,
    kernel_dtype: Any,
    optimize: Any,
) -> Reducing:
    given, kept = subscripts.partition("->")[::2]
    summed = _weighted_sum(operands, given.split(","), kept)
    if optimize or (kernel_dtype is not None and np.dtype(kernel_dtype) != summed.value.dtype):
        raise CannotFuse("these arguments of einsum")
    # Dask pads the result with an axis for each index that is summed over.
    shape = (*summed.layout.shape[: len(kept)], *[1] * ncontract_inds)
    return summed._replace(assemble=lambda out: out.reshape(shape))


def tensordot(
    _: Call, a: Value, b: Value, *, axes: Sequence[Sequence[int]], is_sparse: bool
) -> Reducing:
    kind = np.result_type(a.dtype, b.dtype).kind
    # BLAS skips a lone weight of zero even beside NaN, and has its own complex infinities.
    if kind == "c" or (kind == "f" and 1 in (math.prod(x.layout.shape) for x in (a, b))):
        raise CannotFuse("these arguments of tensordot")
    terms: list[list[Hashable]] = [
        [*range(len(a.layout.shape))],
        [("b", axis) for axis in range(len(b.layout.shape))],
    ]
    for one, other in zip(*axes, strict=True):
        if is_sparse or one < 0 or a.layout.shape[one] != b.layout.shape[other]:
            raise CannotFuse("these arguments of tensordot")
        terms[1][other] = one
    kept = [index for term in terms for index in term if index not in axes[0]]
    summed = _weighted_sum([a, b], terms, kept)
    summed.value.layout = c_layout(summed.value.layout.shape)
    # Dask keeps the axes of *a* that are summed over, with length 1.
    shape = list(summed.layout.shape[: len(kept)])
    for axis in sorted(axes[0]):
        shape.insert(axis, 1)
    return summed._replace(assemble=lambda out: out.reshape(shape))


def _weighted_sum(operands: Sequence[Value], terms: Sequence[Indices], kept: Indices) -> Reducing:
    """Plan the sum of the operands' product. The output has the *kept* indices first."""
    indices = max(terms, key=len)
    if any(len(set(term)) < len(term) or set(term) - set(indices) for term in terms):
        raise CannotFuse(NOT_WEIGHTED)
    dtype = np.result_type(*(x.dtype for x in operands))
    if len(kept) == len(indices) or dtype.kind == "b":
        raise CannotFuse(NOT_WEIGHTED)
    ordered = [*kept, *(index for index in indices if index not in kept)]
    aligned = [
        x.astype(dtype).rearranged([term.index(i) if i in term else None for i in ordered])
        for term, x in zip(terms, operands, strict=True)
    ]
    product = functools.reduce(operator.mul, aligned)
    axes = tuple(range(len(kept), len(ordered)))
    return Reducing(product, axes, [fold("sum", product.element, dtype)], lambda out: out)
