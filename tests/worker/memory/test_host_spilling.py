"""The host backend's pool, working with Dask's own spilling; and spill=False."""

import gc

import numpy as np
import pytest
from distributed import Event, wait

import dask_devbuf as db
from tests.clusters import on_clusters, skip_unless_available
from tests.probes import (
    all_match,
    ask,
    fill,
    full_disk,
    on_disk,
    run,
    status,
    within_limit,
)
from tests.support import BACKENDS, MiB, eventually
from tests.tasks import make, matches, pattern

LIMIT = 16 * MiB

pytestmark = on_clusters("host", n_workers=1, memory_limit="2 GiB", pool_limit=LIMIT)


@pytest.fixture(autouse=True)
def fresh_plugin(client):
    client.register_plugin(db.DevbufPlugin(backend="host", pool_limit=LIMIT))


def test_a_full_pool_sends_its_own_results_to_dasks_disk(client):
    ordinary = run(client, np.ones, MiB)
    wait(ordinary)
    futures = fill(client, 24)
    assert len(on_disk(client)) == 16
    assert ordinary.key not in on_disk(client)
    assert status(client)["spill"]["to_host"] == 32 * MiB
    assert all_match(client, futures)
    assert within_limit(client)


def test_what_dask_spills_by_itself_leaves_the_pool(client):
    futures = fill(client, 4)
    ask(client, lambda dask_worker: [dask_worker.data.evict() for _ in range(3)])
    assert status(client)["pool"]["in_use"] == 2 * MiB
    assert all_match(client, futures)


def test_dask_does_not_spill_a_buffer_that_a_running_task_may_write_to(client):
    def write_late(buffer, running, go):
        running.set()
        go.wait(60)
        buffer.array().fill(9)

    def evict_all(dask_worker):
        while dask_worker.data.fast:
            dask_worker.data.evict()

    buffer = run(client, lambda: db.DeviceBuffer.from_host(np.zeros(MiB, "u1")))
    writer = run(client, write_late, buffer, running := Event(), go := Event())
    assert running.wait(60)
    ask(client, evict_all)
    go.set()
    wait(writer)
    ask(client, evict_all)
    assert buffer.key in on_disk(client)
    assert set(buffer.result().to_host().tolist()) == {9}


def test_a_buffer_comes_back_from_disk_while_the_pool_is_full(client):
    buffer = run(client, lambda: db.DeviceBuffer.from_host(np.arange(MiB // 8)))
    wait(buffer)
    futures = fill(client, 8)
    assert buffer.key in on_disk(client)
    assert run(client, lambda buffer: buffer.to_host()[-1], buffer).result() == MiB // 8 - 1
    assert all_match(client, futures)


def test_a_full_disk_is_named_in_the_error_and_loses_nothing(client):
    futures = fill(client, 8)
    with full_disk(client), pytest.raises(db.OutOfDeviceMemory, match="cannot be written to disk"):
        run(client, make, 8, 2).result()
    futures.append(run(client, make, 8, 2))
    assert all_match(client, futures)


def test_a_result_that_cannot_be_pickled_does_not_stop_the_others(client):
    stuck = run(client, lambda: [make(0, 2), (n for n in ())])
    wait(stuck)
    assert all_match(client, fill(client, 12))
    assert run(client, lambda pair: matches(pair[0], 0, 2), stuck).result()
    # Dask leaves its own error, and so the result, in a reference cycle.
    client.run(gc.collect)


def test_idle_pooled_memory_is_given_back_so_that_dask_need_not_pause(client):
    def leave_idle_blocks(dask_worker):
        db.DeviceBuffer(240 * MiB).array().fill(1)
        rss = dask_worker.monitor.proc.memory_info().rss
        dask_worker.memory_manager.memory_limit = int(rss / 0.85)
        return dask_worker.monitor.get_process_memory() / dask_worker.memory_manager.memory_limit

    client.register_plugin(db.DevbufPlugin(backend="host", pool_limit="256 MiB"))
    try:
        assert ask(client, leave_idle_blocks) < 0.7
        assert eventually(lambda: status(client)["pool"]["cached"] == 0)
    finally:
        ask(client, lambda dask_worker: setattr(dask_worker.memory_manager, "memory_limit", 2**31))


@pytest.mark.parametrize("backend", BACKENDS)
def test_without_spilling_a_full_pool_fails_the_task_and_says_so(client, backend):
    skip_unless_available(backend)
    client.register_plugin(db.DevbufPlugin(backend=backend, pool_limit=LIMIT, spill=False))
    futures = fill(client, 8)
    with pytest.raises(db.OutOfDeviceMemory, match=r"spilling is off\. Set spill=True"):
        run(client, make, 8, 2).result()
    assert status(client)["spill"] == {"to_host": 0, "to_device": 0}
    assert all_match(client, futures)
    del futures[4:]
    assert all_match(client, [*futures, run(client, make, 4, 2)])


def test_a_full_disk_fails_the_task_when_the_result_to_spill_has_gaps(client):
    wait(strided := run(client, lambda: make(0, 12)[::16]))
    with full_disk(client), pytest.raises(db.OutOfDeviceMemory, match="cannot be written to disk"):
        run(client, make, 1, 8).result(timeout=60)
    np.testing.assert_array_equal(strided.result(), pattern(0, 12)[::16])
