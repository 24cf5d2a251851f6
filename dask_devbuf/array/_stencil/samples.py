"""Makes synthetic fields on which a function that reads too far is likely to be caught.

Noise exposes linear filters, medians and reductions. Sparse cells and holes expose dilations and
erosions, which noise saturates. A jump just beyond a tile's halo exposes even a filter's thinnest
tail. The numbers in the function's code suggest its thresholds and the values that it looks for.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._closures import references
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme

#: A sample's greatest length on an axis that is given whole, unless the function raises on that.
SHORT_AXIS = 64
#: The cells that each of a sample's two tiles keeps along the axis that is cut.
TILE = 48
#: The approximate number of kept cells in a sample's cross-section, across that axis.
CROSS_SECTION = 24
#: If the cross-section is smaller, a scattered sample is cut at this many more places per side.
OTHER_CUTS = 8
#: The approximate number of cells in all the samples of one axis, and in the one long sample.
MOST_CELLS = 2**19
LONG_SAMPLE = 2**14
#: This many samples are tried however large they are.
FEWEST_SAMPLES = 3
#: The most constants that are taken from a function's code.
MOST_CONSTANTS = 12
#: The largest noise, since a function that iterates might never converge on larger values.
LARGEST = 1e6

HostArray = NDArray[Any]


class ProbeSample(NamedTuple):
    #: The values of each field, with all the stencil's axes.
    fields: list[HostArray]
    #: The axis and the position at which the sample is cut into two tiles.
    axis: int
    cut: int
    #: The values that the function may compare for equality, and that must stay exact.
    exact: Sequence[Any] = ()
    #: Whether the sample exposes a far read only if one of its special cells lies at the cut.
    is_scattered: bool = False
    #: Whether the sample consists of two plateaus that meet near the cut.
    has_plateaus: bool = False


def cut_axes(scheme: Scheme) -> list[int]:
    """Return the axes along which the array may be cut into tiles."""
    return [
        axis
        for axis, (length, depth) in enumerate(zip(scheme.shape, scheme.depths, strict=True))
        if not scheme.whole[axis]
        and not (length <= depth + 1 and scheme.is_bare(axis, 0) and scheme.is_bare(axis, 1))
    ]


def sample_shape(scheme: Scheme, axis: int, longest: int) -> Shape:
    """Choose a sample's shape for a cut on *axis*. An uncut axis has at most *longest* cells."""
    axes = cut_axes(scheme)
    across = math.ceil(CROSS_SECTION ** (1 / max(len(axes) - 1, 1)))
    return tuple(
        2 * depth + (2 * TILE if i == axis else across) if i in axes else min(length, longest)
        for i, (length, depth) in enumerate(zip(scheme.shape, scheme.depths, strict=True))
    )


