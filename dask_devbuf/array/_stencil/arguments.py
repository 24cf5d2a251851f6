"""Checks `stencil`'s arguments, and expands them to a value for each field, axis and side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from dask_devbuf._closures import references
from dask_devbuf._device.plain import require_plain
from dask_devbuf._device.storage import check_count
from dask_devbuf._kernels.layout import Shape
from dask_devbuf._kernels.stencil.scheme import BOUNDARIES, Scheme
from dask_devbuf.array._interop.labels import common_dims, is_labelled

#: A halo that is deeper than its axis is made of copies of the array, at most this many.
MOST_COPIES = 4096
#: A function that uses one of these names is assumed to handle masks or units itself.
_UNWRAPPING = frozenset(
    {"filled", "compressed", "mask", "data", "getdata", "getmask", "getmaskarray"}
    | {"magnitude", "m", "m_as", "value", "to_value", "float"}
)

Sides = tuple[Any, Any]


def depths_of(depth: Any, shape: Shape) -> tuple[int, ...]:
    depths = tuple(map(_depth, _per_axis("depth", depth, len(shape), 0)))
    pairs = zip(depths, shape, strict=True)
    copies = math.prod(2 * -(-cells // length) + 1 for cells, length in pairs if 0 < length < cells)
    if copies > MOST_COPIES:
        raise ValueError(
            f"depth={depth!r} is too deep for the shape {shape}: its halo would hold {copies} "
            f"copies of the array, and the limit is {MOST_COPIES}"
        )
    return depths


def _per_axis(option: str, value: Any, ndim: int, default: object) -> list[Any]:
    if isinstance(value, Mapping):
        if unknown := [axis for axis in value if not isinstance(axis, int | np.integer)]:
            raise ValueError(f"{option} has the key {unknown[0]!r} where an axis's number belongs")
        by_axis = {normalize_axis_index(axis, ndim, option): v for axis, v in value.items()}
        if len(by_axis) < len(value):
            raise ValueError(f"{option}={value!r} names an axis twice")
        return [by_axis.get(axis, default) for axis in range(ndim)]
    if not isinstance(value, tuple | list):
        return [value] * ndim
    if len(value) > ndim:
        raise ValueError(
            f"{option} has {len(value)} entries, but the array has {ndim} axes. For the two "
            "sides of an axis, write {axis: (low, high)}."
        )
    return [*value, *[default] * (ndim - len(value))]


def _depth(value: Any) -> int:
    """Return one axis's depth. Of a ``(low, high)`` pair, as in ``map_overlap``, the larger."""
    sides = value if isinstance(value, tuple) else (value or 0,)
    return max(check_count("depth", side) for side in sides)


def boundaries_of(boundary: Any, names: Sequence[Any], ndim: int) -> list[tuple[Sides, ...]]:
    """Expand *boundary* to a ``(low, high)`` pair for each field and axis."""
    by_name = isinstance(boundary, Mapping) and any(isinstance(key, str) for key in boundary)
    if not by_name or names == [None]:
        return [_by_axis(boundary, ndim)] * len(names)
    if unknown := [key for key in boundary if key not in names]:
        raise ValueError(f"boundary names {unknown[0]!r}, but the fields are {', '.join(names)}")
    given = {name: _by_axis(value, ndim) for name, value in boundary.items()}
    others = tuple(
        (_default_side(low for low, _ in pairs), _default_side(high for _, high in pairs))
        for pairs in zip(*given.values(), strict=True)
    )
    return [given.get(name, others) for name in names]


def _default_side(named: Any) -> str:
    """An unnamed field reflects, unless the *named* ones are all "periodic" or all "none"."""
    kinds = {kind if kind in ("periodic", "none") else "reflect" for kind in named}
    return kinds.pop() if len(kinds) == 1 else "reflect"


def _by_axis(boundary: Any, ndim: int) -> tuple[Sides, ...]:
    return tuple(map(_sides, _per_axis("boundary", boundary, ndim, "none")))


def _sides(value: Any) -> Sides:
    is_pair = isinstance(value, tuple | list) and len(value) == 2
    low, high = map(_side, value if is_pair else (value, value))
    if (low == "periodic") != (high == "periodic"):
        raise ValueError(f"boundary={value!r}: an axis is periodic on both sides or on neither")
    return low, high


def _side(value: Any) -> Any:
    if value is None:
        return "none"
    if value not in BOUNDARIES if isinstance(value, str) else not np.isscalar(value):
        raise ValueError(f"boundary={value!r} is not a number or one of {', '.join(BOUNDARIES)}")
    return value


def check_labels(fields: Mapping[Any, Any]) -> None:
    """Raise if a labelled field could also lie on the leading axes of an unlabelled one."""
    labelled = {name: x for name, x in fields.items() if is_labelled(x) and x.ndim}
    if not labelled:
        return
    sizes = {dim: n for x in labelled.values() for dim, n in x.sizes.items()}
    wanted = [sizes[dim] for dim in common_dims(list(labelled.values()))]
    for name, x in fields.items():
        shape = getattr(x, "shape", ())
        if is_labelled(x) or len(shape) <= len(wanted):
            continue
        if any(n > 1 and n in wanted for n in shape[: -len(wanted)]):
            raise ValueError(
                f"the field {name!r} has no dimension names, so it is unclear on which of its axes "
                f"{next(iter(labelled))!r} lies: pass both as DataArrays, or both as plain arrays "
                "that broadcast, such as those that stencil returns"
            )


def check_operands(func: Any) -> None:
    """Refuse masked arrays and units that *func* refers to: assignment to a tile drops them."""
    found = list(references(func))
    if any(isinstance(x, CodeType) and _UNWRAPPING.intersection(x.co_names) for x in found):
        return
    for x in found:
        has_units = hasattr(type(x), "units") or hasattr(type(x), "unit")
        if has_units or (isinstance(x, np.ma.MaskedArray) and x is not np.ma.masked):
            require_plain(x, "an array that func refers to")


def check_bare_sides(scheme: Scheme) -> None:
    """Require "none" on a side for all fields or for no field, so that their tiles line up."""
    for axis in range(len(scheme.shape)):
        for side in (0, 1):
            if len({pair[side] == "none" for pair in scheme.sides(axis)}) > 1:
                raise ValueError(
                    f"on axis {axis}, the boundary 'none' must be that of every field or of none"
                )


def check_constants(scheme: Scheme, dtypes: Sequence[np.dtype[Any]]) -> None:
    for field, dtype in zip(scheme.fields, dtypes, strict=True):
        for sides, depth, spans in zip(field.boundaries, scheme.depths, field.spans, strict=True):
            for value in sides if depth and spans else ():
                if not isinstance(value, str) and not _can_hold(dtype, value):
                    whose = "the array" if field.name is None else f"the field {field.name!r}"
                    raise ValueError(
                        f"boundary={value!r} does not fit {dtype}, the dtype of {whose}: "
                        "call astype on it first"
                    )


def _can_hold(dtype: np.dtype[Any], value: Any) -> bool:
    """Whether *dtype* can represent *value*. A float dtype may round it."""
    try:
        with np.errstate(over="raise", invalid="raise"):
            cell = np.array(
                value if np.imag(value) or dtype.kind in "mM" else np.real(value), dtype
            )
    except (TypeError, ValueError, ArithmeticError):
        return False
    return dtype.kind not in "biu" or bool(cell == value)
