import gc
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dask_devbuf import DeviceBuffer, OutOfDeviceMemory
from dask_devbuf._backends.simulated.engine import engine
from dask_devbuf._device.pool import size_class
from dask_devbuf._device.thread import thread_state
from tests.support import MiB, on_host


@given(st.integers(2048, 2**40))
def test_a_size_class_wastes_at_most_an_eighth(nbytes):
    size = size_class(nbytes)
    assert nbytes <= size <= nbytes * 9 // 8
    assert size % 256 == 0
    assert size_class(size) == size


def test_a_freed_block_is_recycled(scheduler):
    with DeviceBuffer(MiB, scheduler=scheduler) as first:
        ptr = first.ptr
    second = DeviceBuffer(MiB - 100, scheduler=scheduler)
    assert second.ptr == ptr
    assert scheduler.pool.stats() == (64 * MiB, MiB, 0, MiB, 2, 1)


def test_trim_gives_back_only_what_is_cached(scheduler):
    kept = DeviceBuffer(MiB, scheduler=scheduler)
    DeviceBuffer(2 * MiB, scheduler=scheduler)
    assert scheduler.pool.trim() == 2 * MiB
    assert scheduler.pool.stats()[1:3] == (kept.nbytes, 0)


def test_cached_blocks_make_way_for_another_size(scheduler):
    DeviceBuffer(32 * MiB, scheduler=scheduler).close()
    assert DeviceBuffer(48 * MiB, scheduler=scheduler).nbytes == 48 * MiB
    assert DeviceBuffer(64 * MiB, scheduler=scheduler).nbytes == scheduler.pool.limit


def test_running_out_says_what_to_change(scheduler):
    held = DeviceBuffer(40 * MiB, scheduler=scheduler)
    message = r"30.00 MiB asked of .* pool_limit is 64.00 MiB: 40.00 MiB is held.*raise pool_limit"
    with pytest.raises(OutOfDeviceMemory, match=message):
        DeviceBuffer(30 * MiB, scheduler=scheduler)
    with pytest.raises(MemoryError, match="can never fit"):
        DeviceBuffer(2**60, scheduler=scheduler)
    held.close()
    assert DeviceBuffer(30 * MiB, scheduler=scheduler).size == 30 * MiB


def test_memory_held_by_a_cycle_is_found(scheduler):
    gc.disable()
    try:
        cycle = [DeviceBuffer(40 * MiB, scheduler=scheduler)]
        cycle.append(cycle)
        del cycle
        assert DeviceBuffer(40 * MiB, scheduler=scheduler).size == 40 * MiB
    finally:
        gc.enable()


def fill(buffer, value):
    buffer.array()[...] = value


def copy(target, source):
    target.array()[...] = source.array()


operations = st.lists(
    st.tuples(
        st.sampled_from(["new", "new", "copy", "fill", "free", "trim"]),
        st.integers(0, 99),
        st.integers(0, 3),
    ),
    max_size=40,
)


@given(operations, st.integers(0, 2**16))
def test_no_block_in_flight_is_reused_and_the_counters_add_up(scheduler, steps, seed):
    engine.seed(seed)
    pool, live = scheduler.pool, []
    pool.reset(2**16)
    made = 0
    for action, number, queue in steps:
        try:
            if action == "new":
                live.append([DeviceBuffer(1000 * (1 + number % 3), "i4", scheduler=scheduler), 0])
                made += 1
                action, number = "fill", len(live) - 1
            if not live:
                continue
            chosen = live[number % len(live)]
            if action == "fill":
                chosen[1] = made * 100 + number
                scheduler.submit(fill, *chosen, writes=chosen[:1], queue=queue)
            elif action == "copy":
                # The source is freed while the copy may not even have started.
                twin = DeviceBuffer(chosen[0].size, "i4", scheduler=scheduler)
                made += 1
                scheduler.submit(
                    copy, twin, chosen[0], reads=chosen[:1], writes=[twin], queue=queue
                )
                chosen[0].close()
                chosen[0] = twin
            elif action == "free":
                live.pop(number % len(live))[0].close()
            else:
                pool.trim()
        except OutOfDeviceMemory:
            assert pool.stats().in_use + size_class(12_000) > pool.limit
        stats = pool.stats()
        assert stats.in_use == sum(size_class(buffer.nbytes) for buffer, _ in live)
        assert stats.in_use + stats.cached <= stats.limit
        assert stats.in_use <= stats.peak <= stats.limit
        assert stats.recycled <= stats.requests == made
    for buffer, value in live:
        assert (buffer.to_host() == value).all()
        buffer.close()


def test_threads_never_share_a_block(scheduler):
    wrong = []

    def churn(number):
        with scheduler.get_queue(number).activate():
            for size in np.random.default_rng(number).integers(1, 4, 60):
                array = DeviceBuffer(size * 4096, scheduler=scheduler).array()
                array[...] = number
                if not (on_host(array + 1) == number + 1).all():
                    wrong.append(number)

    threads = [threading.Thread(target=churn, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert scheduler.pool.stats().in_use == 0
    assert DeviceBuffer(int(0.9 * 64 * MiB), scheduler=scheduler).nbytes > 57 * MiB


def test_another_library_retries_once_when_its_bytes_are_free_already(scheduler):
    with thread_state(retried=None):
        assert [scheduler.pool.make_room(2**20) for _ in range(2)] == [True, False]
