"""Builds the routines of reductions. Each has a state that takes in elements and can be merged."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dask_devbuf._kernels import complex_ufuncs, ufuncs
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.nodes import (
    BOOL,
    FLOAT64,
    INT64,
    Complex,
    DType,
    Element,
    Node,
    arguments,
    choose,
    constant,
    convert,
    from_parts,
    literal,
    parts,
    select,
)
from dask_devbuf._kernels.program import Reduction, routine

Nodes = Sequence[Node]


class Fold(NamedTuple):
    """One result of a reduction: the kind of fold, the values folded, and the result's dtype."""

    kind: str
    values: tuple[Node, ...]
    dtype: DType


def fold(name: str, element: Element, dtype: DType) -> Fold:
    """Return NumPy's reduction *name* of *element*, computed in *dtype*.

    Two names are not NumPy's. ``nancount`` counts what is not NaN, and ``squares`` (or
    ``nansquares``) adds up the squared distances from the mean. That sum is infinite where the
    variance is NaN, which the caller can tell from the sum of the same elements.
    """
    kind = name.removeprefix("nan")
    skips = kind != name
    if kind == "count":
        return Fold("sum", ((~element.is_nan()).cast(INT64),), dtype)
    if kind == "squares":
        counted = ~element.is_nan() if skips else literal(True, BOOL)
        return Fold(kind, (counted, *parts(element)), dtype)
    if kind in ("min", "max"):
        if isinstance(element, Complex):
            raise CannotFuse(f"{name} of complex numbers")
        return Fold(name if dtype.kind == "f" else kind, (element.cast(dtype),), dtype)
    converted = convert(element, dtype)
    if skips:
        converted = choose(element.is_nan(), constant(kind == "prod", dtype), converted)
    return Fold({"any": "sum", "all": "prod"}.get(kind, kind), parts(converted), dtype)


def scaled_product_folds(product: Fold) -> list[Fold]:
    """Split a *product* of floats into a rest and a power of two, neither of which overflows."""
    return [product._replace(kind="rest"), product._replace(kind="exponent")]


def position_fold(name: str, value: Node, position: Node) -> Fold:
    """Return a fold for the first *position* of a NaN in *value*, or else of its min or max."""
    return Fold(f"arg{name}", (value, position), INT64)


class _State(Protocol):
    empty: Nodes

    def add(self, state: Nodes, values: Nodes) -> Nodes:
        return self.merge(state, values)

    def merge(self, one: Nodes, other: Nodes) -> Nodes: ...

    def finish(self, state: Nodes) -> Element: ...


class _Accumulator(_State):
    """A reduction whose state is the result so far."""

    def __init__(self, combine: Callable[..., Node], start: float, dtypes: Sequence[DType]) -> None:
        self._combine = combine
        self.empty: Nodes = [literal(start, dtype) for dtype in dtypes]

    def merge(self, one: Nodes, other: Nodes) -> Nodes:
        return list(map(self._combine, one, other))

    def finish(self, state: Nodes) -> Element:
        return from_parts(list(state))


class _SkippingNan(_Accumulator):
    """A minimum or maximum that skips NaN. NumPy warns if every element is NaN."""

    def finish(self, state: Nodes) -> Element:
        return state[0].warned_if(state[0].is_nan())


class _Position(_State):
    """The state of ``argmin`` or ``argmax``: the extreme so far, and its position."""

    def __init__(self, beats: Callable[[Node, Node], Node], start: float, dtype: DType) -> None:
        self._beats = beats
        self.empty: Nodes = [literal(start, dtype), literal(np.iinfo(INT64).max, INT64)]

    def merge(self, one: Nodes, other: Nodes) -> Nodes:
        (a, here), (b, there) = one, other
        wins = self._beats(b, a) | (b.is_nan() & ~a.is_nan())
        ties = a.equals(b) | (a.is_nan() & b.is_nan())
        takes_other = wins | (ties & (there < here))
        return [select(takes_other, b, a), select(takes_other, there, here)]

    def finish(self, state: Nodes) -> Element:
        return state[1]


