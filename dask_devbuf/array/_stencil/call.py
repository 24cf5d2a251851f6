"""The entry of `stencil`, for one array or for several fields.

>>> shift = lambda tile: np.roll(tile, 1)
>>> stencil(shift, np.arange(5), depth=1, steps=2, boundary="periodic").compute().tolist()
[3, 4, 0, 1, 2]
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import Array as DaskArray

from dask_devbuf._device.layout import device_dtype
from dask_devbuf._device.storage import check_count
from dask_devbuf._kernels.nodes import DType
from dask_devbuf._kernels.stencil.scheme import Field, Scheme
from dask_devbuf._kernels.stencil.uses_random import draw_seed, may_draw
from dask_devbuf._scheduler.placement import use_placement
from dask_devbuf._scheduler.snapshot import current_client
from dask_devbuf.array._aligning import aligned, as_operands, common_chunks
from dask_devbuf.array._chunks import Chunks, require_known_chunks
from dask_devbuf.array._interop.labels import is_labelled, without_labels
from dask_devbuf.array._interop.planned import keeps_kind
from dask_devbuf.array._io.convert import as_dask
from dask_devbuf.array._stencil import arguments
from dask_devbuf.array._stencil.outcomes import Outcome, infer_outcome
from dask_devbuf.array._stencil.rounds import DTypes, Rounds, count_rounds


@keeps_kind
def stencil(
    func: Callable[..., Any],
    x: Any,
    depth: Any,
    *,
    steps: int = 1,
    boundary: Any = "reflect",
    dtype: Any = None,
) -> Any:
    """Compute the same values as applying ``x.map_overlap(func, depth, boundary)`` *steps* times.

    Parameters
    ----------
    func
        Keeps its input's shape, ignores position and reads at most *depth* cells away, or else
        is refused with a ValueError. Its outer *depth* cells are discarded. It may be given any
        tile, a sample, or a placeholder that traces it.
    x
        An array; or a dict of fields, which are broadcast and aligned. Then *func* takes their
        tiles by name and returns a dict of those that change, and the result has every field.
    depth, boundary
        One value, a tuple with one for each axis, or a dict by axis. A boundary is
        ``"reflect"``, ``"periodic"``, ``"nearest"``, ``"none"``, a constant, or for an axis a
        pair of those, for its two sides. *boundary* may also map field names to such values.
    dtype
        What to cast each step's result to; for fields, a dict with the dtype of each that changes.
        If it is given in that form, *func* is checked on the workers and never called here.
    """
    if not is_labelled(x) and isinstance(x, Mapping):
        arguments.check_labels(x)
        # The result has no labels, so the constant fields must line up by position too.
        x = dict(zip(x, without_labels(list(x.values())), strict=True))
        changed = changed_fields(func, x, depth, steps, boundary, dtype)
        return {name: changed[name] if name in changed else as_dask(x[name]) for name in x}
    x = as_dask(x)
    require_known_chunks(x, "stencil")
    casts = {} if dtype is None else {0: device_dtype(dtype)}
    scheme = _scheme(func, [None], [x], x.chunks, depth, boundary, casts)
    return _build_graph(scheme, [x], x.chunks, steps, casts or None).get(0, x)


@keeps_kind
def changed_fields(
    func: Callable[..., Any],
    fields: Mapping[Any, Any],
    depth: Any,
    steps: int,
    boundary: Any,
    dtype: Any,
) -> dict[str, DaskArray]:
    names, arrays, chunks = _fields(fields)
    casts = _casts(dtype, names)
    scheme = _scheme(func, names, arrays, chunks, depth, boundary, casts)
    declared_dtypes = casts if isinstance(dtype, Mapping) else None
    return {
        names[i]: x for i, x in _build_graph(scheme, arrays, chunks, steps, declared_dtypes).items()
    }


def _fields(fields: Mapping[Any, Any]) -> tuple[list[Any], list[DaskArray], Chunks]:
    if not fields or not all(isinstance(name, str) for name in fields):
        raise TypeError("stencil needs at least one field, and strings as the fields' names")
    arrays = as_operands(
        [np.asarray(x) if np.isscalar(x) else x for x in fields.values()], "stencil"
    )
    try:
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        shapes = ", ".join(f"{name} {x.shape}" for name, x in zip(fields, arrays, strict=True))
        raise ValueError(f"the fields' shapes do not broadcast: {shapes}") from None
    chunks = common_chunks(arrays, shape, range(len(shape)))
    return list(fields), [aligned(x, chunks) for x in arrays], chunks


def _casts(dtype: Any, names: list[Any]) -> dict[int, DType]:
    if not isinstance(dtype, Mapping):
        return {} if dtype is None else dict.fromkeys(range(len(names)), device_dtype(dtype))
    if unknown := [name for name in dtype if name not in names]:
        raise ValueError(f"dtype names {unknown[0]!r}, which is not a field")
    return {i: device_dtype(dtype[name]) for i, name in enumerate(names) if name in dtype}


def _scheme(
    func: Callable[..., Any],
    names: list[Any],
    arrays: list[DaskArray],
    chunks: Chunks,
    depth: Any,
    boundary: Any,
    casts: dict[int, DType],
) -> Scheme:
    shape = tuple(map(sum, chunks))
    depths = arguments.depths_of(depth, shape)
    boundaries = arguments.boundaries_of(boundary, names, len(shape))
    fields = []
    for i, (name, x) in enumerate(zip(names, arrays, strict=True)):
        lengths = (None,) * (len(shape) - x.ndim) + x.shape
        spans = tuple(own == length for own, length in zip(lengths, shape, strict=True))
        fields.append(Field(name, x.ndim, spans, boundaries[i], casts.get(i)))
    axes = zip(depths, chunks, shape, strict=True)
    whole = tuple(not cells and length in lengths for cells, lengths, length in axes)
    scheme = Scheme(func, shape, depths, whole, tuple(fields))
    arguments.check_bare_sides(scheme)
    arguments.check_operands(func)
    return scheme


def _build_graph(
    scheme: Scheme,
    arrays: list[DaskArray],
    chunks: Chunks,
    steps: int,
    declared_dtypes: dict[int, DType] | None,
) -> dict[int, DaskArray]:
    """Return the changed fields by position. *func* is tried here unless dtypes are declared."""
    if not (steps := check_count("steps", steps)):
        return {}
    if may_draw(scheme.func):
        scheme = replace(scheme, seed=(0, *draw_seed(scheme.func)))
    count_rounds(scheme, chunks, steps)
    outcomes: list[Outcome] = []

    @functools.cache
    def changes(dtypes: DTypes) -> dict[int, DType]:
        arguments.check_constants(scheme, dtypes)
        outcomes.append(
            infer_outcome(scheme, dtypes, chunks)
            if declared_dtypes is None
            else Outcome(declared_dtypes, False)
        )
        return outcomes[-1].dtypes

    def dtypes_after(dtypes: DTypes, count: int) -> DTypes:
        for _ in range(count):
            before, dtypes = dtypes, tuple(changes(dtypes).get(i, d) for i, d in enumerate(dtypes))
            if dtypes == before:
                break
        return dtypes

    first = tuple(device_dtype(x.dtype) for x in arrays)
    if not changes(first):
        return {}
    dtypes_after(first, steps)
    scheme = replace(scheme, is_checked=all(outcome.is_checked for outcome in outcomes))
    if client := current_client():
        use_placement(client)
    return Rounds(scheme, arrays, chunks, list(changes(first))).build(steps, first, dtypes_after)
