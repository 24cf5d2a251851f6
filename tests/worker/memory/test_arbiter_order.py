"""Who is served when, and who is told that waiting is of no use."""

import pytest

from dask_devbuf import OutOfDeviceMemory
from dask_devbuf._device.thread import Effort, thread_state
from dask_devbuf._worker.memory.policy import FOREIGN_POLL, LAST_CHANCE
from dask_devbuf._worker.memory.spiller import DISK_REFUSES, SPILL_IS_OFF
from tests.support import MiB
from tests.worker.memory.rig import Waiter


def test_a_request_that_fits_is_served_and_leaves_the_line(rig):
    assert rig.ask(rig.task(), 10).is_served
    assert not rig.arbiter.has_waiters


def test_a_freed_block_wakes_the_waiter(rig):
    running = rig.task(holding=8)
    waiter = rig.ask(rig.task(), 5)
    assert waiter.is_waiting
    rig.free(running)
    assert waiter.is_served


def test_holders_are_served_first_and_then_the_others_by_arrival(rig):
    running, holder = rig.task(holding=8), rig.task(holding=1)
    first, second = rig.ask(rig.task(), 6), rig.ask(rig.task(), 6)
    expected = [rig.ask(holder, 6), first, second]
    for waiter in expected:
        rig.end(running)
        assert [each for each in expected if each.is_served][-1] is waiter
        running = waiter.holder


def test_a_small_request_passes_only_if_it_leaves_the_waiter_room(rig):
    rig.task(holding=4)
    large = rig.ask(rig.task(), 7)
    assert rig.ask(rig.task(), 2).is_served
    assert rig.ask(rig.task(), 2).is_waiting
    assert large.is_waiting


def test_a_stream_of_small_requests_does_not_overtake_for_ever(rig):
    running = rig.task(holding=3)
    large = rig.ask(rig.task(), 9)
    small = rig.ask(rig.task(), 3)
    rig.end(running)
    assert large.is_served
    assert small.is_waiting


def test_a_holder_is_not_kept_behind_a_larger_request(rig):
    holder = rig.task(holding=3)
    rig.ask(rig.task(), 9)
    assert rig.ask(holder, 3).is_served


def test_the_line_is_passed_while_only_seceded_tasks_hold(rig):
    rig.task(holding=6, seceded=True)
    large = rig.ask(rig.task(), 8)
    assert rig.ask(rig.task(), 3).is_served
    assert large.is_waiting


def test_a_waiter_passes_as_soon_as_the_holder_secedes(rig):
    parent = rig.task(holding=6)
    rig.ask(rig.task(), 8)
    child = rig.ask(rig.task(), 3)
    assert child.is_waiting
    parent.seceded = True
    rig.arbiter.reconsider()
    rig.settle()
    assert child.is_served


def test_a_waiter_passes_as_soon_as_the_last_holder_that_has_not_seceded_waits(rig):
    rig.task(holding=6, seceded=True)
    other = rig.task(holding=1)
    rig.ask(rig.task(), 8)
    child = rig.ask(rig.task(), 3)
    assert child.is_waiting
    rig.ask(other, 8)
    assert child.is_served


def test_memory_of_another_library_is_polled(rig):
    rig.task()
    rig.memory.foreign = 8
    waiter = rig.ask(rig.task(), 5)
    rig.wait(2 * LAST_CHANCE)
    rig.memory.foreign = 0
    rig.wait(FOREIGN_POLL)
    assert waiter.is_served


# Hopeless requests


def test_a_task_that_does_not_fit_alone_fails_without_waiting_or_spilling(rig):
    rig.task(holding=2)
    results = rig.store(1)
    waiter = rig.ask(rig.task(holding=6), 5)
    rig.wait(LAST_CHANCE)
    assert "5.00 MiB asked of fake" in waiter.error
    assert results.blocks


def test_a_request_fails_if_the_running_tasks_hold_too_little_to_help(rig):
    rig.take(None, 6)
    rig.task(holding=2)
    waiter = rig.ask(rig.task(), 5)
    rig.wait(LAST_CHANCE)
    assert "nothing is left to spill" in waiter.error


