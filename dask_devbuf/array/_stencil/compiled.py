"""Sweeps a chunk with kernels, running all the steps on one tile before the next tile.

A tile and its halo are gathered into scratch memory, which on the host stays in the cache. Each
step fills in the boundary cells and runs the traced programs; the last step writes to the output.
Every tile needs the same operations, so each operation is scheduled for all the tiles at once.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from dask_devbuf._backends.protocol import Array
from dask_devbuf._device.device import Device
from dask_devbuf._kernels import tally
from dask_devbuf._kernels.host.memory import CACHE_LINE
from dask_devbuf._kernels.layout import Box
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Scheme
from dask_devbuf._kernels.stencil.terms import Along, Mapping, fixed, identity
from dask_devbuf._kernels.stencil.update import FAR, Update, trace_step
from dask_devbuf.array._chunks import shape_of
from dask_devbuf.array._stencil.halos import Placed
from dask_devbuf.array._stencil.schedule import Schedule, Window, clipped, window_at
from dask_devbuf.array._stencil.tiles import Room
from dask_devbuf.array._stencil.tilings import tiling

#: The rows of scratch memory start on cache lines, unless they have fewer bytes than this.
SHORTEST_PADDED = 8 * CACHE_LINE


def sweep_compiled(
    device: Device,
    scheme: Scheme,
    box: Box,
    steps: int,
    changing: Sequence[int],
    pieces: Sequence[Sequence[Placed]],
) -> dict[int, Array]:
    """Return the changed fields' chunks, or raise `CannotFuse` if there can be no kernel."""
    dtypes = tuple(own[0][1].dtype for own in pieces)
    updates = list(_updates(scheme, dtypes, steps, changing))
    plan = _Sweep(device, scheme, box, dtypes, updates)
    plan.gather(pieces)
    for done, update in enumerate(updates[:-1], 1):
        plan.step(update, steps - done)
    outputs = plan.last_step(updates[-1], changing)
    device.backend.kernels.run_jobs(plan.schedule.jobs(), device.empty)
    tally.note_kernel()
    return outputs


def _updates(
    scheme: Scheme, dtypes: tuple[DType, ...], steps: int, changing: Sequence[int]
) -> Iterator[Update]:
    """Yield each step's traced update. Steps with the same input dtypes share one trace."""
    found: dict[tuple[DType, ...], Update] = {}
    for _ in range(steps):
        if dtypes not in found:
            found[dtypes] = trace_step(scheme, dtypes)
            scheme.require_among(found[dtypes].dtypes, changing)
        yield (update := found[dtypes])
        dtypes = tuple(update.dtypes.get(i, dtype) for i, dtype in enumerate(dtypes))


def _is_local(scheme: Scheme, updates: Sequence[Update], axis: int) -> bool:
    """Whether each cell reads only its own position on *axis*, so that tiles may cut it."""
    return all(
        along == Along(axis) if i == axis else along.axis != axis
        for update in updates
        for piece in update.pieces
        for read in piece.reads
        for i, along in enumerate(read.mapping)
        if scheme.fields[read.field].spans[i]
    )


