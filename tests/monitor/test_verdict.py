"""For each verdict, a small job on real workers that earns it, and no other."""

import time

import dask.array as da
import dask.bag
import numpy as np
import pytest
from distributed import Event, futures_of, secede, wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._cli.doctor_cluster import check_speed
from dask_devbuf._monitor.overview import Overview
from dask_devbuf._monitor.verdict import LEAST_SECONDS, LEAST_SHARE
from tests.clusters import on_clusters
from tests.probes import ask, run, status
from tests.support import MiB, values
from tests.tasks import hold, take

pytestmark = [pytest.mark.slow, on_clusters("simulated", threads_per_worker=2)]


def start(client, backend, pool_limit="256 MiB", **options):
    client.register_plugin(db.DevbufPlugin(backend=backend, pool_limit=pool_limit, **options))


def overview(client):
    return Overview(list(db.report(client).to_dict().values()), any_silent=False)


def earned(client, job):
    """Repeat *job* until there is a verdict, and give that. No other cause may come near it."""
    deadline = time.monotonic() + 60
    while not (seen := overview(client)).verdict:
        assert time.monotonic() < deadline, db.report(client)
        job()
    recent = seen.total["recent"]
    least = LEAST_SHARE * recent["busy_seconds"]
    assert [cause for cause, s in recent["cost_seconds"].items() if s >= least] == [
        seen.verdict.cause
    ]
    (finding,) = check_speed(seen)
    assert f"{finding.detail} {finding.fix}" == str(seen.verdict)
    return seen.verdict


def random(chunks, mib):
    """Persisted in the pools, in chunks of so many MiB."""
    shape = chunks * mib * 128, 1024
    x = dba.asarray(da.random.default_rng(0).random(shape, chunks=(mib * 128, -1))).persist()
    wait(x)
    return x


def test_tasks_that_do_not_fit_side_by_side_wait_for_memory(client):
    start(client, "simulated", "32 MiB")
    holder = run(client, hold, 24, holding := Event(), go := Event(), on=1)
    assert holding.wait(60)
    waiter = run(client, take, 16, on=1)
    try:
        verdict = earned(client, lambda: time.sleep(0.2))
        waiting, of_other = status(client, 1)["waiting"], status(client, 0)["waiting"]
        oldest = status(client, 1)["longest_task"]
    finally:
        go.set()
    assert oldest["prefix"] == "hold" and oldest["seconds"] > waiting["longest_seconds"]
    assert verdict.cause == "waiting"
    assert "on worker 1" in verdict.finding and "32.00 MiB" in verdict.fix
    assert (waiting["tasks"], waiting["holders"]) == ({"take": 1}, {"hold": 24 * MiB})
    assert waiting["longest_seconds"] >= LEAST_SECONDS
    wait([holder, waiter])
    assert of_other == status(client, 1)["waiting"]
    assert of_other == {"tasks": {}, "longest_seconds": 0, "holders": {}}


@pytest.mark.parametrize("backend", ["host", "simulated"])
def test_persisting_more_than_the_pools_hold_is_spilling(client, backend):
    start(client, backend, "128 MiB")

    def job():
        wait(buffers := [run(client, db.DeviceBuffer, 24 * MiB, on=i % 2) for i in range(20)])
        # Spilling in the background may keep up with those tasks, but a reader must wait.
        for _ in range(3):
            wait([run(client, getattr, x, "nbytes", on=i % 2) for i, x in enumerate(buffers)])

    verdict = earned(client, job)
    assert verdict.cause == "spilling"
    assert "pool_limit" in verdict.fix


