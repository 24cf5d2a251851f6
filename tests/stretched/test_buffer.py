import os
import signal

import numpy as np
import pytest
from distributed import Client

import dask_devbuf as db
from tests.clusters import on_clusters
from tests.support import eventually, on_host, total

SIZE = 90_000
DEVICES = [{"backend": b, "protocol": p} for b in ("simulated", "cuda") for p in ("tcp", "ucx")]

pytestmark = on_clusters("host", *DEVICES, n_workers=3)


def add_to_own(array, start, stop, amount):
    array[start:stop] += amount + start


def on_workers(client, vector, which):
    """Each worker's device copy or mirror, as a task sees it."""

    def read():
        return np.array(on_host(getattr(vector, which)()))

    return [client.submit(read, workers=[w], pure=False).result() for w in vector.ranges]


def expected_after(vector, base, amount):
    expected = np.array(base, vector.dtype)
    for start, stop in vector.ranges.values():
        expected[start:stop] += amount + start
    return expected


def test_allgather_moves_each_foreign_range_once_and_in_place(client):
    (route,) = {status["route"] for status in db.report(client).to_dict().values()}
    with db.StretchedBuffer(SIZE, "f8") as vector:
        assert list(vector.ranges.values()) == [(0, 30_000), (30_000, 60_000), (60_000, SIZE)]
        vector.set(expected := np.arange(SIZE))
        before, requests = total(client, "sent", route), total(client, "pool", "requests")
        for amount in (1, 2):
            vector.run(add_to_own, amount)
            expected = expected_after(vector, expected, amount)
            np.testing.assert_array_equal(vector.get(), expected)
            vector.allgather()
        assert eventually(lambda: total(client, "sent", route) - before == 2 * 2 * SIZE * 8)
        assert total(client, "pool", "requests") == requests
        for which in ("device_array", "host_array"):
            np.testing.assert_array_equal(on_workers(client, vector, which), [expected] * 3)


def test_the_mirror_holds_what_allgather_gathered_whatever_is_written_later(client):
    with db.StretchedBuffer(SIZE, "f8") as vector:
        vector.set(1)
        vector.allgather()
        vector.run(lambda array, start, stop: array.fill(0))
        vector.write_to_device()
        np.testing.assert_array_equal(vector.get(), np.ones(SIZE))


def test_the_single_steps_add_up_to_an_allgather(client):
    with db.StretchedBuffer(10, "i4", client=client) as vector:
        first, *_ = vector.ranges
        vector.run(add_to_own, 5)
        expected = expected_after(vector, np.zeros(10), 5)
        assert not np.any(on_workers(client, vector, "host_array"))
        vector.read_from_device()
        vector.combine(first)
        mirrors = on_workers(client, vector, "host_array")
        assert [np.array_equal(mirror, expected) for mirror in mirrors] == [True, False, False]
        vector.copy_to_other_hosts(first)
        np.testing.assert_array_equal(on_workers(client, vector, "host_array"), [expected] * 3)
        assert not np.array_equal(on_workers(client, vector, "device_array")[0], expected)
        vector.write_to_device()
        np.testing.assert_array_equal(on_workers(client, vector, "device_array"), [expected] * 3)


def test_ranges_may_be_empty_leave_gaps_and_go_by_name(client):
    with db.StretchedBuffer(6, "i8", ranges={0: (4, 6), 2: range(1, 2)}) as vector:
        assert sorted(vector.ranges.values()) == [(0, 0), (1, 2), (4, 6)]
        vector.set(7)
        vector.run(add_to_own, 1)
        vector.allgather()
        sums = vector.run(lambda array, start, stop: int(array.sum()))
        assert (list(vector.get()), set(sums.values())) == ([7, 9, 7, 7, 12, 12], {54})
    with db.StretchedBuffer(0, "f4") as vector:
        vector.allgather()
        assert vector.get().size == 0


def test_bad_input_is_refused_and_leaves_nothing_behind(client):
    for ranges, message in [
        ([(0, 3), (2, 4), (4, 6)], "overlap"),
        ({0: (0, 7)}, "out of bounds"),
        ({0: (3, 2)}, "out of bounds"),
        ({"nobody": (0, 1)}, "not one of the workers"),
        ([(0, 6)], "1 ranges were given for 3 workers"),
    ]:
        with pytest.raises(ValueError, match=message):
            db.StretchedBuffer(6, "f8", ranges=ranges)
    with pytest.raises(db.OutOfDeviceMemory, match="pool_limit"):
        db.StretchedBuffer(2**30, "f8")
    with db.StretchedBuffer(6, "i8") as vector:
        with pytest.raises(ValueError, match="expected 6 values"):
            vector.set([1, 2])
        with pytest.raises(TypeError, match="cast"):
            vector.set(np.full(6, 0.5))
        with pytest.raises(ZeroDivisionError):
            vector.run(lambda *args: 1 / 0)
        with pytest.raises(RuntimeError, match="in a task"):
            vector.device_array()
        assert vector.is_initialized
    assert not vector.is_initialized
    with pytest.raises(ValueError, match="closed"):
        vector.allgather()
    assert eventually(lambda: total(client, "pool", "in_use") == 0)


def test_values_that_the_buffer_cannot_hold_are_refused(client):
    with db.StretchedBuffer(3, "i1") as vector:
        with pytest.raises(TypeError, match="mask"):
            vector.set(np.ma.masked_equal([1, 2, 3], 2))
        with pytest.raises(OverflowError, match="int8"):
            vector.set([1, 2, 300])
        assert not vector.get().any()
    with db.StretchedBuffer(2, "f4") as vector:
        with pytest.raises(OverflowError, match="float32"):
            vector.set([1, 1e39])
        vector.set([-np.inf, 0.5])
        assert vector.get().tolist() == [-np.inf, 0.5]


def test_losing_the_client_frees_every_copy(client):
    with Client(client.scheduler.address, set_as_default=False, loop=client.loop) as other:
        vector = db.StretchedBuffer(SIZE, "f8", client=other)
        assert total(client, "pool", "in_use") >= 3 * SIZE * 8
    assert eventually(lambda: total(client, "pool", "in_use") == 0)
    vector.close()


def test_a_lost_worker_is_named(client):
    with db.StretchedBuffer(SIZE, "f8") as vector:
        victim, pid = client.run(os.getpid).popitem()
        os.kill(pid, signal.SIGKILL)
        for call in (vector.allgather, vector.get):
            with pytest.raises(RuntimeError, match=victim):
                call()
    # Closing the cluster while the worker restarts would time out.
    assert eventually(lambda: len(db.report(client).to_dict().keys() - {victim}) == 3, timeout=90)
    assert eventually(lambda: total(client, "pool", "in_use") == 0)
