"""Lines xarray's arrays up by the names of their dimensions."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np


def is_labelled(x: object) -> bool:
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(x, xarray.Dataset):
        raise TypeError("expected an array, got a Dataset: pick a variable, or use .devbuf")
    return xarray is not None and isinstance(x, xarray.DataArray | xarray.Variable)


def without_labels(arrays: Sequence[Any]) -> list[Any]:
    """*arrays*, with xarray's replaced by their data, transposed to broadcast by position."""
    labelled = [x for x in arrays if is_labelled(x)]
    if not labelled:
        return list(arrays)
    _require_same_labels(labelled)
    dims = common_dims(labelled)
    return [_laid_out(x, dims) if is_labelled(x) else x for x in arrays]


def _require_same_labels(arrays: list[Any]) -> None:
    sizes: dict[Hashable, int] = {}
    indexes: dict[Hashable, Any] = {}
    for x in arrays:
        differing = [dim for dim, size in x.sizes.items() if sizes.setdefault(dim, size) != size]
        for name, index in getattr(x, "indexes", {}).items():
            if not indexes.setdefault(name, index).equals(index):
                differing.append(name)
        if differing:
            raise ValueError(
                f"the arrays differ in their labels or lengths on the dimension "
                f"{differing[0]!r}: call xarray.align first"
            )


def common_dims(arrays: list[Any]) -> list[Hashable]:
    """All the dimensions, ordered as in the first array that has them all, or as they appear."""
    dims = list(dict.fromkeys(dim for x in arrays for dim in x.dims))
    return next((list(x.dims) for x in arrays if x.ndim == len(dims)), dims)


def _laid_out(x: Any, dims: list[Hashable]) -> Any:
    data = x.transpose(*(dim for dim in dims if dim in x.dims)).data
    if x.ndim in (0, len(dims)):
        return data
    return data[tuple(slice(None) if dim in x.dims else np.newaxis for dim in dims)]
