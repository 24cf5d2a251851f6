import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dask_devbuf as db
from dask_devbuf._backends.simulated.engine import engine
from tests.support import on_host


def test_queues_are_numbered_and_named(scheduler):
    assert [queue.name for queue in scheduler.queues[-3:]] == ["task-3", "upload", "download"]
    assert scheduler.get_queue() is scheduler.queues[0]
    for missing in (len(scheduler.queues), -1):
        with pytest.raises(IndexError, match="the ids are 0 to 5"):
            scheduler.get_queue(missing)


def test_print_info_names_the_device_and_the_route(scheduler, backend, capsys):
    scheduler.print_info()
    printed = capsys.readouterr().out
    assert f"backend  {backend}" in printed
    assert ("direct" in printed) == scheduler.use_direct_comm() == (backend == "host")
    assert "limit 64.00 MiB" in printed


def test_the_default_scheduler_follows_the_config(backend):
    default = db.get_device_scheduler()
    assert default is db.get_device_scheduler()
    assert default.context == db.DeviceContext(backend=backend, device_id=0)
    with dask.config.set({"devbuf.pool-limit": "1 MiB"}):
        assert db.get_device_scheduler().pool.limit == 2**20


def test_a_device_that_does_not_exist_is_refused(backend):
    with pytest.raises(ValueError, match="device_id=99"):
        db.DeviceScheduler(db.DeviceContext(backend, 99))
    with pytest.raises(ValueError, match="backend='opencl' is not one of"):
        db.DeviceContext("opencl")


def test_submit_spreads_work_and_its_event_completes(scheduler):
    events = [scheduler.submit(lambda: None) for _ in range(4)]
    assert len({event.queue for event in events}) == 4
    for event in events:
        event.wait()
        assert event.done


def mix(target, source, salt):
    np.add(target.array() * 3, source.array() + salt, out=target.array())


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 2), max_size=25), st.integers(0, 2**16))
def test_submitted_work_gives_what_running_it_in_order_gives(scheduler, pairs, seed):
    engine.seed(seed)
    expected = np.arange(32).reshape(4, 8)
    buffers = [db.DeviceBuffer.from_host(row, scheduler=scheduler) for row in expected]
    for salt, (i, j) in enumerate(pairs):
        scheduler.submit(mix, buffers[i], buffers[j], salt, reads=[buffers[j]], writes=[buffers[i]])
        expected[i] = expected[i] * 3 + expected[j] + salt
    np.testing.assert_array_equal([buffer.to_host() for buffer in buffers], expected)


@pytest.mark.parametrize("seed", range(5))
def test_views_are_ordered_against_submitted_work(scheduler, seed):
    engine.seed(seed)
    buffer = db.DeviceBuffer(100, "i8", scheduler=scheduler)
    with scheduler.get_queue(0).activate():
        view = buffer.array()
        view[...] = 1
    scheduler.submit(lambda v: np.add(v, 1, out=v), view, writes=[view], queue=1)
    with scheduler.get_queue(2).activate():
        assert (on_host(buffer.array()) == 2).all()


def test_work_queued_before_an_error_is_still_waited_for(scheduler):
    buffer = db.DeviceBuffer(8, scheduler=scheduler)

    def fail():
        buffer.array()[...] = 7
        raise KeyError

    with pytest.raises(KeyError):
        scheduler.submit(fail, writes=[buffer])
    assert (buffer.to_host() == 7).all()


def test_misuse_is_refused(scheduler):
    with pytest.raises(TypeError, match="list DeviceBuffers or views of them, got ndarray"):
        scheduler.submit(print, reads=[np.ones(3)])
    with pytest.raises(ValueError, match="belongs to another"):
        scheduler.submit(print, queue=db.DeviceScheduler(scheduler.context).get_queue())
    with pytest.raises(TypeError, match="get_device_scheduler"):
        pickle.dumps(scheduler)


def test_the_methods_of_the_public_classes_work_when_called_through_them(scheduler):
    event = scheduler.submit(lambda: None)
    db.Event.wait(event)
    assert event.queue.passed >= event.ticket
    db.DeviceQueue.synchronize(event.queue)
    assert event.queue.passed > event.ticket
    db.DeviceBuffer(1024, scheduler=scheduler).close()
    assert db.RecyclingPool.stats(scheduler.pool).cached == 1024
    assert db.RecyclingPool.trim(scheduler.pool) == 1024


@pytest.mark.parametrize("access", ["reads", "writes"])
def test_two_submits_that_each_read_the_others_buffer_do_not_deadlock(scheduler, access):
    one, other = (db.DeviceBuffer.from_host(np.full(4, n), scheduler=scheduler) for n in (1, 2))
    both_inside = threading.Barrier(2)

    def peek(declared, undeclared):
        def work():
            both_inside.wait(60)
            found.append(int(undeclared.to_host()[0]))

        found = []
        scheduler.submit(work, **{access: [declared]})
        return found

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(peek, (one, other), (other, one))) == [[2], [1]]
