"""Finds out, while the graph is built, which fields a stencil changes and what dtypes they get."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from dask.utils import funcname

from dask_devbuf._device.layout import device_dtype
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._kernels.stencil.update import SUSPECT, trace_step
from dask_devbuf.array._chunks import checked, on_samples

#: A sample has no more cells than this on an axis that is given whole, unless that fails.
SHORT_AXIS = 64
_ADVICE = (
    "It is given tiles of any size and place, so its values may be wrong. For position, pass a "
    "coordinate or a mask as a field, and reduce the whole array between two calls of stencil."
)


def new_dtypes(scheme: Scheme, dtypes: Sequence[DType]) -> dict[int, DType]:
    """After one step, of the fields that change, by their positions."""
    try:
        return trace_step(scheme, dtypes).dtypes
    except CannotFuse as refusal:
        if str(refusal) in SUSPECT and not all(scheme.whole):
            message = f"stencil cannot trace {funcname(scheme.func)} ({refusal}). {_ADVICE}"
            warnings.warn(message, stacklevel=2)
    whole = [
        length for length, is_whole in zip(scheme.shape, scheme.whole, strict=True) if is_whole
    ]
    if max(whole, default=0) > SHORT_AXIS:
        with suppress(ValueError):
            return _from_samples(scheme, dtypes, SHORT_AXIS)
    return _from_samples(scheme, dtypes, max(whole, default=0))


def _from_samples(scheme: Scheme, dtypes: Sequence[DType], longest: int) -> dict[int, DType]:
    axes = zip(scheme.shape, scheme.depths, scheme.whole, strict=True)
    box = tuple((0, min(n, longest) if whole else 2 * depth + 2) for n, depth, whole in axes)
    samples: list[Any] = [
        field.as_given(np.ones([stop for _, stop in field.part(box)], dtype))
        for field, dtype in zip(scheme.fields, dtypes, strict=True)
    ]
    found = {}
    for i, result in scheme.by_position(on_samples(scheme.call, [samples])).items():
        dtype, cast = checked(result, samples[i].shape).dtype, scheme.fields[i].cast
        found[i] = device_dtype(dtype) if cast is None else cast
    return found
