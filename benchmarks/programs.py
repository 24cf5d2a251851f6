"""Ordinary Dask and xarray programs, with no call into dask-devbuf.

Each maps two arrays of one shape to a third. Unless they are images, one value in twenty of the
first is NaN.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import dask.array as da
import numpy as np

Program = Callable[[da.Array, da.Array], da.Array]


def labelled(x: da.Array) -> Any:
    # Imported late, so that the other benchmarks run without it.
    return importlib.import_module("xarray").DataArray(x, dims=("time", "cell"))


def _arc(x: da.Array, y: da.Array) -> da.Array:
    a, b = y, 1 - y
    haversine = 0.4 * np.sin(a / 2) ** 2 + 0.5 * np.cos(a) * np.cos(b) * np.sin(b / 2) ** 2
    return (2 * np.arcsin(np.sqrt(haversine))).mean()


def _clean(x: da.Array, y: da.Array) -> da.Array:
    return labelled(x).where(labelled(y) > 0.2).fillna(0).clip(0.1, 0.9).astype("f4").data


def _clean_without_fillna(x: da.Array, y: da.Array) -> da.Array:
    """The same steps. xarray's fillna gives CuPy a 0-d NumPy array, which it refuses."""
    kept = labelled(x).where(labelled(y) > 0.2).data
    return labelled(da.where(~da.isnan(kept), kept, 0)).clip(0.1, 0.9).astype("f4").data


def _corr(x: da.Array, y: da.Array) -> da.Array:
    return importlib.import_module("xarray").corr(labelled(x), labelled(y), "time").data


def _weighted_mean(x: da.Array, y: da.Array) -> da.Array:
    return labelled(x).weighted(labelled(y).isel(time=0)).mean("cell").data


def _rolling_mean(x: da.Array, y: da.Array) -> da.Array:
    """Of a third of the rows, since the windows make five times the work."""
    return labelled(x[: len(x) // 3]).rolling(time=5).mean().data


def _coarsen(x: da.Array, y: da.Array) -> da.Array:
    return labelled(x).coarsen(time=4, cell=4, boundary="trim").mean().data


def _ensemble_mean(x: da.Array, y: da.Array) -> da.Array:
    """Over members that each have chunks of their own, as when each comes from a file."""
    return da.nanmean(da.stack([x[: len(x) // 2], y[: len(y) // 2]]), axis=0)


def _white_balance(image: da.Array, other: da.Array) -> da.Array:
    return (image * (128 / image.mean(axis=(0, 1)))).clip(0, 255).astype("u1")


def _grey(image: da.Array, other: da.Array) -> da.Array:
    return (0.299 * image[..., 0] + 0.587 * image[..., 1] + 0.114 * image[..., 2]).astype("u1")


#: The programs whose geometric mean is the headline figure.
PROGRAMS: dict[str, Program] = {
    "chain": lambda x, y: ((y * 2 + 1) * y - y * 0.3).sum(),
    "std": lambda x, y: y.std(),
    "zscore": lambda x, y: (y - y.mean(0)) / y.std(0),
    "index": lambda x, y: (x - y) / (x + y),
    "arc": _arc,
    "xarray-mean": lambda x, y: labelled(x).mean("time").data,
    "xarray-std": lambda x, y: labelled(x).std("time").data,
    "xarray-clean": _clean,
    "xarray-corr": _corr,
}

#: What the stock side runs on CUDA, in place of a program that fails there without the plugin.
FOR_STOCK_CUDA: dict[Program, Program] = {_clean: _clean_without_fillna}

#: Further programs, by the kind of array that they take.
MORE_PROGRAMS: dict[str, dict[str, Program]] = {
    "float64": {
        "add": lambda x, y: x + y,
        "transpose": lambda x, y: (y + y.T).sum(),
        "norm": lambda x, y: da.linalg.norm(y),
        "argmax": lambda x, y: da.nanargmax(x, axis=0),
        "cumsum": lambda x, y: y.cumsum(axis=1),
        "third-moment": lambda x, y: da.moment(y, 3, axis=0),
        "ensemble-mean": _ensemble_mean,
        "xarray-max": lambda x, y: labelled(x).max("time").data,
        "xarray-count": lambda x, y: labelled(x).count("cell").data,
        "xarray-anomaly": lambda x, y: (labelled(x) - labelled(x).mean("time")).data,
        "xarray-weighted": _weighted_mean,
        "xarray-rolling": _rolling_mean,
        "xarray-coarsen": _coarsen,
    },
    "float32": {"float32-rmse": lambda x, y: np.sqrt(da.nanmean((x - y) ** 2, axis=0))},
    "image": {"image-balance": _white_balance, "image-grey": _grey},
}
