"""Packs a chunk's faces, the border slabs that its neighbours read, and unpacks their faces."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, pack_arrays, packed_array
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._worker.memory.lazy_inputs import Deferred, read_each
from dask_devbuf.array._chunks import check_dtype, overlap, within
from dask_devbuf.array._pieces import source_chunk

#: ``(box, array)``: an array with all the stencil's axes, and where it lies in the whole field.
Placed = tuple[Box, Array]


class Cut(NamedTuple):
    """The *faces* to pack from a field's chunk, which is at *box* and has its last *ndim* axes."""

    field: int
    ndim: int
    box: Box
    faces: list[Box]


class Faces:
    """The field and the box of each packed array. A class keeps Dask's `sizeof` out of the list."""

    def __init__(self, places: list[tuple[int, Box]]) -> None:
        self.places = places


Halo = tuple[CommunicationBuffer, Faces]


def faces_of(scheme: Scheme, position: int, box: Box, steps: int) -> Cut:
    """Find the parts of a chunk that other chunks read in a round of *steps* steps."""
    field = scheme.fields[position]
    box, faces = field.part(box), list[Box]()
    for axis, (start, stop) in enumerate(box):
        reach, total = scheme.depths[axis] * steps, scheme.shape[axis]
        if not (reach and field.spans[axis]) or stop - start == total:
            continue
        if stop - start <= 2 * reach:
            faces = [box]
            break
        sides = [(start, start + reach)] if field.wraps(axis) or start > 0 else []
        sides += [(stop - reach, stop)] if field.wraps(axis) or stop < total else []
        faces += [(*box[:axis], side, *box[axis + 1 :]) for side in sides]
    return Cut(position, field.ndim, box, faces)


def as_list(chunks: Any) -> list[Any]:
    """Return a sweep's result as a list. A sweep of one field returns just the chunk."""
    return chunks if isinstance(chunks, list) else [chunks]


def with_all_axes(chunk: Any, ndim: int, box: Box) -> Array:
    missing = len(box) - ndim
    return source_chunk(chunk, box[missing:])[(*[None] * missing, ...)]


def cut_faces(cuts: Sequence[Cut], chunks: Any) -> Halo:
    arrays, places = [], []
    for cut, chunk in zip(cuts, as_list(chunks), strict=True):
        chunk = with_all_axes(chunk, cut.ndim, cut.box)
        arrays += [chunk[within(face, cut.box)] for face in cut.faces]
        places += [(cut.field, face) for face in cut.faces]
    return pack_arrays(arrays, current_device()), Faces(places)


def surroundings(
    scheme: Scheme, box: Box, steps: int, chunks: Sequence[Array], halos: Sequence[Halo | Deferred]
) -> list[list[Placed]]:
    """Return, for each field, its chunk and the halo pieces, wrapped round the periodic axes."""
    owns = [field.part(box) for field in scheme.fields]
    regions = [scheme.reach(field, box, steps) for field in scheme.fields]
    known = [
        list(_within_reach(scheme, region, own, chunk))
        for region, own, chunk in zip(regions, owns, chunks, strict=True)
    ]

    def take(positions: Sequence[int], values: list[Halo]) -> None:
        for position, (buffer, faces) in zip(positions, values, strict=True):
            found: list[list[Placed]] = [[] for _ in chunks]
            for i, (field, face) in enumerate(faces.places):
                if not overlap(face, owns[field]):
                    found[field] += _within_reach(
                        scheme, regions[field], face, packed_array(buffer, i)
                    )
            # Copy out of a lazily loaded halo, so that it can be freed before the next loads.
            copies = type(halos[position]) is Deferred
            for pieces, new, chunk in zip(known, found, chunks, strict=True):
                for place, array in _without_repeats(new):
                    # If an array declares a wrong dtype, its chunks' dtypes can differ.
                    check_dtype(array, chunk.dtype)
                    pieces.append((place, array.astype(chunk.dtype, copy=copies)))

    read_each(halos, take)
    return known


def _within_reach(scheme: Scheme, region: Box, outer: Box, array: Array) -> Iterator[Placed]:
    """Yield the parts of *array*, at *outer*, that fall in *region* when repeated periodically."""
    laps = [
        range(start // length * length, stop, length)
        for (start, stop), length in zip(region, scheme.shape, strict=True)
    ]
    for shift in itertools.product(*laps):
        if (common := overlap(outer, _moved(region, [-cells for cells in shift]))) is not None:
            yield _moved(common, shift), array[within(common, outer)]


def _without_repeats(pieces: list[Placed]) -> list[Placed]:
    """Drop pieces that lie inside another, which happens since a chunk's faces overlap."""
    kept: list[Placed] = []
    for box, array in sorted(pieces, key=lambda pair: -pair[1].size):
        # Bound the search: only a halo that wraps often has more pieces than a chunk has faces.
        if not any(overlap(box, other) == box for other, _ in kept[: 2 * len(box)]):
            kept.append((box, array))
    return kept


def _moved(box: Box, shift: Sequence[int]) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, shift, strict=True))
