"""Importing this module gives xarray's Datasets and DataArrays the accessor ``.devbuf``."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike

import dask_devbuf.array as dba
from dask_devbuf._backends.cuda_rules import has_kernels
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._compat.xarray import held_by
from dask_devbuf.array._automatic import chunks_for_store
from dask_devbuf.array._chunks import on_host
from dask_devbuf.array._interop.labels import common_dims, without_labels
from dask_devbuf.array._stencil.call import changed_fields

__all__: list[str] = []

_Labelled = TypeVar("_Labelled", xr.Dataset, xr.DataArray)


class _Accessor(Generic[_Labelled]):
    """The shared methods. Each returns a new object, with the same attributes and encoding."""

    def __init__(self, labelled: _Labelled) -> None:
        self._labelled: _Labelled = labelled

    def to_device(self) -> _Labelled:
        """Move the numeric data variables to the device. Coordinates and scalars do not move."""
        return self._map(_to_device, coords=False)

    def to_host(self) -> _Labelled:
        """Give every chunked variable NumPy chunks, and make every computed one a NumPy array."""
        return self._map(_to_host, coords=True)

    def rechunk(self, chunks: Mapping[Hashable, Any] | None = None, **dims: Any) -> _Labelled:
        """Move the data to the device, and rechunk it along the named dimensions."""
        wanted: dict[Any, Any] = dict(chunks or {}) | dims
        _require_dims(wanted, self._labelled.dims)

        def rechunk(variable: xr.Variable) -> Any:
            own = {dim: wanted[dim] for dim in variable.dims if dim in wanted}
            if _belongs_on_device(variable):
                by_axis = {variable.get_axis_num(dim): size for dim, size in own.items()}
                data = variable.data if variable.chunks and own else _to_device(variable)
                return dba.rechunk(data, by_axis)
            return variable.chunk(own).data if variable.chunks else None

        result = self._map(rechunk, coords=False)
        # Rechunk the coordinates too: xarray's `chunks` raises if the variables disagree.
        for name, coordinate in self._labelled.coords.items():
            if coordinate.chunks and (own := wanted.keys() & coordinate.dims):
                sizes = _chunk_sizes(result)
                chunked = coordinate.variable.chunk({d: sizes.get(d, wanted[d]) for d in own})
                result.coords[name].variable.data = chunked.data
        return result

    def _map(self, new_data: Callable[[xr.Variable], Any], *, coords: bool) -> _Labelled:
        """Copy the object, replacing each variable's data by *new_data*'s result unless None."""
        result = self._labelled.copy(deep=False)
        variables = _data_variables(result)
        if coords:
            variables += [result.coords[name].variable for name in result.coords]
        for variable in variables:
            if (data := _keeping_units(new_data, variable)) is not None:
                variable.data = data
        return result


@xr.register_dataset_accessor("devbuf")  # type: ignore[no-untyped-call]
class _DatasetAccessor(_Accessor[xr.Dataset]):
    def stencil(
        self,
        func: Callable[..., Any],
        depth: Any,
        *,
        steps: int = 1,
        boundary: Any = "reflect",
        dtype: Any = None,
    ) -> xr.Dataset:
        """`dask_devbuf.array.stencil`, with *depth* and *boundary* by the dimensions' names.

        The fields are the variables and coordinates that *func* names. If it takes ``**fields``,
        so are all the data variables.
        """
        dataset, names = self._labelled, self._fields_of(func)
        variables = {name: dataset.variables[name].to_base_variable() for name in names}
        dims = common_dims(list(variables.values()))
        for name in dataset.data_vars.keys() & names:
            if (data := _to_device(variables[name])) is not None and not variables[name].chunks:
                variables[name].data = data
        if isinstance(boundary, Mapping) and boundary.keys() & set(names).difference(dims):
            boundary = {name: _by_axis(value, dims) for name, value in boundary.items()}
        else:
            boundary = _by_axis(boundary, dims)
        given = dict(zip(names, without_labels(list(variables.values())), strict=True))
        changed = changed_fields(func, given, _by_axis(depth, dims), steps, boundary, dtype)
        result = dataset.copy(deep=False)
        for name, data in changed.items():
            if name not in dataset.data_vars:
                raise ValueError(f"func returned {name!r}, but a coordinate cannot change")
            own = dataset.variables[name]
            stepped = xr.Variable(dims[len(dims) - data.ndim :], data)
            stepped = stepped.isel({dim: 0 for dim in stepped.dims if dim not in own.dims})
            result.variables[name].data = stepped.transpose(*own.dims).data
        return result

    def _fields_of(self, func: Callable[..., Any]) -> list[Any]:
        dataset, parameters = self._labelled, inspect.signature(func).parameters.values()
        wanted: set[Any] = {each.name for each in parameters}
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            wanted.update(dataset.data_vars)
        if isinstance(func, functools.partial):
            wanted -= func.keywords.keys()
        # Keep the dataset's order: the tiles' axes follow it, and must not depend on func.
        if not (
            names := [name for name in (*dataset.data_vars, *dataset.coords) if name in wanted]
        ):
            known = ", ".join(map(repr, dataset.data_vars))
            raise ValueError(f"func must name its fields, which can be {known}")
        return names


@xr.register_dataarray_accessor("devbuf")  # type: ignore[no-untyped-call]
class _DataArrayAccessor(_Accessor[xr.DataArray]):
    def stencil(
        self,
        func: Callable[[Any], Any],
        depth: Any,
        *,
        steps: int = 1,
        boundary: Any = "reflect",
        dtype: DTypeLike | None = None,
    ) -> xr.DataArray:
        """`dask_devbuf.array.stencil`, with *depth* and *boundary* by the dimensions' names."""
        array = self._labelled
        data = array.data if array.chunks else self.to_device().data
        depth, boundary = _by_axis(depth, array.dims), _by_axis(boundary, array.dims)
        result = dba.stencil(func, data, depth, steps=steps, boundary=boundary, dtype=dtype)
        return array.copy(deep=False, data=result)


