"""Steps a sample whole and as two tiles, and reports where the results differ."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_devbuf._device.layout import device_dtype
from dask_devbuf._errors import OutOfDeviceMemory
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf.array._chunks import checked, on_host
from dask_devbuf.array._stencil.samples import HostArray, ProbeSample

#: A cell is near the cut, or near an end, if fewer cells than this lie between them.
NEAR = 16


class SampleError(Exception):
    """The function raised on a sample, which proves nothing about real data."""


class Difference(NamedTuple):
    """How a sample's tiles differ from the whole sample. Each array has an entry per kept cell."""

    #: The differences. Zero where either value is not finite, since a running sum spreads a NaN.
    gaps: HostArray
    #: The magnitude of the values in the cell's field, to which rounding errors are proportional.
    scale: HostArray
    #: The same magnitude, measured only within the cell's tile.
    tile_scale: HostArray
    #: The cell's distance from the cut, and from the nearer end of the sample.
    from_cut: HostArray
    from_end: HostArray
    #: The machine epsilon of the least precise float dtype among the fields and results.
    epsilon: float

    @property
    def is_far(self) -> HostArray:
        return (self.from_cut >= NEAR) & (self.from_end >= NEAR)

    def noise(self) -> float:
        """The largest gap in the middle of a tile, as a share of the values."""
        shares = abs(self.gaps) / self.scale
        return float(shares.max(initial=0, where=self.is_far & (self.scale > 0)))

    def beyond(self, noise: float) -> HostArray:
        """Mark the cells whose gap is more than rounding, given the function's *noise*."""
        # A function may compute in float32 whatever it is given, and sums add their errors up.
        most = min(max(1e-5, 2**14 * self.epsilon), 0.02)
        share = min(100 * noise, most) + self.epsilon
        rounding = min(64 * self.epsilon, most) * self.tile_scale
        return np.asarray(abs(self.gaps) > share * self.scale + rounding)


class Stepper:
    def __init__(self, scheme: Scheme, upload: Callable[[HostArray], Any]) -> None:
        """*upload* copies a NumPy array to one of the type that the function is to be given."""
        self._scheme, self._upload = scheme, upload

    def step(self, fields: Sequence[HostArray]) -> dict[int, HostArray]:
        """Step *fields* once. Return those that change, with all axes and no discarded cells."""
        scheme, found = self._scheme, {}
        tiles = [f.as_given(self._upload(x)) for f, x in zip(scheme.fields, fields, strict=True)]
        try:
            for i, result in scheme.by_position(scheme.call(tiles)).items():
                values = on_host(checked(result, tiles[i].shape)).reshape(fields[i].shape)
                cast = scheme.fields[i].cast
                found[i] = values[self._kept(i, values)].astype(
                    device_dtype(values.dtype) if cast is None else cast
                )
        except OutOfDeviceMemory:
            raise
        except Exception as error:
            raise SampleError from error
        return found

    def _kept(self, field: int, values: HostArray) -> tuple[Any, ...]:
        scheme, index = self._scheme, []
        for axis, length in enumerate(values.shape):
            depth = scheme.depths[axis] * scheme.fields[field].spans[axis]
            low, high = (depth * (not scheme.is_bare(axis, side)) for side in (0, 1))
            index.append(slice(low, length - high))
        return (*index, ...)

    def compare(self, sample: ProbeSample) -> Difference:
        whole = self.step(sample.fields)
        rows = [row for side in (0, 1) for row in self._compare_tile(sample, whole, side)]
        if not rows:
            raise SampleError
        columns = zip(*(map(np.ravel, np.broadcast_arrays(*row)) for row in rows), strict=True)
        gaps, scale, tile_scale, from_cut, from_end = map(np.concatenate, columns)
        floats = (x.dtype for x in (*sample.fields, *whole.values()) if x.dtype.kind in "fc")
        epsilon = max((float(np.finfo(dtype).eps) for dtype in floats), default=2.0**-52)
        return Difference(gaps, scale, tile_scale, from_cut, from_end, epsilon)

    def _compare_tile(
        self, sample: ProbeSample, whole: dict[int, HostArray], side: int
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the arrays of a `Difference` for each changed field of the tile on one *side*."""
        scheme, (fields, axis, cut, *_) = self._scheme, sample
        depth, length = scheme.depths[axis], max(x.shape[axis] for x in fields)
        first, trimmed = (depth * (not scheme.is_bare(axis, end)) for end in (0, 1))
        start, stop = (cut, length - trimmed) if side else (first, cut)
        low = max(start - depth, 0)
        given = [
            _cells(x, axis, low, stop + depth) if field.spans[axis] else x
            for field, x in zip(scheme.fields, fields, strict=True)
        ]
        cells = np.arange(start, stop).reshape(-1, *[1] * (len(scheme.shape) - axis - 1))
        from_cut = np.maximum(cut - 1 - cells, cells - cut)
        from_end = np.minimum(cells - first, length - trimmed - 1 - cells)
        for i, found in self.step(given).items():
            if (expected := whole.get(i)) is None:
                continue
            scale = max(_largest(expected), _largest(fields[i]) / 64)
            if scheme.fields[i].spans[axis]:
                found = _cells(found, axis, start - first - low, stop - first - low)
                expected = _cells(expected, axis, start - first, stop - first)
            distances = (from_cut, from_end) if scheme.fields[i].spans[axis] else (NEAR, NEAR)
            yield gaps_of(expected, found), scale, _largest(given[i], found), *distances


def _cells(values: HostArray, axis: int, start: int, stop: int) -> HostArray:
    return values[(*[slice(None)] * axis, slice(start, stop))]


def _as_numbers(values: HostArray) -> HostArray:
    return np.asarray(values, complex if values.dtype.kind == "c" else float)


def gaps_of(expected: HostArray, found: HostArray) -> HostArray:
    """Return real differences. Their signs let a systematic gap be told from a random one."""
    if expected.dtype.kind not in "biufc":
        return np.asarray((expected != found) & (expected == expected), float)
    gaps = _as_numbers(expected) - _as_numbers(found)
    return np.asarray(np.nan_to_num(gaps.real + np.pi * gaps.imag, posinf=0, neginf=0))


def _largest(*arrays: HostArray) -> float:
    sizes = (abs(_as_numbers(x)) for x in arrays if x.dtype.kind in "biufc")
    return max((float(x.max(initial=0, where=np.isfinite(x))) for x in sizes), default=0)