class _Sweep:
    def __init__(
        self,
        device: Device,
        scheme: Scheme,
        box: Box,
        dtypes: Sequence[DType],
        updates: Sequence[Update],
    ) -> None:
        self._device, self._scheme, self._box, self._steps = device, scheme, box, len(updates)
        self._everything = identity(len(box))
        distinct = list({id(update): update for update in updates}.values())
        whole = [w and not _is_local(scheme, distinct, i) for i, w in enumerate(scheme.whole)]
        written = {i for update in distinct for piece in update.pieces for i in piece.fields}
        buffers = sum(all(f.spans) * (1 + (i in written)) for i, f in enumerate(scheme.fields))
        room = Room.on(device, [*dtypes, *updates[-1].dtypes.values()]).shared(buffers)
        is_cheap = device.backend.kernels.calls_are_cheap
        # On the host, the chunk shares the cache with the tiles. On a GPU, launches must be few.
        room = room._replace(best=room.best // 2 if is_cheap else room.most)
        self._tiles = tiling(scheme, box, self._steps, whole, room, calls_are_cheap=is_cheap)
        #: The fields and axes on which a cell reads another position than its own.
        self._shifted = sorted(
            {
                (read.field, axis)
                for update in distinct
                for piece in update.pieces
                for read in piece.reads
                for axis, along in enumerate(read.mapping)
                if along != Along(axis) and scheme.fields[read.field].spans[axis]
            }
        )
        self._scratch: list[tuple[tuple[bool, ...], Window]] = []
        #: The window that holds each field's current values.
        self._state: list[Window] = []
        self.schedule = Schedule(self._tiles.ring)

    def _free_window(self, field: int, dtype: DType, taken: Sequence[Window]) -> Window:
        spans = self._scheme.fields[field].spans
        for kind, window in self._scratch:
            if (kind, window.array.dtype) == (spans, dtype) and window not in taken:
                return window
        # Fields that span the same axes can swap scratch memory, so size it for any boundary.
        shape, origins = self._tiles.scratch(spans)
        if len(shape) and shape[-1] * dtype.itemsize >= SHORTEST_PADDED:
            shape[-1] += -shape[-1] % max(1, CACHE_LINE // dtype.itemsize)
        array = self._device.empty(tuple(shape.tolist()), dtype)
        window = Window(array, origins, is_scratch=True)
        self._scratch.append((spans, window))
        return window

    def gather(self, pieces: Sequence[Sequence[Placed]]) -> None:
        for field, own in enumerate(pieces):
            window = self._free_window(field, own[0][1].dtype, self._state)
            self._state.append(window)
            # The outermost halo cells are needed only if a cell reads its neighbours in this field.
            is_shifted = any(field == shifted for shifted, _ in self._shifted)
            region = self._tiles.reach(field, self._steps - (not is_shifted))
            for box, array in own:
                source = window_at(array, box), self._everything
                self.schedule.copy(clipped(region, box), source, window)

    def step(self, update: Update, left: int) -> None:
        after = list(self._state)
        for field, dtype in update.dtypes.items():
            if field in update.handed_on:
                after[field] = self._state[update.handed_on[field]]
            else:
                after[field] = self._free_window(field, dtype, [*self._state, *after])
        self._run(update, left, after)
        self._state = after

    def last_step(self, update: Update, changing: Sequence[int]) -> dict[int, Array]:
        after, outputs = list(self._state), {}
        written = {field for piece in update.pieces for field in piece.fields}
        for field in changing:
            old = self._state[update.handed_on.get(field, field)]
            box = self._scheme.fields[field].part(self._box)
            outputs[field] = self._device.empty(
                shape_of(box), update.dtypes.get(field, old.array.dtype)
            )
            after[field] = window_at(outputs[field], box)
            if field not in written:
                self.schedule.copy(
                    self._tiles.reach(field, 0), (old, self._everything), after[field]
                )
        self._run(update, 0, after)
        return outputs

    def _run(self, update: Update, left: int, after: Sequence[Window]) -> None:
        # The axes go in order, so the boundary of a later axis fills in the corners.
        for field, axis in self._shifted:
            self._write_boundary(field, axis, left)
        for piece in update.pieces:
            self.schedule.add(
                piece.program,
                piece.scalars,
                clipped(self._tiles.reach(piece.fields[0], left), piece.box),
                [(self._state[read.field], read.mapping) for read in piece.reads],
                [after[field] for field in piece.fields],
            )

    def _write_boundary(self, field: int, axis: int, left: int) -> None:
        depth, length = self._scheme.depths[axis], self._scheme.shape[axis]
        start, stop = self._box[axis]
        reach = depth * (left + 1)
        for side, kind in enumerate(self._scheme.fields[field].boundaries[axis]):
            is_near = stop + reach > length if side else start < reach
            if not is_near or kind in ("periodic", "none"):
                continue
            window, read = self._state[field], self._tiles.cells_read(field, left)
            for cells, along in _margins(axis, length, depth, side, kind):
                box = tuple(cells if i == axis else (-FAR, FAR) for i in range(len(self._box)))
                if along is None:
                    self.schedule.fill(clipped(read, box), kind, window, axis)
                else:
                    mapping: Mapping = (
                        *self._everything[:axis],
                        along,
                        *self._everything[axis + 1 :],
                    )
                    self.schedule.copy(clipped(read, box), (window, mapping), window)


def _margins(
    axis: int, length: int, depth: int, side: int, kind: Any
) -> Iterator[tuple[tuple[int, int], Along | None]]:
    """Yield cell ranges beyond one end of an axis, each with its source, or None for a constant."""
    if kind != "reflect":
        cells = (length, length + depth) if side else (-depth, 0)
        yield cells, fixed(side * (length - 1)) if kind == "nearest" else None
        return
    # Beyond one length of the axis, the mirror image is mirrored again.
    for done in range(0, depth, length):
        count, mirror = min(length, depth - done), length + done if side else -done
        cells = (mirror, mirror + count) if side else (mirror - count, mirror)
        yield cells, Along(axis, 2 * mirror - 1, -1)
