"""User code gets its own values, by its own serializers, even when the device is full."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from distributed import Event, Variable, get_client, wait
from distributed.protocol import dask_deserialize, dask_serialize

import dask_devbuf as db
from tests.clusters import on_clusters
from tests.probes import ask, in_use, on_agent, run, someone_waits
from tests.support import BACKENDS, DEVICES, MiB, eventually
from tests.tasks import hold, make, matches, pattern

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
