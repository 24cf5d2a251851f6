"""Plans the kernels of a launch: one, or for a long reduction more that merge partial results."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from dask_devbuf._kernels.cuda.form import PACK_BYTES, Access, Form
from dask_devbuf._kernels.cuda.geometry import Geometry, needs_wide_indices
from dask_devbuf._kernels.cuda.grid import Grid, count_items, map_grid, reduction_grid
from dask_devbuf._kernels.cuda.items import Items, items_of, single_elements
from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.ops import InputPart, Op
from dask_devbuf._kernels.program import Program, Reduction, passing
from dask_devbuf._kernels.target import Loop

#: CUDA's limits, on every GPU and driver.
MOST_PARAMETER_BYTES = 4096
MOST_BLOCKS = 2**31 - 1
PLANS_KEPT = 1024


class Stage(NamedTuple):
    """One kernel of a launch. Each after the first reads the partial results of the one before."""

    form: Form
    blocks: int
    geometry: Any
    #: Where in the scratch memory its outputs start, in bytes. The last stage has none there.
    partials: tuple[int, ...]


class Plan(NamedTuple):
    stages: tuple[Stage, ...]
    scratch_bytes: int


@functools.lru_cache(maxsize=PLANS_KEPT)
def plan_of(
    program: Program, loops: tuple[Loop, ...], misalignments: tuple[int, ...], flushes: bool
) -> Plan:
    """Plan a launch. *misalignments* are the arrays' addresses modulo `PACK_BYTES`."""
    if any(loop.length == 0 and not loop.reduced for loop in loops):
        return Plan((), 0)
    items = items_of(program, _in_elements(program, loops, misalignments), misalignments)
    if not program.reduction:
        return Plan((_stage(program, items, map_grid(items), flushes),), 0)

    stages: list[Stage] = []
    scratch_bytes = 0
    while (grid := reduction_grid(items, merges_partials=bool(stages))).parts > 1:
        reduction = program.reduction
        assert reduction is not None
        dtypes = reduction.empty.result_dtypes
        results, _ = count_items(items.loops)
        starts = []
        for dtype in dtypes:
            starts.append(scratch_bytes)
            scratch_bytes += -(-grid.parts * results * dtype.itemsize // PACK_BYTES) * PACK_BYTES
        writing, reading = _by_way_of_partials(items, len(program.inputs), len(dtypes), grid.parts)
        stages.append(_stage(_unfinished(program, reduction), writing, grid, flushes, starts))
        program = _merging(reduction, program.outputs)
        items = single_elements(program, reading)
    return Plan((*stages, _stage(program, items, grid, flushes)), scratch_bytes)


def _in_elements(
    program: Program, loops: Sequence[Loop], misalignments: Sequence[int]
) -> list[Loop]:
    """Return the loops innermost first, with strides in elements and at least one kept loop."""
    sizes = [dtype.itemsize for dtype in (*program.inputs, *program.outputs)]
    for numbers in (misalignments, *(loop.strides for loop in loops)):
        if any(number % size for number, size in zip(numbers, sizes, strict=True)):
            raise CannotFuse("unaligned array")
    converted = [
        Loop(length, tuple(s // size for s, size in zip(strides, sizes, strict=True)), reduced)
        for length, strides, reduced in reversed(loops)
    ]
    if all(loop.reduced for loop in loops):
        converted.append(Loop(1, (0,) * len(sizes), False))
    return converted


def _unfinished(program: Program, reduction: Reduction) -> Program:
    """Return a program that writes the reduction's state, with an output for each field."""
    dtypes = reduction.empty.result_dtypes
    unfinished = reduction._replace(finish=passing(Op.ARGUMENT, dtypes, range(len(dtypes))))
    return program._replace(outputs=dtypes, reduction=unfinished)


def _merging(reduction: Reduction, outputs: tuple[DType, ...]) -> Program:
    """Return a program that merges states. It omits the body, so many programs share its kernel."""
    dtypes = reduction.empty.result_dtypes
    body = passing(Op.INPUT, dtypes, [InputPart(array, 0) for array in range(len(dtypes))])
    return Program(dtypes, (), outputs, body, reduction._replace(add=reduction.merge))


def _by_way_of_partials(
    items: Items, inputs: int, fields: int, parts: int
) -> tuple[Items, list[Loop]]:
    """Return *items* changed to write partial results, and the next stage's loops over those.

    Each of a state's *fields* has an array, with all results of one part side by side.
    """
    writing: list[Loop] = []
    reading: list[Loop] = []
    stride = 1
    for length, strides, reduced in items.loops:
        partial = (0 if reduced else stride,) * fields
        writing.append(Loop(length, strides[:inputs] + partial, reduced))
        if not reduced:
            reading.append(Loop(length, partial + strides[inputs:], False))
            stride *= length
    outputs = len(items.accesses) - inputs
    reading.append(Loop(parts, (stride,) * fields + (0,) * outputs, True))
    packed = items.states > 1 and not items.tiled
    accesses = items.accesses[:inputs] + (Access.PACKED if packed else Access.STRIDED,) * fields
    return items._replace(loops=tuple(writing), accesses=accesses), reading


def _stage(
    program: Program, items: Items, grid: Grid, flushes: bool, partials: Sequence[int] = ()
) -> Stage:
    counted = items.counted()
    order = sorted(range(len(counted)), key=lambda position: counted[position].reduced)
    reduced_loops = sum(loop.reduced for loop in counted)
    columns = items.loops[0]
    rows = items.loops[1] if items.tiled else columns
    results = math.prod(loop.length for loop in items.loops if not loop.reduced)
    between_parts = (0,) * len(program.inputs) + (results,) * len(program.outputs)
    geometry = Geometry(
        *count_items(counted),
        columns=columns.length,
        rows=rows.length,
        lanes=grid.lanes,
        groups=grid.groups,
        span=grid.span,
        across=columns.strides,
        down=rows.strides,
        between_parts=between_parts,
        loops=tuple(counted[position] for position in order),
    )
    form = Form(
        program,
        items.accesses,
        items.width,
        items.depth,
        items.states,
        kept_loops=len(counted) - reduced_loops,
        reduced_loops=reduced_loops,
        tile_loops=(order.index(0), order.index(1)) if items.tiled else None,
        has_tail=items.has_tail,
        wide=needs_wide_indices(items.loops),
        flushes_denormals=flushes,
    )
    argument = geometry.as_argument(form.wide)
    # With its padding, no other parameter takes more than 8 bytes.
    if 8 * (len(items.accesses) + len(program.scalars)) + argument.nbytes > MOST_PARAMETER_BYTES:
        raise CannotFuse("too many operands")
    if grid.groups * grid.parts > MOST_BLOCKS:
        raise CannotFuse("too many elements")
    return Stage(form, grid.groups * grid.parts, argument, tuple(partials))
