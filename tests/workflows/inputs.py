"""The names that the calls use."""

from contextlib import contextmanager

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import scipy.fft
import xarray as xr
import zarr
from dask.array import stats
from dask_image import ndfilters, ndfourier, ndinterp, ndmeasure, ndmorph

MODULES = {"da": da, "np": np, "xr": xr, "h5py": h5py, "scipy": scipy, "stats": stats, "zarr": zarr}
MODULES |= {
    m.__name__.split(".")[1]: m for m in (ndfilters, ndfourier, ndinterp, ndmeasure, ndmorph)
}
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


@contextmanager
def _on_threads():
    """Dask cannot send these open files to a cluster, whatever the chunks."""
    with dask.config.set(scheduler="threads"):
        yield


def names(place, path):
    """*place* is given each Dask array, and puts its chunks where they are to be."""
    random = np.random.default_rng(0).random

    def chunked(values, chunks=4):
        return place(da.from_array(values, chunks))

    gaps = random((12, 8))
    gaps[[1, 5, 10], [0, 3, 6]] = np.nan
    square = random((8, 8))
    temperature = 270 + 20 * random((24, 4, 6))
    temperature[[2, 9, 17], [0, 1, 3], [1, 4, 5]] = np.nan
    grid = {"lat": [-30.0, -10, 10, 30], "lon": np.arange(0.0, 360, 60)}
    coords = {"time": pd.date_range("2000", periods=24, freq="MS"), **grid}
    fields = {"t": temperature, "rain": 3 * random((24, 4, 6))}
    ds = xr.Dataset({k: (list(coords), chunked(v, (8, 4, 3))) for k, v in fields.items()}, coords)
    return MODULES | {
        "PACKED": PACKED,
        "path": str(path),
        "threads": _on_threads(),
        # Dask arrays, and xarray objects that hold them.
        "x": chunked(random((12, 8))),
        "y": chunked(random((12, 8))),
        "v": chunked(random(12)),
        "n": chunked((12 * random((12, 8))).astype(int)),
        "gaps": chunked(gaps),
        "square": chunked(square @ square.T + np.eye(8)),
        "image": chunked(random((32, 32)), 16),
        "labels": chunked((3 * random((32, 32))).astype(int), 16),
        "ds": ds,
        "t": ds.t,
        # These stay in NumPy.
        "row": random(8),
        "mask": random((12, 8)) > 0.5,
        "climate": xr.DataArray(280 + random((4, 6)), grid),
        "region": xr.DataArray(np.arange(24).reshape(4, 6) // 5 % 3, grid, name="region"),
    }
