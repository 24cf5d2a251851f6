"""Shared helpers for chunks, and for boxes: a box is a ``(start, stop)`` pair for each axis."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._device.plain import plain
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.layout import Box as Box
from dask_devbuf.array._meta import device_meta

Chunks = tuple[tuple[int, ...], ...]
ChunkIndex = tuple[int, ...]
Graph = dict[Any, Any]


def to_device(chunk: Any, device: Device) -> Array:
    """Return *chunk* as the backend's array type, with no copy if it already is one."""
    is_array = type(chunk) is device.backend.array_type
    if is_array and chunk.dtype.isnative:
        return chunk
    return device.upload(on_host(chunk))


def pooled(chunk: Any) -> Array:
    """Return *chunk* in the worker's pool, copying it there if necessary."""
    device = current_device()
    if type(chunk) is device.backend.array_type and device.is_resident(chunk):
        return chunk
    return device.upload(on_host(chunk))


def on_host(chunk: Any) -> NDArray[Any]:
    """Return *chunk* as a NumPy array, downloading it if it is on a device."""
    values: NDArray[Any] = plain(chunk, "a chunk")
    backend = backend_of(values)
    return current_device(backend).to_numpy(values) if backend else values


def require_known_chunks(x: DaskArray, operation: str) -> None:
    if any(math.isnan(length) for length in x.shape):
        raise ValueError(
            f"{operation} needs known chunk sizes, but the shape is {x.shape}: "
            "call .compute_chunk_sizes() first"
        )


def always_fits(found: np.dtype[Any], declared: np.dtype[Any]) -> bool:
    """Allow safe casts, and float rounding: Dask often declares float32 for a float64 result."""
    return np.can_cast(found, declared) or (found.kind == declared.kind and found.kind in "fc")


def fits(chunk: Array, declared: np.dtype[Any]) -> bool:
    """Whether *chunk* can be cast to *declared* without a change of its values."""
    if always_fits(chunk.dtype, declared):
        return True
    with np.errstate(invalid="ignore"):
        kept = (chunk.real if chunk.dtype.kind == "c" else chunk).astype(declared)
    return bool((kept == chunk).all())


def check_dtype(chunk: Array, declared: np.dtype[Any]) -> None:
    """Raise unless *chunk* can be cast without loss to the dtype that its array declares."""
    if not fits(chunk, declared):
        found = chunk.dtype
        raise TypeError(
            f"an array declares the dtype {declared}, but gives a chunk of {found}, as a reader "
            "that unpacks its values may: declare the true dtype, with "
            f"dask.array.from_array(x).astype({found.name!r})"
        )


def edges(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]


def chunk_boxes(chunks: Chunks) -> Iterator[tuple[ChunkIndex, Box]]:
    """Each chunk's index and box."""
    indices = itertools.product(*(range(len(lengths)) for lengths in chunks))
    boxes = itertools.product(*(itertools.pairwise(edges(lengths)) for lengths in chunks))
    return zip(indices, boxes, strict=True)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def overlap(one: Box, other: Box) -> Box | None:
    """Return the intersection of two boxes, or None if it is empty."""
    common = []
    for (a, b), (c, d) in zip(one, other, strict=True):
        start, stop = max(a, c), min(b, d)
        if start >= stop:
            return None
        common.append((start, stop))
    return tuple(common)


def within(box: Box, outer: Box) -> tuple[Any, ...]:
    """Return the index of *box* in an array that covers *outer*. It selects a view, even in 0-d."""
    pairs = zip(box, outer, strict=True)
    return (*(slice(start - base, stop - base) for (start, stop), (base, _) in pairs), ...)


def split(box: Box, tile: Sequence[int]) -> Iterator[Box]:
    """Cover *box* with nearly equal boxes that are no larger than *tile*."""
    cuts = []
    for (start, stop), most in zip(box, tile, strict=True):
        count = -(-(stop - start) // most)
        cuts.append(
            [start + (stop - start) * i // count for i in range(count + 1)] if count else []
        )
    return itertools.product(*map(itertools.pairwise, cuts))


def row_tile(shape: Sequence[int], size: int) -> list[int]:
    """Choose a tile shape of at most *size* elements that is contiguous in C order."""
    tile = []
    for length in reversed(shape):
        tile.append(max(1, min(length, size)))
        size //= tile[-1]
    return tile[::-1]


def make_array(
    name: str,
    tasks: Graph,
    chunks: Chunks,
    dtype: np.dtype[Any],
    inputs: Sequence[Any] = (),
) -> DaskArray:
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=inputs)
    return DaskArray(graph, name, chunks, meta=device_meta(len(chunks), dtype))


def checked(result: Any, shape: tuple[int, ...]) -> Array:
    """Return the *result* of a user's function, or raise unless it is a plain array of *shape*."""
    if getattr(result, "shape", None) != shape:
        found = (
            f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        )
        raise ValueError(
            f"func must return an array of the shape that it is given: it was given {shape}, "
            f"and returned {found}"
        )
    return plain(result, "the result of func")


def on_samples(func: Callable[..., Any], samples: Sequence[Any]) -> Any:
    """Call *func* on NumPy *samples*, so that its result's dtype is found without a GPU."""
    try:
        with np.errstate(all="ignore"):
            return func(*samples)
    except Exception as error:
        raise ValueError(
            f"func raised {error!r} on a small NumPy sample. If it needs device arrays or "
            "real data, pass dtype= and it will not be tried."
        ) from error
