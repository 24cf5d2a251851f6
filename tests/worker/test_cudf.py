"""cuDF under our budget. Making and moving frames of integers needs none of its kernels."""

import importlib
import importlib.util
import sys

import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import dask_devbuf as db
from tests.clusters import ON_LOOPBACK, cluster_client
from tests.probes import drop_everything, on_agent, run, status
from tests.support import MiB, eventually, need, total

pytestmark = pytest.mark.gpu

LIMIT = 32 * MiB
ROWS = 2**18


def frame(value):
    """It takes 4 MiB."""
    import cudf
    import cupy

    return cudf.DataFrame({name: cupy.asarray(np.full(ROWS, value)) for name in "ab"})


def ends(frame):
    values = frame["b"].values
    return int(values[0]), int(values[-1])


def use_cudf():
    frame(0)


def allocator():
    import cupy

    return cupy.cuda.get_allocator().__name__


@pytest.fixture(
    scope="module",
    params=[("after", "off"), ("after", "on"), ("before", "on"), ("dask-cuda", "off")],
    ids=lambda param: "imported {}, its spilling {}".format(*param),
)
def cluster(request):
    need("cudf", None if importlib.util.find_spec("cudf") else "cuDF is not installed")
    when, spilling = request.param
    environment = {"CUDF_SPILL": spilling}
    if when == "dask-cuda":
        with cluster_client("cuda", pool_limit=LIMIT, env=environment) as client:
            yield client, False
        return
    options = {"n_workers": 2, "threads_per_worker": 1, "env": environment, **ON_LOOPBACK}
    with LocalCluster(**options) as started, Client(started) as client:
        if when == "before":
            client.run(use_cudf)
        client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit=LIMIT))
        assert set(client.run(lambda: "cudf" in sys.modules).values()) == {when == "before"}
        yield client, spilling == "on"


@pytest.fixture
def client(cluster):
    yield cluster[0]
    drop_everything(cluster[0])


def test_cupy_keeps_our_allocator_even_in_the_task_that_imports_cudf(client):
    def task():
        import cupy

        importlib.import_module("cudf")
        addresses = {cupy.empty(MiB, "u1").data.ptr for _ in range(10)}
        with pytest.raises(db.OutOfDeviceMemory):
            cupy.empty(2 * LIMIT, "u1")
        return len(addresses) < 10, db.get_device_scheduler().pool.stats().recycled > 0

    assert run(client, task, on=0).result() == (True, True)


def test_frames_are_sized_by_their_columns(client):
    table = run(client, frame, 1, on=0)
    column = run(client, lambda frame: frame["a"], table, on=0)
    wait(column)
    sizes = client.nbytes(summary=False)
    assert (sizes[table.key], sizes[column.key]) == (4 * MiB, 2 * MiB)
    assert on_agent(client, lambda agent: agent.store.device_bytes([table.key])) == {
        table.key: 4 * MiB
    }
    assert not any(client.run(lambda: "dask_cudf" in sys.modules).values())


def test_twice_the_limit_in_frames_spills_comes_back_and_crosses_workers(client):
    before = total(client, "sent", "staged")
    frames = [run(client, frame, value, on=0) for value in range(16)]
    wait(frames)
    assert status(client)["spill"]["to_host"] >= LIMIT
    assert status(client)["pool"]["peak"] <= LIMIT
    for worker in (0, 1):
        found = client.gather([run(client, ends, each, on=worker) for each in frames])
        assert found == [(value, value) for value in range(16)]
    assert eventually(lambda: total(client, "sent", "staged") - before >= 2 * LIMIT)


def columns_beyond_the_limit():
    """cuDF's own allocations, all held by one task."""
    import cudf
    import pylibcudf
    import rmm

    def column(value):
        memory = rmm.DeviceBuffer.to_device(np.full(2 * ROWS, value).view("u1"))
        kind = pylibcudf.DataType(pylibcudf.TypeId.INT64)
        made = pylibcudf.Column.from_rmm_buffer(memory, kind, 2 * ROWS, [])
        return cudf.Series.from_pylibcudf(made)

    columns = list(map(column, range(12)))
    return [int(columns.pop(0).values[-1]) for _ in range(12)]


def test_with_its_spilling_on_one_task_can_hold_more_than_the_limit(client, cluster):
    outcome = run(client, columns_beyond_the_limit, on=0)
    if cluster[1]:
        assert outcome.result() == list(range(12))
    else:
        assert isinstance(outcome.exception(), MemoryError)


def test_once_the_plugin_has_gone_cudf_has_what_it_would_have_had(cluster):
    def has_callback():
        import rmm

        resource = rmm.mr.get_current_device_resource()
        return isinstance(resource, rmm.mr.FailureCallbackResourceAdaptor)

    client, spills = cluster
    client.gather([run(client, use_cudf, on=worker) for worker in (0, 1)])
    client.unregister_worker_plugin("devbuf")
    assert set(client.run(allocator).values()) == {"rmm_cupy_allocator"}
    assert set(client.run(has_callback).values()) == {spills}
    client.register_plugin(db.DevbufPlugin(backend="cuda", pool_limit=LIMIT))
    assert run(client, ends, run(client, frame, 3)).result() == (3, 3)
