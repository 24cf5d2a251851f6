"""Samples that are taken from a chunk's own values, or held within their range."""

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
            # The range reaches zero, in case all of the chunk lies beyond a threshold.
            low, high = min(ends[0], 0), max(ends[1], 0)
            if not sample.exact and x.max() > high > 0:
                # Clipping alone would make the two sides alike.
                x = (x * (high / x.max())).astype(x.dtype)
            x = np.nan_to_num(x).clip(low, high)
        fields.append(x)
    return sample._replace(fields=fields)


def windows(scheme: Scheme, chunks: Sequence[Array], axis: int) -> Iterator[ProbeSample]:
    """Parts of the *chunks*, which are cut on *axis* beside each field's extremes."""
    shape = np.broadcast_shapes(*(x.shape for x in chunks))
    lengths = np.minimum(shape, sample_shape(scheme, axis, max(shape)))
    # Each tile must keep a cell or more, so a short chunk is made longer.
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
