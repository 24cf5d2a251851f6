"""A user's serializer that needs device memory of its own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from distributed import Event, wait

import dask_devbuf as db
from dask_devbuf._worker.memory.spiller import Spiller
from tests.clusters import on_clusters
from tests.probes import on_device, run, someone_waits
from tests.support import DEVICES, MiB, eventually
from tests.tasks import hold, make, matches, take
from tests.worker.memory.test_event_loop import watch, watched

pytestmark = on_clusters(*DEVICES, threads_per_worker=2, pool_limit="16 MiB")


class Copied:
    """Its serializer needs as much device memory again as it holds."""

    def __init__(self, array):
        self.array = array

    def __reduce__(self):
        return Copied, (self.array.copy(),)


def copied(seed, mib):
    return Copied(make(seed, mib))


def read_by_a_peer(client, source):
    return run(client, lambda value: matches(value.array, 1, 5), source, on=1).result(timeout=20)


def read_by_a_client(client, source):
    return matches(source.result(timeout=20).array, 1, 5)


@pytest.mark.parametrize("read", [read_by_a_peer, read_by_a_client])
def test_a_serializer_that_allocates_makes_other_results_spill_off_the_loop(client, read):
    wait(source := run(client, copied, 1, 5, on=0))
    wait(other := run(client, make, 2, 7, on=0))
    client.run(watch, Spiller, "spill_one")
    assert read(client, source)
    assert other.key not in on_device(client)
    assert set(watched(client, Spiller, "spill_one")) == {False}


@pytest.mark.parametrize("read", [read_by_a_peer, read_by_a_client])
def test_a_serializer_waits_while_a_task_holds_its_room(client, read):
    wait(source := run(client, copied, 1, 5, on=0))
    holder = run(client, hold, 7, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read, client, source)
        assert eventually(lambda: someone_waits(client))
        go.set()
        assert reading.result()
    wait(holder)


def test_a_result_whose_serializer_had_no_room_is_spilled_once_it_has(client):
    wait(source := run(client, copied, 1, 5, on=0))
    wait(other := run(client, make, 2, 7, on=0))
    assert run(client, take, 14, on=0).result() == 14 * MiB
    assert read_by_a_client(client, source)
    assert matches(other.result(), 2, 7)


def test_a_serializer_that_finds_half_of_its_room_does_not_keep_a_task_trying(client):
    wait(source := run(client, lambda: [copied(1, 3), copied(2, 3)], on=0))
    assert isinstance(run(client, take, 6, 6, on=0).exception(timeout=60), db.OutOfDeviceMemory)
    assert matches(source.result()[1].array, 2, 3)


def grow(held, more, holding, go):
    with db.DeviceBuffer(held * MiB):
        holding.set()
        assert go.wait(60)
        return take(more)


def read_while_a_task_grows(client, read, held, more):
    """The task's future, once the reader that it has deadlocked with has the right value."""
    task = run(client, grow, held, more, holding := Event(), go := Event(), on=0)
    assert holding.wait(60)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(read)
        assert eventually(lambda: someone_waits(client))
        go.set()
        assert reading.result()
    return task


def test_a_serializer_gives_way_to_a_task_that_needs_the_room_of_its_transfer(client):
    def read():
        return matches(client.gather(sources)[0].array, 1, 4)

    wait(sources := [run(client, copied, 1, 4, on=0), run(client, make, 2, 2, on=0)])
    assert read_while_a_task_grows(client, read, 7, 4).result() == 4 * MiB


@pytest.mark.parametrize("read", [read_by_a_peer, read_by_a_client])
def test_a_serializer_that_gives_way_in_vain_does_not_keep_the_task_from_failing(client, read):
    # To spill the value takes the same room as to send it.
    wait(source := run(client, copied, 1, 5, on=0))
    task = read_while_a_task_grows(client, lambda: read(client, source), 7, 6)
    assert isinstance(task.exception(), db.OutOfDeviceMemory)


def test_a_serializer_that_can_never_have_room_is_an_error_for_the_client(client):
    with pytest.raises(TypeError, match="Could not serialize"):
        run(client, copied, 1, 9, on=0).result(timeout=20)
