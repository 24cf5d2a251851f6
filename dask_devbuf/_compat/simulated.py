"""Patches for the simulated backend only, where other libraries test for CuPy by name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
from dask import is_dask_collection

from dask_devbuf._backends.simulated.array import OnDevice, SimulatedArray
from dask_devbuf._compat.patches import Feature, Patch


@functools.cache
def patch_for_graphs() -> None:
    """Patch a process that builds graphs of simulated arrays. This is never undone."""
    lasting = ExitStack()
    patch_scipy_linalg(lasting)
    if Feature.SIMULATED_XARRAY.is_on():
        Patch.XARRAY_TO_NUMPY.wrap_everywhere(lasting, _to_numpy)
    if Feature.SIMULATED_IMAGES.is_on():
        _register_image_filters()


def patch_scipy_linalg(undo: ExitStack) -> None:
    """Have Dask use SciPy's solvers on simulated arrays, as it uses cupyx's on CuPy's."""
    if Feature.SIMULATED_LINALG.is_on():
        Patch.SCIPY_LINALG.wrap(undo, _scipy_linalg)


def _scipy_linalg(stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], SimulatedArray):
        return OnDevice(getattr(importlib.import_module("scipy.linalg"), name))(*args, **kwargs)
    return stock(name, *args, **kwargs)


def _register_image_filters() -> None:
    """Have dask-image use SciPy's filters on simulated arrays, as it uses cupyx's on CuPy's."""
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
    """Download a simulated array, as xarray downloads a CuPy array with ``get``."""
    if is_dask_collection(data):
        data = data.compute(**options)
    return data.get() if isinstance(data, SimulatedArray) else stock(data, **options)
