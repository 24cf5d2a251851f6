"""Holders that wait for each other, and which of them gives up."""

from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.policy import LAST_CHANCE
from tests.support import MiB
from tests.worker.memory.rig import Rig, Waiter


def losers(rig, size, *holders):
    """Those who give up when each of *holders* asks for *size*."""
    for holder in holders:
        rig.ask(holder, size)
    return [holder for holder in holders if holder.rerun.gave_up]


def test_the_younger_of_two_gives_up_at_once_and_the_older_goes_on(rig):
    older, younger = rig.task(holding=4), rig.task(holding=4)
    loser, winner = rig.ask(younger, 4), rig.ask(older, 4)
    assert younger.rerun.gave_up
    assert "to run again later" in loser.error
    rig.end(younger)
    assert winner.is_served


def test_waiting_for_a_running_task_is_no_deadlock_however_long_it_takes(rig):
    running = rig.task(holding=5)
    waiters = [rig.ask(task, 3) for task in [rig.task(holding=2), rig.task(holding=2)]]
    rig.wait(86400)
    rig.end(running)
    assert all(waiter.is_served for waiter in waiters)


def test_a_deadlock_is_found_beside_a_running_task_that_holds_too_little_to_help(rig):
    rig.task(holding=1)
    older, younger = rig.task(holding=4), rig.task(holding=4)
    assert losers(rig, 4, older, younger) == [younger]


def test_nobody_gives_up_beside_a_hopeless_request(rig):
    hopeless, other = rig.task(holding=6), rig.task(holding=3)
    failing, waiter = rig.ask(hopeless, 6), rig.ask(other, 3)
    rig.wait(LAST_CHANCE)
    rig.end(hopeless)
    assert failing.error
    assert waiter.is_served


def test_a_deadlock_is_found_when_the_last_to_look_has_lost_its_turn(rig):
    older, younger = rig.task(holding=4), rig.task(holding=4)
    newcomer = rig.ask(rig.task(), 5)
    waiters = [Waiter(rig, older, 4), Waiter(rig, younger, 4)]
    rig.arbiter.ring()
    for waiter in (*waiters, newcomer):
        waiter.step()
    rig.settle()
    assert younger.rerun.gave_up


def test_a_request_that_has_just_been_served_is_not_taken_for_a_waiter(rig):
    holder = rig.task(holding=4)
    newcomer = Waiter(rig, rig.task(), 4)
    newcomer.meanwhile = lambda: Waiter(rig, holder, 4).step()
    newcomer.step()
    assert newcomer.is_served
    assert not holder.rerun.gave_up


def test_a_waiter_that_has_just_woken_is_not_taken_for_stuck(rig):
    running, older, younger = (rig.task(holding=3) for _ in range(3))
    woken, other = rig.ask(older, 3), rig.ask(younger, 6)
    rig.blocks[running].clear()
    while not woken.request.bell.empty():
        woken.request.bell.get()
    other.step()
    assert not younger.rerun.gave_up


# The loser


def test_a_task_that_has_not_started_gives_up_before_one_that_has(rig):
    older, younger = rig.task(holding=4, started=False), rig.task(holding=4)
    assert losers(rig, 4, older, younger) == [older]


def test_a_seceded_task_gives_up_last(rig):
    older, younger = rig.task(holding=4), rig.task(holding=4, seceded=True)
    assert losers(rig, 4, older, younger) == [older]


def test_a_task_that_can_run_again_gives_up_for_one_that_cannot(rig):
    older, younger = rig.task(holding=4), rig.task(holding=4, obstacle="rerun is off")
    assert losers(rig, 4, older, younger) == [older]


def test_another_gives_up_when_the_loser_turns_out_to_have_changed_an_input(rig):
    older = rig.task(holding=4)
    younger = rig.task(holding=4, find_obstacle=lambda: "it has changed an input")
    assert losers(rig, 4, older, younger) == [older]


def test_a_task_that_would_free_nothing_does_not_give_up(rig):
    oldest, older, youngest = rig.task(holding=3), rig.task(holding=3), rig.task()
    rig.share(2, oldest, youngest)
    assert losers(rig, 4, youngest, oldest, older) == [older]


def test_tasks_that_share_an_input_give_up_in_turn_for_one_that_cannot(rig):
    fixed, older, younger = rig.task(holding=3, obstacle="rerun is off"), rig.task(), rig.task()
    rig.share(5, older, younger)
    waiters = [Waiter(rig, holder, 4) for holder in (fixed, older, younger)]
    rig.settle()
    for holder in (younger, older):
        assert holder.rerun.gave_up
        rig.end(holder)
    assert waiters[0].is_served


def test_the_next_run_keeps_its_age_and_expects_what_was_needed(rig):
    older, younger = rig.task(holding=4), rig.task(holding=3)
    losers(rig, 5, older, younger)
    again = younger.next_run()
    assert (again.serial, again.admission.expected) == (younger.serial, 8 * MiB)
    assert older.admission.expected == 9 * MiB


