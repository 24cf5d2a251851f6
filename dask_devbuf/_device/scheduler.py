"""Spreads work over a device's queues, and orders it by the buffers that it touches."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dask_devbuf._device.block import Block
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.memory import Memory, choose_limits
from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.queue import DeviceQueue, Event, this_thread
from dask_devbuf._options import Options

#: The task queues of a DeviceScheduler that belongs to no worker.
DEFAULT_TASK_QUEUES = 4

#: Those of this process's workers, oldest first.
worker_schedulers: list[DeviceScheduler] = []


class DeviceScheduler:
    """A device's queues and pool. Thread-safe.

    Each worker has one. One made by hand has a pool of its own, sized by Dask's config.
    """

    context: DeviceContext
    #: One for each task thread, then one for uploads and one for downloads.
    queues: tuple[DeviceQueue, ...]

    def __init__(self, context: DeviceContext) -> None:
        if not isinstance(context, DeviceContext):
            raise TypeError(f"expected a DeviceContext, got {context!r}")
        options = Options.load()
        memory = Memory(context)
        memory.set_limits(*choose_limits(options, memory.backend.capacity(), MEMORY_LIMIT))
        self._start(context, memory, DEFAULT_TASK_QUEUES)
        self._direct = options.route == "direct" or (
            options.route == "auto" and memory.backend.unified
        )

    @classmethod
    def _for_worker(cls, context: DeviceContext, memory: Memory, threads: int) -> DeviceScheduler:
        self = cls.__new__(cls)
        self._start(context, memory, threads)
        return self

    def _start(self, context: DeviceContext, memory: Memory, threads: int) -> None:
        self.context = context
        self._memory = memory
        self._backend = memory.backend
        self._direct = False
        self._task_queues = tuple(memory.add_queue(f"task-{i}") for i in range(threads))
        self._uploads = memory.add_queue("upload")
        self._downloads = memory.add_queue("download")
        self.queues = (*self._task_queues, self._uploads, self._downloads)
        self._turn = itertools.count()

    @property
    def pool(self) -> RecyclingPool:
        return self._memory.pool

    def get_queue(self, id: int = 0) -> DeviceQueue:
        """The queue at position *id* of `queues`."""
        if not 0 <= operator.index(id) < len(self.queues):
            raise IndexError(f"there is no queue {id}: the ids are 0 to {len(self.queues) - 1}")
        return self.queues[id]

    def use_direct_comm(self) -> bool:
        """Whether buffers travel from device memory, rather than through pinned memory."""
        return self._direct

    def print_info(self) -> None:
        """Print the device, the route, the queues and the pool's counters."""
        stats = self.pool.stats()
        print(f"backend  {self.context.backend}")
        print(f"device   {self._backend.describe()}")
        print(f"route    {'direct' if self._direct else 'staged'}")
        print(f"queues   {', '.join(queue.name for queue in self.queues)}")
        print(
            f"pool     {format_bytes(stats.in_use)} in use, {format_bytes(stats.cached)} cached, "
            f"limit {format_bytes(stats.limit)}, {stats.recycled} of {stats.requests} recycled"
        )

    def submit(
        self,
        func: Callable[..., object],
        *args: Any,
        reads: Iterable[Any] = (),
        writes: Iterable[Any] = (),
        queue: DeviceQueue | int | None = None,
    ) -> Event:
        """Call ``func(*args)`` now, with its device work going to one of the queues.

        *reads* and *writes* list buffers, or views of them. A read waits for earlier
        writes, and a write for earlier reads and writes.
        """
        written = {self._declared(item) for item in writes}
        leases = written | {self._declared(item) for item in reads}
        target = self._pick(queue)
        with ExitStack() as stack:
            # Every thread locks in the order of addresses, so none can deadlock.
            histories = [
                (lease, lease.history)
                for lease in sorted(leases, key=lambda lease: lease.ptr)
                if lease.history
            ]
            for _, history in histories:
                stack.enter_context(history.lock)
            target._follow(self._memory.current_queue())
            for lease in leases:
                lease.order(target, write=lease in written)
            for used in (*leases, *self._leases_among(args)):
                used.queues.add(target)
            previous, this_thread.declared = this_thread.declared, tuple(leases)
            try:
                with target._activate():
                    func(*args)
            finally:
                # Work that was queued before an exception still runs.
                this_thread.declared = previous
                event = target._record()
                for lease, history in histories:
                    if lease in written:
                        history.write, history.reads = event, {}
                        history.version += 1
                    else:
                        history.reads[target] = event
        if this_thread.submitted is not None:
            this_thread.submitted[target] = event
        return event

    def _pick(self, queue: DeviceQueue | int | None) -> DeviceQueue:
        if queue is None:
            return self._task_queues[next(self._turn) % len(self._task_queues)]
        if not isinstance(queue, DeviceQueue):
            return self.get_queue(queue)
        if queue not in self.queues:
            raise ValueError(f"{queue!r} belongs to another DeviceScheduler")
        return queue

    def _declared(self, item: Any) -> Block:
        if hasattr(item, "_live_lease"):
            lease: Block | None = item._live_lease()
        else:
            lease = next(iter(self._leases_among([item])), None)
        if lease is None:
            raise TypeError(
                f"reads and writes list DeviceBuffers or views of them, got {type(item).__name__}"
            )
        return lease

    def _leases_among(self, values: Iterable[Any]) -> list[Block]:
        arrays = (value for value in values if isinstance(value, self._backend.array_type))
        return [lease for array in arrays if (lease := self._memory.lease(array))]

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceScheduler cannot be sent: call get_device_scheduler() in the task")

    def __repr__(self) -> str:
        return f"<DeviceScheduler {self._backend.describe()}, {len(self.queues)} queues>"


def get_device_scheduler() -> DeviceScheduler:
    """This worker's DeviceScheduler; outside a worker, a default one for the process."""
    return this_thread.scheduler or scheduler_for(None)


def scheduler_for(backend: str | None) -> DeviceScheduler:
    """The DeviceScheduler that serves *backend* in this thread; any backend if None."""
    for scheduler in (this_thread.scheduler, *reversed(worker_schedulers)):
        if scheduler and backend in (None, scheduler.context.backend):
            return scheduler
    options = Options.load()
    context = DeviceContext(backend or options.backend)
    return _default(context, options.pool_limit, options.staging_limit, options.route)


@functools.cache
def _default(context: DeviceContext, *settings: object) -> DeviceScheduler:
    """One for each state of the config, which *settings* stands for."""
    return DeviceScheduler(context)
