"""Gives arrays that broadcast against each other the same chunks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray

from dask_devbuf.array._automatic import full_chunks
from dask_devbuf.array._chunks import Chunks, require_known_chunks
from dask_devbuf.array._interop.labels import without_labels
from dask_devbuf.array._interop.planned import as_plain
from dask_devbuf.array._io.convert import as_dask, upload
from dask_devbuf.array._rechunk.call import exchange


def as_operands(arrays: Sequence[Any], operation: str) -> list[Any]:
    """Drop the scalars, and return plain Dask arrays, or NumPy arrays for `aligned` to chunk."""
    inputs = [as_plain(x) for x in without_labels(arrays) if not np.isscalar(x)]
    chunked = any(isinstance(x, DaskArray) for x in inputs)
    inputs = [x if chunked and isinstance(x, np.ndarray) else as_dask(x) for x in inputs]
    for x in inputs:
        require_known_chunks(x, operation)
    return inputs


def common_chunks(inputs: list[Any], shape: tuple[int, ...], axes: Sequence[int]) -> Chunks:
    """Choose for each axis the chunks of the largest Dask array that spans the axis."""
    chunked = [x for x in inputs if isinstance(x, DaskArray)]
    chunks: list[Any] = []
    for axis, length in enumerate(shape):
        back = axis - len(shape)
        spanning = (x for x in chunked if x.ndim >= -back and x.shape[back] == length)
        largest = max(spanning, key=lambda x: (x.size, x.npartitions), default=None)
        lengths = "auto" if largest is None else largest.chunks[back]
        # Drop empty chunks: they have no minimum, and Dask broadcasts them on an axis of length 1.
        dense = lengths != "auto" and (axis in axes or length <= 1)
        chunks.append((tuple(filter(None, lengths)) or (0,)) if dense else lengths)
    return full_chunks(tuple(chunks), shape, np.dtype(float))


def aligned(x: Any, chunks: Chunks) -> DaskArray:
    own = zip(x.shape, chunks[len(chunks) - x.ndim :], strict=True)
    wanted = tuple(lengths if length == sum(lengths) else (1,) for length, lengths in own)
    return exchange(x, wanted) if isinstance(x, DaskArray) else upload(x, wanted)
