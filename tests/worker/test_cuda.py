"""The plugin on dask-cuda's workers, two of them on one card."""

import copyreg
import os

import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin, get_worker, wait
from distributed.protocol import dask_deserialize

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat import ucxx
from dask_devbuf._device.thread import DeviceNeeded, Effort, thread_state
from tests.backends.helpers import card_only
from tests.clusters import ON_LOOPBACK, cluster_client
from tests.support import MiB, eventually, missing_for, total, values

pytestmark = pytest.mark.gpu

if not missing_for("gpu"):
    import cupy
    import cupyx
    import rmm

    from dask_devbuf._backends.cuda import CudaBackend


def filled(value, nbytes=4 * MiB):
    return cupy.asarray(np.full(nbytes // 8, float(value)))


def ends(array):
    return float(array[0]), float(array[-1])


def hooks():
    allocator, resource = cupy.cuda.get_allocator(), rmm.mr.get_current_device_resource()
    return (
        repr(allocator),
        id(resource),
        id(cupy.where),
        id(copyreg.dispatch_table.get(cupy.ndarray)),
    )


class Marker(WorkerPlugin):
    name = "marker"


@pytest.fixture(scope="module")
def shared_card():
    options = {"CUDA_VISIBLE_DEVICES": first_card(), "env": {"GIVEN": "1"}, "plugins": [Marker()]}
    with cluster_client("cuda", pool_limit="auto", spawn=True, **options) as client:
        yield client, db.report(client).to_dict()


def first_card():
    from dask_cuda.utils import cuda_visible_devices

    return cuda_visible_devices(0).partition(",")[0]


@pytest.fixture
def client(shared_card):
    """With a small pool, in a plugin of the test's own."""
    client, _ = shared_card
    client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit="32 MiB"))
    return client


def on_first(client, func, *args):
    return client.submit(func, *args, workers=[min(client.nthreads())], pure=False)


def test_two_workers_of_a_local_cuda_cluster_divide_one_card(shared_card):
    from dask_cuda import LocalCUDACluster

    client, report = shared_card
    assert isinstance(client.cluster, LocalCUDACluster)
    whole = on_first(client, lambda: cupy.cuda.runtime.memGetInfo()[1]).result()
    limits = [worker["pool"]["limit"] for worker in report.values()]
    assert len(limits) == 2 and all(0 < limit <= whole * 0.85 / 2 for limit in limits)
    found = client.run(lambda dask_worker: (os.environ["GIVEN"], "marker" in dask_worker.plugins))
    assert list(found.values()) == [("1", True)] * 2


def test_plain_cupy_and_rmm_code_gets_the_pool_and_a_stream(client):
    def task():
        pool = db.get_device_scheduler().pool
        before = pool.stats().in_use
        held = cupy.empty(MiB, "u1"), rmm.DeviceBuffer(size=2 * MiB)
        stream = cupy.cuda.get_current_stream()
        return pool.stats().in_use - before, bool(stream.ptr), stream.is_non_blocking, len(held)

    assert on_first(client, task).result() == (3 * MiB, True, False, 2)


def test_a_library_that_allocates_from_rmm_makes_results_spill(client):
    results = [on_first(client, filled, i) for i in range(5)]
    wait(results)
    assert on_first(client, lambda: rmm.DeviceBuffer(size=24 * MiB).size).result() == 24 * MiB
    assert total(client, "spill", "to_host") >= 12 * MiB
    assert [on_first(client, ends, r).result() for r in results] == [(i, i) for i in range(5)]


def replace_rmms_resource():
    rmm.reinitialize()


def replace_cupys_allocator():
    cupy.cuda.set_allocator(None)


async def nothing():
    pass


