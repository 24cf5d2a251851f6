"""Gives the simulated array what other libraries keep for CuPy's by name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import numpy as np
from dask import is_dask_collection

from dask_devbuf._backends.simulated.array import OnDevice, SimulatedArray
from dask_devbuf._compat.patches import Patch


@functools.cache
def patch_for_graphs() -> None:
    """For a process that builds graphs of simulated arrays. This is never undone."""
    lasting = ExitStack()
    patch_scipy_linalg(lasting)
    if find_spec("xarray"):
        Patch.XARRAY_TO_NUMPY.wrap_everywhere(lasting, _to_numpy)
    # A user's own module can have that name.
    if (spec := find_spec("dask_image")) and spec.submodule_search_locations:
        _register_image_filters()


def patch_scipy_linalg(undo: ExitStack) -> None:
    """Dask takes these functions from cupyx."""
    Patch.SCIPY_LINALG.wrap(undo, _scipy_linalg)


def _scipy_linalg(stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], SimulatedArray):
        return OnDevice(getattr(importlib.import_module("scipy.linalg"), name))(*args, **kwargs)
    return stock(name, *args, **kwargs)


def _register_image_filters() -> None:
    """dask-image takes its filters from cupyx."""
    for name in ("ndfilters", "ndinterp", "ndmorph"):
        module = importlib.import_module(f"dask_image.dispatch._dispatch_{name}")
        for dispatcher in vars(module).values():
            if isinstance(dispatcher, module.Dispatcher):
                stock = dispatcher.dispatch(np.ndarray)
                dispatcher.register(SimulatedArray, functools.partial(_image_filter, stock))


def _image_filter(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    func = stock(*args, **kwargs)
    takes_image = func.__module__.startswith("scipy.") and "structure" not in func.__name__
    return OnDevice(func) if takes_image else func


def _to_numpy(stock: Callable[..., Any], data: Any, **options: Any) -> Any:
    """xarray calls ``get`` on CuPy's arrays where it needs NumPy's."""
    if is_dask_collection(data):
        data = data.compute(**options)
    return data.get() if isinstance(data, SimulatedArray) else stock(data, **options)
