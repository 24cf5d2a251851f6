"""Refuses a function for `elementwise` whose result for one element depends on the others.

A function that has been traced cannot mix elements. Any other is run on tiles, so it is first
tried on a few of the chunk's own elements, each time beside other elements. A chunk may lack the
elements that would change its maximum, so a function that reduces also gets made-up outliers.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.protocol import Array
from dask_devbuf._closures import references
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._chunks import checked, on_host, to_device

#: Meeting one of these while tracing proves that elements mix, even if no sample shows it.
#: ``any``, ``min``, ``sum`` and the like are not here, since they often only guard a branch.
_STATISTICS = "mean average median percentile quantile std var cumsum cumprod accumulate"
_MIXING = frozenset(prefix + name for prefix in ("", "nan") for name in _STATISTICS.split())
_GUARDS = "all any amax amin count_nonzero max min nanmax nanmin nansum norm ptp sum"
_REDUCING = _MIXING | set(_GUARDS.split())
#: An outlier is this many times the sample's largest magnitude plus one.
FARTHER = 1000
#: The sample is chosen from about this many elements, spread over the chunk.
POOL_SIZE = 4096
SAMPLE_SIZE = 16
#: A function that gives the same results this many times is taken to draw no random numbers.
REPEATS = 16
#: Differences below this share of the results' range may come from an iteration that stops early.
SLACK = 1e-4

Columns = list[NDArray[Any]]


def require_elementwise(
    func: Any, call: Callable[..., Any], inputs: Sequence[Array], missing: str | None
) -> None:
    """Raise if *func* mixes elements.

    *call* passes tiles to *func*, and *missing* is the `Trace.missing` of tracing it. The *inputs*
    have one shape, and are not empty.
    """
    if missing in _MIXING:
        raise _refusal(f"func calls {missing} on its argument")
    if inputs[0].ndim and _depends_on_others(call, inputs, _may_get_outliers(func)):
        raise _refusal("func gives an element another value when the elements around it differ")


def _refusal(finding: str) -> ValueError:
    return ValueError(
        f"{finding}, but elementwise gives it only a tile of the array at a time. Compute a "
        "reduction first, and pass it in, as in elementwise(lambda v, m: v - m, x, x.mean()). "
        "For neighbours use stencil, and for whole chunks use map_blocks."
    )


def _may_get_outliers(func: Any) -> bool:
    """Whether *func* names a reduction, in code with no loop that an outlier could make endless."""
    codes = [x for x in references(func) if isinstance(x, CodeType) and _REDUCING & {*x.co_names}]
    ops = (op for code in codes for op in dis.get_instructions(code))
    return bool(codes) and not any("BACKWARD" in op.opname for op in ops)


def _depends_on_others(func: Callable[..., Any], inputs: Sequence[Array], outliers: bool) -> bool:
    columns, extremes = _sample(inputs)
    ndim, count = inputs[0].ndim, len(columns[0])
    columns = [np.concatenate([column, _outliers(column)]) for column in columns]
    is_on_device = backend_of(inputs[0])

    def results(positions: NDArray[Any]) -> NDArray[Any] | None:
        """The results for these elements; None if *func* fails on this shape, as with weights."""
        tiles: list[Any] = [column[positions] for column in columns]
        if is_on_device:
            tiles = [to_device(tile, current_device()) for tile in tiles]
        try:
            with np.errstate(all="ignore"):
                return on_host(checked(func(*tiles), positions.shape)).copy()
        except MemoryError:
            raise
        except Exception:
            return None

    def is_repeatable(positions: NDArray[Any], first: NDArray[Any]) -> bool:
        return all(_agree(results(positions), first, 0) for _ in range(REPEATS))

    everyone = np.resize(np.arange(count), _shape(ndim, count))
    if (together := results(everyone)) is None:
        return False
    shuffled = np.resize(np.random.default_rng(0).permutation(count), _shape(ndim, 2 * count))
    slack = SLACK * _spread(together)
    arrangements = [shuffled, *(np.full((1,) * ndim, i) for i in range(extremes))]
    for outlier in (count, count + 1) if outliers else ():
        among = np.r_[np.full(count, outlier), :count]
        arrangements.append(np.resize(among, shuffled.shape))
    for positions in arrangements:
        found, is_real = results(positions), positions < count
        if found is None:
            continue
        if not _agree(found[is_real], together.flat[positions[is_real]], slack):
            return is_repeatable(positions, found) and is_repeatable(everyone, together)
    return False


def _sample(inputs: Sequence[Array]) -> tuple[Columns, int]:
    """Return matching elements of the *inputs*, and how many leading ones are extremes or NaN."""
    shape = inputs[0].shape
    per_axis = max(2, round(POOL_SIZE ** (1 / max(1, sum(length > 1 for length in shape)))))
    index = tuple(slice(None, None, -(-length // per_axis)) for length in shape)
    pools = [on_host(x[index].copy()).ravel() for x in inputs]
    numeric = [pool for pool in pools if pool.dtype.kind in "biufc"]
    extremes = sorted({0, *(int(find()) for p in numeric for find in (p.argmin, p.argmax))})
    others = np.random.default_rng(0).integers(len(pools[0]), size=SAMPLE_SIZE)
    columns = [pool[[*extremes, *others]] for pool in pools]
    if len(extremes) == 1:
        # Equal elements would hide a reduction. Made-up ones could be outside the domain of func,
        # so they stay close to the real one.
        for column in columns:
            if column.dtype.kind in "biufc":
                column[1::2] = ~column[0] if column.dtype == bool else column[1::2] + 1
    return columns, len(extremes)


def _outliers(column: NDArray[Any]) -> NDArray[Any]:
    """Two elements, far below and far above those of *column*, as far as its dtype goes."""
    if column.dtype.kind not in "iufc":
        return np.array([False, True]) if column.dtype == bool else column[:2]
    largest = float(abs(column.astype(complex)).max(initial=0, where=np.isfinite(column)))
    limits: Any = (np.iinfo if column.dtype.kind in "iu" else np.finfo)(column.dtype)
    number = int if column.dtype.kind in "iu" else float
    far = number(min(FARTHER * (largest + 1), number(limits.max)))
    return np.array([max(-far, number(limits.min)), far], column.dtype)


def _shape(ndim: int, size: int) -> tuple[int, ...]:
    """A shape of at least *size* elements, in which the last ten axes are longer than 1."""
    long = min(ndim, 10)
    return (1,) * (ndim - long) + (max(2, math.ceil(size ** (1 / long))),) * long


def _spread(values: NDArray[Any]) -> float:
    if values.dtype.kind not in "fc" or not (finite := values[np.isfinite(values)]).size:
        return 0
    return float(abs(finite / 2 - finite[0] / 2).max())


def _agree(found: NDArray[Any] | None, expected: NDArray[Any], slack: float) -> bool:
    if found is None:
        return False
    if expected.dtype.kind not in "fc":
        return np.array_equal(found, expected, equal_nan=expected.dtype.kind in "mM")
    with np.errstate(all="ignore"):
        rounding = math.sqrt(np.finfo(expected.dtype).eps)
        return np.allclose(found, expected, rounding, slack, equal_nan=True)
