"""Two tasks that each fit alone, and that each hold what the other needs."""

import gc
import logging
import traceback

import numpy as np
import pytest
from distributed import Event, Queue, Semaphore, get_worker, secede, wait

import dask_devbuf as db
from dask_devbuf._worker.memory.holders import current_holder
from tests.clusters import on_clusters
from tests.probes import run, status
from tests.support import BACKENDS, MiB, eventually, on_host
from tests.tasks import make, take

pytestmark = on_clusters(*BACKENDS, n_workers=1, threads_per_worker=2, pool_limit="64 MiB")


@pytest.fixture(autouse=True)
def options(client):
    """Registers the plugin anew, so that it has learned nothing of the tasks."""

    def register(**options):
        plugin = db.DevbufPlugin(backend=client.backend, pool_limit="64 MiB", **options)
        client.register_plugin(plugin)

    register()
    return register


def leave_alone(source):
    pass


def deadlock(change, source, mine, other):
    """Asks for its second block once its rival has a first. Gives the number of its runs."""
    runs = vars(get_worker()).setdefault("runs", [])
    runs.append(mine.name)
    change(source)
    with db.DeviceBuffer(28 * MiB):
        mine.set()
        assert other.wait(60)
        take(28)
    return runs.count(mine.name)


def rivals(client, sources, changes=(leave_alone, leave_alone), func=deadlock):
    events = Event(), Event()
    futures = [run(client, func, changes[i], sources[i], events[i], events[1 - i]) for i in (0, 1)]
    wait(futures)
    return futures


def assert_one_fails(futures, reason):
    failed, finished = sorted(futures, key=lambda future: future.status)
    with pytest.raises(db.OutOfDeviceMemory, match=rf"wait for each other.*{reason}.*threads"):
        failed.result()
    assert finished.result() == 1


def deadlock_in_a_closure(change, source, mine, other):
    held = db.DeviceBuffer(28 * MiB)

    def grow():
        mine.set()
        assert other.wait(60)
        return take(28) + held.nbytes

    return grow()


def test_what_a_closure_held_is_freed_with_no_collection_when_its_task_gives_up(client):
    def full_collections():
        return gc.get_stats()[-1]["collections"]

    before = client.run(full_collections)
    assert client.gather(rivals(client, [0, 1], func=deadlock_in_a_closure)) == [56 * MiB] * 2
    assert client.run(full_collections) == before


def test_what_a_closure_held_is_freed_when_its_task_fails(client):
    def fail():
        held = db.DeviceBuffer(40 * MiB)

        def inner():
            raise ValueError(held.nbytes)

        try:
            inner()
        except ValueError as error:
            raise KeyError("outer") from error

    wait(failed := run(client, fail))
    assert run(client, take, 40).result() == 40 * MiB
    error = failed.exception()
    assert traceback.extract_tb(failed.traceback())[-1].name == "fail"
    assert traceback.extract_tb(error.__cause__.__traceback__)[-1].name == "inner"


def nested_array():
    return {"chunk": make(0)}


def nested_buffer():
    return {"buffer": [db.DeviceBuffer.from_host(np.zeros(128, "i8"))]}


def bump_array(source):
    source["chunk"] += 1


def bump_buffer(source):
    source["buffer"][0].array()[...] += 1


@pytest.mark.parametrize("source", [int, list, nested_array, nested_buffer])
def test_one_runs_again_and_that_is_counted_and_logged(client, source):
    before = len(warnings(client))
    assert sorted(client.gather(rivals(client, [run(client, source)] * 2))) == [1, 2]
    assert status(client)["reruns"] == {"deadlock": 1}
    (line,) = warnings(client)[before:]
    assert "Task 'deadlock-" in line and "runs again" in line


def warnings(client):
    def remember():
        logger = logging.getLogger("dask_devbuf")
        if not hasattr(logger, "seen"):
            logger.seen, handler = [], logging.Handler()
            handler.emit = lambda record: logger.seen.append(record.getMessage())
            logger.addHandler(handler)
        return logger.seen

    (lines,) = client.run(remember).values()
    return lines


def test_a_kind_of_task_that_has_deadlocked_is_kept_apart_from_then_on(client):
    def grow(source, mine, other, seconds):
        with db.DeviceBuffer(28 * MiB):
            mine.set()
            other.wait(seconds)
            return take(28)

    for seconds in (60, 0.01, 0.01, 0.01):
        one, other = Event(), Event()
        pair = run(client, grow, 0, one, other, seconds), run(client, grow, 0, other, one, seconds)
        assert client.gather(pair) == (28 * MiB,) * 2
    assert status(client)["reruns"] == {"grow": 1}


def test_with_rerun_off_one_fails_and_says_so(client, options):
    options(rerun=False)
    assert_one_fails(rivals(client, [0, 0]), "rerun is off")
    assert status(client)["reruns"] == {}


