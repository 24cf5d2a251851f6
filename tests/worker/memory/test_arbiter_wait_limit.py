"""What is said of a long wait, and what ends it."""

import math

import pytest

from dask_devbuf._worker.memory.holders import MOST_NAMED, HeldMemory, Holder, describe
from dask_devbuf._worker.memory.policy import LONG_WAIT
from tests.support import MiB


@pytest.fixture
def waiter(rig):
    """It waits for a task that never lets go, with a wait_limit of a minute."""
    rig.arbiter.wait_limit = 60
    rig.task("blocked", holding=7)
    return rig.ask(rig.task("patient"), 5)


def test_a_long_wait_is_logged_once_with_the_holders(rig, waiter, caplog):
    rig.actor_call(holding=1)
    rig.wait(LONG_WAIT - 1)
    assert not caplog.messages
    for _ in range(3):
        rig.wait(1)
        rig.end(rig.task())
    (message,) = caplog.messages
    assert "task 'patient' has waited for 5.00 MiB" in message
    assert "task 'blocked' (7.00 MiB), a method of actor 'counter' (1.00 MiB)" in message


def test_only_the_largest_holders_are_named():
    holders = [
        Holder(f"h{n}", memory=HeldMemory(blocks=[{n: n * MiB}])) for n in range(MOST_NAMED + 3)
    ]
    text = describe(holders)
    assert text.startswith(f"h{MOST_NAMED + 2} ")
    assert text.endswith("h3 (3.00 MiB), 2 more")


def test_wait_limit_ends_a_wait_and_names_the_holders(rig, waiter):
    rig.wait(59)
    assert waiter.is_waiting
    rig.wait(1)
    assert "nothing has been freed for 60.00 s" in waiter.error
    assert "task 'blocked' (7.00 MiB)" in waiter.error
    assert not waiter.holder.rerun.gave_up


@pytest.mark.parametrize(
    "event",
    [lambda rig: rig.free(rig.task(holding=1)), lambda rig: rig.end(rig.task())],
    ids=["a block is freed", "a task ends"],
)
def test_progress_renews_wait_limit(rig, waiter, event):
    for _ in range(3):
        rig.wait(59)
        event(rig)
    rig.wait(59)
    assert waiter.is_waiting
    rig.wait(1)
    assert waiter.error


@pytest.mark.parametrize(
    "event",
    [
        lambda rig: rig.arbiter.reconsider(),
        lambda rig: rig.ask(rig.task(), 1),
        lambda rig: rig.end(rig.add(Holder("a transfer"))),
        lambda rig: rig.end(rig.actor_call()),
        lambda rig: rig.arbiter.remove(rig.new_task()),
    ],
    ids=["a bell", "an allocation", "a transfer ends", "a call ends", "a start is cancelled"],
)
def test_nothing_else_renews_wait_limit(rig, waiter, event):
    rig.wait(59)
    event(rig)
    rig.wait(1)
    assert waiter.error


def test_wait_limit_counts_from_the_request_if_progress_was_earlier(rig):
    rig.arbiter.wait_limit = 60
    rig.end(rig.task())
    rig.task(holding=7)
    rig.wait(3600)
    waiter = rig.ask(rig.task(), 5)
    rig.wait(59)
    assert waiter.is_waiting


def test_a_request_that_fits_goes_out_of_turn_rather_than_fail(rig):
    rig.arbiter.wait_limit = 60
    rig.task(holding=5)
    holder = rig.task(holding=1)
    rig.ask(rig.task(), 9)
    small = rig.ask(rig.task(), 3)
    rig.wait(30)
    rig.ask(holder, 8)
    assert small.is_waiting
    rig.wait(30)
    assert small.is_served


def test_an_infinite_wait_limit_waits_for_ever_without_polling(rig):
    running = rig.task(holding=7)
    waiter = rig.ask(rig.task(), 5)
    rig.wait(1e9)
    assert waiter.wakes_at == math.inf
    rig.end(running)
    assert waiter.is_served
