"""User code gets its own values, by its own serializers, even when the device is full."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Event, Variable, get_client, wait
from distributed.protocol import dask_deserialize, dask_serialize

import dask_devbuf as db
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.memory import policy
from tests.clusters import on_clusters
from tests.probes import ask, in_use, on_agent, run, someone_waits
from tests.support import BACKENDS, DEVICES, MiB, eventually
from tests.tasks import hold, make, matches, pattern, take

OPTIONS = {"threads_per_worker": 2, "pool_limit": "16 MiB"}
pytestmark = on_clusters(*BACKENDS, **OPTIONS)
on_devices = on_clusters(*DEVICES, **OPTIONS)


@pytest.fixture
def release(client):
    """A task holds the whole device of worker 0 until this is called."""
    future = run(client, hold, 16, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    yield go.set
    go.set()
    wait(future)


@on_devices
def test_a_pickle_that_a_helper_thread_loads_on_a_full_device_raises(client):
    def load(blob):
        with db.DeviceBuffer(16 * MiB), ThreadPoolExecutor(1) as threads:
            refused = threads.submit(pickle.loads, blob).exception()
        return type(refused), matches(pickle.loads(blob), 1)

    found = run(client, load, pickle.dumps(make(1))).result()
    assert found == (db.OutOfDeviceMemory, True)


@on_devices
def test_an_argument_of_client_run_is_an_array_or_on_a_full_device_an_error(client, release):
    with pytest.raises(Exception, match=r"OutOfDeviceMemory.*16\.00 MiB is held"):
        ask(client, matches, make(2), 2)
    release()
    assert eventually(lambda: in_use(client) == 0)
    assert ask(client, matches, make(2), 2)


@on_devices
def test_an_async_task_that_awaits_a_future_gets_the_array(client, release):
    async def gather(name):
        return matches(await (await Variable(name, get_client()).get()), 4)

    (variable := Variable()).set(source := run(client, make, 4, on=1))
    wait(source)
    future = run(client, gather, variable.name, on=0)
    assert eventually(lambda: someone_waits(client))
    release()
    assert future.result(timeout=60)
    variable.delete()


class Thing:
    def __init__(self, array, moved_by):
        self.array, self.moved_by = array, moved_by


dask_serialize.register(Thing, lambda thing: ({}, [thing.array.data.cast("B")]))
dask_deserialize.register(Thing, lambda _, frames: Thing(np.frombuffer(frames[0], "i8"), "its own"))


def is_moved_by_its_own(value):
    thing = value["things"][0] if isinstance(value, dict) else value
    return thing.moved_by == "its own" and np.array_equal(thing.array, pattern(1))


def alone():
    return Thing(pattern(1), "pickle")


def beside_an_array():
    return {"things": [alone()], "array": make(2)}


@pytest.mark.parametrize("value", [alone, beside_an_array])
def test_a_registered_serializer_moves_its_type_between_workers(client, value):
    assert run(client, is_moved_by_its_own, run(client, value, on=0), on=1).result()


def test_a_registered_serializer_spills_its_type(client):
    wait(source := run(client, beside_an_array, on=0))
    assert on_agent(client, lambda agent: agent.spiller.spill_one())
    assert run(client, is_moved_by_its_own, source, on=0).result()


class Computed:
    """Its deserializer queues work that reads the array which has arrived."""

    def __init__(self, array):
        device = current_device()
        self.array = array + 1
        self.ended = device.current_queue().record()
        self.source_is_fenced = device.current_queue() in device.block(array).queues

    def __reduce__(self):
        return Computed, (self.array,)

    def is_complete(self):
        # To ask the device would give it the chance to catch up.
        return self.ended.queue.passed >= self.ended.ticket


@on_devices
def test_a_result_is_stored_once_the_work_of_its_deserializer_has_ended(client):
    source = run(client, lambda: Computed(make(1)), on=0)
    assert run(client, Computed.is_complete, source, on=1).result()


@on_devices
def test_memory_in_a_message_is_not_reused_before_the_work_of_its_deserializer_has_ended(client):
    def gather():
        return run(get_client(), lambda: Computed(make(1)), on=1).result().source_is_fenced

    assert run(client, gather, on=0).result()
    assert ask(client, lambda value: value.source_is_fenced, Computed(make(1)))


def changed_in_place(times):
    """An array from another worker, with work pending that its block does not know of."""
    array = run(get_client(), make, 0, on=1).result()
    current_device().block(array).queues.clear()
    for _ in range(times):
        array += 1
    return array


@on_devices
def test_what_a_task_scatters_is_complete(client):
    def scatter():
        return matches(get_client().scatter(changed_in_place(50), hash=False).result(), 50)

    assert run(client, scatter, on=0).result()


class Checker:
    def matches(self, array, seed):
        return matches(array, seed)


@on_devices
def test_what_a_task_passes_to_an_actor_is_complete(client):
    def call(actor):
        return actor.matches(changed_in_place(50), 50).result()

    assert run(client, call, run(client, Checker, actor=True, on=1), on=0).result()
    client.run(gc.collect)  # Dask leaves the arguments of an actor's call in a reference cycle.


@on_devices
def test_a_sender_lets_go_while_the_task_that_reads_from_it_waits_for_room(client, release):
    def sending(dask_worker):
        return dask_worker.transfer_outgoing_count

    wait(source := run(client, make, 4, on=1))
    (variable := Variable()).set(source)
    reader = run(client, lambda: matches(variable.get().result(), 4), on=0)
    assert eventually(lambda: someone_waits(client))
    assert eventually(lambda: not ask(client, sending, on=1))
    release()
    assert reader.result(timeout=60)
    variable.delete()


def gathered(variable):
    return get_client().gather(variable.get())


@on_devices
def test_a_task_that_gathers_a_spilled_result_of_its_own_worker_waits_for_room(client):
    wait(source := run(client, make, 4, on=0))
    (variable := Variable()).set(source)
    holder = run(client, hold, 16, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    reader = run(client, lambda: matches(gathered(variable), 4), on=0)
    assert eventually(lambda: someone_waits(client))
    go.set()
    assert client.gather([holder, reader]) == [True, True]
    variable.delete()


def test_a_task_waits_for_one_that_has_gathered_a_result_of_their_worker(client):
    def borrow(holding, go):
        array = gathered(variable)
        holding.set()
        return go.wait(60) and matches(array, 4, 8)

    wait(source := run(client, make, 4, 8, on=0))
    (variable := Variable()).set(source)
    borrower = run(client, borrow, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    waiter = run(client, take, 12, on=0)
    assert eventually(lambda: someone_waits(client))
    assert not eventually(waiter.done, 2 * policy.LAST_CHANCE)
    go.set()
    assert client.gather([borrower, waiter]) == [True, 12 * MiB]
    variable.delete()
