"""Tasks that compete for one worker's 64 MiB."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from distributed import Event, rejoin, secede, wait, worker_client

import dask_devbuf as db
from dask_devbuf._worker.memory import policy
from tests.clusters import on_clusters
from tests.probes import in_use, on_agent, on_device, run, someone_waits
from tests.support import BACKENDS, MiB, eventually
from tests.tasks import hold, make, matches, take

pytestmark = on_clusters(*BACKENDS, n_workers=1, threads_per_worker=4, pool_limit="64 MiB")


@pytest.fixture
def holder(client):
    """Starts a task that holds 48 MiB until the event that this gives is set."""
    holding, go = Event(), Event()
    future = run(client, hold, 48, holding, go)
    assert holding.wait(20)
    yield go
    go.set()
    assert future.result()


def test_48_mib_can_be_had_after_32_are_freed(client):
    assert run(client, take, 32).result() == 32 * MiB
    assert run(client, take, 48).result() == 48 * MiB


def churn(seed):
    scheduler, random, live = db.get_device_scheduler(), np.random.default_rng(seed), []
    for turn in range(60):
        live.append(buffer := db.DeviceBuffer(int(2 ** random.uniform(4, 21.5))))
        scheduler.submit(lambda b: b.array().fill(1), buffer, writes=[buffer], queue=turn % 4)
        if len(live) > 3:
            del live[random.integers(4)]


def test_nine_tenths_can_be_had_after_churn_on_four_queues(client):
    client.gather(client.map(churn, range(8)))
    assert run(client, take, 64 * 0.9).result() == int(64 * 0.9 * MiB)


def test_a_failed_allocation_spills_and_retries(client):
    results = [run(client, make, seed, 4) for seed in range(10)]
    wait(results)
    assert run(client, take, 60).result() == 60 * MiB
    assert all(client.gather([run(client, matches, r, i, 4) for i, r in enumerate(results)]))


def test_more_than_the_limit_fails_and_says_what_to_change(client):
    asked = r"65\.00 MiB asked of .* pool_limit is 64\.00 MiB: .* can never fit.*raise pool_limit"
    with pytest.raises(db.OutOfDeviceMemory, match=asked):
        run(client, take, 65).result(timeout=20)
    assert run(client, take, 1).result() == MiB


def test_a_task_that_cannot_fit_fails_and_its_memory_is_freed(client):
    source = run(client, make, 0, 8)
    failed = run(client, lambda source: take(32, 32), source)
    with pytest.raises(db.OutOfDeviceMemory, match=r"32\.00 MiB asked .* 40\.00 MiB is held"):
        failed.result()
    assert "take" in repr([frame.name for frame in traceback.extract_tb(failed.traceback())])
    # The error is still on the worker, and keeps neither its temporaries nor its input.
    assert in_use(client) == 8 * MiB
    assert run(client, take, 64).result() == 64 * MiB


def test_a_task_that_cannot_fit_does_not_wait_for_its_neighbours(client):
    holding, go = Event(), Event()
    neighbour = run(client, hold, 1, holding, go)
    assert holding.wait(20)
    with pytest.raises(db.OutOfDeviceMemory):
        run(client, take, 40, 40).result(timeout=20)
    go.set()
    assert neighbour.result()


def test_a_task_waits_for_another_to_let_go(client, holder):
    waiter = run(client, take, 32)
    assert eventually(lambda: someone_waits(client))
    holder.set()
    assert waiter.result() == 32 * MiB


def test_a_wait_for_an_idle_holder_ends_at_the_wait_limit_and_names_it(client, holder):
    def limit_waits(agent, seconds):
        agent.process.arbiter.wait_limit = seconds

    assert on_agent(client, lambda agent: agent.process.arbiter.wait_limit) == 600
    on_agent(client, limit_waits, 0.1)
    try:
        with pytest.raises(
            db.OutOfDeviceMemory, match=r"task 'hold-.*' \(48\.00 MiB\).*wait_limit"
        ):
            run(client, take, 32).result()
    finally:
        on_agent(client, limit_waits, 600)


class Keeper:
    def hold(self, *args):
        return hold(*args)

    def keep(self, mib):
        self.kept = db.DeviceBuffer(mib * MiB)


def test_a_task_waits_for_a_running_method_of_an_actor(client):
    actor = client.submit(Keeper, actor=True, pure=False).result()
    held = actor.hold(48, holding := Event(), go := Event())
    assert holding.wait(20)
    waiter = run(client, take, 32)
    assert eventually(lambda: someone_waits(client))
    assert not eventually(waiter.done, 2 * policy.LAST_CHANCE)
    go.set()
    assert (held.result(), waiter.result()) == (True, 32 * MiB)


def test_a_method_of_an_actor_waits_for_a_task(client, holder):
    actor = client.submit(Keeper, actor=True, pure=False).result()
    kept = actor.keep(32)
    assert eventually(lambda: someone_waits(client))
    holder.set()
    assert kept.result() is None


def test_a_method_that_cannot_fit_does_not_wait_for_the_calls_behind_it(client):
    actor = client.submit(Keeper, actor=True, pure=False).result()
    held = actor.hold(1, holding := Event(), go := Event())
    assert holding.wait(20)
    calls = [actor.keep(40) for _ in range(3)]
    assert eventually(lambda: on_agent(client, count_holders) == 4)
    go.set()
    assert held.result()
    failed = 0
    for call in calls:
        try:
            call.result(timeout=60)
        except db.OutOfDeviceMemory:
            failed += 1
    assert failed == 2


def count_holders(agent):
    return len(agent.process.arbiter._holders)


def test_a_task_does_not_wait_for_what_an_idle_actor_keeps(client):
    actor = client.submit(Keeper, actor=True, pure=False).result()
    actor.keep(48).result()
    with pytest.raises(db.OutOfDeviceMemory, match=r"48\.00 MiB is held"):
        run(client, take, 32).result(timeout=60)


def test_a_task_that_the_holder_waits_for_still_starts(client, holder):
    waiter = run(client, take, 32)
    assert eventually(lambda: someone_waits(client))
    run(client, Event.set, holder).result()
    assert waiter.result() == 32 * MiB


def test_many_tasks_that_fit_only_alone_all_finish(client):
    assert client.gather([run(client, take, 14, 14, 14, 14) for _ in range(8)]) == [56 * MiB] * 8


def test_memory_held_by_a_reference_cycle_is_found(client):
    def leave_a_cycle():
        cycle = [db.DeviceBuffer(40 * MiB)]
        cycle.append(cycle)

    run(client, leave_a_cycle).result()
    assert run(client, take, 40).result() == 40 * MiB


def parent(seed):
    mine = make(seed, 2)
    with worker_client() as client:
        children = [run(client, make, seed + i, 6) for i in range(3)]
        checks = [run(client, matches, child, seed + i, 6) for i, child in enumerate(children)]
        right = all(client.gather(checks))
    return right and matches(mine, seed, 2)


def test_more_seceding_tasks_than_threads_finish_while_results_spill(client):
    assert all(client.gather(client.map(parent, range(6))))


def test_a_task_waits_for_memory_that_a_seceded_task_holds(client):
    def hold_outside(holding, go):
        secede()
        hold(48, holding, go)
        rejoin()

    seceded = run(client, hold_outside, holding := Event(), go := Event())
    assert holding.wait(20)
    waiter = run(client, take, 32)
    assert eventually(lambda: someone_waits(client))
    go.set()
    assert client.gather([waiter, seceded])[0] == 32 * MiB


def test_a_task_that_is_cancelled_while_it_waits_leaves_nothing(client, holder):
    waiter = run(client, lambda source: take(32), run(client, make, 0, 4))
    assert eventually(lambda: someone_waits(client))
    waiter.cancel()
    holder.set()
    assert eventually(lambda: in_use(client) == 0)


def fail(source):
    array = make(0, 24)
    raise KeyError(array.size)


async def fail_on_loop(source):
    fail(source)


@pytest.mark.parametrize("func", [fail, fail_on_loop])
def test_a_failed_task_keeps_neither_its_arrays_nor_its_inputs(client, func):
    failed = run(client, func, run(client, make, 0, 8))
    assert isinstance(failed.exception(), KeyError)
    assert eventually(lambda: in_use(client) == 0, 5)


def test_a_request_that_fits_but_for_its_size_class_is_not_taken_for_split_space(client):
    with pytest.raises(db.OutOfDeviceMemory, match="nothing is left to spill"):
        run(client, take, 3, 60.5).result()


def test_an_input_that_another_task_has_brought_back_counts_as_held_by_its_reader(client):
    if client.backend == "host":
        pytest.skip("The host backend reads a spilled result outside its pool.")

    def grow(holding, go):
        with db.DeviceBuffer(40 * MiB):
            holding.set()
            go.wait(60)
            return take(10)

    large, small = run(client, make, 0, 30), run(client, make, 1, 20)
    wait([large, small])
    run(client, take, 64).result()
    grower = run(client, grow, holding := Event(), go := Event())
    assert holding.wait(60)
    both = run(client, lambda a, b: matches(a, 0, 30) and matches(b, 1, 20), large, small)
    assert eventually(lambda: someone_waits(client))
    alone = run(client, matches, small, 1, 20)
    assert eventually(lambda: small.key in on_device(client))
    go.set()
    assert client.gather([grower, both, alone]) == [10 * MiB, True, True]


def test_a_task_waits_for_what_another_has_allocated_on_a_thread_of_its_own(client):
    def hold_through_a_helper(holding, go):
        with ThreadPoolExecutor(1) as helper, helper.submit(db.DeviceBuffer, 48 * MiB).result():
            holding.set()
            return go.wait(60)

    holder = run(client, hold_through_a_helper, holding := Event(), go := Event())
    assert holding.wait(20)
    waiter = run(client, take, 32)
    assert eventually(lambda: someone_waits(client))
    assert not eventually(waiter.done, 2 * policy.LAST_CHANCE)
    go.set()
    assert client.gather([holder, waiter]) == [True, 32 * MiB]


def test_an_input_that_a_task_has_closed_no_longer_counts_against_it(client):
    def consume(buffer):
        buffer.close()
        return take(40)

    buffer, other = run(client, db.DeviceBuffer, 26 * MiB), run(client, make, 0, 25)
    wait([buffer, other])
    assert run(client, consume, buffer).result() == 40 * MiB
    assert run(client, matches, other, 0, 25).result()


def test_a_small_view_as_an_input_does_not_keep_its_block_from_the_task(client):
    wait(view := run(client, lambda: make(0, 40)[:128]))
    found = run(client, lambda view: (take(30), matches(view, 0, 1 / 1024)), view)
    assert found.result() == (30 * MiB, True)


def test_a_task_that_waits_for_a_thread_gives_its_input_up_to_the_task_on_that_thread(client):
    def grow(started, go):
        started.set()
        go.wait(60)
        return take(40)

    on_agent(client, lambda agent: agent.worker.executors.update(one=ThreadPoolExecutor(1)))
    wait(source := run(client, make, 0, 30))
    with dask.annotate(executor="one"):
        grower = run(client, grow, started := Event(), go := Event())
        assert started.wait(20)
        reader = run(client, matches, source, 0, 30)
    assert eventually(lambda: on_agent(client, lambda agent: bool(agent.store.pins)))
    go.set()
    assert (grower.result(timeout=60), reader.result(timeout=60)) == (40 * MiB, True)
    on_agent(client, lambda agent: agent.worker.executors.pop("one").shutdown())
