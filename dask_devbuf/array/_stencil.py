"""The graph of `stencil`: rounds of several steps, each after one exchange of halos."""

from __future__ import annotations

import bisect
import itertools
import operator
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray
from dask.base import tokenize
from dask.task_spec import Task, TaskRef
from dask.utils import funcname
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from dask_devbuf._compat.distributed import UnfusedTask
from dask_devbuf._device.layout import device_dtype
from dask_devbuf._device.storage import check_count
from dask_devbuf.array._chunks import (
    Box,
    Graph,
    chunk_boxes,
    edges,
    infer_dtype,
    make_array,
    require_known_chunks,
    shape_of,
)
from dask_devbuf.array._convert import as_dask
from dask_devbuf.array._pieces import assemble, pack
from dask_devbuf.array._placement import HALO, current_client, use_placement
from dask_devbuf.array._planned import keeps_kind
from dask_devbuf.array._sweep import BOUNDARIES, Rule

#: The deepest halo, in cells, by how many axes have one. A deeper halo saves exchanges,
#: but the cells that are computed twice grow with its depth to the power of those axes.
DEEPEST_HALO = {0: 64, 1: 64, 2: 16}
DEEPEST_HALO_BEYOND = 4


@keeps_kind
def stencil(
    func: Callable[[Any], Any],
    x: Any,
    depth: Any,
    *,
    steps: int = 1,
    boundary: Any = "reflect",
    dtype: DTypeLike | None = None,
) -> DaskArray:
    """The values of *steps* rounds of ``x.map_overlap(func, depth, boundary)``.

    Parameters
    ----------
    func
        Keeps its input's shape, ignores position and reads at most *depth* cells away.
        Its outer *depth* cells are discarded, and it may be given any tile.
    depth, boundary
        One value, a tuple with one for each axis, or a dict by axis. A boundary is
        ``"reflect"``, ``"periodic"``, ``"nearest"``, ``"none"`` or a constant.
    dtype
        What to cast each step's result to. By default *func* is tried on a NumPy sample.
    """
    x = as_dask(x)
    require_known_chunks(x, "stencil")
    steps = check_count("steps", steps)
    depths = tuple(map(_depth, _per_axis("depth", depth, x.ndim, 0)))
    boundaries = tuple(map(_boundary, _per_axis("boundary", boundary, x.ndim, "none")))
    for axis, (cells, kind, length) in enumerate(zip(depths, boundaries, x.shape, strict=True)):
        if kind == "reflect" and cells > length > 0:
            raise ValueError(f"depth {cells} cannot be reflected on axis {axis} of length {length}")
    cast = None if dtype is None else device_dtype(dtype)
    rule = Rule(func, x.shape, depths, boundaries, cast)
    if client := current_client():
        use_placement(client)

    rounds = -(-steps // _steps_per_round(x, depths))
    result: DaskArray = x
    for done in range(rounds):
        now = (done + 1) * steps // rounds - done * steps // rounds
        after = _dtype_after(rule, result.dtype, now) if cast is None else cast
        result = _round(rule, result, now, after)
    return result


def _per_axis(option: str, value: Any, ndim: int, default: object) -> list[Any]:
    if isinstance(value, Mapping):
        by_axis = {normalize_axis_index(axis, ndim, option): v for axis, v in value.items()}
        return [by_axis.get(axis, default) for axis in range(ndim)]
    if not isinstance(value, tuple | list):
        return [value] * ndim
    if len(value) > ndim:
        raise ValueError(f"{option} has {len(value)} entries, but the array has {ndim} axes")
    return [*value, *[default] * (ndim - len(value))]


def _depth(value: Any) -> int:
    """A pair, as ``map_overlap`` takes for the two sides, is served by its larger side."""
    sides = value if isinstance(value, tuple) else (value or 0,)
    return max(check_count("depth", side) for side in sides)


def _boundary(value: Any) -> Any:
    if value is None:
        return "none"
    if value not in BOUNDARIES if isinstance(value, str) else not np.isscalar(value):
        raise ValueError(f"boundary={value!r} is not a number or one of {', '.join(BOUNDARIES)}")
    return value


def _steps_per_round(x: DaskArray, depths: tuple[int, ...]) -> int:
    axes = [axis for axis, depth in enumerate(depths) if depth]
    deepest = DEEPEST_HALO.get(len(axes), DEEPEST_HALO_BEYOND)
    allowed = [deepest]
    for axis in axes:
        typical = statistics.median_high(x.chunks[axis]) if x.numblocks[axis] > 1 else 4 * deepest
        allowed.append(min(deepest, typical // 4) // depths[axis])
    return max(1, min(allowed))


def _dtype_after(rule: Rule, dtype: np.dtype[Any], steps: int) -> np.dtype[Any]:
    shape = tuple(2 * depth + 2 for depth in rule.depths)
    dtype = device_dtype(dtype)
    for _ in range(steps):
        before, dtype = dtype, infer_dtype(rule.func, [np.ones(shape, dtype)], shape)
        if dtype == before:
            break
    return dtype


def _round(rule: Rule, x: DaskArray, steps: int, dtype: np.dtype[Any]) -> DaskArray:
    token = tokenize(rule, x, steps, dtype)
    name, halo_name = f"stencil-{funcname(rule.func)}-{token}", HALO + token
    near = [_neighbours(rule, axis, lengths, steps) for axis, lengths in enumerate(x.chunks)]
    tasks: Graph = {}
    for index, box in chunk_boxes(x.chunks):
        key, chunk = (name, *index), TaskRef((x.name, *index))
        if not all(shape_of(box)):
            tasks[key] = Task(key, assemble, box, dtype, ())
            continue
        around = itertools.product(*map(operator.getitem, near, index))
        halos = [TaskRef((halo_name, *other)) for other in around]
        if len(halos) > 1:
            halo = (halo_name, *index)
            tasks[halo] = UnfusedTask(halo, pack, None, [(box, _faces(rule, box, steps))], chunk)
        else:
            halos = []
        # A chunk's own halo is among the inputs so that `placement` can keep the two together.
        tasks[key] = Task(key, rule.sweep, box, steps, dtype, chunk, *halos)
    return make_array(name, tasks, x.chunks, dtype, [x])


def _neighbours(rule: Rule, axis: int, lengths: tuple[int, ...], steps: int) -> list[list[int]]:
    """For each chunk along *axis*, the chunks with cells that it reads, itself included."""
    cuts, total, reach = edges(lengths), sum(lengths), rule.depths[axis] * steps
    found = []
    for start, stop in itertools.pairwise(cuts):
        near: set[int] = set()
        for shift in (-total, 0, total) if rule.boundaries[axis] == "periodic" else (0,):
            first = max(bisect.bisect_right(cuts, start - reach + shift) - 1, 0)
            last = min(bisect.bisect_left(cuts, stop + reach + shift), len(lengths))
            near.update(i for i in range(first, last) if lengths[i])
        found.append(sorted(near))
    return found


def _faces(rule: Rule, box: Box, steps: int) -> list[Box]:
    """The parts of a chunk that other chunks read."""
    faces = []
    for axis, (start, stop) in enumerate(box):
        reach, total = rule.depths[axis] * steps, rule.shape[axis]
        if not reach or stop - start == total:
            continue
        if stop - start <= 2 * reach:
            return [box]
        wraps = rule.boundaries[axis] == "periodic"
        sides = [(start, start + reach)] if wraps or start > 0 else []
        sides += [(stop - reach, stop)] if wraps or stop < total else []
        faces += [(*box[:axis], side, *box[axis + 1 :]) for side in sides]
    return faces
