"""Take Parquet columns through the device, and write the result back as a new column."""

import tempfile

import click
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client

import dask_devbuf as db
import dask_devbuf.array as dba

EARTH_KM = 6371


def distance_from_origin(latitude, longitude):
    """Along the great circle to where the equator meets the prime meridian."""
    return EARTH_KM * np.arccos(np.cos(latitude * np.pi / 180) * np.cos(longitude * np.pi / 180))


@click.command(help=__doc__)
@click.option("--rows", default=2_000_000)
def main(rows):
    random = np.random.default_rng(0)
    places = pd.DataFrame(
        {"lat": random.uniform(-90, 90, rows), "lon": random.uniform(-180, 180, rows)}
    )
    places["name"] = "place " + places.index.astype(str)
    places.loc[::97, "lat"] = None

    with tempfile.TemporaryDirectory() as folder:
        dd.from_pandas(places, npartitions=8).to_parquet(f"{folder}/in")
        with db.local_cluster() as cluster, Client(cluster) as client:
            frame = dd.read_parquet(f"{folder}/in")
            x = dba.asarray(frame[["lat", "lon"]])
            km = dba.elementwise(distance_from_origin, x[:, 0], x[:, 1])
            frame.assign(km=km).to_parquet(f"{folder}/out")
            print(db.report(client))
        written = pd.read_parquet(f"{folder}/out").sort_index()

    # The haversine formula, which shares no step with the one above.
    lat, lon = np.radians(places.lat), np.radians(places.lon)
    haversine = np.sin(lat / 2) ** 2 + np.cos(lat) * np.sin(lon / 2) ** 2
    np.testing.assert_allclose(written.km, 2 * EARTH_KM * np.arcsin(np.sqrt(haversine)), atol=1e-3)
    np.testing.assert_array_equal(written.name, places.name)
    print("The distances match the haversine formula.")


if __name__ == "__main__":
    main()
