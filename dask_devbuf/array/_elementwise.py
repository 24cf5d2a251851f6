"""The graph of `elementwise`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import funcname
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from dask_devbuf._device.copies import device_dtype
from dask_devbuf.array._batches import FAN_IN, batched
from dask_devbuf.array._chunks import Chunks, infer_dtype, require_known_chunks
from dask_devbuf.array._convert import as_dask, asarray
from dask_devbuf.array._exchange import exchange
from dask_devbuf.array._fused import FusedPass
from dask_devbuf.array._meta import placeholder

REDUCTIONS = ("sum", "mean", "min", "max")
#: Partial results may be as large as chunks, and then a task combines only this many.
LEAST_FAN_IN = 4


def elementwise(
    func: Callable[..., Any],
    *arrays: Any,
    dtype: DTypeLike | None = None,
    reduce: str | None = None,
    axis: int | Sequence[int] | None = None,
) -> da.Array:
    """``func(*arrays)`` in one pass over each chunk, with no chunk-sized temporaries.

    Parameters
    ----------
    func
        Maps elements to elements with NumPy's operators and ufuncs. It may be given any tile.
    arrays
        Arrays, which are broadcast and aligned, and scalars.
    dtype
        What to cast the result of *func* to. By default *func* is tried on a NumPy sample.
    reduce, axis
        ``"sum"``, ``"mean"``, ``"min"`` or ``"max"``, in the same pass, over these axes or all.
    """
    if reduce not in (None, *REDUCTIONS):
        raise ValueError(f"reduce={reduce!r} is not one of {', '.join(REDUCTIONS)}")
    if reduce is None and axis is not None:
        raise ValueError("axis means nothing without reduce")
    scalars = {i: value for i, value in enumerate(arrays) if np.isscalar(value)}
    if len(scalars) == len(arrays):
        raise TypeError("elementwise needs at least one array")
    inputs = [x for x in arrays if not np.isscalar(x)]
    # Beside a Dask array, NumPy arrays are cut to its chunks below.
    chunked = any(isinstance(x, da.Array) for x in inputs)
    inputs = [x if chunked and isinstance(x, np.ndarray) else as_dask(x) for x in inputs]
    for x in inputs:
        require_known_chunks(x, "elementwise")
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    everything = tuple(range(len(shape)))
    axes = normalize_axis_tuple(everything if axis is None else axis, len(shape)) if reduce else ()

    if dtype is None:
        samples = [np.ones((2,) * len(shape), device_dtype(x.dtype)) for x in inputs]
        dtype = infer_dtype(func, FusedPass.merge(scalars, samples), samples[0].shape)
    dtype = device_dtype(dtype)
    count = math.prod(shape[i] for i in axes)
    if reduce in ("min", "max") and not count:
        raise ValueError(f"there is no {reduce} of zero elements")
    fold = ("sum" if reduce == "mean" else reduce) if axes else None
    final = getattr(np, reduce)(np.ones(1, dtype)).dtype if reduce else dtype
    total = np.dtype("f4") if fold == "sum" and final == np.float16 else final

    chunks = _common_chunks(inputs, shape, axes)
    inputs = [_aligned(x, chunks) for x in inputs]
    work = FusedPass(func, scalars, dtype, fold, axes, total)
    label = f"elementwise-{funcname(func)}"
    whole = fold and len(axes) == len(shape)
    if whole and (partial := batched(label, work, inputs, chunks)) is not None:
        axes = (0,)
    else:
        indexed = [item for x in inputs for item in (x, everything[len(shape) - x.ndim :])]
        partial = da.blockwise(
            work,
            everything,
            *indexed,
            token=label,
            meta=placeholder(len(shape), total),
            align_arrays=False,
            adjust_chunks={i: (1,) * len(c) if i in axes else c for i, c in enumerate(chunks)},
        )
    if fold is None:
        return partial

    shrinkage = math.prod(max(chunks[i], default=1) for i in work.axes)
    fan_in = min(max(shrinkage, LEAST_FAN_IN), FAN_IN)
    # Not partial.min(), which mistakes the shape of an empty chunk.
    result = da.reduction(
        partial,
        work.reduce,
        work.reduce,
        axis=axes,
        dtype=total,
        split_every=fan_in,
        name=f"elementwise-{reduce}",
        meta=placeholder(partial.ndim - len(axes), total),
    )
    reduced: da.Array = (result / count if reduce == "mean" else result).astype(final)
    return reduced


def _common_chunks(inputs: list[Any], shape: tuple[int, ...], axes: Sequence[int]) -> Chunks:
    """On each axis, the chunks of the largest Dask array that spans it."""
    chunked = [x for x in inputs if isinstance(x, da.Array)]
    chunks: list[Any] = []
    for axis, length in enumerate(shape):
        back = axis - len(shape)
        spanning = (x for x in chunked if x.ndim >= -back and x.shape[back] == length)
        largest = max(spanning, key=lambda x: (x.size, x.npartitions), default=None)
        lengths = "auto" if largest is None else largest.chunks[back]
        # An empty chunk has no minimum, and Dask would broadcast it on an axis of length 1.
        dense = lengths != "auto" and (axis in axes or length <= 1)
        chunks.append((tuple(filter(None, lengths)) or (0,)) if dense else lengths)
    found: Chunks = normalize_chunks(tuple(chunks), shape, dtype=np.dtype(float))
    return found


def _aligned(x: Any, chunks: Chunks) -> da.Array:
    own = zip(x.shape, chunks[len(chunks) - x.ndim :], strict=True)
    wanted = tuple(lengths if length == sum(lengths) else (1,) for length, lengths in own)
    return exchange(x, wanted) if isinstance(x, da.Array) else asarray(x, wanted)
