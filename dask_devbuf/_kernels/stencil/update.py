"""Lowers one time step of a stencil to programs, each with the box of cells that it computes.

The function is traced on tiles of two sizes. If it ignores position, the two traces agree, and
then they hold for any tile: only the cells within ``depth`` of an edge can differ from the rest.

>>> field = Field(None, 1, spans=(True,), boundaries=(("periodic", "periodic"),))
>>> scheme = Scheme(lambda u: np.roll(u, -1) - u, (100,), (1,), (False,), (field,))
>>> (piece,) = trace_step(scheme, [np.dtype("f8")]).pieces
>>> [read.mapping[0].start for read in piece.reads], piece.program.body.instructions[-1].op.name
([1, 0], 'SUBTRACT')
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import zict

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.host.target import HostTarget
from dask_devbuf._kernels.launch import MOST_INSTRUCTIONS
from dask_devbuf._kernels.layout import Box, Shape
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import DType, parts
from dask_devbuf._kernels.program import Program, lower
from dask_devbuf._kernels.stencil.refusals import (
    DependsOnTile,
    OverAxis,
    keeps_state,
    past_bare_edge,
    too_shallow,
)
from dask_devbuf._kernels.stencil.scheme import Field, Scheme
from dask_devbuf._kernels.stencil.state import require_stateless
from dask_devbuf._kernels.stencil.terms import (
    Along,
    Given,
    Query,
    Read,
    Seam,
    Term,
    fixed,
    identity,
)
from dask_devbuf._kernels.stencil.tile import Tile
from dask_devbuf._kernels.stencil.uses_random import may_draw
from dask_devbuf._kernels.tracer import Trace, Value

#: A traced tile is four halos plus extra cells: the first tile's, and the second tile's fewest.
_EXTRA = (29, 32)
#: The second tile is as long as the array, up to this, in case the function branches on its size.
_LONGEST = 2**16
#: Each piece may need a kernel of its own.
MOST_PIECES = 256
#: A position beyond the end of any array.
FAR = 2**62
_POSITION = "depends on the size of its tile, on position in it, or on cells beyond its depth"

_confirmed: zict.LRU[Hashable, None] = zict.LRU(64, {})


class Piece(NamedTuple):
    """A program that computes the *fields* in *box*. Its inputs are the *reads*."""

    box: Box
    fields: tuple[int, ...]
    program: Program
    scalars: tuple[np.generic, ...]
    reads: tuple[Read, ...]


class Update(NamedTuple):
    #: The new dtypes of the fields that change.
    dtypes: dict[int, DType]
    pieces: list[Piece]
    #: For each field that only takes another field's old values, that other field.
    handed_on: dict[int, int]


def trace_step(scheme: Scheme, dtypes: Sequence[DType]) -> Update:
    """Trace a time step. Raise `CannotFuse`, or ValueError if values would depend on the tiles."""
    tracing = _Tracing(scheme, dtypes, [_EXTRA[0]] * len(scheme.shape))
    try:
        first = tracing.update()
    except OverAxis as refusal:
        _require_same_cells(scheme, dtypes, refusal)
        raise
    except DependsOnTile:
        # An array of random numbers gives each cell a formula of its own.
        _require_no_draws(scheme)
        raise
    _require_no_draws(scheme)
    code, found = getattr(scheme.func, "__code__", None), _comparable(first)
    # Unless a variable has changed, the next chunk's trace is the same, and needs no second one.
    if (key := (code, scheme.shape, scheme.depths, scheme.whole, found)) not in _confirmed:
        require_stateless(scheme.func, tracing.update)
        # A Python loop over the cells would take too long on a large tile.
        extras = _other_extras(scheme, 0 if tracing.seams >= _EXTRA[0] // 2 else _LONGEST)
        if found != _comparable(_Tracing(scheme, dtypes, extras).update()):
            is_repeatable = found == _comparable(tracing.update())
            raise DependsOnTile(_POSITION) if is_repeatable else keeps_state()
        if code:
            _confirmed[key] = None
    return first


def _require_no_draws(scheme: Scheme) -> None:
    if may_draw(scheme.func):
        raise CannotFuse("it draws random numbers") from None


def _other_extras(scheme: Scheme, longest: int) -> list[int]:
    """Return the second tile's extra cells. They differ by axis, so its proportions change too."""
    return [max(_EXTRA[1], min(n, longest)) + axis for axis, n in enumerate(scheme.shape)]


def _require_same_cells(scheme: Scheme, dtypes: Sequence[DType], first: OverAxis) -> None:
    """Raise DependsOnTile if a larger tile has more cells under the refused operation."""
    try:
        _Tracing(scheme, dtypes, _other_extras(scheme, 0)).update()
    except OverAxis as second:
        if second.cells == first.cells:
            return
    except CannotFuse:
        return
    raise DependsOnTile(f"depends on all of its tile ({first})") from None


def _formula(piece: Piece) -> Hashable:
    return piece.fields, piece.program, tuple(x.tobytes() for x in piece.scalars), piece.reads


