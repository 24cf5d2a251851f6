"""Samples for the probe that are cut from a real chunk, or limited to its range of values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from dask_devbuf._backends.protocol import Array
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf.array._chunks import on_host, slices
from dask_devbuf.array._stencil.samples import ProbeSample, cut_axes, sample_shape

#: The least and the greatest value of a field, or None if any value may occur.
Bounds = tuple[float, float] | None


def bounds_of(pieces: Sequence[Array]) -> Bounds:
    if pieces[0].dtype.kind not in "iuf":
        return None
    ends = np.array([on_host(end) for x in pieces for end in (x.min(), x.max())])
    return None if np.isnan(ends).any() else (ends.min(), ends.max())


def clipped(sample: ProbeSample, bounds: Sequence[Bounds]) -> ProbeSample:
    fields = []
    for x, ends in zip(sample.fields, bounds, strict=True):
        if ends is not None:
            # Extend the range to zero, in case the whole chunk lies beyond a threshold.
            low, high = min(ends[0], 0), max(ends[1], 0)
            if not sample.exact and x.max() > high > 0:
                # Scale first, since clipping alone would make the two sides of the cut alike.
                x = (x * (high / x.max())).astype(x.dtype)
            x = np.nan_to_num(x).clip(low, high)
        fields.append(x)
    return sample._replace(fields=fields)


def windows(scheme: Scheme, chunks: Sequence[Array], axis: int) -> Iterator[ProbeSample]:
    """Yield samples from the *chunks*, centred on each field's extremes and cut there on *axis*."""
    shape = np.broadcast_shapes(*(x.shape for x in chunks))
    lengths = np.minimum(shape, sample_shape(scheme, axis, max(shape)))
    # Each tile must keep at least one cell, so a short chunk is padded.
    margins = np.array([max(d + 1, scheme.edge_cells(i)) for i, d in enumerate(scheme.depths)])
    missing = np.maximum(2 * margins - lengths, 0) * np.isin(range(len(shape)), cut_axes(scheme))
    centres = {
        tuple(map(int, np.unravel_index(int(on_host(position)), x.shape)))
        for x in chunks
        if x.dtype.kind in "biuf" and x.size > 1
        for position in (x.argmin(), x.argmax())
    }
    for centre in sorted(centres) or [(0,) * len(shape)]:
        starts = np.clip(np.array(centre) - lengths // 2, 0, shape - lengths)
        box, fields = tuple(zip(starts.tolist(), (starts + lengths).tolist(), strict=True)), []
        for field, x in zip(scheme.fields, chunks, strict=True):
            part = on_host(x[slices(field.part(box))])
            fields.append(np.pad(part, [(0, cells) for cells in missing * field.spans], "edge"))
        last = lengths[axis] + missing[axis] - margins[axis]
        for cut in {
            np.clip(centre[axis] - starts[axis] + by, margins[axis], last) for by in (0, 1)
        }:
            yield ProbeSample(fields, axis, int(cut))
