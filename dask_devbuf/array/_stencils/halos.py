"""Packs the faces of a chunk's fields for its neighbours, and finds what surrounds a chunk."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dask_devbuf._backends.protocol import Array
from dask_devbuf._comm.buffer import CommunicationBuffer, pack_arrays, unpack_arrays
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf.array._chunks import check_dtype, overlap, within
from dask_devbuf.array._pieces import is_here, source_chunk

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
    return pack_arrays(arrays, current_device(), stays_here=is_here(None)), Faces(places)


def surroundings(
    scheme: Scheme, box: Box, steps: int, chunks: Sequence[Array], halos: Sequence[Halo]
) -> list[list[Placed]]:
    """For each field, its chunk and then the pieces around it, wrapped round the periodic axes."""
    owns = [field.part(box) for field in scheme.fields]
    known: list[list[Placed]] = [[pair] for pair in zip(owns, chunks, strict=True)]
    for buffer, faces in halos:
        foreign = [not overlap(face, owns[field]) for field, face in faces.places]
        if any(foreign):
            pairs = zip(faces.places, unpack_arrays(buffer), strict=True)
            for (field, face), array in itertools.compress(pairs, foreign):
                # The chunks of an array that declares a wrong dtype can differ in theirs.
                check_dtype(array, dtype := chunks[field].dtype)
                known[field].append((face, array.astype(dtype, copy=False)))
    return [
        _without_repeats(_within_reach(scheme, scheme.reach(field, box, steps), pieces))
        for field, pieces in zip(scheme.fields, known, strict=True)
    ]


def _within_reach(scheme: Scheme, region: Box, pieces: list[Placed]) -> Iterator[Placed]:
    laps = [
        range(start // length * length, stop, length)
        for (start, stop), length in zip(region, scheme.shape, strict=True)
    ]
    for shift in itertools.product(*laps):
        wanted = _moved(region, [-cells for cells in shift])
        for outer, array in pieces:
            if (common := overlap(outer, wanted)) is not None:
                yield _moved(common, shift), array[within(common, outer)]


def _without_repeats(pieces: Iterator[Placed]) -> list[Placed]:
    """A chunk's faces overlap at its edges, so a neighbour often needs only one of them."""
    kept: list[Placed] = []
    for box, array in pieces:
        # Those of one chunk come one after another, at most two for each axis.
        recent = kept[len(kept) - 2 * len(box) :] if len(kept) > 2 * len(box) else kept
        if not any(overlap(box, other) == box for other, _ in recent):
            covered = [other for other, _ in recent if overlap(box, other) == other]
            kept = [pair for pair in kept if pair[0] not in covered] if covered else kept
            kept.append((box, array))
    return kept


def _moved(box: Box, shift: Sequence[int]) -> Box:
    return tuple((start + by, stop + by) for (start, stop), by in zip(box, shift, strict=True))
