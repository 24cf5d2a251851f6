"""Random tasks that each fit alone, on threads that are interleaved at random."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import MiB
from tests.worker.memory.rig import LIMIT, Rig, Waiter

MOST_TURNS = 20_000

#: A step allocates that many MiB, after freeing its oldest blocks until that fits alone.
#: A step of 0 frees the newest block.
programs = st.lists(st.integers(0, LIMIT), min_size=1, max_size=6)


def run(rig, holder, program):
    """One run of a task. Before each turn it yields a function that says if it is awake."""
    woken = []
    while rig.arbiter.try_start(holder, lambda: woken.append(True)):
        yield lambda: bool(woken)
        woken.clear()
    blocks = rig.blocks[holder] = []
    holder.rerun.started = True
    for size in program:
        while sum(block.size for block in blocks) + size * MiB > LIMIT * MiB:
            del blocks[0]
        yield lambda: True
        if not size:
            del blocks[-1:]
            continue
        waiter = Waiter(rig, holder, size)
        while waiter.is_waiting:
            yield lambda waiter=waiter: waiter.is_due
            waiter.step()
        if waiter.error:
            assert holder.rerun.gave_up, waiter.error
            break
    yield lambda: True
    # Its last block is its result.
    if blocks and not holder.rerun.gave_up:
        rig.arbiter.spillers[0].blocks.append(blocks.pop())
        rig.arbiter.ring()
    blocks.clear()
    yield lambda: True
    rig.arbiter.remove(holder)


def thread(rig, tasks, finished):
    while tasks:
        program, always_ends = tasks.popleft()
        holder = rig.new_task(always_ends=always_ends)
        yield from run(rig, holder, program)
        while holder.rerun.gave_up:
            holder = holder.next_run()
            yield from run(rig, holder, program)
        finished.append(program)


@settings(max_examples=200)
@given(
    tasks=st.lists(st.tuples(programs, st.booleans()), min_size=4, max_size=16),
    threads=st.integers(1, 8),
    random=st.randoms(use_true_random=True),
)
def test_tasks_that_fit_alone_all_finish_within_the_limit(tasks, threads, random):
    rig, pending, finished = Rig(), deque(tasks), []
    rig.store()
    awake = {thread(rig, pending, finished): lambda: True for _ in range(threads)}
    # The clock stands still, so no timer can make up for a bell that did not ring.
    for _ in range(MOST_TURNS):
        if not (ready := [each for each, is_awake in awake.items() if is_awake()]):
            break
        chosen = random.choice(ready)
        if is_awake := next(chosen, None):
            awake[chosen] = is_awake
        else:
            del awake[chosen]
    assert len(finished) == len(tasks)
    assert rig.memory.peak <= LIMIT * MiB
    assert not rig.arbiter.has_waiters