class _Squares(_State):
    """A variance's state: a count, and for each part a centre and sums of distances and squares.

    The centre starts as an element and then moves close to the mean, so nothing large cancels. The
    sum of distances corrects for the difference between the centre and the exact mean.

    Squares from an element can add up to `LONGEST_CHAIN` + 1 times those from the mean, and so
    overflow where the result does not. Squares of doubles are therefore summed a second time,
    scaled by `SHRINK`. That sum alone would lose digits where squares underflow.
    """

    SHRINK = 2.0**-8

    def __init__(self, dtypes: Sequence[DType]) -> None:
        self._scales = (1, self.SHRINK) if FLOAT64 in dtypes else (1,)
        self._width = 2 + len(self._scales)
        self.empty: Nodes = [literal(0, FLOAT64)] * (1 + self._width * len(dtypes))

    def _by_part(self, state: Nodes) -> list[Nodes]:
        return [state[start : start + self._width] for start in range(1, len(state), self._width)]

    def _plus(self, sums: Nodes, a: Node, b: Node) -> list[Node]:
        """Add ``a * b`` to each of the *sums* of squares, at that sum's scale."""
        pairs = zip(self._scales, sums, strict=True)
        return [(a if scale == 1 else a * scale).multiply_add(b, total) for scale, total in pairs]

    def add(self, state: Nodes, values: Nodes) -> Nodes:
        count, (counted, *numbers) = state[0], values
        result = [select(counted, count + 1, count)]
        for (centre, distances, *squares), part in zip(self._by_part(state), numbers, strict=True):
            x = part.cast(FLOAT64)
            centre = select(counted & count.equals(0), x, centre)
            distance = select(counted, x - centre, 0)
            result += [centre, distances + distance, *self._plus(squares, distance, distance)]
        return result

    def merge(self, one: Nodes, other: Nodes) -> Nodes:
        count = one[0] + other[0]
        # The centre need not be exact, so multiply by a reciprocal: that has the lower latency.
        result, share = [count], count.like(1) / select(count.equals(0), 1, count)
        for first, second in zip(self._by_part(one), self._by_part(other), strict=True):
            origin = select(one[0].equals(0), second[0], first[0])
            excess = first[1] + second[1] + other[0] * (second[0] - origin)
            centre = excess.multiply_add(share, origin)
            moved = self._about(centre, one[0], first), self._about(centre, other[0], second)
            result += [centre, *map(operator.add, *moved)]
        return result

    def _about(self, centre: Node, count: Node, part: Nodes) -> Nodes:
        """Return the sums of *part* as if they had been measured from *centre*."""
        old_centre, distances, *squares = part
        shift = centre - old_centre
        moved = distances - count * shift
        return [moved, *self._plus(squares, -shift, distances + moved)]

    def finish(self, state: Nodes) -> Element:
        count = select(state[0].equals(0), 1, state[0])
        each = (self._plus(rest, -sums, sums / count) for _, sums, *rest in self._by_part(state))
        total, *shrunk = (functools.reduce(operator.add, sums) for sums in zip(*each, strict=True))
        if shrunk:
            total = select(total.is_finite(), total, shrunk[0] * (1 / self.SHRINK))
        # A square that overflows leaves infinity minus infinity.
        return select(total.is_nan(), np.inf, select(total > 0, total, 0))


