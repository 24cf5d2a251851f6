"""Traces one known call, and holds the outcome against the array library's own."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from dask_devbuf._fallback.dtypes import cast_operands
from dask_devbuf._fusion import reductions
from dask_devbuf._fusion.reductions import merges
from dask_devbuf._fusion.reductions.passes import Plan
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.target import Target
from dask_devbuf._kernels.tracer import Trace, Value
from dask_devbuf._kernels.warning_filters import reports_errors
from dask_devbuf._steps import known
from dask_devbuf._steps.calls import Call

_PARAMETERS = (bool, int, float, complex, str, type(None), type)


class NothingToCompile(Exception):
    """The call is best made as it is, for a reason that is not worth counting."""


def _is_parameter(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.ndim and not value.dtype.hasobject
    return type(value) in _PARAMETERS or issubclass(type(value), np.generic | np.dtype)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_function__")


def survey(call: Call, array_types: Mapping[type, object]) -> tuple[type | None, int]:
    """The type of the call's arrays, and how many elements it goes through.

    An operand of any other kind could do anything with the rest, so it is refused.
    """
    if call.name in known.MERGES:
        first: Any = merges.first_array(call.args[0].value) if len(call.args) == 1 else None
        return (type(first), first.size) if type(first) in array_types else (None, 0)
    types: set[type] = set()
    shapes: list[Shape] = []
    for value in (slot.value for slot in call.args):
        if type(value) is Value:
            types.add(value.trace.target.array_type)
            shapes.append(value.layout.shape)
        elif type(value) in array_types and (value.ndim or not _is_parameter(value)):
            types.add(type(value))
            shapes.append(value.shape)
        elif _is_parameter(value):
            continue
        elif is_array(value):
            raise CannotFuse(f"chunks of type {type(value).__name__}")
        elif call.name not in known.TAKE_OBJECTS:
            raise NothingToCompile
    if any(map(is_array, known.unwrapped(call.func, call.keywords())[1].values())):
        raise CannotFuse("an array as a keyword argument")
    if len(types) > 1:
        raise CannotFuse("host and device arrays in one step")
    # Of 0-d arrays NumPy makes scalars.
    if not any(shapes):
        return None, 0
    if call.name in (known.EINSUM, known.TENSORDOT) or len(set(shapes)) == 1:
        sizes = list(map(math.prod, shapes))
        return types.pop(), max(sizes) if all(sizes) else 0
    try:
        return types.pop(), math.prod(np.broadcast_shapes(*shapes))
    except ValueError:
        raise NothingToCompile from None


def _library_is_quicker(name: str | None, given: list[Any]) -> bool:
    """Whether a step on arrays that are there already would gain nothing from a kernel."""
    if Value in map(type, given):
        return False
    if name == known.TENSORDOT:
        dtypes = {x.dtype for x in given if is_array(x)}
        return len(dtypes) == 1 and dtypes.pop().kind in "fc"
    # The library stops at the first boolean that decides.
    return name in ("numpy.any", "numpy.all") and given[0].dtype == bool


def trace(call: Call, target: Target) -> Value | Plan:
    """What *call* gives, which `survey` has found to have arrays of the *target*'s type."""
    if reports_errors():
        raise CannotFuse("np.seterr")
    record, kwargs = Trace(target, target.library), call.keywords()
    given = [slot.value for slot in call.args]
    if _library_is_quicker(call.name, given):
        raise NothingToCompile
    args = [
        record.read(x) if type(x) is target.array_type and not _is_parameter(x) else x
        for x in given
    ]
    merge = merges.find(call, target.array_type) if call.name in known.MERGES else None
    if call.name in known.MERGES and not merge:
        raise NothingToCompile
    try:
        if merge:
            return merge.trace(record)
        if call.name in known.REDUCTIONS:
            return reductions.plan(str(call.name), call.func, args, kwargs)
        args = cast_operands(call.func, args)
        result = call.func(*args, **kwargs)
        samples = [target.sample(x.dtype) if type(x) is Value else x for x in args]
        dtype = call.func(*samples, **kwargs).dtype
    except CannotFuse:
        raise
    except Exception:
        # The real call raises whatever is due.
        raise CannotFuse(f"these arguments of {known.label(call.func, kwargs)}") from None
    if type(result) is not Value or result.dtype != dtype or dtype.metadata:
        raise CannotFuse(f"the dtype of {known.label(call.func, kwargs)}")
    for slot, arg in zip(call.args, args, strict=True):
        # A step that gives back its operand can wait only if it takes that operand's place.
        if result is arg and (slot.value is not arg or slot.uses > 1):
            raise NothingToCompile
    # Equal dtypes can differ in their scalar type, as long and long long do.
    result.dtype = dtype
    return result


def transpose(call: Call) -> Value | None:
    """The transpose of a waiting value, if that is the call and it takes the value's place."""
    if call.name != known.TRANSPOSE or len(call.args) != 1 or call.args[0].uses > 1:
        return None
    value, keywords = call.args[0].value, known.unwrapped(call.func, call.keywords())[1]
    axes = keywords.get("axes")
    if type(value) is not Value or len(keywords) != 1 or type(axes) is not tuple:
        return None
    is_permutation = sorted(axes) == list(range(len(value.layout.shape)))
    return value.rearranged(axes) if is_permutation else None
