"""Which tasks are kept from starting."""

from unittest.mock import Mock

from dask_devbuf._worker.memory.policy import LONG_WAIT
from tests.support import MiB


def starts(rig, task, wake=lambda: None):
    return rig.arbiter.try_start(task, wake) is None


def chunk_task(rig, expected, **fields):
    return rig.new_task(expected=expected * MiB, always_ends=True, **fields)


def test_tasks_start_while_they_are_expected_to_fit_together(rig):
    tasks = [chunk_task(rig, 5) for _ in range(3)]
    assert [starts(rig, task) for task in tasks] == [True, True, False]
    assert [rig.arbiter.is_holding(task) for task in tasks] == [True, True, False]


def test_a_task_starts_alone_whatever_it_is_expected_to_take(rig):
    assert starts(rig, chunk_task(rig, 100))


def test_a_task_that_uses_no_device_memory_always_starts(rig):
    rig.add(chunk_task(rig, 100))
    assert starts(rig, chunk_task(rig, 0))


def test_a_task_is_woken_and_starts_when_its_rival_ends(rig):
    rival, task, wake = rig.add(chunk_task(rig, 6)), chunk_task(rig, 6), Mock()
    assert not starts(rig, task, wake)
    rig.end(rival)
    wake.assert_called()
    assert starts(rig, task)


def test_a_rival_counts_with_what_it_holds_if_that_is_more_than_expected(rig):
    rig.add(chunk_task(rig, 1), holding=6)
    assert not starts(rig, chunk_task(rig, 6))


def test_a_shared_input_counts_once(rig):
    rig.add(chunk_task(rig, 2, inputs={"x": 6 * MiB}))
    assert starts(rig, chunk_task(rig, 2, inputs={"x": 6 * MiB}))
    assert not starts(rig, chunk_task(rig, 0, inputs={"y": MiB}))


def test_only_a_cautious_task_waits_for_a_rival_that_may_be_waiting_for_it(rig):
    rig.task(expected=6 * MiB)
    assert not starts(rig, rig.new_task(expected=6 * MiB, cautious=True))
    assert starts(rig, rig.new_task(expected=6 * MiB))


def test_a_seceded_task_keeps_nobody_from_starting(rig):
    rig.add(chunk_task(rig, 6, seceded=True))
    assert starts(rig, chunk_task(rig, 6, cautious=True))


def test_a_small_task_does_not_start_in_the_room_of_an_earlier_one(rig):
    rig.add(chunk_task(rig, 4))
    large, small, wake = chunk_task(rig, 8), chunk_task(rig, 3), Mock()
    assert not starts(rig, large)
    assert not starts(rig, small, wake)
    rig.arbiter.remove(large)
    wake.assert_called()
    assert starts(rig, small)


def test_a_task_does_not_pin_inputs_in_the_room_of_a_waiting_request(rig):
    running, wake = rig.task(holding=4), Mock()
    rig.ask(rig.task(), 8)
    assert starts(rig, rig.new_task(inputs={"small": 2 * MiB}))
    task = rig.new_task(inputs={"large": 3 * MiB})
    assert not starts(rig, task, wake)
    rig.free(running)
    wake.assert_called()
    assert starts(rig, task)


def test_a_task_starts_regardless_after_wait_limit(rig):
    rig.arbiter.wait_limit = 5
    rig.add(chunk_task(rig, 6))
    task = chunk_task(rig, 6)
    assert rig.arbiter.try_start(task, Mock()).seconds == 5
    rig.wait(5)
    assert starts(rig, task)


def test_a_long_wait_to_start_is_logged_once(rig, caplog):
    rig.add(chunk_task(rig, 6, name="rival"), holding=2)
    task = chunk_task(rig, 6, name="late")
    for _ in range(3):
        starts(rig, task)
        rig.wait(LONG_WAIT)
    (message,) = caplog.messages
    assert "task 'late' has waited to start" in message
    assert "task 'rival' (2.00 MiB)" in message
