"""The later stages of Dask's reductions, which merge partial results.

Where the reduced axes are short, as in a rolling window or over a stack of images, partial
results are as large as chunks, and Dask would copy them several times.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._fusion.memory_limit import MOST_AXES
from dask_devbuf._fusion.reductions.passes import Plan
from dask_devbuf._fusion.reductions.stack import Columns, Stack
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.layout import Layout, Shape
from dask_devbuf._kernels.program import LONGEST_CHAIN
from dask_devbuf._kernels.tracer import Trace, Value
from dask_devbuf._steps.calls import Call
from dask_devbuf._steps.recognition import merging_part, path_of

#: The field of a moment's partial result that has a further axis.
_POWERS = "M"


class Merge(NamedTuple):
    #: Dask's function, which takes the concatenated partial results.
    func: Any
    keywords: dict[str, Any]
    #: The arrays of all partial results, by field. A bare array's field is None.
    fields: dict[str | None, list[Any]]
    shape: Shape

    def trace(self, trace: Trace) -> Value | Plan:
        axes = tuple(sorted(self.keywords["axis"]))

        def stack(arrays: list[Any]) -> Stack:
            return Stack([trace.read(array) for array in arrays], axes)

        def columns(arrays: list[Any]) -> Columns:
            return Columns([stack([x[..., i] for x in arrays]) for i in range(arrays[0].shape[-1])])

        given = {k: (columns if k == _POWERS else stack)(v) for k, v in self.fields.items()}
        result = self.func(given.get(None, given), **self.keywords)
        if type(result) is dict:
            return _Fields(result, self.shape)
        values: list[Value] = result.values
        (value,) = values
        return value


def first_array(partials: Any) -> Any:
    """The array of the first partial result in nested lists. Its size is the size of the merge."""
    for _ in range(MOST_AXES):
        if type(partials) is not list or not partials:
            break
        partials = partials[0]
    return partials.get("total") if type(partials) is dict else partials


def find(call: Call, array_type: Any) -> Merge | None:
    """Describe a merge, or return None unless its input is what Dask's own chunk stages make."""
    func, keywords = merging_part(call.func, call.keywords())
    axes = keywords.get("axis")
    if type(axes) is not tuple or not 0 < len(axes) <= MOST_AXES:
        return None
    if path_of(keywords.get("sum", np.sum)) not in ("numpy.sum", "numpy.nansum"):
        return None
    partials = [call.args[0].value]
    for _ in axes:
        if any(type(each) is not list for each in partials):
            return None
        partials = [partial for each in partials for partial in each]
    if not 0 < len(partials) <= LONGEST_CHAIN:
        return None
    records: list[Any] = [each if type(each) is dict else {None: each} for each in partials]
    first: Any = first_array(partials)
    if type(first) is not array_type or any(r.keys() != records[0].keys() for r in records):
        return None
    shape = first.shape
    if len(axes) >= len(shape) or any(shape[axis : axis + 1] != (1,) for axis in axes):
        return None
    fields = {name: [record[name] for record in records] for name in records[0]}
    if not all(_are_alike(arrays, first, name == _POWERS) for name, arrays in fields.items()):
        return None
    return Merge(func, keywords, fields, shape)


def _are_alike(arrays: list[Any], first: Any, has_columns: bool) -> bool:
    """Whether the *arrays* match *first*, and are in C order.

    For any other order, the layout of the result would depend on each of Dask's operations.
    """
    model = arrays[0]
    if any(type(x) is not type(first) for x in arrays):
        return False
    if (model.shape[:-1] if has_columns else model.shape) != first.shape:
        return False
    return all(
        (x.shape, x.dtype) == (model.shape, model.dtype) and Layout(x.shape, x.strides).in_c_order
        for x in arrays
    )


class _Fields(NamedTuple):
    """A partial result that is a dict of arrays, all of which one kernel writes."""

    fields: dict[str, Stack | Columns]
    shape: Shape

    def _values(self) -> list[Value]:
        stacks: list[Stack] = []
        for field in self.fields.values():
            stacks += field.stacks if isinstance(field, Columns) else [field]
        return [value for stack in stacks for value in stack.values]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * sum(value.dtype.itemsize for value in self._values())

    def run(self, runner: Runner) -> dict[str, Any]:
        result, outputs = {}, []
        for name, field in self.fields.items():
            if isinstance(field, Columns):
                count = len(field.stacks)
                result[name] = runner.allocate((*self.shape, count), field.stacks[0].dtype)
                outputs += [result[name][..., column] for column in range(count)]
            else:
                result[name] = runner.allocate(self.shape, field.dtype)
                outputs.append(result[name])
        runner.evaluate(self._values(), outputs)
        return result
