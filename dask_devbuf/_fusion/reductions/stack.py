"""A traced stand-in for the array that Dask makes by concatenating partial results.

Each partial result has length 1 along the reduced axes. Reducing the stack is therefore an
elementwise expression, and Dask's own code for a merge can be traced as it is.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from dask_devbuf._fusion.reductions.passes import total_dtype
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.tracer import Value

_COMBINED_BY: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("sum", "nansum"), np.add),
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "nanmin": np.fmin,
    "nanmax": np.fmax,
    "any": np.logical_or,
    "all": np.logical_and,
}


class Stack(NDArrayOperatorsMixin):
    """Traced partial results, side by side. A stack of one broadcasts against a longer stack."""

    def __init__(self, values: Sequence[Value], axes: tuple[int, ...]) -> None:
        self.values = values
        #: The axes along which the values are stacked. Empty once a reduction has dropped them.
        self.axes = axes
        self.dtype = values[0].dtype
        self.size = len(values) * math.prod(values[0].layout.shape)

    def _each(self, func: Callable[..., Any], *operands: Any) -> Stack:
        """Apply *func* to the *operands*, which are stacks and numbers, value by value."""
        stacks = [x for x in operands if type(x) is Stack]
        if any(stack.axes != self.axes for stack in stacks):
            raise CannotFuse("this merge of partial results")
        values = [
            func(*(x.values[i % len(x.values)] if type(x) is Stack else x for x in operands))
            for i in range(max(len(stack.values) for stack in stacks))
        ]
        return Stack(values, self.axes)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, out: Any = None) -> Any:
        result = self._each(getattr(ufunc, method), *args)
        if out is None:
            return result
        if not np.can_cast(result.dtype, out[0].dtype, "same_kind"):
            raise TypeError("NumPy would refuse this output")
        out[0].values = result.astype(out[0].dtype).values
        return out[0]

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Any:
        if func is np.concatenate:
            (whole,) = args[0]
            return whole
        if func is np.stack and kwargs == {"axis": -1}:
            return Columns(*args)
        if func is np.where:
            return self._each(func, *args)
        return self._reduced(func.__name__, **kwargs)

    def __pow__(self, exponent: Any) -> Stack:
        return self._each(operator.pow, self, exponent)

    def __setitem__(self, mask: Stack, number: float) -> None:
        self.values = self._each(np.where, mask, self.dtype.type(number), self).values

    def astype(self, dtype: Any) -> Stack:
        return self._each(lambda value: value.astype(dtype), self)

    def sum(self, **options: Any) -> Stack:
        return self._reduced("sum", **options)

    def _reduced(self, name: str, *, axis: Any, keepdims: bool, dtype: Any = None) -> Stack:
        if tuple(sorted(axis)) != self.axes:
            raise CannotFuse("this merge of partial results")
        stack = self.astype(total_dtype(name, self.values[0], dtype))
        if name == "nansum":
            stack[stack != stack] = 0
        # NumPy starts from 0 or 1, which affects the sign of a zero and complex infinities.
        start = [stack.dtype.type(name == "prod")] if name.endswith(("sum", "prod")) else []
        total = functools.reduce(_COMBINED_BY[name], [*start, *stack.values])
        if keepdims:
            return Stack([total], self.axes)
        kept = [each for each in range(len(total.layout.shape)) if each not in self.axes]
        return Stack([total.rearranged(kept)], ())


class Columns:
    """Stacks that lie side by side along a further, last axis, as a moment's sums of powers do."""

    def __init__(self, stacks: Sequence[Stack]) -> None:
        self.stacks = stacks

    def __getitem__(self, index: tuple[Any, int]) -> Stack:
        others, column = index
        if others is not ...:
            raise CannotFuse("this merge of partial results")
        return self.stacks[column]

    def __array_function__(self, func: Any, types: object, args: Any, kwargs: Any) -> Any:
        return self if func is np.concatenate and args[0] == [self] else NotImplemented