def _comparable(update: Update) -> Any:
    pieces = ((piece.box, _formula(piece)) for piece in update.pieces)
    return tuple(update.dtypes.items()), tuple(pieces), tuple(update.handed_on.items())


def _as_shift(along: Along, axis: int, cells: tuple[int, int] | None) -> Along:
    """In a piece that is one cell wide, rewrite a read as one at an offset from that cell."""
    if cells is None or cells[1] - cells[0] > 1 or along.axis not in (None, axis):
        return along
    return Along(axis, along.at(cells[0]) - cells[0])


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Join adjacent pieces with the same formula, such as a roll and its inverse leave."""
    for axis in range(len(pieces[0].box) if len(pieces) > 1 else 0):
        rows: dict[Hashable, list[Piece]] = defaultdict(list)
        for piece in sorted(pieces, key=lambda piece: piece.box[axis]):
            before, after = piece.box[:axis], piece.box[axis + 1 :]
            row = rows[before, after, _formula(piece)]
            if row and row[-1].box[axis][1] == piece.box[axis][0]:
                cells = row.pop().box[axis][0], piece.box[axis][1]
                piece = piece._replace(box=(*before, cells, *after))
            row.append(piece)
        if sum(map(len, rows.values())) < len(pieces):
            return _joined([piece for row in rows.values() for piece in row])
    return pieces


class _Tracing:
    def __init__(self, scheme: Scheme, dtypes: Sequence[DType], extras: Sequence[int]) -> None:
        self._scheme, self._dtypes = scheme, dtypes
        #: How many times a box has been split because its cells have different formulas.
        self.seams = 0
        self._trace = Trace(HostTarget(), NUMPY)
        self._shape = tuple(
            length if whole else 4 * depth + extra
            for length, depth, whole, extra in zip(
                scheme.shape, scheme.depths, scheme.whole, extras, strict=True
            )
        )

    def update(self) -> Update:
        terms = self._record()
        handed_on, alike = {}, defaultdict(list)
        for i, term in terms.items():
            field = self._scheme.fields[i]
            if self._is_handed_on(field, term):
                handed_on[i] = term.field  # type: ignore[attr-defined]
            else:
                alike[field.spans].append(i)
        try:
            found = [
                (cells, fields, values)
                for fields in alike.values()
                for cells, values in self._cut(fields, [terms[i] for i in fields])
            ]
        except RecursionError:
            raise CannotFuse("too many steps") from None
        pieces = _joined([self._piece(*each) for each in found])
        for piece in pieces:
            self._check_reach(piece)
        dtypes = {i: term.dtype for i, term in terms.items()}
        return Update(dtypes, list(map(self._in_array, pieces)), handed_on)

    def _shape_of(self, field: Field) -> Shape:
        return tuple(n if spans else 1 for n, spans in zip(self._shape, field.spans, strict=True))

    def _record(self) -> dict[int, Term]:
        """Call the function on traced tiles. Return the changed fields' terms, with all axes."""
        trace, fields, ndim = self._trace, self._scheme.fields, len(self._shape)
        tiles = [
            Tile.of(trace, Given(self._shape_of(field), dtype, trace, i))
            for i, (field, dtype) in enumerate(zip(fields, self._dtypes, strict=True))
        ]
        tiles = [f.as_given(x) for x, f in zip(tiles, fields, strict=True)]
        try:
            results = self._scheme.by_position(self._scheme.call(tiles))
        except OverAxis:
            raise
        except Exception as error:
            raise CannotFuse(trace.refusal or f"{type(error).__name__} while tracing") from None
        if trace.refusal:
            raise CannotFuse(trace.refusal)
        terms = {}
        for i, result in results.items():
            if type(result) is not Tile or result.shape != tiles[i].shape:
                raise CannotFuse("a result that is not a tile like the one given")
            if fields[i].cast is not None:
                result = result.astype(fields[i].cast, copy=False)
            terms[i] = result[(*[None] * (ndim - result.ndim), ...)].term
        return terms

    def _is_handed_on(self, field: Field, term: Term) -> bool:
        if type(term) is not Given or term.trace is not self._trace:
            return False
        # The two fields may then share memory, so they must have the same axes and boundaries.
        source = self._scheme.fields[term.field]
        return (source.spans, source.boundaries) == (field.spans, field.boundaries)

    def _kept(self, field: Field) -> Box:
        scheme = self._scheme
        return field.part(
            tuple(
                (depth * (not scheme.is_bare(axis, 0)), n - depth * (not scheme.is_bare(axis, 1)))
                for axis, (n, depth) in enumerate(zip(self._shape, scheme.depths, strict=True))
            )
        )

    def _cut(self, fields: list[int], terms: list[Term]) -> Iterator[tuple[Box, list[Value]]]:
        """Cut the kept cells into boxes, within each of which every term has one formula."""
        pending, count = [self._kept(self._scheme.fields[fields[0]])], 1
        while pending:
            cells = pending.pop()
            query = Query(self._trace, cells)
            try:
                yield cells, [query.formula_of(term, identity(len(cells))) for term in terms]
            except Seam as seam:
                if (count := count + 1) > MOST_PIECES:
                    raise CannotFuse("too many cells with formulas of their own") from None
                self.seams += 1
                axis, (start, stop) = seam.axis, cells[seam.axis]
                for half in ((start, seam.position), (seam.position, stop)):
                    pending.append((*cells[:axis], half, *cells[axis + 1 :]))

    def _piece(self, cells: Box, fields: list[int], values: list[Value]) -> Piece:
        reads: dict[Read, int] = {}
        axes = zip(self._scheme.fields[fields[0]].spans, self._scheme.whole, strict=True)
        moves = [spans and not whole for spans, whole in axes]

        def position_of(origin: object) -> int:
            field, mapping = cast(Read, origin)
            spans = self._scheme.fields[field].spans
            mapping = tuple(
                _as_shift(along, axis, cells[axis] if moves[axis] else None)
                if spans[axis]
                else fixed(0)
                for axis, along in enumerate(mapping)
            )
            return reads.setdefault(Read(field, mapping), len(reads))

        body, scalars = lower([node for x in values for node in parts(x.element)], position_of)
        if len(body.instructions) > MOST_INSTRUCTIONS:
            raise CannotFuse("too many steps")
        inputs = tuple(self._dtypes[read.field] for read in reads)
        outputs = tuple(value.dtype for value in values)
        program = Program(inputs, tuple(x.dtype for x in scalars), outputs, body, None)
        return Piece(cells, tuple(fields), program, scalars, tuple(reads))

    def _is_edge(self, piece: Piece, axis: int) -> bool:
        """Whether *piece* lies within the depth of an end of *axis* with the boundary "none"."""
        (start, stop), depth = piece.box[axis], self._scheme.depths[axis]
        spans = self._scheme.fields[piece.fields[0]].spans[axis]
        return spans and (stop <= depth or start >= self._shape[axis] - depth)

    def _moving(self, read: Read) -> Iterator[tuple[int, Along]]:
        """Yield the mapping of *read* on each axis along which a tile could lie anywhere."""
        spans, whole = self._scheme.fields[read.field].spans, self._scheme.whole
        return ((i, along) for i, along in enumerate(read.mapping) if spans[i] and not whole[i])

    def _check_reach(self, piece: Piece) -> None:
        for read in piece.reads:
            for axis, along in self._moving(read):
                depth = self._scheme.depths[axis]
                is_shift = (along.axis, along.step) == (axis, 1)
                if self._is_edge(piece, axis) or (is_shift and abs(along.start) <= depth):
                    continue
                # A roll also shows as a read from the far end, where it has wrapped round.
                cells = min(abs(along.start), self._shape[axis] - abs(along.start))
                if is_shift and cells > depth:
                    raise too_shallow(axis, depth, cells)
                if not is_shift:
                    raise ValueError(
                        f"func picks or reorders the cells of its tile along axis {axis}, which no "
                        "depth covers: give that axis one chunk and depth 0"
                    )
                raise DependsOnTile(_POSITION)

    def _in_array(self, piece: Piece) -> Piece:
        """Translate *piece* from positions in the traced tile to positions in the whole array."""
        spans, whole = self._scheme.fields[piece.fields[0]].spans, self._scheme.whole
        box = tuple(
            (self._bound(axis, start), self._bound(axis, stop))
            if spans[axis] and not whole[axis]
            else (start, stop)
            for axis, (start, stop) in enumerate(piece.box)
        )
        reads = []
        for read in piece.reads:
            mapping = list(read.mapping)
            for axis, along in self._moving(read):
                if self._is_edge(piece, axis):
                    mapping[axis] = self._at_edge(piece.box[axis], axis, along)
            reads.append(Read(read.field, tuple(mapping)))
        return piece._replace(box=box, reads=tuple(reads))

    def _bound(self, axis: int, position: int) -> int:
        scheme, depth, length = self._scheme, self._scheme.depths[axis], self._shape[axis]
        if depth < position < length - depth:
            raise DependsOnTile(_POSITION)
        side = int(position > depth)
        if not scheme.is_bare(axis, side):
            return FAR if side else -FAR
        if scheme.shape[axis] <= 2 * depth:
            raise CannotFuse("an axis with no boundary that is not longer than two halos")
        return position + side * (scheme.shape[axis] - length)

    def _at_edge(self, cells: tuple[int, int], axis: int, along: Along) -> Along:
        depth = self._scheme.depths[axis]
        reach = max(abs(along.at(i) - i) for i in (cells[0], cells[1] - 1))
        if along.axis not in (axis, None) or reach >= depth + self._scheme.edge_cells(axis):
            raise past_bare_edge(axis)
        if reach > depth:
            raise CannotFuse("it reads further than depth at an edge with no boundary")
        shift = 0 if cells[1] <= depth else self._scheme.shape[axis] - self._shape[axis]
        return along._replace(start=along.start + shift * (1 - along.step))
