"""The partial results of `elementwise`'s reductions: how they are made, merged and finished.

A partial result is one array. Where a reduction needs several numbers, they lie along an extra
last axis: the count, the sum and, for a variance, the sum of squared distances from the mean.
For a product of floats they are a mantissa and a binary exponent.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.folds import Fold, fold, scaled_product_folds
from dask_devbuf._kernels.nodes import DType, Element, constant, convert
from dask_devbuf.array._chunks import on_host, to_device
from dask_devbuf.array._elementwise.products import scaled_product, times_power_of_two

_PLAIN = ("sum", "prod", "mean", "var", "std", "min", "max")
REDUCTIONS = (*_PLAIN, *(f"nan{name}" for name in _PLAIN), "any", "all")
_FOLDS = {"mean": "sum", "std": "var", "nanstd": "nanvar"}
_FOR_TIMES: dict[str, Any] = {
    "sum": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "nanmin": np.fmin,
    "nanmax": np.fmax,
}
_EXTRA_LENGTHS = {"nanmean": 2, "var": 3, "nanvar": 3, "scaledprod": 2, "nanscaledprod": 2}


class Partials(NamedTuple):
    fold: str
    dtype: DType

    @classmethod
    def of(cls, reduce: str, dtype: DType, final: DType) -> Partials:
        """Choose the partials of the reduction *reduce* from *dtype* to the dtype *final*."""
        # For dates and durations, NumPy skips NaT only in nanmin and nanmax.
        skips = dtype.kind in "fc" or (dtype.kind in "mM" and reduce.endswith(("min", "max")))
        if reduce.startswith("nan") and not skips:
            reduce = reduce.removeprefix("nan")
        name = _FOLDS.get(reduce, reduce)
        if name.endswith("prod") and dtype.kind in "fc" and has_kernels(dtype):
            name = name.replace("prod", "scaledprod")
        if name in _EXTRA_LENGTHS:
            return cls(name, np.result_type(dtype, float))
        widened = name.endswith("sum") and final == np.float16
        return cls(name, np.dtype("f4") if widened else final)

    @property
    def extra_shape(self) -> tuple[int, ...]:
        return (_EXTRA_LENGTHS[self.fold],) if self.fold in _EXTRA_LENGTHS else ()

    @property
    def _is_scaled(self) -> bool:
        return self.fold.endswith("scaledprod")

    @property
    def identity(self) -> Any:
        """The partial result of no elements."""
        if self._is_scaled:
            return np.array([1, 0], self.dtype)
        return (np.ones if self.fold.endswith(("prod", "all")) else np.zeros)((), self.dtype)[()]

    def folds(self, element: Element) -> list[Fold]:
        """Return the reductions that a kernel must compute, in the order of `outputs`."""
        if not self.extra_shape:
            return [fold(self.fold, element, self.dtype)]
        prefix = "nan" if self.fold.startswith("nan") else ""
        element = convert(element, self.dtype)
        if self._is_scaled:
            return scaled_product_folds(fold(f"{prefix}prod", element, self.dtype))
        folds = [
            fold("nancount", element if prefix else constant(0, self.dtype), self.dtype),
            fold(f"{prefix}sum", element, self.dtype),
            fold(f"{prefix}squares", element, self.dtype),
        ]
        return folds[: _EXTRA_LENGTHS[self.fold]]

    def outputs(self, partial: Array) -> list[Array]:
        return (
            [partial[..., i] for i in range(*self.extra_shape)] if self.extra_shape else [partial]
        )

    def of_values(self, values: Array, axes: tuple[int, ...]) -> Array:
        """Reduce the array *values* without a kernel, keeping *axes* with length 1."""
        if self.fold in ("nansum", "nanprod", "nanscaledprod"):
            values = np.where(np.isnan(values), int(self.fold != "nansum"), values)
        if not self.extra_shape:
            return self.merge(values, axes)
        values = values.astype(self.dtype, copy=False)
        if self._is_scaled:
            return self._stacked(scaled_product(values, axes))
        counted = ~np.isnan(values) if self.fold != "var" else np.ones_like(values, bool)
        return self._moments(counted, np.where(counted, values, 0), 0, axes)

    def merge(self, partial: Array, axes: tuple[int, ...]) -> Array:
        if self._is_scaled:
            mantissas, exponents = self.outputs(partial)
            mantissa, exponent = scaled_product(mantissas, axes)
            return self._stacked([mantissa, exponent + exponents.sum(axes, keepdims=True)])
        if self.extra_shape:
            counts, sums, *squares = self.outputs(partial)
            return self._moments(counts.real, sums, sum(squares), axes)
        name, options = self.fold.removeprefix("nan"), {"axis": axes, "keepdims": True}
        if self.dtype.kind in "mM":
            # NumPy refuses a time unit in a reduction's dtype argument.
            return _FOR_TIMES[self.fold].reduce(partial, **options)
        if self.fold in ("nanmin", "nanmax"):
            missing = np.isnan(partial)
            filled: Any = np.where(missing, np.inf if name == "min" else -np.inf, partial)
            return np.where(missing.all(**options), np.nan, getattr(filled, name)(**options))
        dtype = {"dtype": self.dtype} if name in ("sum", "prod") else {}
        return getattr(partial, name)(**options, **dtype)

    def _moments(self, counts: Array, sums: Array, squares: Array, axes: tuple[int, ...]) -> Array:
        count, total = counts.sum(axes, keepdims=True), sums.sum(axes, keepdims=True)
        numbers = [count, total]
        if self.fold != "nanmean":
            with np.errstate(invalid="ignore"):
                gaps = abs(sums / np.maximum(counts, 1) - total / np.maximum(count, 1))
            gaps = np.where(counts > 0, gaps, 0)
            numbers.append((squares + counts * gaps * gaps).sum(axes, keepdims=True))
        return self._stacked(numbers)

    def _stacked(self, numbers: Sequence[Array]) -> Array:
        return np.stack([number.astype(self.dtype) for number in numbers], axis=-1)


def finish(partial: Array, reduce: str, dtype: DType) -> Array:
    """Compute the final result of a reduction whose *partial* result has an extra axis."""
    if reduce.endswith("prod"):
        mantissa, exponent = scaled_product(partial[..., :1], (partial.ndim - 1,))
        return times_power_of_two(mantissa[..., 0], exponent[..., 0] + partial[..., 1].real).astype(
            dtype
        )
    count, total = partial[..., 0].real, partial[..., 1]
    with np.errstate(invalid="ignore", divide="ignore"):
        if reduce == "nanmean":
            return (total / count).astype(dtype)
        variance = np.where(np.isfinite(total), partial[..., 2].real / count, np.nan)
    return (np.sqrt(variance) if reduce.endswith("std") else variance).astype(dtype)


def divided(total: Array, count: int, dtype: DType) -> Array:
    """Turn the sum of *count* elements into their mean."""
    if has_kernels(dtype):
        with np.errstate(invalid="ignore"):
            return (total / count).astype(dtype, copy=False)
    return to_device(np.asarray(on_host(total) / count, dtype), current_device())
