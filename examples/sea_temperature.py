"""A monthly climatology of the sea's surface and its weighted anomalies, from Zarr to Zarr.

The data is the Met Office's OSTIA analysis of the tropics, from the package iris-sample-data:
British Crown copyright, under the Open Government Licence.
"""

import tempfile

import click
import iris_sample_data
import numpy as np
import xarray as xr
from distributed import Client


def write_source(path, degrees):
    """The sample is coarse, so interpolate it. OSTIA's own grid has steps of 0.05 degrees."""
    sample = xr.load_dataset(f"{iris_sample_data.path}/ostia_monthly.nc")
    sst = sample.surface_temperature.reset_coords(drop=True).drop_encoding().chunk(time=12)
    grid = {name: np.arange(sst[name].min(), sst[name].max(), degrees) for name in sst.dims[1:]}
    sst = sst.interp(grid).astype("float32").chunk(longitude=1800)
    sst.to_dataset(name="sst").to_zarr(path, mode="w", consolidated=False)


def analyse(sea):
    by_month = sea.sst.groupby("time.month")
    climatology = by_month.mean()
    anomaly = by_month - climatology
    area = np.cos(np.deg2rad(sea.latitude))
    mean_anomaly = anomaly.weighted(area).mean(["latitude", "longitude"]).drop_vars("month")
    result = xr.Dataset({"climatology": climatology, "mean_anomaly": mean_anomaly})
    return result.chunk(time=-1)


@click.command(help=__doc__)
@click.option("--degrees", default=0.05, help="The step of the grid.")
def main(degrees):
    import dask_devbuf.xarray

    with tempfile.TemporaryDirectory() as folder:
        write_source(f"{folder}/sea.zarr", degrees)
        sea = xr.open_zarr(f"{folder}/sea.zarr", consolidated=False)

        with dask_devbuf.local_cluster(n_workers=2) as cluster, Client(cluster) as client:
            analyse(sea.devbuf.to_device()).to_zarr(f"{folder}/result.zarr", consolidated=False)
            print(dask_devbuf.report(client))

        written = xr.open_zarr(f"{folder}/result.zarr", consolidated=False)
        xr.testing.assert_allclose(written, analyse(sea.load()), atol=1e-4)
        warmest = written.mean_anomaly.compute().idxmax().dt.strftime("%B %Y").item()
        print(f"The results match xarray's own. The warmest month for its season was {warmest}.")


if __name__ == "__main__":
    main()
