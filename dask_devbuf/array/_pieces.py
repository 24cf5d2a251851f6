"""The tasks that cut pieces out of chunks for the journey, and put pieces together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from distributed import get_worker

from dask_devbuf._backends.cuda_rules import assign
from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, pack_arrays, packed_array
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._chunks import Box, check_dtype, overlap, shape_of, to_device, within

#: A buffer of packed pieces, and where each lies in the whole array.
Pack = tuple[CommunicationBuffer, "Boxes"]


class Boxes:
    """A list that Dask's `sizeof` and serializers take whole, rather than item by item."""

    def __init__(self, boxes: list[Box]) -> None:
        self.boxes = boxes


def pack(destination: str | None, cuts: Sequence[tuple[Box, list[Box]]], *chunks: Any) -> Pack:
    """Pack pieces of *chunks*. *cuts* has each chunk's box and the boxes of its pieces."""
    device = current_device()
    arrays, boxes = [], []
    for chunk, (outer, pieces) in zip(chunks, cuts, strict=True):
        chunk = source_chunk(chunk, outer)
        arrays += [chunk[within(piece, outer)] for piece in pieces]
        boxes += pieces
    buffer = pack_arrays(arrays, device, stays_here=is_here(destination))
    return buffer, Boxes(boxes)


def is_here(address: str | None) -> bool:
    try:
        return bool(get_worker().address == address)
    except ValueError:
        return True


def source_chunk(chunk: Any, box: Box) -> Array:
    """An input chunk on the device."""
    if np.shape(chunk) != shape_of(box):
        raise ValueError(
            f"a chunk has shape {np.shape(chunk)}, but its array's chunks say {shape_of(box)}"
        )
    return to_device(chunk, current_device())


def unpack(packed: Pack, wanted: Box) -> Iterator[tuple[Box, Array]]:
    """The parts of *packed* that lie in *wanted*. Of a staged pack, only those are uploaded."""
    buffer, contents = packed
    device = current_device()
    for index, box in enumerate(contents.boxes):
        if common := overlap(box, wanted):
            yield common, to_device(packed_array(buffer, index)[within(common, box)], device)


def assemble(box: Box, dtype: np.dtype[Any], boxes: Sequence[Box], *sources: Any) -> Array:
    """The chunk at *box*, from chunks that lie at *boxes* and then from packs."""
    out = current_device().empty(shape_of(box), dtype)
    for outer, chunk in zip(boxes, sources, strict=False):
        if (common := overlap(outer, box)) is not None:
            _put(out[within(common, box)], source_chunk(chunk, outer)[within(common, outer)])
    for packed in sources[len(boxes) :]:
        for common, piece in unpack(packed, box):
            _put(out[within(common, box)], piece)
    return out


def _put(target: Array, piece: Array) -> None:
    if piece.dtype != target.dtype:
        check_dtype(piece, target.dtype)
    assign(target, piece)
