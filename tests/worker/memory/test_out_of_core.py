"""Array work on four times the cluster's device memory."""

import dask.array as da
import numpy as np
import pytest

import dask_devbuf.array as dba
from tests.clusters import on_clusters
from tests.support import MiB, total, values

LIMIT, SIDE, CHUNK = 4 * MiB, 2048, 256
CLUSTERS = [
    {"backend": backend, "protocol": protocol, "threads_per_worker": threads}
    for backend, protocol, threads in [
        ("simulated", "tcp", 1),
        ("simulated", "ucx", 8),
        ("host", "tcp", 4),
        ("cuda", "tcp", 1),
        ("cuda", "ucx", 4),
    ]
]

pytestmark = on_clusters(*CLUSTERS, pool_limit=LIMIT)


def block(block_info=None):
    (top, bottom), (left, right) = block_info[None]["array-location"]
    return np.sin(np.arange(top, bottom)[:, None] * 0.37 + np.arange(left, right) ** 1.1)


WHOLE = block({None: {"array-location": [(0, SIDE), (0, SIDE)]}})


@pytest.fixture
def x(client):
    assert WHOLE.nbytes == 4 * total(client, "pool", "limit")
    spilled = total(client, "spill", "to_host")
    chunks = ((CHUNK,) * (SIDE // CHUNK),) * 2
    yield dba.asarray(da.map_blocks(block, chunks=chunks, dtype="f8")).persist()
    assert total(client, "spill", "to_host") - spilled >= WHOLE.nbytes // 2


def test_sum_with_the_transpose(x):
    np.testing.assert_allclose(values((x + x.T).std()), (WHOLE + WHOLE.T).std())


def test_rechunk(x):
    np.testing.assert_array_equal(values(dba.rechunk(x, (SIDE, 32))), WHOLE)


def smooth(a):
    return (np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1)) / 4


def test_stencil(x):
    result = dba.stencil(smooth, x, 1, steps=2, boundary="periodic")
    np.testing.assert_allclose(values(result), smooth(smooth(WHOLE)))
