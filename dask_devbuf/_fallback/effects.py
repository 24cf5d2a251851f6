"""Judges a library's code that has no record: whether it is pure, or writes to files."""

from __future__ import annotations

import functools
import gc
import inspect
import io
import operator
from collections.abc import Sequence
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np
from dask.utils import methodcaller

from dask_devbuf._closures import is_function
from dask_devbuf._fallback.origins import library_module

#: The packages that only compute, and the standard modules that their objects are built from.
_PURE = """bottleneck cftime cupy cupy_backends cupyx cytoolz dask dask_array dask_devbuf dask_image
    flox numba numbagg numpy numpy_groupies opt_einsum pandas scipy skimage sortedcontainers tlz
    toolz xarray
    _abc _collections _collections_abc _datetime _decimal _functools _operator _weakref _weakrefset
    abc builtins cmath collections copy dataclasses datetime decimal enum fractions functools
    inspect itertools math numbers operator re statistics types typing weakref zoneinfo"""
#: The packages, and the parts of those above, that read and write files.
_STORES = """h5netcdf h5py netCDF4 zarr dask.bytes dask.dataframe.io.csv dask.dataframe.io.hdf
    dask.dataframe.io.sql numpy.lib._format_impl numpy.lib._npyio_impl numpy.lib.format
    numpy.lib.npyio pandas.io scipy.io scipy.sparse._matrix_io skimage.io xarray.backends"""
#: Functions and methods that save to a file, though their module is otherwise pure.
_SAVING = """dump tofile to_csv to_excel to_feather to_hdf to_hdf5 to_json to_netcdf to_orc
    to_parquet to_pickle to_sql to_zarr"""
SAVING_NAMES = frozenset(_SAVING.split())
_IMPURE_NAMES = SAVING_NAMES | {
    *("compile", "delattr", "eval", "exec", "input", "next", "open", "print", "setattr"),
    *("load_store_chunk", "memmap", "store"),
}
#: CuPy's versions of these download too, so they do not count as steps on the host.
_NUMPY_SAVES = (np.save, np.savetxt, np.savez, np.savez_compressed)
_BOUND = (MethodType, BuiltinFunctionType, MethodWrapperType)


def _is_within(module: str, names: str) -> bool:
    return f"{module}.".startswith(tuple(f"{name}." for name in names.split()))


@functools.cache
def is_store_module(module: str | None) -> bool:
    return module is not None and _is_within(module, _STORES)


@functools.cache
def _is_pure_module(module: str) -> bool:
    return _is_within(module, _PURE) and not is_store_module(module)


def is_pure(module: str, part: Any) -> bool:
    """Whether *part*, which is of a library's *module*, changes nothing outside its arguments."""
    return _is_pure_module(module) and _name_of(part) not in _IMPURE_NAMES


def _name_of(part: Any) -> object:
    if type(part) is methodcaller:
        return part.method
    if type(part) is operator.methodcaller:
        # A methodcaller has no attribute for its method's name.
        return next(each for each in gc.get_referents(part) if type(each) is str)
    is_named = is_function(part) or isinstance(part, (type, *_BOUND, type(np.ndarray.dump)))
    return part.__name__ if is_named else None


def is_writer(func: Any, args: Sequence[Any]) -> bool:
    """Whether a library's function is called on a file or a store. This must be quick."""
    while type(func) is partial:
        func, args = func.func, (*func.args, *args)
    if type(func) is np.ufunc:
        return False
    name = _name_of(func)
    if type(func) in (methodcaller, operator.methodcaller) or func is operator.setitem:
        owner = args[0] if args else None
    elif type(func) is MethodType:
        owner, func = func.__self__, func.__func__
    else:
        owner = func.__self__ if isinstance(func, _BOUND) else None
    if type(func) is type(np.sum):
        func = inspect.unwrap(func)
    # The module's name rules out nearly every step, before any file is looked at.
    is_stores = is_store_module(getattr(func, "__module__", None))
    if is_stores or name in SAVING_NAMES or _is_store(owner):
        return all(map(library_module, (func, owner)))
    return False


def _is_store(value: object) -> bool:
    return isinstance(value, io.IOBase | PurePath) or is_store_module(type(value).__module__)


def is_numpy_save(func: Any) -> bool:
    while type(func) is partial:
        func = func.func
    return any(func is save for save in _NUMPY_SAVES)
