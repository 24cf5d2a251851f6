"""The check that each test on a cluster ends with can fail."""

import dask_devbuf as db
from tests.clusters import on_clusters
from tests.probes import run, within_limit
from tests.support import MiB


@on_clusters("simulated", n_workers=1, pool_limit="4 MiB")
def test_memory_that_the_workers_pool_does_not_count_is_seen(client):
    def allocate_apart():
        apart = db.DeviceScheduler(db.DeviceContext("simulated"))
        db.DeviceBuffer(8 * MiB, scheduler=apart).close()
        apart.pool.trim()

    assert within_limit(client)
    run(client, allocate_apart).result()
    assert not within_limit(client)
