"""Finds which fields a stencil changes and what dtypes they get, and checks its function."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import zict

from dask_devbuf._device.device import Device
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._kernels.stencil.update import trace_step
from dask_devbuf.array._chunks import Chunks, checked, on_samples
from dask_devbuf.array._stencil.halos import Placed
from dask_devbuf.array._stencil.probe import Findings, Probe
from dask_devbuf.array._stencil.samples import SHORT_AXIS

#: The results of this process's latest probes, for functions that were not refused.
_findings: zict.LRU[Hashable, Findings] = zict.LRU(32, {})
_lock = threading.Lock()


class Outcome(NamedTuple):
    #: The dtype after one step of each field that changes, by the field's position.
    dtypes: dict[int, DType]
    #: Whether a trace or a probe has shown that the function's values do not depend on the tiles.
    is_checked: bool


def infer_outcome(scheme: Scheme, dtypes: Sequence[DType], chunks: Chunks) -> Outcome:
    """Trace the function, or else probe it on NumPy samples. The client may have no device."""
    with suppress(CannotFuse):
        return Outcome(trace_step(scheme, dtypes).dtypes, True)
    found = _new_dtypes(scheme, dtypes)
    lengths = ([n for n in each if n] or [0] for each in chunks)
    ends = [(each[0], each[-1]) for each in lengths]
    return Outcome(found, Probe(scheme, np.copy).check(dtypes, ends).is_settled)


def check_on_worker(
    device: Device, scheme: Scheme, box: Box, steps: int, pieces: Sequence[Sequence[Placed]]
) -> bool:
    """Probe, on device arrays, a function that the client could not check fully.

    Returns False if the function raised on every sample.
    """
    probe, dtypes = Probe(scheme, device.upload), tuple(own[0][1].dtype for own in pieces)
    # Only a chunk that is too short for a one-sided formula needs a probe of its own.
    ends = tuple(
        (
            min(stop, scheme.edge_cells(axis)),
            min(scheme.shape[axis] - start, scheme.edge_cells(axis)),
        )
        for axis, (start, stop) in enumerate(box)
    )
    # Put the chunk first: on a periodic axis, a wrapped-round part of it can come before it.
    arrays = [
        [x for _, x in sorted(own, key=lambda piece: piece[0] != field.part(box))]
        for field, own in zip(scheme.fields, pieces, strict=True)
    ]
    for done in range(steps):
        with _lock:
            findings = _findings.get(key := (scheme.token, dtypes, ends))
        if findings is None:
            findings = probe.check(dtypes, ends)
            with _lock:
                _findings[key] = findings
        if not done and not probe.settle(findings, arrays):
            return False
        before, dtypes = dtypes, tuple(findings.dtypes.get(i, d) for i, d in enumerate(dtypes))
        if dtypes == before:
            break
    return True


def _new_dtypes(scheme: Scheme, dtypes: Sequence[DType]) -> dict[int, DType]:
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
