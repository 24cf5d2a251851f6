"""Packs the faces of a chunk's fields for its neighbours, and finds what surrounds a chunk."""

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

#: An array with all the axes, and where it lies.
Placed = tuple[Box, Array]


class Cut(NamedTuple):
    """The *faces* of one field's chunk, which lies at *box* and has its last *ndim* axes."""

    field: int
    ndim: int
    box: Box
    faces: list[Box]


class Faces:
    """The field and the box of each packed array, which Dask's `sizeof` takes whole."""

    def __init__(self, places: list[tuple[int, Box]]) -> None:
        self.places = places


Halo = tuple[CommunicationBuffer, Faces]


def faces_of(scheme: Scheme, position: int, box: Box, steps: int) -> Cut:
    """The parts of a chunk that other chunks read."""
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
    """A sweep gives a lone field's chunk bare."""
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
    """For each field, its chunk and the pieces around it, wrapped round the periodic axes."""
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
            # A halo that was loaded for this task must be let go of before the next.
            copies = type(halos[position]) is Deferred
            for pieces, new, chunk in zip(known, found, chunks, strict=True):
                for place, array in _without_repeats(new):
                    # The chunks of an array that declares a wrong dtype can differ in theirs.
                    check_dtype(array, chunk.dtype)
                    pieces.append((place, array.astype(chunk.dtype, copy=copies)))

    read_each(halos, take)
    return known


def _within_reach(scheme: Scheme, region: Box, outer: Box, array: Array) -> Iterator[Placed]:
    """The parts of *array*, which lies at *outer*, that are in *region* on some lap."""
    laps = [
        range(start // length * length, stop, length)
        for (start, stop), length in zip(region, scheme.shape, strict=True)
    ]
    for shift in itertools.product(*laps):
        if (common := overlap(outer, _moved(region, [-cells for cells in shift]))) is not None:
            yield _moved(common, shift), array[within(common, outer)]


def _without_repeats(pieces: list[Placed]) -> list[Placed]:
    """A chunk's faces overlap at its edges, so a neighbour often needs only one of them."""
    kept: list[Placed] = []
    for box, array in sorted(pieces, key=lambda pair: -pair[1].size):
        # Only a halo that laps the array many times has more pieces than a chunk has faces.
        if not any(overlap(box, other) == box for other, _ in kept[: 2 * len(box)]):
            kept.append((box, array))
    return kept


def _moved(box: Box, shift: Sequence[int]) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, shift, strict=True))
