"""Spreads work over a device's queues, and orders it by the buffers that it touches."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from dask.utils import format_bytes
from distributed.system import MEMORY_LIMIT

from dask_devbuf._backends.simulated import SimulatedArray
from dask_devbuf._device import ordering
from dask_devbuf._device.block import Block
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.device import Device, submitted
from dask_devbuf._device.kinds import create_device
from dask_devbuf._device.limits import choose_limits
from dask_devbuf._device.pool import RecyclingPool
from dask_devbuf._device.queue import DeviceQueue, Event, Queue
from dask_devbuf._device.storage import BufferBase, storage_of
from dask_devbuf._device.thread import this_thread
from dask_devbuf._options import Options

#: The task queues of a DeviceScheduler that belongs to no worker.
DEFAULT_TASK_QUEUES = 4

#: The DeviceSchedulers of this process's workers, oldest first.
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
        device = create_device(context)
        device.set_limits(*choose_limits(options, device.backend.capacity(), MEMORY_LIMIT))
        if options.route != "auto":
            device.direct = options.route == "direct"
        self._start(device, make_task_queues(device, DEFAULT_TASK_QUEUES))

    def _start(self, device: Device, task_queues: tuple[Queue, ...]) -> None:
        self.context = device.context
        self._device = device
        self.queues = self._queues = (*task_queues, device.uploads, device.downloads)
        self._round_robin = itertools.cycle(task_queues)

    @property
    def pool(self) -> RecyclingPool:
        return self._device.pool

    def get_queue(self, id: int = 0) -> DeviceQueue:
        """The queue at position *id* of `queues`."""
        if not 0 <= operator.index(id) < len(self.queues):
            raise IndexError(f"there is no queue {id}: the ids are 0 to {len(self.queues) - 1}")
        return self.queues[id]

    def use_direct_comm(self) -> bool:
        """Whether buffers travel from device memory, rather than through pinned memory."""
        return self._device.direct

    def print_info(self) -> None:
        """Print the device, the route, the queues and the pool's counters."""
        stats = self.pool.stats()
        print(f"backend  {self.context.backend}")
        print(f"device   {self._device.backend.describe()}")
        print(f"route    {'direct' if self._device.direct else 'staged'}")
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
        blocks = dict.fromkeys(map(self._declared_block, reads), False)
        blocks |= dict.fromkeys(map(self._declared_block, writes), True)
        target = self._pick(queue)
        target.follow(self._device.current_queue())
        for block in filter(None, map(self._block_of_array, args)):
            block.queues.add(target)
        with ordering.take_turn(blocks, target) as ended, target.activate():
            func(*args)
        if (of_task := submitted.get()) is not None:
            of_task[target] = ended[0]
        return ended[0]

    def _pick(self, queue: DeviceQueue | int | None) -> Queue:
        if queue is None:
            return next(self._round_robin)
        chosen = queue if isinstance(queue, DeviceQueue) else self.get_queue(queue)
        if not isinstance(chosen, Queue) or chosen not in self._queues:
            raise ValueError(f"{queue!r} belongs to another DeviceScheduler")
        return chosen

    def _declared_block(self, item: object) -> Block:
        if isinstance(item, BufferBase):
            return storage_of(item).live_block()
        if (block := self._block_of_array(item)) is None:
            raise TypeError(
                f"reads and writes list DeviceBuffers or views of them, got {type(item).__name__}"
            )
        return block

    def _block_of_array(self, value: object) -> Block | None:
        device = self._device
        return device.block(value) if isinstance(value, device.backend.array_type) else None

    def __reduce__(self) -> Any:
        raise TypeError("a DeviceScheduler cannot be sent: call get_device_scheduler() in the task")

    def __repr__(self) -> str:
        return f"<DeviceScheduler {self._device.backend.describe()}, {len(self.queues)} queues>"


class WorkerScheduler(DeviceScheduler):
    """A worker's DeviceScheduler, which uses the device that the process's workers share."""

    def __init__(self, device: Device, task_queues: tuple[Queue, ...]) -> None:
        self._start(device, task_queues)


def make_task_queues(device: Device, count: int) -> tuple[Queue, ...]:
    return tuple(device.add_queue(f"task-{number}") for number in range(count))


def device_of(scheduler: DeviceScheduler) -> Device:
    return scheduler._device  # noqa: SLF001


def current_device(backend: str | None = None) -> Device:
    """The device that serves *backend* in this thread; any backend if None."""
    return device_of(_scheduler_for(backend))


def get_device_scheduler() -> DeviceScheduler:
    """This worker's DeviceScheduler; outside a worker, a default one for the process."""
    return this_thread.scheduler or _scheduler_for(None)


def _scheduler_for(backend: str | None) -> DeviceScheduler:
    for scheduler in (this_thread.scheduler, *reversed(worker_schedulers)):
        if scheduler and backend in (None, scheduler.context.backend):
            return scheduler
    options = Options.load()
    context = DeviceContext(backend or options.backend)
    return _default(context, options.pool_limit, options.staging_limit, options.route)


@functools.lru_cache(maxsize=16)
def _default(context: DeviceContext, *settings: object) -> DeviceScheduler:
    """The default DeviceScheduler. *settings* only key the cache: a new config gets a new one."""
    return DeviceScheduler(context)


SimulatedArray.make = lambda shape, dtype: current_device("simulated").empty(shape, dtype)
