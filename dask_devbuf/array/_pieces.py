"""The tasks that pack pieces of chunks for transfer, and assemble new chunks from pieces."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from dask.task_spec import Task

from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, empty_pack, packed_array
from dask_devbuf._device.layout import Layout
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._worker.memory.lazy_inputs import loads_inputs_lazily, read_each
from dask_devbuf.array._chunks import (
    Box,
    Chunks,
    Graph,
    check_dtype,
    chunk_boxes,
    overlap,
    shape_of,
    to_device,
    within,
)

#: A buffer of packed pieces, and each piece's box in the whole array.
Pack = tuple[CommunicationBuffer, "Boxes"]


class Boxes:
    """Wraps a list so that Dask's `sizeof` and serializers do not walk it. Pickles name it."""

    def __init__(self, boxes: list[Box]) -> None:
        self.boxes = boxes


@loads_inputs_lazily
def pack_pieces(dtype: DType, cuts: Sequence[tuple[Box, Box]], *chunks: Any) -> Pack:
    """Pack one piece of each chunk. *cuts* has a ``(chunk's box, piece's box)`` for each."""
    buffer = empty_pack([Layout(shape_of(piece), dtype) for _, piece in cuts], current_device())

    def cut(position: int, chunk: Any) -> tuple[Array, Array]:
        outer, piece = cuts[position]
        return packed_array(buffer, position), source_chunk(chunk, outer)[within(piece, outer)]

    read_each(chunks, lambda positions, values: _copy_pairs(list(map(cut, positions, values))))
    return buffer, Boxes([piece for _, piece in cuts])


def source_chunk(chunk: Any, box: Box) -> Array:
    """Check that an input chunk has the shape of *box*, and return it on the device."""
    if np.shape(chunk) != shape_of(box):
        raise ValueError(
            f"a chunk has shape {np.shape(chunk)}, but its array's chunks say {shape_of(box)}"
        )
    return to_device(chunk, current_device())


@loads_inputs_lazily
def assemble(box: Box, dtype: DType, boxes: Sequence[Box], *sources: Any) -> Array:
    """Build the chunk at *box*. *sources* are a chunk for each of *boxes*, followed by packs."""
    out = current_device().empty(shape_of(box), dtype)

    def parts(position: int, source: Any) -> Iterator[tuple[Array, Array]]:
        is_chunk = position < len(boxes)
        for i, outer in enumerate([boxes[position]] if is_chunk else source[1].boxes):
            if (common := overlap(outer, box)) is not None:
                array = source_chunk(source, outer) if is_chunk else packed_array(source[0], i)
                yield out[within(common, box)], array[within(common, outer)]

    def put(positions: Sequence[int], values: list[Any]) -> None:
        _copy_pairs([pair for found in map(parts, positions, values) for pair in found])

    read_each(sources, put)
    return out


def empty_chunks(name: str, chunks: Chunks, dtype: DType) -> Graph:
    """Return the tasks that create an array's zero-sized chunks."""
    boxes = {(name, *index): box for index, box in chunk_boxes(chunks) if 0 in shape_of(box)}
    return {key: Task(key, assemble, box, dtype, ()) for key, box in boxes.items()}


def _copy_pairs(pairs: list[tuple[Array, Array]]) -> None:
    """Copy the second array of each pair into the first."""
    for i, (target, piece) in enumerate(pairs):
        if piece.dtype != target.dtype:
            check_dtype(piece, target.dtype)
            pairs[i] = target, piece.astype(target.dtype)
    current_device().backend.kernels.copy_all(pairs)
