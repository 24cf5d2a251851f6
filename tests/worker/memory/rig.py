"""An arbiter on a fake clock, whose waiters are all stepped from the test's own thread."""

import itertools
from contextlib import ExitStack

from dask_devbuf import OutOfDeviceMemory
from dask_devbuf._device.pool import BlockPool, Upstream, current_payer
from dask_devbuf._worker.memory.arbiter import Arbiter, Wait
from dask_devbuf._worker.memory.holders import HeldMemory, Holder
from tests.support import MiB

#: Like every size that the rig takes, in MiB.
LIMIT = 10
MOST_STEPS = 1000


class Memory:
    """A source of addresses. With a *span*, each block must fit in a gap within it."""

    def __init__(self, span=None):
        self.span = span
        self.sizes = {}
        self.peak = self.foreign = 0

    def allocate(self, size):
        ptr = 0
        for start, taken in sorted(self.sizes.items()):
            if start - ptr >= size:
                break
            ptr = start + taken
        if self.span and ptr + size > self.span * MiB:
            raise MemoryError
        self.sizes[ptr] = size
        self.peak = max(self.peak, sum(self.sizes.values()))
        return ptr

    def free(self, ptr, size):
        assert self.sizes.pop(ptr) == size


class Results:
    """A spiller of stored blocks."""

    def __init__(self, blocks, obstacle=None):
        self.blocks = blocks
        self.obstacle = obstacle

    def spill_one(self):
        if self.obstacle or not self.blocks:
            return False
        del self.blocks[0]
        return True


class Waiter:
    """Stands for a thread in `Arbiter.serve`."""

    def __init__(self, rig, holder, size):
        self.rig = rig
        self.holder = holder
        self.is_served = False
        self.error = None
        self.wakes_at = rig.now
        #: Acts as another thread, between the waiter's attempt and its next check of the line.
        self.meanwhile = lambda: None
        self._size = size
        self._exit = ExitStack()
        line = rig.arbiter.in_line(holder, size * MiB, self._attempt)
        self.request = self._exit.enter_context(line)
        rig.waiters.append(self)
        self._exit.callback(rig.waiters.remove, self)

    def _attempt(self):
        block = self.rig.allocate(self.holder, self._size)
        self.meanwhile()
        return block

    @property
    def is_waiting(self):
        return self in self.rig.waiters

    @property
    def is_due(self):
        return not self.request.bell.empty() or self.wakes_at <= self.rig.now

    def step(self):
        try:
            outcome = self.rig.arbiter.step(self.request)
        except OutOfDeviceMemory as error:
            self.error = str(error)
        else:
            if isinstance(outcome, Wait):
                self.wakes_at = self.rig.now + outcome.seconds
                return
            self.rig.blocks[self.holder].append(outcome)
            self.is_served = True
        self._exit.close()


class Rig:
    def __init__(self, span=None):
        self.now = 0.0
        self.memory = memory = Memory(span)
        source = Upstream("fake", memory.allocate, memory.free, lambda: memory.foreign * MiB)
        self.pool = BlockPool(source, LIMIT * MiB)
        self.pool.arbiter = self.arbiter = Arbiter(self.pool, lambda: self.now)
        self.blocks = {None: []}
        self.waiters = []
        self._names = (f"t{number}" for number in itertools.count())

    def new_task(self, name=None, **fields):
        """The holder of a task that has not started."""
        holder = Holder(name or next(self._names), is_task=True)
        for field, value in {"obstacle": None, **fields}.items():
            parts = holder, holder.admission, holder.memory, holder.rerun
            (part,) = (part for part in parts if hasattr(part, field))
            setattr(part, field, value)
        return holder

    def task(self, name=None, holding=0, **fields):
        return self.add(self.new_task(name, **{"started": True, **fields}), holding)

    def actor_call(self, holding=0):
        return self.add(
            Holder("a method of actor 'counter'", memory=HeldMemory(may_free_anything=True)),
            holding,
        )

    def add(self, holder, holding=0):
        self.arbiter.add(holder)
        self.blocks[holder] = []
        if holding:
            self.take(holder, holding)
        return holder

    def allocate(self, holder, size):
        # What nobody holds was made by a task that has ended.
        token = current_payer.set(holder or Holder("earlier work"))
        try:
            return self.pool.try_allocate(size * MiB)
        finally:
            current_payer.reset(token)

    def take(self, holder, size):
        """Allocate without waiting in line. With no holder, the block cannot be spilled."""
        self.blocks[holder].append(self.allocate(holder, size))
        assert self.blocks[holder][-1] is not None

    def store(self, *sizes, obstacle=None):
        results = Results([self.allocate(None, size) for size in sizes], obstacle)
        self.arbiter.spillers.append(results)
        return results

    def share(self, size, *holders):
        """Give *holders* one shared input, which is freed when the last of them ends."""
        block = self.allocate(None, size)
        for holder in holders:
            holder.memory.blocks.append({block.ptr: block.size})
            self.blocks[holder].append(block)

    def ask(self, holder, size):
        waiter = Waiter(self, holder, size)
        waiter.step()
        self.settle()
        return waiter

    def free(self, holder):
        self.blocks[holder].clear()
        self.settle()

    def end(self, holder):
        del self.blocks[holder]
        self.arbiter.remove(holder)
        self.settle()

    def settle(self):
        """Step each waiter that would be awake, the latest first, until all sleep."""
        for _ in range(MOST_STEPS):
            if not (due := [waiter for waiter in self.waiters if waiter.is_due]):
                return
            due[-1].step()
        raise AssertionError("the waiters never go to sleep")

    def wait(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.now = min([end, *(waiter.wakes_at for waiter in self.waiters)])
            self.settle()