class _Product(_State):
    """The state of a product of floats: a power of `SCALE`, and the factor that remains.

    A partial product can overflow where the whole does not, and then be multiplied by zero.
    """

    SCALE_EXPONENT = 700
    SCALE = 2.0**SCALE_EXPONENT
    LARGE = 2.0**300

    def __init__(self, part_count: int) -> None:
        self.empty: Nodes = [literal(value, FLOAT64) for value in (0, 1, 0)[: 1 + part_count]]

    def _rescaled(self, power: Node, number: Nodes) -> Nodes:
        size = functools.reduce(ufuncs.maximum, map(abs, number))
        large, small = size > self.LARGE, size < 1 / self.LARGE
        factor = select(large, 1 / self.SCALE, select(small, self.SCALE, size.like(1)))
        power = select(large, power + 1, select(small, power - 1, power))
        return [power, *(part * factor for part in number)]

    def add(self, state: Nodes, values: Nodes) -> Nodes:
        number = [value.cast(FLOAT64) for value in values]
        return self.merge(state, self._rescaled(literal(0, FLOAT64), number))

    def merge(self, one: Nodes, other: Nodes) -> Nodes:
        a, b = (from_parts(list(state[1:])) for state in (one, other))
        multiply: Any = complex_ufuncs.multiply if isinstance(a, Complex) else operator.mul
        return self._rescaled(one[0] + other[0], parts(multiply(a, b)))

    def finish(self, state: Nodes) -> Element:
        power, *number = state
        # Three factors of `SCALE` take any remaining factor out of the range of a float.
        for done in range(3):
            factor = select(power < -done, 1 / self.SCALE, power.like(1))
            number = [part * select(power > done, self.SCALE, factor) for part in number]
        return from_parts(number)


class _ProductRest(_Product):
    def finish(self, state: Nodes) -> Element:
        return from_parts(list(state[1:]))


class _ProductExponent(_Product):
    def finish(self, state: Nodes) -> Element:
        return state[0] * self.SCALE_EXPONENT


_PRODUCTS = {"prod": _Product, "rest": _ProductRest, "exponent": _ProductExponent}


def _extremes(dtype: DType) -> tuple[float, float]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (-np.inf, np.inf) if dtype.kind == "f" else (False, True)


def _state(kind: str, dtypes: Sequence[DType]) -> _State:
    if kind == "squares":
        return _Squares(dtypes[1:])
    if kind in _PRODUCTS and dtypes[0].kind == "f":
        return _PRODUCTS[kind](len(dtypes))
    lowest, highest = _extremes(dtypes[0])
    if kind == "argmin":
        return _Position(operator.lt, highest, dtypes[0])
    if kind == "argmax":
        return _Position(operator.gt, lowest, dtypes[0])
    if kind in ("nanmin", "nanmax"):
        return _SkippingNan(ufuncs.fmin if kind == "nanmin" else ufuncs.fmax, np.nan, dtypes)
    running: dict[str, tuple[Callable[..., Node], float]] = {
        "sum": (operator.add, 0),
        "prod": (operator.mul, 1),
        "min": (ufuncs.minimum, highest),
        "max": (ufuncs.maximum, lowest),
    }
    return _Accumulator(*running[kind], dtypes)


def reduction_of(folds: Sequence[Fold]) -> Reduction:
    """Return the routines that compute all *folds* together, given their values in order."""
    return _reduction(tuple((f.kind, tuple(v.dtype for v in f.values), f.dtype) for f in folds))


@functools.lru_cache(maxsize=256)
def _reduction(folds: tuple[tuple[str, tuple[DType, ...], DType], ...]) -> Reduction:
    states = [_state(kind, dtypes) for kind, dtypes, _ in folds]
    state_dtypes = [[node.dtype for node in state.empty] for state in states]
    # A routine's arguments are all the states, and then all the values or all the other states.
    at, value_at = 0, (size := sum(map(len, state_dtypes)))
    empty, add, merge, finish = (list[Node]() for _ in Reduction._fields)
    for state, dtypes, (_, value_dtypes, dtype) in zip(states, state_dtypes, folds, strict=True):
        own = arguments(dtypes, at)
        empty += state.empty
        add += state.add(own, arguments(value_dtypes, value_at))
        merge += state.merge(own, arguments(dtypes, size + at))
        finish += parts(convert(state.finish(own), dtype))
        at, value_at = at + len(dtypes), value_at + len(value_dtypes)
    return Reduction(routine(empty), routine(add), routine(merge), routine(finish))
