"""A graph is built with no word to a worker, and runs on any cluster whose pools hold 8 chunks."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import futures_of, wait

import dask_devbuf.array as dba
from dask_devbuf._scheduler.snapshot import Cluster
from dask_devbuf.array._automatic import chunk_bytes
from dask_devbuf.array._rechunk.plan import plan_exchange
from tests.array.stencils import with_numpy
from tests.clusters import IN_PROCESS, cluster_client, on_clusters
from tests.support import MiB, total, values

CHUNK, GiB = MiB // 2, 2**30
DATA = np.random.default_rng(0).random((1024, 1024))

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Sending large graph")]
tight = on_clusters(
    {"backend": "host", "threads_per_worker": 3},
    {"backend": "simulated", "threads_per_worker": 3},
    {"backend": "cuda", "threads_per_worker": 3},
    pool_limit=8 * CHUNK,
)


def smooth(a):
    return sum(np.roll(a, cells, axis) for axis in range(a.ndim) for cells in (1, -1)) / 2 / a.ndim


def spread(array, chunks):
    return dba.asarray(da.from_array(array, chunks))


@tight
@pytest.mark.parametrize("workers", [1, 2, 5])
def test_a_rechunk_that_was_planned_for_large_pools_fits_small_ones(client, workers):
    x = spread(DATA, (64, -1))
    result = plan_exchange(x, x.chunks[::-1], workers, 64 * GiB, {})
    np.testing.assert_array_equal(values(result), DATA)


@tight
def test_a_stencil_whose_halos_outweigh_the_pool_fits(client):
    cube = DATA.reshape(-1)[: 100**3].reshape(100, 100, 100)
    result = dba.stencil(smooth, spread(cube, 34), 1, steps=4, boundary="periodic")
    np.testing.assert_allclose(values(result), smooth(smooth(smooth(smooth(cube)))))


@tight
@pytest.mark.parametrize(
    ("shape", "chunks", "dtype", "axes", "boundary"),
    [
        ((512, 512, 2), (256, 256, 2), "f4", 2, "periodic"),
        ((4, 32768), (4, 16384), "f8", 2, "periodic"),
        ((4, 32768), (4, 16384), "f8", 2, "reflect"),
        ((32, 32, 32, 32), 16, "f8", 4, "periodic"),
    ],
    ids=["short rows", "thin and periodic", "thin", "four axes"],
)
def test_a_stencil_of_an_awkward_shape_fits(client, shape, chunks, dtype, axes, boundary):
    if client.backend == "host" and shape[-1] > 2:
        pytest.skip("The host's tiles fit its cache, whatever the pool.")

    def step(a):
        return sum(np.roll(a, 1, axis) for axis in range(axes)) / axes

    array = DATA.ravel()[: np.prod(shape)].reshape(shape).astype(dtype)
    depths, steps = [int(axis < axes) for axis in range(len(shape))], 16 // (axes - 1)
    result = dba.stencil(step, spread(array, chunks), depths, steps=steps, boundary=boundary)
    sides = {"a": [(boundary, boundary)] * len(shape)}
    expected = with_numpy(lambda a: {"a": step(a)}, {"a": array}, depths, sides, steps)
    np.testing.assert_array_equal(values(result), expected["a"])


def test_halos_that_dask_has_put_on_disk_are_not_charged_to_the_task():
    config = {"distributed.worker.memory.target": 0.0038}
    options = {"n_workers": 1, "memory_limit": "1 GiB", "pool_limit": 8 * CHUNK}
    with cluster_client("host", config=config, **options) as client:
        test_a_stencil_whose_halos_outweigh_the_pool_fits(client)


@tight
def test_several_fields_fit_and_a_constant_one_stays(client):
    def step(u, v, k):
        return {"u": k * smooth(v), "v": smooth(u)}

    fields = {"u": DATA[:, :480], "v": DATA.T[:, :480], "k": DATA[::-1, :480]}
    given = {name: spread(x, (256, 80)) for name, x in fields.items()}
    found = dba.stencil(step, given, 1, steps=20, boundary="periodic")
    for _ in range(20):
        fields |= step(**fields)
    found = dask.compute({name: dba.to_host(x) for name, x in found.items()})[0]
    for name, expected in fields.items():
        np.testing.assert_allclose(found[name], expected)


@tight
@pytest.mark.parametrize(("reduce", "rows"), [("sum", 256), ("nanmax", 256), ("var", 128)])
def test_a_reduction_over_a_stack_fits(client, reduce, rows):
    stack = DATA.reshape(-1, rows, 256)
    result = dba.elementwise(np.square, spread(stack, (1, -1, -1)), reduce=reduce, axis=0)
    np.testing.assert_allclose(values(result), getattr(np, reduce)(stack**2, axis=0))


@tight
def test_automatic_chunks_fit(client):
    with dask.config.set({"array.backend": "devbuf"}):
        made = da.ones(DATA.shape)
    for x in made, dba.asarray(np.ones_like(DATA)), dba.rechunk(da.ones(DATA.shape, chunks=256)):
        assert x.blocks[0, 0].nbytes <= CHUNK
        assert values(x.sum()) == DATA.size


@tight
def test_the_workers_that_a_user_names_make_every_chunk(client):
    x, (_, named) = spread(DATA[:256], 128), sorted(client.nthreads())
    result = dba.stencil(smooth, dba.rechunk(x, (256, 32)), 1)
    before = total(client, "sent", "direct") + total(client, "sent", "staged")
    wait(result := client.persist(result, workers=[named]))
    assert set(map(tuple, client.who_has(futures_of(result)).values())) == {(named,)}
    assert total(client, "sent", "direct") + total(client, "sent", "staged") == before


def test_building_a_graph_asks_no_worker(monkeypatch):
    with cluster_client("host", **IN_PROCESS) as client:
        wait(x := dba.asarray(DATA[:64, :64], 8).persist())
        with monkeypatch.context() as patch:
            # Whatever a client asks of workers goes through this.
            patch.delitem(client.cluster.scheduler.handlers, "broadcast")
            moved = dba.rechunk(x, (64, 4))
            summed = dba.elementwise(np.add, x, x.T, reduce="sum")
            smoothed = dba.stencil(lambda u, v: {"u": smooth(v)}, {"u": x, "v": moved}, 1)["u"]
        assert any(key[0].startswith("batch") for key in summed.dask)
        np.testing.assert_allclose(values(summed), 2 * DATA[:64, :64].sum())
        np.testing.assert_allclose(values(smoothed)[1:-1, 1:-1], smooth(DATA[:64, :64])[1:-1, 1:-1])


def test_a_rechunk_that_was_planned_before_any_worker_came_fits():
    options = {"n_workers": 0, "memory_limit": "1 GiB", "pool_limit": 8 * CHUNK}
    with cluster_client("simulated", **options) as client:
        result = dba.rechunk(spread(DATA, (64, -1)), (-1, 64))
        client.cluster.scale(1)
        np.testing.assert_array_equal(values(result), DATA)


@pytest.mark.parametrize(
    ("backend", "pool", "nbytes", "expected"),
    [
        ("host", 64 * GiB, 100 * GiB, 128 * MiB),
        ("host", 64 * MiB, 100 * GiB, 4 * MiB),
        ("cuda", 64 * GiB, 100 * GiB, GiB),
        ("cuda", 8 * GiB, 100 * GiB, GiB // 2),
        ("cuda", 64 * GiB, GiB, GiB // 2),
        ("cuda", 64 * GiB, MiB, 128 * MiB),
    ],
)
def test_automatic_chunks_are_large_on_cards_and_never_crowd_a_pool(
    backend, pool, nbytes, expected
):
    cluster = Cluster(("first", "second"), pool, 1, frozenset([backend]))
    assert chunk_bytes(cluster, nbytes) == expected
    with dask.config.set({"array.chunk-size": "1 MiB"}):
        assert chunk_bytes(cluster, nbytes) == MiB
