"""A few steps that show, in under a minute, whether anything else is worth running."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import dask_devbuf as db
import dask_devbuf.array as dba
from benchmarks.arrays import chain
from benchmarks.clusters import common_options
from benchmarks.harness import Settings

#: It takes 8 MiB, in chunks of 512 KiB, and a worker's pool holds half of it.
VALUES = np.arange(2**20, dtype=float).reshape(1024, 1024) % 97
CHUNKS = 256
POOL_LIMIT = "4 MiB"


class Smoke:
    """Each step needs those before it."""

    client: Client
    x: da.Array

    def __init__(self, stack: ExitStack, settings: Settings) -> None:
        self._stack = stack
        self._settings = settings
        stack.enter_context(dask.config.set({"devbuf.backend": settings.backend}))

    def steps(self) -> dict[str, Callable[[], None]]:
        return {
            "copies to the device and back": self._copies,
            "kernels with no cluster": self._kernels,
            "two workers start": self._start,
            "an unchanged program runs as kernels": self._program,
            "chunks spill and cross between workers": self._pressure,
        }

    def _copies(self) -> None:
        np.testing.assert_array_equal(db.DeviceBuffer.from_host(VALUES).to_host(), VALUES.ravel())

    def _kernels(self) -> None:
        x = dba.asarray(VALUES, chunks=-1)
        _expect(dba.elementwise(np.add, x, x.T), VALUES + VALUES.T, scheduler="sync")
        _expect(dba.elementwise(chain, x, reduce="sum"), chain(VALUES).sum(), scheduler="sync")

    def _start(self) -> None:
        options = common_options(self._settings, "tcp") | {"n_workers": 2, "fuse": "always"}
        cluster = self._stack.enter_context(db.local_cluster(pool_limit=POOL_LIMIT, **options))
        self.client = self._stack.enter_context(Client(cluster))
        wait(x := dba.asarray(da.from_array(VALUES, CHUNKS)).persist())
        self.x = x

    def _program(self) -> None:
        _expect(chain(self.x).std(), chain(VALUES).std())
        self._has_counted("kernels", "tasks")

    def _pressure(self) -> None:
        _expect(self.x + self.x.T, VALUES + VALUES.T)
        self._has_counted("spill", "to_host")
        self._has_counted("sent", "staged")

    def _has_counted(self, group: str, figure: str) -> None:
        report = db.report(self.client)
        if not any(status[group][figure] for status in report.to_dict().values()):
            raise AssertionError(f"the report has no {group}.{figure}:\n{report}")


def _expect(x: da.Array, expected: np.ndarray, **options: str) -> None:
    np.testing.assert_allclose(dba.to_host(x).compute(**options), expected, rtol=1e-12)
