"""Builds the graph of `elementwise`.

>>> float(elementwise(lambda a, b: a * b, np.arange(4.0), 2, reduce="sum").compute())
12.0
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from dask.array.blockwise import blockwise
from dask.array.core import Array as DaskArray
from dask.layers import ArrayBlockIdDep
from dask.utils import funcname
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._kernels.stencil.uses_random import draw_seed, reseed
from dask_devbuf.array._aligning import aligned, as_operands, common_chunks
from dask_devbuf.array._chunks import Chunks, checked, on_samples
from dask_devbuf.array._elementwise.batches import batched
from dask_devbuf.array._elementwise.fused import FusedPass
from dask_devbuf.array._elementwise.merging import merge_tree
from dask_devbuf.array._elementwise.partials import REDUCTIONS, Partials, divided, finish
from dask_devbuf.array._interop.planned import keeps_kind
from dask_devbuf.array._meta import device_meta


@keeps_kind
def elementwise(
    func: Callable[..., Any],
    *arrays: Any,
    dtype: DTypeLike | None = None,
    reduce: str | None = None,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
) -> DaskArray:
    """Compute ``func(*arrays)`` in one pass over each chunk, with no chunk-sized temporaries.

    Parameters
    ----------
    func
        Maps elements to elements with NumPy's operators and ufuncs. It may be given any tile,
        or a placeholder that traces it, and may change its arguments.
    arrays
        Scalars, and arrays, which are broadcast and aligned; DataArrays by dimension name.
    dtype
        What to cast the result of *func* to. By default *func* is tried on a NumPy sample.
    reduce, axis, keepdims
        NumPy's reduction of this name, in the same pass, over these axes or all: ``"sum"``,
        ``"prod"``, ``"mean"``, ``"var"``, ``"std"``, ``"min"``, ``"max"``, their ``nan`` forms,
        ``"any"`` or ``"all"``.
    """
    if reduce not in (None, *REDUCTIONS):
        raise ValueError(f"reduce={reduce!r} is not one of {', '.join(REDUCTIONS)}")
    if reduce is None and (axis is not None or keepdims):
        raise ValueError(f"{'keepdims' if keepdims else 'axis'} means nothing without reduce")
    scalars = {i: value for i, value in enumerate(arrays) if np.isscalar(value)}
    if len(scalars) == len(arrays):
        raise TypeError("elementwise needs at least one array")
    inputs = as_operands(arrays, "elementwise")
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    everything = tuple(range(len(shape)))
    axes = normalize_axis_tuple(everything if axis is None else axis, len(shape)) if reduce else ()

    declared = tuple(device_dtype(x.dtype) for x in inputs) if dtype is None else ()
    if dtype is None:
        samples = [np.ones((2,) * len(shape), each) for each in declared]
        dtype = checked(on_samples(func, FusedPass.bind(scalars, samples)), samples[0].shape).dtype
    dtype = device_dtype(dtype)
    chunks = common_chunks(inputs, shape, axes)
    inputs, seed = [aligned(x, chunks) for x in inputs], draw_seed(func)
    if reduce is None:
        work = FusedPass(func, scalars, dtype, None, (), dtype, declared, seed)
        return _blockwise(work, inputs, chunks)

    count = math.prod(shape[i] for i in axes)
    if reduce.endswith(("min", "max")) and not count:
        raise ValueError(f"there is no {reduce} of zero elements")
    try:
        final = getattr(np, reduce)(np.ones(1, dtype)).dtype
    except TypeError as error:
        raise TypeError(f"func gives {dtype}, of which NumPy takes no {reduce}") from error
    partials = Partials.of(reduce, dtype, final)
    work = FusedPass(func, scalars, dtype, partials.fold, axes, partials.dtype, declared, seed)
    result = _merged(work, inputs, chunks, f"elementwise-{reduce}")
    if partials.extra_shape:
        meta = device_meta(result.ndim - 1, final)
        result = result.map_blocks(finish, reduce, final, drop_axis=result.ndim - 1, meta=meta)
    elif reduce.endswith("mean"):
        meta = device_meta(result.ndim, final)
        result = result.map_blocks(divided, count, final, meta=meta)
    if keepdims and axes:
        result = result[tuple(None if i in axes else slice(None) for i in everything)]
    reduced: DaskArray = result.astype(final)
    return reduced


def _label(work: FusedPass) -> str:
    return f"elementwise-{funcname(work.func)}"


def _reseeded(work: FusedPass, index: tuple[int, ...], *chunks: Any) -> Array:
    reseed(work.func, (*work.seed, *index))
    return work(*chunks)


def _blockwise(work: FusedPass, inputs: list[DaskArray], chunks: Chunks) -> DaskArray:
    """Apply *work* to each block of the *inputs*, in a blockwise layer."""
    axes = tuple(range(len(chunks)))
    extra = dict(enumerate(work.partials.extra_shape, len(axes)))
    index = (ArrayBlockIdDep(chunks), axes) if work.seed else ()
    result: DaskArray = blockwise(
        functools.partial(_reseeded, work) if work.seed else work,
        (*axes, *extra),
        *index,
        *(item for x in inputs for item in (x, axes[len(axes) - x.ndim :])),
        token=_label(work),
        meta=device_meta(len(axes) + len(extra), work.total),
        align_arrays=False,
        adjust_chunks={i: (1,) * len(c) if i in work.axes else c for i, c in enumerate(chunks)},
        new_axes=extra,
    )
    return result


def _merged(work: FusedPass, inputs: list[DaskArray], chunks: Chunks, name: str) -> DaskArray:
    """Apply *work* to each block, and merge the partial results. The reduced axes are dropped."""
    if not work.axes:
        return _blockwise(work, inputs, chunks)
    may_batch, axes = len(work.axes) == len(chunks) and not work.seed, work.axes
    if may_batch and (partial := batched(_label(work), work, inputs, chunks)) is not None:
        axes = (0,)
    else:
        partial = _blockwise(work, inputs, chunks)
    cells = math.prod(max(chunks[i], default=1) for i in work.axes)
    partial_bytes = work.total.itemsize * math.prod(work.partials.extra_shape)
    shrinkage = cells * max(x.dtype.itemsize for x in inputs) / partial_bytes
    return merge_tree(partial, work.partials, axes, shrinkage, name)