def test_the_loser_starts_again_only_when_the_winner_has_left_the_line(rig):
    rig.memory.foreign = 8
    older, younger = rig.task(), rig.task()
    winner = rig.ask(older, 4)
    assert losers(rig, 4, younger) == [younger]
    rig.end(younger)
    again = younger.next_run()
    assert rig.arbiter.try_start(again, lambda: None)
    rig.wait(LAST_CHANCE)
    assert "nothing is left to spill" in winner.error
    assert rig.arbiter.try_start(again, lambda: None) is None


def test_the_loser_starts_again_if_the_winner_waits_for_a_seceded_task(rig):
    rig.task(holding=3, seceded=True)
    older, younger = rig.task(holding=3), rig.task(holding=3)
    winner = rig.ask(older, 6)
    rig.ask(younger, 5)
    rig.end(younger)
    assert winner.is_waiting
    assert rig.arbiter.try_start(younger.next_run(), lambda: None) is None


# When nobody can run again


def test_the_error_names_the_other_holders_and_why_there_is_no_rerun(rig):
    older, younger = (rig.task(name, holding=4, obstacle="rerun is off") for name in "ab")
    winner, loser = rig.ask(older, 4), rig.ask(younger, 4)
    rig.wait(LAST_CHANCE)
    assert "wait for each other: task 'a' (4.00 MiB)" in loser.error
    assert "cannot run again, because rerun is off" in loser.error
    assert not younger.rerun.gave_up
    rig.end(younger)
    assert winner.is_served


def test_unrelated_work_does_not_put_off_the_error(rig):
    older, younger = (rig.task(holding=4, obstacle="rerun is off") for _ in range(2))
    rig.ask(older, 4)
    loser = rig.ask(younger, 4)
    for _ in range(4):
        rig.wait(LAST_CHANCE / 2)
        rig.end(rig.add(Holder("a transfer")))
    assert loser.error


# Actors


def test_a_task_gives_up_for_an_actor_call(rig):
    task, call = rig.task(holding=4), rig.actor_call(holding=4)
    assert losers(rig, 4, task, call) == [task]


def test_a_running_actor_call_does_not_put_off_a_rerun(rig):
    rig.actor_call()
    older, younger = rig.task(holding=4), rig.task(holding=4)
    assert losers(rig, 4, older, younger) == [younger]


def test_a_running_actor_call_puts_off_a_failure(rig):
    call, tasks = rig.actor_call(), [rig.task(holding=4), rig.task(holding=4)]
    for task in tasks:
        task.rerun.obstacle = "rerun is off"
    older, younger = (rig.ask(task, 4) for task in tasks)
    rig.wait(LAST_CHANCE)
    assert (older.is_waiting, younger.is_waiting) == (True, True)
    rig.end(call)
    rig.wait(LAST_CHANCE)
    assert "rerun is off" in younger.error


def test_one_of_two_deadlocked_actor_calls_fails(rig):
    first, second = (rig.ask(call, 4) for call in [rig.actor_call(4), rig.actor_call(4)])
    rig.wait(LAST_CHANCE)
    assert first.is_waiting
    assert "because it is not a task" in second.error


# Fragmentation


def split(rig, holder):
    """Have *holder* take the middle of an empty device, which leaves 4 MiB on each side."""
    rig.add(holder)
    rig.take(None, 4)
    rig.take(holder, 2)
    rig.free(None)
    rig.pool.trim()
    return holder


def test_a_request_waits_for_a_running_task_that_splits_the_free_space():
    rig = Rig(span=10)
    running = split(rig, rig.new_task())
    waiter = rig.ask(rig.task(), 6)
    rig.wait(3600)
    assert waiter.is_waiting
    rig.free(running)
    rig.pool.trim()
    assert waiter.is_served


def test_a_task_that_splits_the_free_space_itself_runs_again_only_once():
    rig = Rig(span=10)
    task = split(rig, rig.new_task())
    rig.ask(task, 6)
    assert task.rerun.gave_up
    assert task.rerun.fragmented
    rig.end(task)
    rig.arbiter.clear_device()
    waiter = rig.ask(split(rig, task.next_run()), 6)
    rig.wait(LAST_CHANCE)
    assert "not in one piece" in waiter.error
    assert "it has run on an empty device already" in waiter.error


def test_a_run_beside_another_holder_does_not_count_as_one_on_an_empty_device():
    rig = Rig(span=10)
    older = rig.task()
    task = split(rig, rig.new_task())
    rig.take(older, 1)
    assert losers(rig, 6, older, task) == [task]
    rig.end(task)
    rig.end(older)
    rig.pool.trim()
    again = split(rig, task.next_run())
    assert losers(rig, 6, again) == [again]