def samples_for(
    scheme: Scheme, dtypes: Sequence[DType], axis: int, longest: int, ends: tuple[int, int]
) -> Iterator[ProbeSample]:
    """Yield the samples that are cut on *axis*. *ends* is its first and last chunk length."""
    shape = sample_shape(scheme, axis, longest)
    cells, sampler = max(math.prod(shape), 1), _Sampler(scheme, dtypes, shape, axis)
    count = max(MOST_CELLS // cells, FEWEST_SAMPLES)
    for sample in itertools.islice(sampler.samples(_constants(scheme.func)), count):
        shifts = OTHER_CUTS * (sample.is_scattered and cells < CROSS_SECTION * shape[axis])
        yield from (sample._replace(cut=sample.cut + by) for by in range(-shifts, shifts + 1))
    for side, length in enumerate(ends):
        if scheme.is_bare(axis, side):
            length = max(min(length, scheme.edge_cells(axis)), 1)
            yield sampler.noise(shape[axis] - length if side else length)
    # The function may pick a position, or test for a length, that the other samples do not have.
    length = min(scheme.shape[axis], LONG_SAMPLE * shape[axis] // cells)
    if length > shape[axis]:
        shape = (*shape[:axis], length, *shape[axis + 1 :])
        yield _Sampler(scheme, dtypes, shape, axis).noise(scheme.depths[axis] + TILE)


def _constants(func: Any) -> list[float]:
    """Return the numbers that *func* refers to, largest first, and NaN if it tests for NaN."""
    found, has_nan = set[float](), False
    for value in references(func):
        is_code = isinstance(value, CodeType)
        names = value.co_names if is_code else ()
        has_nan |= any("nan" in name or name == "isfinite" for name in names)
        for number in value.co_consts if is_code else (value,):
            is_real = isinstance(number, int | float | np.integer | np.floating)
            if is_real and not isinstance(number, np.timedelta64) and 0 < abs(number) < 2**127:
                found.add(float(number))
    return sorted(found, key=lambda x: (-abs(x), x))[:MOST_CONSTANTS] + [math.nan] * has_nan


class _Sampler:
    """Makes samples of one *shape*, to be cut on *axis*. They are the same in every run."""

    def __init__(self, scheme: Scheme, dtypes: Sequence[DType], shape: Shape, axis: int) -> None:
        self._scheme, self._dtypes, self._shape, self._axis = scheme, dtypes, shape, axis
        self._random = np.random.default_rng(axis)

    def samples(self, constants: Sequence[float]) -> Iterator[ProbeSample]:
        """Yield the samples, starting with those most likely to expose a fault."""
        # A function may depend on whether a tile starts at an odd or an even cell.
        cuts = itertools.cycle([self._shape[self._axis] // 2 + shift for shift in (1, 0, -1, -2)])
        yield self.noise(next(cuts), least=0.5)
        for is_hole, side in itertools.product((False, True), (0, 1)):
            yield self._plateaus(next(cuts), side, is_hole)
        for share in (0.2, 0.8, 0.5, 0.05, 0.95):
            yield self._sparse(next(cuts), share)
        yield self.noise(next(cuts))
        yield self.noise(next(cuts), 1, least=-1)
        yield self.noise(next(cuts), min(4 * max(map(abs, (250, *constants))), LARGEST))
        yield self._sprinkled(next(cuts), 0)
        if len(self._dtypes) > 1:
            # One field may be a mask that hides how far the function reads in another.
            for field in range(len(self._dtypes)):
                for share in (0.03, 1):
                    noise = self.noise(cut := next(cuts))
                    noise.fields[field] = self._sparse(cut, share).fields[field]
                    yield noise
        for value in constants:
            yield self._sprinkled(next(cuts), value)
            yield self._straddling(next(cuts), value)
            for side, is_hole in enumerate((False, True)):
                yield self._plateaus(next(cuts), side, is_hole, value)
                yield self._plateaus(next(cuts), 1 - side, is_hole, value, is_exact=True)

    def noise(self, cut: int, scale: float | None = None, *, least: float = 0) -> ProbeSample:
        """Make noise from ``least * scale`` to *scale*: by default 1, or 100 for integers."""
        fields = []
        for i, dtype in enumerate(self._dtypes):
            values = self._uniform(i)
            if dtype.kind == "b":
                values = values < self._by_side(i, cut, 0.5, 0.7)
            else:
                values = least + (1 - least) * values
                largest = (scale or 1) if dtype.kind in "fc" else (scale or 100) + 2
                # Scale the two sides of the cut differently, so that all their statistics differ.
                values = values * self._by_side(i, cut, 0.6, 1) * largest
            fields.append(self._typed(i, values))
        return ProbeSample(fields, self._axis, cut)

    def _sparse(self, cut: int, share: float) -> ProbeSample:
        """Make a sample in which only this *share* of the cells is not zero."""
        fields = [
            self._typed(i, self._above(i, 0) * (self._uniform(i) < share))
            for i in range(len(self._dtypes))
        ]
        return ProbeSample(fields, self._axis, cut, is_scattered=True)

    def _plateaus(
        self, cut: int, side: int, is_hole: bool, value: float = 0, *, is_exact: bool = False
    ) -> ProbeSample:
        """Make the tile on one *side* zero and the rest just over *value*; a hole is the reverse.

        With *is_exact*, the two plateaus are noise and exactly *value*.
        """
        edge = cut + self._scheme.depths[self._axis] * (-1 if side else 1)
        shares = (1, 0) if bool(side) != is_hole else (0, 1)
        masks = [self._by_side(i, edge, *shares) for i in range(len(self._dtypes))]
        if is_exact:
            return self._with_value(cut, value, masks)._replace(has_plateaus=True)
        fields = [self._typed(i, self._above(i, value) * mask) for i, mask in enumerate(masks)]
        return ProbeSample(fields, self._axis, cut, has_plateaus=True)

    def _straddling(self, cut: int, value: float) -> ProbeSample:
        """Make the first tile about half of *value*, and the rest just over *value*."""
        edge = cut + self._scheme.depths[self._axis]
        fields = [
            self._typed(i, self._above(i, value) * self._by_side(i, edge, 0.5, 1))
            for i in range(len(self._dtypes))
        ]
        return ProbeSample(fields, self._axis, cut, has_plateaus=True)

    def _sprinkled(self, cut: int, value: float) -> ProbeSample:
        masks = [self._uniform(i) < 0.15 for i in range(len(self._dtypes))]
        return self._with_value(cut, value, masks)._replace(is_scattered=True)

    def _with_value(self, cut: int, value: float, masks: Sequence[Any]) -> ProbeSample:
        """Make noise, with *value* in each field wherever that field's mask is true."""
        fields = self.noise(cut).fields
        for i, (x, mask) in enumerate(zip(fields, masks, strict=True)):
            kinds = "fc" if math.isnan(value) else "iufc"
            if x.dtype.kind in kinds and not self._is_parameter(i):
                fields[i] = np.where(mask, _converted(np.array(value, float), x.dtype), x)
        return ProbeSample(
            fields,
            self._axis,
            cut,
            [_converted(np.array(value, float), x.dtype) for x in fields if x.dtype.kind == "f"]
            + [value],
        )

    def _above(self, field: int, value: float) -> HostArray:
        """Values that are a little further from zero than *value*."""
        spread = self._uniform(field)
        if self._dtypes[field].kind not in "fc":
            return np.full_like(spread, np.nan_to_num(value) + math.copysign(1, value))
        return value * (1.01 + spread / 100) if abs(value) > 0 else (1 + spread) / 2

    def _uniform(self, field: int) -> HostArray:
        spans = self._scheme.fields[field].spans
        return self._random.random(
            [n if own else 1 for n, own in zip(self._shape, spans, strict=True)]
        )

    def _by_side(self, field: int, cut: int, low: float, high: float) -> Any:
        if not self._scheme.fields[field].spans[self._axis]:
            return max(low, high)
        cells = np.arange(self._shape[self._axis])
        return np.where(cells < cut, low, high).reshape(
            -1, *[1] * (len(self._shape) - self._axis - 1)
        )

    def _is_parameter(self, field: int) -> bool:
        return not any(self._scheme.fields[field].spans)

    def _typed(self, field: int, values: HostArray) -> HostArray:
        dtype = self._dtypes[field]
        if self._is_parameter(field):
            # A scalar field is set to 1, since it may be a count of iterations or a divisor.
            return _converted(np.ones_like(values, float), dtype)
        return _converted(
            values * (1 + 1j * self._uniform(field)) if dtype.kind == "c" else values, dtype
        )


def _converted(values: HostArray, dtype: DType) -> HostArray:
    """Cast *values* to *dtype*, clipping them to the range of an integer dtype."""
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        values = np.clip(np.asarray(values, float), limits.min, min(limits.max, 2**62))
    return np.asarray(values if dtype.kind in "biufc" else values.astype(np.int64)).astype(dtype)


def scaled(sample: ProbeSample, field: int, factor: float) -> ProbeSample:
    fields = list(sample.fields)
    if (x := fields[field]).dtype.kind in "iufc":
        fields[field] = np.where(np.isin(x, sample.exact), x, _converted(x * factor, x.dtype))
    return sample._replace(fields=fields)


def with_ramp(sample: ProbeSample, field: int) -> ProbeSample:
    """Replace one *field* of *sample* by values that rise evenly along each axis."""
    fields, x = list(sample.fields), sample.fields[field]
    if x.dtype.kind in "iuf":
        fields[field] = _converted(16.0 * np.indices(x.shape).sum(axis=0), x.dtype)
    return sample._replace(fields=fields)


def jittered(sample: ProbeSample, random: np.random.Generator, integers: bool) -> ProbeSample:
    """Perturb the floats slightly; with *integers*, also integers and booleans, made floats.

    The perturbation breaks ties, and changes every rounding error.
    """
    fields = []
    for x in sample.fields:
        if x.dtype.kind in ("biufc" if integers else "fc"):
            dtype = x.dtype if x.dtype.kind in "fc" else np.dtype(float)
            factors = 1 + 2**-8 * random.random(x.shape)
            x = np.where(np.isin(x, sample.exact), x, x * factors).astype(dtype)
        fields.append(x)
    return sample._replace(fields=fields)