CHANGES = [
    (nested_array, bump_array),
    (nested_buffer, bump_buffer),
    (dict, lambda d: d.update(a=1)),
]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("source", "change"), CHANGES)
def test_the_one_that_has_changed_its_input_is_not_the_one_to_run_again(
    client, source, change, order
):
    sources = [run(client, source), run(client, source)]
    wait(sources)
    futures = rivals(client, sources, (change, leave_alone)[::order])
    assert client.gather(futures)[::order] == [1, 2]


def test_if_both_have_changed_an_input_one_fails_and_each_change_is_made_once(client):
    sources = [run(client, nested_array), run(client, nested_array)]
    wait(sources)
    assert_one_fails(rivals(client, sources, [bump_array] * 2), "it has changed an input")
    firsts = [run(client, lambda source: on_host(source["chunk"])[0], each) for each in sources]
    assert client.gather(firsts) == [1, 1]


def test_a_buffer_that_is_embedded_in_the_task_counts_as_an_input(client):
    futures = rivals(client, [nested_buffer(), nested_buffer()], [bump_buffer] * 2)
    assert_one_fails(futures, "it has changed an input")


def test_an_update_of_a_stretched_buffer_is_made_once(client):
    def bump(vector):
        vector.device_array()[...] += 1

    with db.StretchedBuffer(4, "f8") as vector:
        assert_one_fails(rivals(client, [vector] * 2, [bump] * 2), "it has changed an input")
        assert vector.get().tolist() == [2] * 4


def test_a_task_that_handles_the_refusal_keeps_its_own_outcome(client):
    def handle(*args):
        try:
            return deadlock(*args)
        except db.OutOfDeviceMemory:
            pass
        raise KeyError("its own error")

    failed, finished = sorted(rivals(client, [0, 0], func=handle), key=lambda each: each.status)
    assert (type(failed.exception()), finished.result()) == (KeyError, 1)
    assert status(client)["reruns"] == {}


def test_a_task_whose_clean_up_changes_its_input_does_not_run_again(client):
    def clean_up(change, source, mine, other):
        try:
            return deadlock(change, source, mine, other)
        finally:
            bump_array(source)

    sources = [run(client, nested_array), run(client, nested_array)]
    wait(sources)
    futures = rivals(client, sources, func=clean_up)
    assert sorted(future.status for future in futures) == ["error", "finished"]
    firsts = [run(client, lambda source: on_host(source["chunk"])[0], each) for each in sources]
    assert client.gather(firsts) == [1, 1]


def bump_in_a_closure(total):
    return lambda source: total.append(1)


def bump_in_a_default(total):
    return lambda source, total=total: total.append(1)


def bump_in_a_global(total):
    return eval("lambda source: total.append(1)", {"total": total})


@pytest.mark.parametrize("bump", [bump_in_a_closure, bump_in_a_default, bump_in_a_global])
def test_what_a_function_was_pickled_with_counts_as_an_input(client, bump):
    assert_one_fails(rivals(client, [0, 0], [bump([]), bump([])]), "it has changed an input")


def test_an_item_is_taken_from_a_queue_once(client):
    jobs = Queue()
    for job in range(3):
        jobs.put(job)
    futures = rivals(client, [jobs, jobs], [lambda jobs: jobs.get(20)] * 2)
    assert_one_fails(futures, "it may have used an object of type Queue")
    assert jobs.get(batch=True) == [2]


@pytest.mark.parametrize("kind", ["actor", "semaphore"])
def test_the_one_that_has_a_handle_is_not_the_one_to_run_again(client, kind):
    handle = client.submit(Poller, actor=True, pure=False) if kind == "actor" else Semaphore(2)
    assert client.gather(rivals(client, [0, handle])) == [2, 1]


def test_a_function_that_refers_to_itself_and_reads_an_array_runs_again(client):
    table = np.arange(3)

    def read(source):
        return table[0] if source else read(1)

    assert sorted(client.gather(rivals(client, [0, 0], [read, read]))) == [1, 2]


class Poller:
    async def until(self, started, done):
        await started.set()
        return await done.wait(60)


def test_an_open_call_of_an_actor_does_not_put_a_rerun_off(client):
    actor = client.submit(Poller, actor=True, pure=False).result()
    polling = actor.until(started := Event(), done := Event())
    assert started.wait(20)
    assert sorted(client.gather(rivals(client, [0, 0]))) == [1, 2]
    done.set()
    assert polling.result()


def test_a_seceded_task_is_still_seceded_when_it_runs_again(client):
    def secede_first(*args):
        secede()
        return deadlock(*args), current_holder().seceded

    assert sorted(client.gather(rivals(client, [0, 0], func=secede_first))) == [
        (1, True),
        (2, True),
    ]


def test_a_task_that_secedes_after_the_plugin_is_replaced_is_noticed(client, options):
    def secede_later(started, go):
        started.set()
        go.wait(60)
        secede()
        holder = current_holder()
        return eventually(lambda: holder.seceded)

    future = run(client, secede_later, started := Event(), go := Event())
    assert started.wait(20)
    options()
    go.set()
    assert future.result()
