"""The task of `stencil`, called a sweep: several steps over one chunk of each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels import tally
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._worker.memory.lazy_inputs import loaded, loads_inputs_lazily
from dask_devbuf.array._chunks import check_dtype
from dask_devbuf.array._stencil.compiled import sweep_compiled
from dask_devbuf.array._stencil.halos import Halo, Placed, as_list, surroundings, with_all_axes
from dask_devbuf.array._stencil.uncompiled import sweep_uncompiled


@loads_inputs_lazily
def sweep(
    scheme: Scheme,
    box: Box,
    steps: int,
    declared: Mapping[int, DType],
    changing: Any,
    constants: list[Any],
    *halos: Halo,
) -> Any:
    """Advance the chunks at *box* by *steps*. Return the changed chunk, or a list of several.

    *declared* maps the position of each field that changes to the dtype of its result.
    """
    with loaded([*as_list(changing), *constants]) as values:
        # The previous sweep returned all its fields as one value.
        given = [chunk for value in values for chunk in as_list(value)]
        order = sorted(range(len(given)), key=lambda i: i not in declared)
        chunks = [
            with_all_axes(given[order.index(i)], field.ndim, field.part(box))
            for i, field in enumerate(scheme.fields)
        ]
        return _sweep(scheme, box, steps, declared, surroundings(scheme, box, steps, chunks, halos))


def _sweep(
    scheme: Scheme, box: Box, steps: int, declared: Mapping[int, DType], pieces: list[list[Placed]]
) -> Any:
    device = current_device()
    try:
        results = sweep_compiled(device, scheme, box, steps, list(declared), pieces)
    except CannotFuse as refusal:
        reason, results = f"stencil: {refusal}", None
    if results is None:
        # Run outside `except`, so that the traceback no longer holds the first try's memory.
        with tally.unfused(reason):
            results = sweep_uncompiled(device, scheme, box, steps, list(declared), pieces)
    outputs = [
        scheme.fields[i].as_given(_as_declared(device, results[i], dtype))
        for i, dtype in declared.items()
    ]
    return outputs if len(outputs) > 1 else outputs[0]


def _as_declared(device: Device, values: Array, dtype: DType) -> Array:
    if values.dtype == dtype:
        return values
    check_dtype(values, dtype)
    assign(converted := device.empty(values.shape, dtype), values)
    return converted