def _keeping_units(new_data: Callable[[xr.Variable], Any], variable: xr.Variable) -> Any:
    """Call *new_data*. A pint quantity is unwrapped first, and its units are put back after."""
    pint, held = sys.modules.get("pint"), held_by(variable)
    if not (pint and isinstance(held, pint.Quantity)):
        return new_data(variable)
    data = new_data(xr.Variable(variable.dims, held.magnitude))
    return None if data is None else type(held)(data, held.units)


def _require_dims(names: Iterable[Hashable], dims: Collection[Hashable]) -> None:
    if unknown := [name for name in names if name not in dims]:
        raise ValueError(f"there is no dimension {unknown[0]!r}, only {', '.join(map(repr, dims))}")


def _by_axis(option: Any, dims: Sequence[Hashable]) -> Any:
    if not isinstance(option, Mapping):
        return option
    _require_dims(option, dims)
    return {dims.index(dim): value for dim, value in option.items()}


def _data_variables(labelled: xr.Dataset | xr.DataArray) -> list[xr.Variable]:
    if isinstance(labelled, xr.DataArray):
        return [labelled.variable]
    return [labelled.variables[name] for name in labelled.data_vars]


def _chunk_sizes(labelled: xr.Dataset | xr.DataArray) -> dict[Any, Any]:
    return {dim: n for x in _data_variables(labelled) for dim, n in x.chunksizes.items()}


def _belongs_on_device(variable: xr.Variable) -> bool:
    is_numeric = hasattr(variable.dtype, "char") and has_kernels(variable.dtype)
    return is_numeric and bool(variable.ndim or variable.chunks is not None)


def _to_device(variable: xr.Variable) -> Any:
    if not _belongs_on_device(variable):
        return None
    if variable.chunks is not None or _computed_on_device(variable):
        return dba.asarray(variable.data)
    # Chunk the variable first, since `variable.data` would read a whole file into the client.
    preferred = variable.encoding.get("preferred_chunks", {})
    units = variable.encoding.get("shards") or [preferred.get(dim, 1) for dim in variable.dims]
    stored = tuple(units) if len(units) == variable.ndim else None
    chunks = chunks_for_store("auto", variable.shape, variable.dtype, stored)
    base = variable.to_base_variable()
    return dba.asarray(base.chunk(dict(zip(variable.dims, chunks, strict=True))).data)


def _to_host(variable: xr.Variable) -> Any:
    if variable.chunks is not None:
        # Dates can be on the device too, if the user has put them there.
        can_be_there = isinstance(variable.dtype, np.dtype) and not variable.dtype.hasobject
        return dba.to_host(variable.data) if can_be_there else None
    return on_host(variable.data) if _computed_on_device(variable) else None


def _computed_on_device(variable: xr.Variable) -> bool:
    return backend_of(held_by(variable)) is not None
