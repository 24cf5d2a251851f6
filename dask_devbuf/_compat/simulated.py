"""Gives the simulated array what other libraries keep for CuPy's by name."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Any

import numpy as np

from dask_devbuf._backends.simulated.array import OnDevice, SimulatedArray
from dask_devbuf._compat.patches import Patch


@functools.cache
def patch_scipy_linalg() -> None:
    """Dask takes these functions from cupyx. This is never undone."""
    Patch.SCIPY_LINALG.wrap_everywhere(ExitStack(), _scipy_linalg)


def _scipy_linalg(stock: Callable[..., Any], name: str, *args: Any, **kwargs: Any) -> Any:
    if isinstance(args[0], SimulatedArray):
        return OnDevice(getattr(importlib.import_module("scipy.linalg"), name))(*args, **kwargs)
    return stock(name, *args, **kwargs)


@functools.cache
def register_image_filters() -> None:
    """dask-image takes its filters from cupyx."""
    for name in ("ndfilters", "ndinterp", "ndmorph") if find_spec("dask_image") else ():
        module = importlib.import_module(f"dask_image.dispatch._dispatch_{name}")
        for dispatcher in vars(module).values():
            if isinstance(dispatcher, module.Dispatcher):
                stock = dispatcher.dispatch(np.ndarray)
                dispatcher.register(SimulatedArray, functools.partial(_image_filter, stock))


def _image_filter(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    func = stock(*args, **kwargs)
    takes_image = func.__module__.startswith("scipy.") and "structure" not in func.__name__
    return OnDevice(func) if takes_image else func


@functools.cache
def patch_xarray() -> None:
    """xarray calls ``get`` on CuPy's arrays where it needs NumPy's. This is never undone."""
    if find_spec("xarray"):
        Patch.XARRAY_TO_NUMPY.wrap_everywhere(ExitStack(), _to_numpy)


def _to_numpy(stock: Callable[..., Any], data: Any, **options: Any) -> Any:
    if isinstance(getattr(data, "_meta", None), SimulatedArray):
        data = data.compute(**options)
    return data.get() if isinstance(data, SimulatedArray) else stock(data, **options)
