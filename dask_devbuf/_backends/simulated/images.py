"""Gives dask-image filters for simulated arrays, as cupyx gives it filters for CuPy's."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dask_devbuf._backends.simulated.array import SimulatedArray


@dataclass(frozen=True)
class Filter:
    """One of SciPy's, which takes only simulated arrays."""

    func: Callable[..., Any]

    def __call__(self, image: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(image, SimulatedArray):
            raise TypeError(f"{self.func.__name__}: the image must be a device array")
        return image._call(self.func, (image, *args), kwargs)


def _choose(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    func = stock(*args, **kwargs)
    takes_image = func.__module__.startswith("scipy.") and "structure" not in func.__name__
    return Filter(func) if takes_image else func


@functools.cache
def register() -> None:
    for name in ("ndfilters", "ndinterp", "ndmorph"):
        module = importlib.import_module(f"dask_image.dispatch._dispatch_{name}")
        for dispatcher in vars(module).values():
            if isinstance(dispatcher, module.Dispatcher):
                stock = dispatcher.dispatch(np.ndarray)
                dispatcher.register(SimulatedArray, functools.partial(_choose, stock))
