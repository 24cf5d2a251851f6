"""Stock dataframe work on pandas, which the plugin should neither change nor slow down."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, wait

from benchmarks.harness import Case, Settings, Side, Trial

PARTITIONS = 16
KEYS = 100_000


def _partition(seed: int, rows: int) -> Any:
    random = np.random.default_rng(seed)
    columns = {"key": random.integers(0, KEYS, rows), "value": random.random(rows)}
    return importlib.import_module("pandas").DataFrame(columns)


def _prepare(work: Callable[[Any], Any], client: Client, settings: Settings) -> Trial:
    rows = max(100, settings.size**2 // 16 // PARTITIONS)
    dd = importlib.import_module("dask.dataframe")
    frame = dd.from_map(_partition, range(PARTITIONS), args=[rows]).persist()
    wait(frame)
    return Trial(lambda: float(work(frame).compute()))


def _merge(frame: Any) -> Any:
    means = frame.groupby("key").value.mean(split_out=4).to_frame("mean").reset_index()
    merged = frame.merge(means, on="key", broadcast=False)
    return (merged.value * merged["mean"]).sum()


def _groupby(frame: Any) -> Any:
    return frame.groupby("key").value.std().sum()


def _shuffle(frame: Any) -> Any:
    return frame.shuffle("key").map_partitions(lambda part: part.groupby("key").value.max()).sum()


CASES = [
    Case(
        name,
        f"dataframe {name}",
        Side("dask-devbuf", partial(_prepare, work), stock=False),
        [Side("stock", partial(_prepare, work), target=(0.95, 1))],
        "pandas",
    )
    for name, work in {"merge": _merge, "groupby": _groupby, "shuffle": _shuffle}.items()
]
