"""The names that the calls use."""

import functools
import importlib
import re
from contextlib import contextmanager, suppress

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import scipy.fft
import xarray as xr
from dask.array import stats
from dask_image import ndfilters, ndfourier, ndinterp, ndmeasure, ndmorph

MODULES = {"da": da, "np": np, "xr": xr, "h5py": h5py, "scipy": scipy, "stats": stats}
# It is too large for the offline bundle, where the other calls should still run.
with suppress(ModuleNotFoundError):
    MODULES["zarr"] = importlib.import_module("zarr")
MODULES |= {
    m.__name__.split(".")[1]: m for m in (ndfilters, ndfourier, ndinterp, ndmeasure, ndmorph)
}
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


@contextmanager
def _on_threads():
    """Dask cannot send these open files to a cluster, whatever the chunks."""
    with dask.config.set(scheduler="threads"):
        yield


@functools.cache
def _arrays():
    """The NumPy-backed Dask arrays, the Dataset that holds two more, and what stays in NumPy."""
    random = np.random.default_rng(0).random
    gaps = random((12, 8))
    gaps[[1, 5, 10], [0, 3, 6]] = np.nan
    square = random((8, 8))
    chunked = {
        "x": da.from_array(random((12, 8)), 4),
        "y": da.from_array(random((12, 8)), 4),
        "v": da.from_array(random(12), 4),
        "n": da.from_array((12 * random((12, 8))).astype(int), 4),
        "gaps": da.from_array(gaps, 4),
        "square": da.from_array(square @ square.T + np.eye(8), 4),
        "image": da.from_array(random((32, 32)), 16),
        "labels": da.from_array((3 * random((32, 32))).astype(int), 16),
    }

    temperature = 270 + 20 * random((24, 4, 6))
    temperature[[2, 9, 17], [0, 1, 3], [1, 4, 5]] = np.nan
    grid = {"lat": [-30.0, -10, 10, 30], "lon": np.arange(0.0, 360, 60)}
    coords = {"time": pd.date_range("2000", periods=24, freq="MS"), **grid}
    fields = {"t": temperature, "rain": 3 * random((24, 4, 6))}
    ds = xr.Dataset({name: (list(coords), values) for name, values in fields.items()}, coords)

    on_host = {
        "row": random(8),
        "mask": random((12, 8)) > 0.5,
        "climate": xr.DataArray(280 + random((4, 6)), grid),
        "region": xr.DataArray(np.arange(24).reshape(4, 6) // 5 % 3, grid, name="region"),
    }
    return chunked, ds.chunk(time=8, lon=3), on_host


def names(code, place, path):
    """*place* is given each Dask array that *code* names, and puts its chunks where they belong."""
    (chunked, ds, on_host), words = _arrays(), set(re.findall(r"\w+", code))
    # A call may assign to an array, so each gets a copy.
    found = {name: place(x.copy()) for name, x in chunked.items() if name in words}
    if words & {"ds", "t"}:
        ds = ds.copy(data={name: place(ds[name].data.copy()) for name in ds})
        found |= {"ds": ds, "t": ds.t}
    others = {"PACKED": PACKED, "path": str(path), "threads": _on_threads()}
    return MODULES | found | on_host | others
