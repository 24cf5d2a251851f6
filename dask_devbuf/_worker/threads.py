"""The threads that run user code."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from distributed import Worker

from dask_devbuf._compat.distributed import as_worker
from dask_devbuf._device.queue import Queue
from dask_devbuf._device.scheduler import WorkerScheduler, make_task_queues
from dask_devbuf._device.thread import Effort, this_thread
from dask_devbuf._worker.process import Process, off_loop

T = TypeVar("T")


class TaskThreads:
    """Gives each thread that runs user code a queue, and the worker's DeviceScheduler."""

    def __init__(self, worker: Worker, process: Process) -> None:
        self._worker = worker
        self._process = process
        self._queues = make_task_queues(process.device, worker.state.nthreads)
        self.scheduler = WorkerScheduler(process.device, self._queues)
        self._spare_queue = process.device.add_queue("spare")
        self._taken: weakref.WeakKeyDictionary[threading.Thread, Queue]
        self._taken = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def on_queue(self, queue: Queue, func: Callable[..., T], *args: Any) -> T:
        """Call *func* on this thread, letting it wait for memory, and wait for its device work."""
        effort, this_thread.effort = this_thread.effort, Effort.WAIT
        this_thread.scheduler = self.scheduler
        self._process.libraries.enter_task()
        try:
            return self._process.device.run(queue, func, *args)
        finally:
            self._process.libraries.leave_task()
            this_thread.effort, this_thread.scheduler = effort, None

    def on_own_queue(self, func: Callable[..., T], *args: Any) -> T:
        return self.on_queue(self.own_queue(), func, *args)

    def own_queue(self) -> Queue:
        """This thread's queue. With more threads than queues, as after `secede`, some share."""
        thread = threading.current_thread()
        if queue := self._taken.get(thread):
            return queue
        with self._lock:
            taken = [queue for other, queue in self._taken.items() if other.is_alive()]
            queue = self._taken[thread] = min(self._queues, key=taken.count)
            return queue

    async def call(self, func: Callable[..., T], *args: Any) -> T:
        """Run *func* as a task would be run, but on a thread that no task can occupy."""
        with as_worker(self._worker):
            return await off_loop(self.on_queue, self._spare_queue, func, *args)
