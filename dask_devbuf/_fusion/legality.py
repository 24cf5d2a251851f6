"""Decides whether a kernel may take the place of a call, by tracing the call.

Nothing here computes an array or changes the state of a task. A refusal that the report should
count raises `CannotFuse`, and any other raises `NothingToCompile`.
"""

from __future__ import annotations

import math
from collections.abc import Container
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
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import label, unwrapped
from dask_devbuf._steps.record import Kind

_PARAMETERS = (bool, int, float, complex, str, type(None), type)


class NothingToCompile(Exception):
    """The call should run as it is, for a reason that is not worth counting."""


def _is_parameter(value: Any) -> bool:
    """Whether *value* is a scalar, a dtype or the like, which a step cannot write to or call."""
    if type(value) is np.ndarray:
        return not value.ndim and not value.dtype.hasobject
    return type(value) in _PARAMETERS or issubclass(type(value), np.generic | np.dtype)


def is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_function__")


def check_operands(call: Call, array_types: Container[type]) -> tuple[type | None, int]:
    """Return the type of the call's arrays, and the number of elements that the call covers.

    An operand of any other type could do anything with a traced value, so it is refused.
    """
    record = call.record
    if record.kind is Kind.MERGE:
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
        elif not record.takes_objects:
            raise NothingToCompile
    if any(map(is_array, unwrapped(call.func, call.keywords())[1].values())):
        raise CannotFuse("an array as a keyword argument")
    if len(types) > 1:
        raise CannotFuse("host and device arrays in one step")
    # NumPy gives a scalar, and not an array, if all the operands are 0-d.
    if not any(shapes):
        return None, 0
    if record.contracts or len(set(shapes)) == 1:
        sizes = list(map(math.prod, shapes))
        return types.pop(), max(sizes) if all(sizes) else 0
    try:
        return types.pop(), math.prod(np.broadcast_shapes(*shapes))
    except ValueError:
        raise NothingToCompile from None


def check_error_state() -> None:
    """A kernel cannot raise or call back on a floating-point error, as ``np.seterr`` may ask."""
    if reports_errors():
        raise CannotFuse("np.seterr")


def lower(call: Call, target: Target) -> Value | Plan:
    """Trace a call whose arrays `check_operands` has found to be of the *target*'s type."""
    trace, kind = Trace(target, target.library), call.record.kind
    args = [
        trace.read(x) if type(x) is target.array_type and not _is_parameter(x) else x
        for x in (slot.value for slot in call.args)
    ]
    try:
        if kind is Kind.ELEMENTWISE:
            return _lower_elementwise(call, args, target)
        if kind is Kind.REDUCTION:
            return reductions.plan(call, args)
        if merge := merges.find(call, target.array_type):
            return merge.trace(trace)
    except (CannotFuse, NothingToCompile):
        raise
    except Exception:
        # If the arguments are wrong, the real call will raise the library's own error.
        raise CannotFuse(f"these arguments of {label(call.func, call.keywords())}") from None
    raise NothingToCompile


def _lower_elementwise(call: Call, args: list[Any], target: Target) -> Value:
    """Call the step on traced values, and on empty arrays to learn the library's own dtype."""
    args, kwargs = cast_operands(call.func, args), call.keywords()
    result = call.func(*args, **kwargs)
    samples = [target.sample(x.dtype) if type(x) is Value else x for x in args]
    dtype = call.func(*samples, **kwargs).dtype
    if type(result) is not Value or result.dtype != dtype or dtype.metadata:
        raise CannotFuse(f"the dtype of {label(call.func, kwargs)}")
    for slot, arg in zip(call.args, args, strict=True):
        # A step that returns its operand can be deferred only if nothing else uses that operand.
        if result is arg and (slot.value is not arg or slot.uses > 1):
            raise NothingToCompile
    # Equal dtypes can differ in their scalar type, as long and long long do.
    result.dtype = dtype
    return result


def lower_transpose(call: Call) -> Value | None:
    """The traced result of *call*, if it transposes a traced value that nothing else uses."""
    if not call.record.transposes or len(call.args) != 1 or call.args[0].uses > 1:
        return None
    value, keywords = call.args[0].value, unwrapped(call.func, call.keywords())[1]
    axes = keywords.get("axes")
    if type(value) is not Value or len(keywords) != 1 or type(axes) is not tuple:
        return None
    is_permutation = sorted(axes) == list(range(len(value.layout.shape)))
    return value.rearranged(axes) if is_permutation else None


def may_overtake(call: Call, array_types: Container[type]) -> bool:
    """Whether *call* may run on real arrays before the deferred calls that Dask would run first.

    It must neither read their results nor be able to change their inputs. For a step that can be
    compiled, `check_operands` must have passed.
    """
    if any(type(slot.value) is Value for slot in call.operands):
        return False
    if call.record.is_compiled:
        return not call.record.takes_objects
    arrays = (slot.value for slot in call.args if is_array(slot.value))
    return call.record.kind is Kind.VIEW and all(type(x) in array_types for x in arrays)
