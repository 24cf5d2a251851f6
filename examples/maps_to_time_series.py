"""Turn daily maps into a time series for each place, on four times the data that the pools hold."""

import tempfile

import click
import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client

import dask_devbuf as db
import dask_devbuf.xarray

DAYS = 128


def make_maps(path, side):
    """Write a Zarr store with one chunk for each day, as a weather model does."""
    noise = da.random.default_rng(0).normal(size=(DAYS, side, side), chunks=(1, -1, -1))
    season = 10 * np.sin(np.arange(DAYS) / DAYS * 2 * np.pi)[:, None, None]
    maps = xr.Dataset({"temperature": (("time", "y", "x"), noise + season)})
    maps.to_zarr(path, consolidated=False)
    return maps.nbytes


@click.command(help=__doc__)
@click.option("--side", default=512, help="The side of each map.")
def main(side):
    with tempfile.TemporaryDirectory() as folder:
        nbytes = make_maps(f"{folder}/maps.zarr", side)
        maps = xr.open_zarr(f"{folder}/maps.zarr", consolidated=False).temperature

        with (
            db.local_cluster(n_workers=2, pool_limit=nbytes // 8) as cluster,
            Client(cluster) as client,
        ):
            series = maps.devbuf.to_device().devbuf.rechunk(time=-1, y=side // 8, x=side // 16)
            result = (series - series.mean("time")).drop_encoding()
            result.to_dataset(name="anomaly").to_zarr(f"{folder}/series.zarr", consolidated=False)
            print(db.report(client))

        written = xr.open_zarr(f"{folder}/series.zarr", consolidated=False).anomaly
        expected = maps.values
        np.testing.assert_allclose(written.values, expected - expected.mean(axis=0), atol=1e-9)
        print(f"The anomalies match NumPy's, in chunks of {written.data.chunksize}.")


if __name__ == "__main__":
    main()
