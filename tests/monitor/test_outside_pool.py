"""Results in ordinary host memory have a figure of their own."""

import dask.array as da
import numpy as np
import pytest
from distributed import wait

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.clusters import IN_PROCESS, cluster_client
from tests.support import MiB, eventually


@pytest.mark.parametrize(
    ("backend", "memory_limit"), [("host", "auto"), ("host", 0), ("simulated", "auto")]
)
def test_every_result_is_in_the_pool_outside_it_or_spilled(backend, memory_limit):
    def places():
        (status,) = db.report(client).to_dict().values()
        spilled = sum(status["spilled_now"].values())
        return [round(n / MiB) for n in (status["pool"]["in_use"], spilled, status["outside_pool"])]

    options = {"n_workers": 1, "pool_limit": "16 MiB", "memory_limit": memory_limit}
    with cluster_client(backend, **options, **IN_PROCESS) as client:
        x = dba.asarray(da.random.default_rng(0).random(6 * MiB, chunks=MiB // 4)).persist()
        wait(x)
        assert eventually(lambda: sum(places()) == 48)
        dba.to_host(x.sum()).compute()
        assert eventually(lambda: sum(places()) == 48)

        wait(plain := client.submit(np.ones, MiB))
        assert eventually(lambda: sum(places()) == 56)
        del x
        assert eventually(lambda: places() == [0, 0, 8])
        heading, row = str(db.report(client)).splitlines()[:2]
        assert heading.endswith("outside pool") and row.endswith("8.00 MiB")
        del plain
        assert eventually(lambda: places() == [0, 0, 0])