def test_memory_that_is_freed_a_moment_late_saves_a_hopeless_request(rig):
    rig.take(None, 6)
    waiter = rig.ask(rig.task(), 5)
    rig.wait(LAST_CHANCE / 2)
    rig.free(None)
    assert waiter.is_served


def test_memory_in_a_reference_cycle_saves_a_hopeless_request(rig):
    cycle = [rig.allocate(None, 6)]
    cycle.append(cycle)
    del cycle
    assert rig.ask(rig.task(), 5).is_served


def test_a_busy_neighbour_does_not_put_off_a_hopeless_request(rig):
    waiter = rig.ask(rig.task(holding=6), 5)
    neighbour = rig.task()
    for _ in range(4):
        if waiter.is_waiting:
            waiter.meanwhile = lambda: rig.allocate(neighbour, 1)
            waiter.step()
            waiter.meanwhile = lambda: None
        rig.settle()
        rig.wait(LAST_CHANCE / 2)
    assert waiter.error


def test_an_actor_call_may_free_what_it_did_not_allocate(rig):
    rig.take(None, 8)
    rig.actor_call()
    waiter = rig.ask(rig.task(), 5)
    rig.wait(3600)
    rig.free(None)
    assert waiter.is_served


def test_a_request_fails_once_the_actor_call_has_ended_and_freed_nothing(rig):
    rig.take(None, 8)
    call = rig.actor_call()
    waiter = rig.ask(rig.task(), 5)
    rig.end(call)
    rig.wait(LAST_CHANCE)
    assert "nothing is left to spill" in waiter.error


# Spilling


def test_no_more_is_spilled_than_the_request_needs(rig):
    results = rig.store(2, 2, 2, 2, 2)
    assert rig.ask(rig.task(), 3).is_served
    assert len(results.blocks) == 3


def test_a_spiller_with_an_obstacle_does_not_keep_the_next_from_spilling(rig):
    rig.store(4, obstacle=SPILL_IS_OFF)
    rig.store(4)
    assert rig.ask(rig.task(), 6).is_served


@pytest.mark.parametrize("obstacle", [SPILL_IS_OFF, DISK_REFUSES])
def test_the_error_names_what_keeps_a_spiller_from_spilling(rig, obstacle):
    rig.store()
    rig.store(8, obstacle=obstacle)
    waiter = rig.ask(rig.task(), 5)
    rig.wait(LAST_CHANCE)
    assert f"{obstacle.reason}. {obstacle.remedy}" in waiter.error


def test_a_result_that_is_stored_later_is_spilled_for_the_waiter(rig):
    running = rig.task(holding=8)
    waiter = rig.ask(rig.task(), 5)
    rig.store().blocks.append(rig.blocks[running].pop())
    rig.arbiter.ring()
    rig.settle()
    assert waiter.is_served


def test_a_slow_spill_does_not_use_up_the_last_chance(rig):
    rig.take(None, 8)
    waiter = Waiter(rig, rig.task(), 5)
    waiter.step()
    rig.store(1)
    waiter.step()
    rig.now += 2 * LAST_CHANCE
    waiter.step()
    rig.free(None)
    assert waiter.is_served


def test_a_thread_that_may_not_wait_spills_and_then_fails(rig):
    rig.task(holding=4)
    rig.store(6)
    with thread_state(effort=Effort.SPILL):
        assert rig.pool.allocate(6 * MiB).size == 6 * MiB
        with pytest.raises(OutOfDeviceMemory, match="nothing is left to spill"):
            rig.pool.allocate(7 * MiB)


def test_a_thread_that_may_only_take_free_memory_does_not_spill(rig):
    results = rig.store(6)
    with thread_state(effort=Effort.FREE_ONLY), pytest.raises(OutOfDeviceMemory):
        rig.pool.allocate(6 * MiB)
    assert results.blocks


def test_clearing_the_device_spills_everything_and_empties_the_cache(rig):
    rig.store(2, 3)
    rig.store(4)
    rig.arbiter.clear_device()
    assert not rig.memory.sizes
