"""The two examples on public data, from their stores to their results."""

from __future__ import annotations

import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks import arrays
from benchmarks.harness import OURS, Case, Settings, Side, Trial
from benchmarks.unchanged import FLOAT32_TOLERANCE


def _climatology(stock: bool, client: Client, settings: Settings) -> Trial:
    example = importlib.import_module("examples.sea_temperature")
    folder, xr = tempfile.TemporaryDirectory(), example.xr
    example.write_source(f"{folder.name}/sea", min(0.05 * Settings.size / settings.size, 2))
    if not stock:
        importlib.import_module("dask_devbuf.xarray")

    def run() -> str:
        sea = xr.open_zarr(f"{folder.name}/sea", consolidated=False)
        result = example.analyse(sea if stock else sea.devbuf.to_device())
        result.to_zarr(path := f"{folder.name}/result", mode="w", consolidated=False)
        return path

    def check(path: str) -> list[float]:
        """The anomalies are differences of float32, so they are exact only beside the values."""
        result = xr.load_dataset(path, engine="zarr", consolidated=False).astype(float)
        by_month = result.climatology.mean(["latitude", "longitude"])
        return [*by_month.values, *(result.mean_anomaly + by_month.mean()).values]

    return Trial(run, check)


def _nuclei(stock: bool, client: Client, settings: Settings) -> Trial:
    example, folder = (
        importlib.import_module("examples.count_nuclei"),
        tempfile.TemporaryDirectory(),
    )
    example.write_slide(folder.name, max(1, 16 * settings.size // Settings.size))

    def run() -> Any:
        slide = da.from_zarr(folder.name)
        labels, count = example.find_nuclei(slide if stock else arrays.ops().asarray(slide))
        wait([labels, count])
        return labels, count

    return Trial(run, lambda found: [int(found[1]), int(np.count_nonzero(found[0]))])


def _case(name: str, title: str, prepare: Callable[..., Trial], needs: str) -> Case:
    # The targets are beside stock Dask on the host.
    side = partial(Side, backends=("host",), needs=needs)
    ours = side(OURS, partial(prepare, False), stock=False)
    stock = side("stock", partial(prepare, True), target=(1.3, 2.5))
    return Case(name, title, ours, [stock], "workflows", FLOAT32_TOLERANCE)


CASES = [
    _case("climatology", "climatology and anomalies", _climatology, "iris_sample_data"),
    _case("nuclei", "smooth, threshold and label", _nuclei, "dask_image"),
]
