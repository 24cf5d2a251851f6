"""Tells a library's code from a user's by where its file lies, since a name can mislead."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

from dask_devbuf._closures import codes_in, is_function

#: This package depends on these, so whichever copy has been imported is the library.
_OURS = "cupy cupy_backends cupyx dask dask_devbuf distributed numpy tlz toolz"
_OTHERS = """bottleneck cftime cytoolz dask_array dask_image flox h5netcdf h5py netCDF4 numba
    numbagg numpy_groupies opt_einsum pandas scipy skimage sortedcontainers xarray zarr"""
_DISTRIBUTIONS = {name: name for name in _OTHERS.split()} | {"skimage": "scikit-image"}
_PACKAGES = frozenset({*_OURS.split(), *_DISTRIBUTIONS, *sys.stdlib_module_names}) - {"__main__"}
#: SciPy holds a copy of uarray, whose types keep their old module's name.
_RENAMED = {"uarray": "scipy._lib._uarray"}
_STANDARD = Path(os.__file__).resolve().parent


def library_module(part: Any) -> str | None:
    """The known library's module that defines *part* or its type; None if it is other code."""
    if is_function(part):
        return _of_function(part)
    if issubclass(type(part), ModuleType):
        return part.__name__ if _is_library(part.__name__, part) else None
    if type(part) is BuiltinFunctionType and part.__module__:
        return _imported(part.__module__)
    return _of_class(part if issubclass(type(part), type) else type(part))


def is_copy(func: Any) -> bool:
    """Whether *func* was pickled by value, or loaded otherwise than by an import."""
    module = sys.modules.get(func.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is not func.__globals__


def _of_function(func: Any) -> str | None:
    # A wrapper can carry another function's ``__module__``.
    name = str(func.__globals__.get("__name__"))
    if not is_copy(func):
        return _imported(name)
    # A copy names a file on the client, so look for its code in the library that is installed here.
    is_found = _is_library(name, None) and _outline(func.__code__) in _outlines_in(name)
    return name if is_found else None


def _of_class(kind: type) -> str | None:
    if not (name := _imported(str(kind.__module__))):
        return None
    if getattr(sys.modules.get(name), "__dict__", {}).get(kind.__qualname__) is kind:
        return name
    methods = [each for each in vars(kind).values() if type(each) is FunctionType]
    return name if all(map(_of_function, methods)) else None


def _imported(name: str) -> str | None:
    name = _RENAMED.get(name, name)
    return name if _is_library(name, None) else None


def _is_library(name: str, module: Any) -> bool:
    """Whether *module* is a known library's. None stands for the module that has this *name*."""
    package = name.partition(".")[0]
    if package not in _PACKAGES:
        return False
    if package in _OURS.split():
        return True
    if module is None or name != package:
        module = sys.modules.get(package)
    spec = importlib.util.find_spec(package) if module is None else module.__spec__
    return _is_installed_at(package, spec.origin if spec else None)


@functools.cache
def _is_installed_at(package: str, origin: str | None) -> bool:
    if origin in ("built-in", "frozen"):
        return True
    if origin is None:
        return False
    path = Path(origin)
    folder = (path.parents[1] if path.stem == "__init__" else path.parent).resolve()
    if package not in _DISTRIBUTIONS:
        return folder in (_STANDARD, _STANDARD / "lib-dynload")
    for installed in importlib.metadata.distributions(name=_DISTRIBUTIONS[package]):
        if folder == Path(str(installed.locate_file(""))).resolve() and path.stem == "__init__":
            return True
        # An editable install leaves the files in its checkout.
        source = json.loads(installed.read_text("direct_url.json") or "{}")
        if source.get("dir_info", {}).get("editable"):
            checkout = Path(unquote(urlsplit(source["url"]).path)).resolve()
            if folder.is_relative_to(checkout):
                return True
    return False


def _outline(code: CodeType) -> tuple[object, ...]:
    return code.co_qualname, code.co_names, code.co_varnames


@functools.cache
def _outlines_in(module: str) -> frozenset[tuple[object, ...]]:
    try:
        loader: Any = getattr(importlib.util.find_spec(module), "loader", None)
        return frozenset(map(_outline, codes_in(loader.get_code(module))))
    except (ImportError, AttributeError, ValueError):  # It has no Python source here.
        return frozenset()