@pytest.mark.parametrize(
    ("replace", "name"),
    [(replace_rmms_resource, "RMM's memory resource"), (replace_cupys_allocator, "CuPy's alloc")],
)
def test_no_task_runs_outside_the_budget(client, replace, name):
    held = on_first(client, filled, 3)
    wait(held)
    client.run(replace)
    for task in (on_first(client, filled, 1), on_first(client, nothing)):
        with pytest.raises(RuntimeError, match=f"{name}.* before the plugin is registered"):
            task.result()
    client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit="32 MiB"))
    assert on_first(client, ends, held).result() == (3, 3)
    with pytest.raises(MemoryError):
        on_first(client, lambda: rmm.DeviceBuffer(size=48 * MiB).size).result()
    client.cancel(held)


def test_an_adaptor_on_top_of_the_budget_is_no_escape(client):
    def count():
        ours = rmm.mr.get_current_device_resource()
        rmm.mr.set_current_device_resource(rmm.mr.StatisticsResourceAdaptor(ours))

    client.run(count)
    assert on_first(client, ends, on_first(client, filled, 2)).result() == (2, 2)


class Sidetrack:
    """Leaves a write to pinned memory pending on a non-blocking stream."""

    def __init__(self):
        self.stream, self.source = cupy.cuda.Stream(non_blocking=True), filled(1)
        self.target = cupyx.zeros_pinned(self.source.shape)
        get_worker().sidetrack = self

    def write(self):
        cupy.cuda.runtime.deviceSynchronize()
        self.target[:] = 0
        self.source.data.copy_to_host_async(self.target.ctypes.data, 4 * MiB, self.stream)


def writes():
    Sidetrack().write()


def writes_and_fails():
    writes()
    raise LookupError


async def writes_on_the_loop():
    writes()


@pytest.mark.parametrize("task", [writes, writes_and_fails, writes_on_the_loop, Sidetrack])
def test_a_users_non_blocking_stream_is_idle_when_the_task_ends(client, task):
    first = [min(client.nthreads())]
    for _ in range(5):
        future = client.submit(task, workers=first, pure=False, actor=task is Sidetrack)
        wait(future)
        if task is Sidetrack:
            future.result().write().result()
        arrived = client.run(lambda dask_worker: dask_worker.sidetrack.target.all(), workers=first)
        assert all(arrived.values())
    client.run(lambda dask_worker: delattr(dask_worker, "sidetrack"), workers=first)


def test_an_rmm_buffer_that_arrives_staged_is_left_for_a_thread_to_load():
    load = dask_deserialize.dispatch(rmm.DeviceBuffer)
    with thread_state(effort=Effort.FORBIDDEN), pytest.raises(DeviceNeeded):
        load({}, [b"abc"])


def test_where_takes_the_0d_numpy_arrays_that_xarray_gives_it(client):
    def task():
        x = cupy.asarray(np.arange(4.0))
        return np.where(x > 1, x, np.array(-1.0)).get().tolist()

    assert on_first(client, task).result() == [-1, -1, 2, 3]


def sparse_identity(scale):
    from cupyx.scipy.sparse import coo_matrix
    from scipy.sparse import identity

    return coo_matrix(identity(2**18, format="coo") * scale)


def test_sparse_matrices_spill_and_cross_workers(client):
    pytest.importorskip("scipy")
    matrices = [on_first(client, sparse_identity, i + 1.0) for i in range(10)]
    wait(matrices)
    assert total(client, "spill", "to_host") >= 8 * MiB
    other = [max(client.nthreads())]
    found = client.map(lambda m: (m.nnz, float(m.data[-1])), matrices, workers=other)
    assert client.gather(found) == [(2**18, i + 1) for i in range(10)]
    assert total(client, "sent", "staged") >= 40 * MiB


@card_only
def test_cudf_frames_spill_cross_workers_and_become_arrays(client):
    cudf = pytest.importorskip("cudf")

    def frame(value):
        return cudf.DataFrame({"x": filled(value), "n": cudf.Series([1, None] * 2**18, dtype="i1")})

    frames = [on_first(client, frame, i) for i in range(10)]
    wait(frames)
    assert total(client, "spill", "to_host") > 0
    other = [max(client.nthreads())]
    found = client.map(lambda f: (float(f.x.max()), f.n.null_count), frames, workers=other)
    assert client.gather(found) == [(i, 2**18) for i in range(10)]
    small = cudf.DataFrame({"a": [1, None], "b": [0.5, 2.0]})
    np.testing.assert_array_equal(values(dba.asarray(small)), [[1, 0.5], [np.nan, 2]])


