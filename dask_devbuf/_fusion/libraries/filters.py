"""SciPy's filter along one axis, as a kernel. Its Gaussian, Sobel and Laplace filters call it.

The kernel does SciPy's arithmetic in SciPy's order. SciPy itself computes the two ends of the axis.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.tracer import Trace, Value

LARGEST_RADIUS = 32
#: A filter that writes over its input copies about this many elements at a time.
SLAB = 2**22


def correlate(
    runner: Runner,
    stock: Callable[..., Any],
    input: NDArray[Any],
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
) -> NDArray[Any]:
    """Replaces *stock*, SciPy's ``correlate1d``. If it raises `CannotFuse`, it wrote nothing."""
    weights = np.asarray(weights)
    if output is None or isinstance(output, np.dtype):
        output = np.empty(input.shape, input.dtype if output is None else output)
    is_plain = type(output) is np.ndarray and output.shape == input.shape and output.flags.writeable
    is_centred = weights.ndim == 1 and len(weights) % 2 and origin == 0
    if not (is_plain and is_centred and -input.ndim <= axis < input.ndim):
        raise CannotFuse("these arguments of correlate1d")
    radius = len(weights) // 2
    if not 0 < radius <= min(LARGEST_RADIUS, input.shape[axis] // 8):
        raise CannotFuse("a filter of this width")
    _check_dtypes(input, weights, output)
    weights = weights.astype(float)
    pair = _pairing(weights)
    source, target = np.moveaxis(input, axis, 0), np.moveaxis(output, axis, 0)

    # Joined end to end, the edge elements keep their neighbours under every mode, even "wrap".
    ends = np.concatenate([source[: 2 * radius], source[-2 * radius :]])
    ends = stock(ends, weights, 0, output.dtype, mode, cval)
    if not np.may_share_memory(input, output):
        _run(runner, source, weights, pair, target[radius:-radius])
    elif input is output:
        for index in _slabs(source):
            _run(runner, _copy(runner, source[index]), weights, pair, target[index][radius:-radius])
    else:
        raise CannotFuse("these arguments of correlate1d")
    target[:radius], target[-radius:] = ends[:radius], ends[-radius:]
    return output  # type: ignore[no-any-return]


def _check_dtypes(input: NDArray[Any], weights: NDArray[Any], output: NDArray[Any]) -> None:
    if input.dtype.kind not in "iuf" or weights.dtype.kind not in "iuf":
        raise CannotFuse(f"a filter of {input.dtype}")
    # What a cast gives for a value that is out of range differs between compilers.
    is_average = weights.min() >= 0 and weights.sum() < 1 + 1e-12
    stays_in_range = is_average and output.dtype == input.dtype and output.itemsize <= 4
    if not (output.dtype.kind == "f" or stays_in_range):
        raise CannotFuse(f"this filter of {output.dtype}")


def _pairing(weights: NDArray[Any]) -> np.ufunc:
    """The ufunc that combines the two elements at one distance before they are weighted."""
    radius = len(weights) // 2
    before, after = weights[:radius], weights[:radius:-1]
    if (before == after).all():
        return np.add
    # SciPy takes weights that differ by less than one epsilon as equal.
    if (before == -after).all() and abs(before - after).max() > np.finfo(float).eps:
        return np.subtract
    raise CannotFuse("a filter that is not symmetric")


def _slabs(array: NDArray[Any]) -> Iterator[tuple[slice, ...]]:
    """Indices that cut *array* across its outermost axis in memory, other than the first."""
    long = [axis for axis in range(1, array.ndim) if array.shape[axis] > 1]
    if not long:
        yield (slice(None),)
        return
    axis = max(long, key=lambda axis: abs(array.strides[axis]))
    step = max(1, array.shape[axis] * SLAB // array.size)
    for start in range(0, array.shape[axis], step):
        yield (*(slice(None),) * axis, slice(start, start + step))


def _copy(runner: Runner, array: NDArray[Any]) -> Any:
    value = Trace(runner.target, runner.target.library).read(array)
    return runner.evaluate([value.astype(value.dtype)])[0]


def _run(
    runner: Runner, source: NDArray[Any], weights: NDArray[Any], pair: np.ufunc, target: Any
) -> None:
    trace, radius = Trace(runner.target, runner.target.library), len(weights) // 2
    trace.require(target.dtype)

    def shifted(tap: int) -> Value:
        value: Value = trace.read(source[tap : tap + len(target)]).astype(float)
        return value

    total = shifted(radius) * weights[radius]
    for tap in range(radius):
        total = total + pair(shifted(tap), shifted(2 * radius - tap)) * weights[tap]
    runner.evaluate([total.astype(target.dtype)], [target])