def test_dasks_own_use_of_its_disk_is_spilling_too(client):
    start(client, "host")

    def evict_all(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    def job():
        ask(client, evict_all)
        wait([run(client, len, each, on=0) for each in results])

    wait(results := [run(client, np.ones, 2 * MiB, on=0) for _ in range(8)])
    verdict = earned(client, job)
    assert verdict.cause == "spilling"
    assert "memory_limit" in verdict.fix


def test_passing_a_buffer_to_and_fro_over_tcp_is_staged(client):
    start(client, "simulated")

    def job():
        buffer = run(client, db.DeviceBuffer, 32 * MiB, on=0)
        for turn in range(1, 5):
            buffer = run(client, lambda same: same, buffer, on=turn % 2)
        wait(buffer)

    def wait_aside(go):
        secede()
        return go.wait(60)

    # A task that only waits for others must not hide the transfers behind itself.
    go = Event()
    waiters = [run(client, wait_aside, go, on=name) for name in (0, 1)]
    try:
        verdict = earned(client, job)
    finally:
        go.set()
    wait(waiters)
    assert verdict.cause == "staged"
    assert "tcp cannot carry device memory" in verdict.fix


def test_a_call_that_the_device_refuses_is_a_step_on_the_host(client):
    start(client, "simulated")
    x = random(8, 2)
    job = x.map_blocks(np.nanpercentile, 30, axis=0, keepdims=True, chunks=(1, 1024), meta=x._meta)
    verdict = earned(client, lambda: values(job))
    assert verdict.cause == "host_steps"
    assert "nanpercentile" in verdict.fix


class Model:
    def __call__(self, chunk, block_id=None):
        for _ in range(30):
            chunk = np.sin(chunk) + 1
        return chunk


def quick(chunk):
    return chunk + 1


def test_the_slowest_step_that_is_not_compiled_is_named_and_not_the_commonest(client):
    start(client, "host")
    # Its chunks are made in the tasks that use them.
    x = da.random.default_rng(0).random((2048, 1024), chunks=(256, -1))
    slow = x.map_blocks(Model(), meta=x).map_blocks(quick)
    common = (random(16, 2) + 1).map_blocks(quick).max()
    verdict = earned(client, lambda: wait(client.persist([slow, common])))
    assert verdict.cause == "unfused"
    assert "unknown step Model." in verdict.fix and "elementwise" in verdict.fix


@pytest.mark.parametrize(
    ("collection", "advice"),
    [
        (lambda: da.ones((600, 100), chunks=(1, 100)) * 2, 'chunks="16 MiB"'),
        (lambda: dask.bag.range(600, npartitions=600), "repartition"),
    ],
    ids=["array", "bag"],
)
def test_hundreds_of_tiny_chunks_are_too_small(client, collection, advice):
    start(client, "host")
    verdict = earned(client, collection().sum().compute)
    assert verdict.cause == "small_chunks"
    assert advice in verdict.fix


class SlowStore:
    def __setitem__(self, index, chunk):
        time.sleep(0.3)


def untraceable(chunk):
    return chunk if chunk.max() > 0 else -chunk


@pytest.mark.parametrize(
    "job",
    [
        lambda client, x: np.exp(np.sin(x)).sum().compute(),
        lambda client, x: da.fft.fft(x.dot(x[:1024]) @ x[:1024]).real.sum().compute(),
        lambda client, x: da.store(x.map_blocks(quick), SlowStore(), lock=False),
        lambda client, x: da.store(dba.elementwise(untraceable, x), SlowStore(), lock=False),
        lambda client, x: wait(client.map(Model(), futures_of(x), pure=False)),
        lambda client, x: x.map_blocks(lambda b: np.sort(b) * 2).max().compute(),
    ],
    ids=[
        "compiled",
        "BLAS and FFT",
        "a slow write",
        "a slow write of tiles",
        "submitted by hand",
        "a sort inside a function",
    ],
)
def test_a_healthy_job_gets_no_verdict(client, job):
    start(client, "host")
    x = random(8, 8)
    while (seen := overview(client)).total["busy_seconds"] < 2 * LEAST_SECONDS:
        job(client, x)
    assert seen.verdict is None
    assert max(seen.total["cost_seconds"].values()) < LEAST_SHARE * seen.total["busy_seconds"]