def test_teardown_restores_cupy_rmm_and_dask_cudas_mapping(client):
    ours = client.run(hooks)
    client.unregister_worker_plugin("devbuf")
    theirs = client.run(hooks)
    assert all(a != b for w in ours for a, b in zip(ours[w], theirs[w], strict=True))

    client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit="32 MiB"))
    result = on_first(client, filled, 3)
    wait(result)
    client.unregister_worker_plugin("devbuf")
    assert client.run(hooks) == theirs
    assert on_first(client, lambda: type(get_worker().data).__name__).result() == "DeviceHostFile"
    assert on_first(client, ends, result).result() == (3, 3)


@pytest.mark.parametrize("device_limit", [10 * MiB, None])
def test_the_plugin_takes_over_dask_cudas_pool_and_results(device_limit):
    from dask_cuda.device_host_file import DeviceHostFile

    resource = rmm.mr.get_current_device_resource()
    driver = rmm.mr.StatisticsResourceAdaptor(resource)
    rmm.mr.set_current_device_resource(rmm.mr.PoolMemoryResource(driver, 64 * MiB))
    data = DeviceHostFile, {"device_memory_limit": device_limit, "memory_limit": 6 * MiB}
    options = {"n_workers": 1, "protocol": "tcp", **ON_LOOPBACK}
    try:
        with LocalCluster(processes=False, data=data, **options) as cluster, Client(cluster) as c:
            (worker,) = cluster.workers.values()
            theirs, plain = worker.data, c.submit(np.arange, 3)
            results = c.map(filled, range(5))
            wait([plain, *results])
            assert (len(theirs.device), bool(theirs.disk)) == ((2, 1) if device_limit else (5, 0))

            c.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit="32 MiB"))
            assert not (theirs.device_keys or theirs.host_buffer)
            assert c.gather(c.map(ends, results)) == [(i, i) for i in range(5)]
            assert driver.allocation_counts.current_bytes == 64 * MiB

            c.unregister_worker_plugin("devbuf")
            assert eventually(lambda: worker.data is theirs)
            assert c.submit(ends, results[0], pure=False).result() == (0, 0)
            assert plain.result().tolist() == [0, 1, 2]
    finally:
        rmm.mr.set_current_device_resource(resource)


@pytest.mark.ucx
def test_cupy_chunks_cross_ucx_from_device_memory():
    data = np.arange(360_000.0).reshape(600, 600)
    with cluster_client("cuda", protocol="ucx", CUDA_VISIBLE_DEVICES=first_card()) as client:
        x = dba.asarray(data, chunks=(100, 600))
        assert np.array_equal(values(dba.rechunk(x, (600, 100))), data)
        reasons = [worker["route_reason"] for worker in db.report(client).to_dict().values()]
        assert total(client, "sent", "direct") > 0, reasons


def test_with_cuda_ipc_a_worker_does_not_start_on_a_card_that_is_held(monkeypatch):
    monkeypatch.setattr(ucxx, "keeps_ipc_mappings", lambda: True)
    monkeypatch.setattr(CudaBackend, "capacity", lambda self: (120 * MiB, 800 * MiB))
    options = {"n_workers": 1, "protocol": "tcp", **ON_LOOPBACK}
    with LocalCluster(processes=False, **options) as cluster, Client(cluster) as client:
        for limit in ("auto", "400 MiB"):
            with pytest.raises(ValueError, match=r"only 120.00 MiB .* restart them"):
                client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit=limit))
        client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit="100 MiB"))
        assert client.submit(ends, client.submit(filled, 1)).result() == (1, 1)
