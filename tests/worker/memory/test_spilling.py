"""One worker whose results are more than its device holds."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Event, Variable, get_worker, wait, worker_client

import dask_devbuf as db
from dask_devbuf._device.scheduler import current_device
from tests.clusters import on_clusters
from tests.probes import (
    all_match,
    ask,
    fill,
    full_disk,
    in_use,
    on_agent,
    on_device,
    on_disk,
    run,
    someone_waits,
    status,
)
from tests.support import DEVICES, MiB, eventually, on_host
from tests.tasks import Sparse, make, matches, pattern

LIMIT = 16 * MiB
LIMITS = {"pool_limit": LIMIT, "staging_limit": "8 MiB", "memory_limit": "4 GiB"}

pytestmark = on_clusters(*DEVICES, n_workers=1, threads_per_worker=2, **LIMITS)


def spill_all(client):
    run(client, lambda: db.DeviceBuffer(LIMIT).close()).result()
    assert not on_device(client)


def set_host_target(dask_worker, nbytes):
    before, dask_worker.data.host.n = dask_worker.data.host.n, nbytes
    return before


@pytest.fixture
def small_host(client):
    """Dask writes to disk what is over 5 MiB."""
    before = ask(client, lambda dask_worker: set_host_target(dask_worker, 5 * MiB))
    yield
    ask(client, lambda dask_worker: set_host_target(dask_worker, before))


def hold_all(holding, go):
    with db.DeviceBuffer(LIMIT):
        holding.set()
        go.wait(30)


@pytest.fixture
def release(client):
    """A task holds the whole device until this is called."""
    holding, go = Event(), Event()
    future = run(client, hold_all, holding, go)
    assert holding.wait(20)
    yield go.set
    go.set()
    wait(future)


def test_least_recently_used_results_spill_before_the_pool_is_full(client):
    futures = fill(client, 6)
    run(client, matches, futures[0], 0, 2).result()
    futures.append(run(client, make, 6, 2))
    wait(futures)
    assert eventually(lambda: on_device(client) == {f.key for f in futures} - {futures[1].key})
    assert all_match(client, futures)


def test_spilled_results_come_back_and_are_counted(client):
    before = status(client)["spill"]
    futures = fill(client, 3)
    spill_all(client)
    assert all_match(client, futures)
    after = status(client)["spill"]
    assert {way: after[way] - before[way] for way in after} == {
        "to_host": 6 * MiB,
        "to_device": 6 * MiB,
    }


def test_results_go_on_from_the_host_to_disk(client, small_host):
    futures = fill(client)
    assert eventually(lambda: len(on_disk(client)) >= 7)
    assert all_match(client, futures)


def test_a_full_disk_loses_nothing(client, small_host):
    with full_disk(client):
        futures = fill(client)
        assert not on_disk(client)
        assert all_match(client, futures)
    futures.append(run(client, make, len(futures), 2))
    wait(futures)
    spill_all(client)
    assert on_disk(client)
    assert all_match(client, futures)


def test_spilled_data_is_gathered_with_no_device_allocation(client, small_host):
    futures = fill(client, 5)
    spill_all(client)
    requests = status(client)["pool"]["requests"]
    for seed, array in enumerate(client.gather(futures)):
        assert matches(array, seed, 2)
    assert status(client)["pool"]["requests"] == requests


def test_device_bytes_do_not_count_against_the_host_target(client, small_host):
    futures = fill(client, 6)
    assert ask(client, lambda dask_worker: dask_worker.data.fast.total_weight) == 0
    assert on_device(client) == {future.key for future in futures}


def test_the_report_says_where_spilled_bytes_are(client):
    futures = fill(client, 5)
    spill_all(client)
    ask(client, lambda: current_device().staging.trim())
    memory = status(client)["memory"]
    assert (memory["zero_copy"], memory["host"]) == (8 * MiB, 4 * MiB)
    # A quarter of the pinned memory is kept for transfers.
    assert on_agent(client, lambda agent: agent.device.staging.stats().in_use) == 6 * MiB
    assert all_match(client, futures)


def test_views_of_one_block_count_once_and_spill_whole(client):
    base = run(client, make, 0, 8)
    cuts = [slice(None), slice(1, None), slice(None, None, -3), slice(5, 6)]
    views = [run(client, lambda array, cut: array[cut], base, cut) for cut in cuts]
    wait(views)
    assert in_use(client) == 8 * MiB
    assert len(on_device(client)) == 5
    spill_all(client)
    for view, cut in zip(views, cuts, strict=True):
        np.testing.assert_array_equal(run(client, on_host, view).result(), pattern(0, 8)[cut])


@pytest.mark.parametrize(
    ("view", "mib"),
    [(lambda a: np.broadcast_to(a, (20, a.size)), 2), (lambda a: a[::4], 0.5), (lambda a: a, 2)],
    ids=["broadcast", "strided", "whole"],
)
def test_a_view_is_spilled_and_counted_at_its_real_size(client, view, mib):
    wait(future := run(client, lambda: view(make(0, 2))))
    before = status(client)["spill"]["to_host"]
    spill_all(client)
    assert status(client)["spill"]["to_host"] - before == mib * MiB
    # A broadcast is read by rows, since CuPy would first write all its repeats to the device.
    rows = run(client, lambda a: [on_host(row) for row in a.reshape(-1, a.shape[-1])], future)
    np.testing.assert_array_equal(np.squeeze(rows.result()), view(pattern(0, 2)), strict=True)


def test_an_array_behind_many_other_objects_is_spilled(client):
    def result(seed, mib):
        return {"log": [SimpleNamespace(n=n) for n in range(3000)], "model": [[make(seed, mib)]]}

    futures = fill(client, func=result)
    assert all_match(client, [run(client, lambda r: r["model"][0][0], f) for f in futures])


def test_inputs_of_a_running_task_stay_on_the_device(client):
    def write_late(buffer, running, go):
        running.set()
        go.wait(30)
        buffer.array().fill(9)

    buffer = run(client, db.DeviceBuffer, MiB)
    writer = run(client, write_late, buffer, running := Event(), go := Event())
    assert running.wait(20)
    others = fill(client)
    go.set()
    wait(writer)
    spill_all(client)
    assert run(client, lambda buffer: set(buffer.to_host().tolist()), buffer).result() == {9}
    assert all_match(client, others)


def boxed(seed, mib):
    return ("first", {"sparse": [Sparse.make(seed, mib)], "host": pattern(seed, 0.1)})


def boxed_matches(value, seed, mib):
    return value[1]["sparse"][0].matches(seed, mib) and type(value[1]["host"]) is np.ndarray


@pytest.mark.parametrize("kind", [(Sparse.make, Sparse.matches), (boxed, boxed_matches)])
def test_a_type_with_a_cuda_serializer_spills_to_host_and_disk(client, small_host, kind):
    futures = fill(client, func=kind[0])
    assert on_disk(client)
    assert all(client.gather([run(client, kind[1], f, i, 2) for i, f in enumerate(futures)]))


def test_a_result_that_cannot_be_spilled_stays_and_others_go(client):
    stuck = run(client, lambda: (make(0, 2), threading.Lock()))
    wait(stuck)
    futures = fill(client)
    assert not on_agent(client, lambda agent, key: agent.store.is_spilled(key), stuck.key)
    assert run(client, lambda pair: matches(pair[0], 0, 2), stuck).result()
    assert all_match(client, futures)


def test_inputs_that_exceed_the_device_fail_their_task_and_lose_nothing(client):
    futures = fill(client, 10)
    with pytest.raises(db.OutOfDeviceMemory, match=r"pool_limit is 16\.00 MiB"):
        run(client, len, futures).result()
    assert all_match(client, futures)


def test_an_async_task_gets_real_arrays_and_can_make_room(client):
    async def check(array):
        return matches(array, 0, 2) and matches(make(1, 12), 1, 12)

    futures = fill(client)
    assert futures[0].key not in on_device(client)
    assert run(client, check, futures[0]).result()


def test_scatter_to_a_full_device_waits_on_the_host(client, release):
    array, nested = client.scatter([make(0), ("label", [make(1), make(2)])], hash=False)
    assert not on_device(client)
    release()
    assert run(client, matches, array, 0).result()
    assert run(client, lambda value: matches(value[1][1], 2), nested).result()


async def async_matches(array, seed):
    return matches(array, seed)


@pytest.mark.parametrize("check", [matches, async_matches])
def test_an_array_in_the_graph_reaches_a_full_device(client, release, check):
    future = run(client, check, make(3), 3)
    assert eventually(lambda: someone_waits(client))
    release()
    assert future.result()


@pytest.mark.filterwarnings("ignore:Sending large graph")
def test_arrays_in_waiting_tasks_do_not_keep_the_device(client):
    def check(array, seed, go):
        return go.wait(30) and matches(array, seed, 2) and matches(make(0, 10), 0, 10)

    go = Event()
    futures = [run(client, check, make(seed, 2), seed, go, on=0) for seed in range(12)]
    assert eventually(lambda: ask(client, lambda dask_worker: len(dask_worker.state.tasks)) == 12)
    go.set()
    assert all(client.gather(futures))


def test_a_task_that_finds_the_free_space_split_runs_again_on_an_empty_device(client):
    def find_no_room_at_first(array):
        pool, runs = db.get_device_scheduler().pool, vars(get_worker()).setdefault("runs", [])
        runs.append(source := pool.upstream)

        def refuse(nbytes):
            raise MemoryError

        if len(runs) == 1:
            pool.upstream = source._replace(allocate=refuse)
        try:
            return matches(make(1, 5), 1, 5) and matches(array, 0, 2) and len(runs)
        finally:
            pool.upstream = source

    (source,) = fill(client, 1)
    ask(client, lambda: db.get_device_scheduler().pool.trim())
    before = status(client)["spill"]["to_device"]
    assert run(client, find_no_room_at_first, source).result() == 2
    assert status(client)["spill"]["to_device"] == before + 2 * MiB


class Keeper:
    def __init__(self, array):
        self.right = matches(array, 0, 2)

    def check(self, array, seed):
        return self.right and matches(array, seed)

    async def check_on_loop(self, array, seed):
        return self.check(array, seed)


@pytest.mark.parametrize("method", ["check", "check_on_loop"])
def test_an_actor_gets_real_arrays_at_a_full_device(client, method):
    (source,) = fill(client, 1)
    spill_all(client)
    made = client.submit(Keeper, source, actor=True, pure=False)
    actor = made.result()
    holder = run(client, hold_all, holding := Event(), go := Event())
    assert holding.wait(20)
    answer = getattr(actor, method)(make(5), 5)
    assert eventually(lambda: someone_waits(client))
    go.set()
    assert answer.result()
    holder.result()


def test_a_task_that_gathers_at_a_full_device_gets_a_real_array(client, release):
    def gather(variable):
        with worker_client() as inner:
            return matches(variable.get().result(), 4) and inner.status == "running"

    (scattered,) = client.scatter([make(4)], hash=False)
    (variable := Variable()).set(scattered)
    future = run(client, gather, variable)
    assert eventually(lambda: someone_waits(client))
    release()
    assert future.result()
    variable.delete()


def test_the_host_part_of_a_result_can_reach_disk(client):
    def squeeze(dask_worker, limit):
        dask_worker.memory_manager.memory_limit = limit

    future = run(client, lambda: (make(0, 0.125), pattern(1, 4)))
    wait(future)
    rss = ask(client, lambda dask_worker: dask_worker.monitor.proc.memory_info().rss)
    ask(client, lambda dask_worker: squeeze(dask_worker, int(rss / 0.77)))
    try:
        assert eventually(lambda: future.key in on_disk(client))
    finally:
        ask(client, lambda dask_worker: squeeze(dask_worker, 4 * 2**30))
    assert run(client, lambda pair: matches(pair[0], 0, 0.125), future).result()


def test_idle_pinned_memory_is_given_back_before_dask_would_pause(client):
    def pin_and_measure(agent, limit):
        manager = agent.worker.memory_manager
        agent.device.try_pinned(4 * MiB).fill(1)
        manager.memory_limit = limit
        agent.worker.monitor.get_process_memory()
        manager.memory_limit = 4 * 2**30

    on_agent(client, pin_and_measure, 4 * 2**30)
    assert status(client)["memory"]["zero_copy"] == 8 * MiB
    on_agent(client, pin_and_measure, MiB)
    assert eventually(lambda: status(client)["memory"]["zero_copy"] == 0)
