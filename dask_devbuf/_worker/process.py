"""What the workers of one process share: a device, its arbiter, and threads for slow work."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from dask.typing import Key
from distributed import Worker

from dask_devbuf._backends.protocol import Gpu
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.kinds import HostDevice, SeparateDevice, create_device
from dask_devbuf._device.pool import current_payer
from dask_devbuf._device.thread import Effort, thread_state
from dask_devbuf._options import Options
from dask_devbuf._worker.faults import FaultWatch
from dask_devbuf._worker.held_card import refuse_shrunken_pool
from dask_devbuf._worker.memory.arbiter import Arbiter
from dask_devbuf._worker.memory.footprint import Surveys
from dask_devbuf._worker.memory.holders import Holder
from dask_devbuf._worker.memory.libraries import libraries_of
from dask_devbuf._worker.memory.tiers import DeviceTier, HostTier, Tier

logger = logging.getLogger(__name__)

T = TypeVar("T")

#: How often blocks that outlive the plugin are given back once they are free.
REAP_SECONDS = 1.0

# There is in effect no limit, or the work that would free memory could queue behind the threads
# that wait for it. Dask's limits on tasks and transfers bound how many threads are made.
_threads = ThreadPoolExecutor(2**16, thread_name_prefix="devbuf")

_TIERS: dict[type, Callable[..., Tier]] = {HostDevice: HostTier, SeparateDevice: DeviceTier}


async def off_loop(func: Callable[..., T], *args: Any, effort: Effort = Effort.FREE_ONLY) -> T:
    """Call *func* on one of the plugin's threads."""
    # The thread's work item outlives the call, and must keep neither arguments nor result.
    slot: list[Any] = [partial(func, *args)]

    def call() -> None:
        with thread_state(effort=effort):
            slot.append(slot.pop()())

    del func, args
    await asyncio.get_running_loop().run_in_executor(_threads, contextvars.copy_context().run, call)
    result: T = slot.pop()
    return result


class RefCounted:
    """Something that is set up for its first user, and undone after its last."""

    def __init__(self, set_up: Callable[[ExitStack], None]) -> None:
        self.users = 0
        self._set_up = set_up
        self._undo = ExitStack()

    def use(self, undo: ExitStack) -> None:
        if not self.users:
            with ExitStack() as stack:
                self._set_up(stack)
                self._undo = stack.pop_all()
        self.users += 1
        undo.callback(self._leave)

    def _leave(self) -> None:
        self.users -= 1
        if not self.users:
            self._undo.close()


class Process:
    """This process's use of one device. It outlives the plugin, as its blocks can."""

    def __init__(self, context: DeviceContext) -> None:
        #: The report uses this to tell which workers share a pool.
        self.id = uuid.uuid4().hex[:16]
        self.device = device = create_device(context)
        self.gpu = cast(Gpu, device.backend) if device.backend.name == "cuda" else None
        self.arbiter = Arbiter(device.pool)
        self.tier = _TIERS[type(device)](device)
        self.surveys = Surveys(device)
        #: How many task threads the process's workers have together.
        self.threads = 0
        #: The holders of each worker's tasks, which may outlast a replacement of the plugin.
        self.tasks: WeakKeyDictionary[Worker, dict[Key, Holder]] = WeakKeyDictionary()
        self.faults = FaultWatch(device.backend, self.tasks)
        self.libraries = libraries_of(device.backend)
        self.arbiter.last_resort = self.libraries.spill_one
        self._limits = (0, 0)
        self._reaper: asyncio.TimerHandle | None = None
        self._installed = RefCounted(self._install)

    @property
    def workers(self) -> int:
        return self._installed.users

    def join(
        self, undo: ExitStack, options: Options, limits: tuple[int, int], whole: int, threads: int
    ) -> None:
        """Use the device until *undo* closes. The limits of the latest worker hold for all."""
        if self.gpu and not self._installed.users:
            refuse_shrunken_pool(self.gpu, limits[0], is_automatic=options.pool_limit is None)
        self._whole = whole
        if self._installed.users and limits != self._limits:
            self.device.backend.uninstall()
            self.device.set_limits(*limits)
            self.device.backend.install(limits[0])
        self._limits = limits
        self._installed.use(undo)
        self._add_threads(threads)
        undo.callback(self._add_threads, -threads)
        self.arbiter.wait_limit = options.wait_limit or math.inf
        self.arbiter.reconsider()

    def _add_threads(self, count: int) -> None:
        self.threads += count

    @contextmanager
    def holding(self, holder: Holder) -> Iterator[None]:
        """Charge *holder* for what is allocated in a ``with`` block."""
        self.arbiter.add(holder)
        token = current_payer.set(holder)
        try:
            yield
        finally:
            current_payer.reset(token)
            self.arbiter.remove(holder)

    def in_background(self, func: Callable[[], object]) -> None:
        def log_failure(future: Future[object]) -> None:
            if error := future.exception():
                logger.error("Work in the background has failed: %s", repr(error))

        _threads.submit(func).add_done_callback(log_failure)

    def _install(self, undo: ExitStack) -> None:
        device = self.device
        # Tasks may be running, so the arbiter must be in place before the limit is lowered.
        device.pool.arbiter = self.arbiter
        undo.callback(setattr, device.pool, "arbiter", None)
        device.set_limits(*self._limits)
        device.backend.install(device.pool.limit)
        undo.callback(self._uninstall)

    def _uninstall(self) -> None:
        if self.device.backend.fault():
            return  # After a fault, no memory can be freed, and nothing else can use the device.
        # Results that outlive the plugin still allocate here, with nothing to spill them.
        self.device.set_limits(self._whole, 0)
        self.device.backend.uninstall()
        self.libraries.hand_back()
        # If the plugin is being replaced, the waiters must wake to its new limit, not this one.
        asyncio.get_running_loop().call_soon(self.arbiter.reconsider)
        self._reap()

    def _reap(self) -> None:
        """After teardown, keep freeing idle blocks until the pools are empty."""
        if self._reaper:
            self._reaper.cancel()
        if not self._installed.users:
            pools = (self.device.pool, self.device.staging)
            for pool in pools:
                pool.trim_idle()
            if any(stats.in_use or stats.cached for stats in (pool.stats() for pool in pools)):
                self._reaper = asyncio.get_running_loop().call_later(REAP_SECONDS, self._reap)


_processes: dict[DeviceContext, Process] = {}


def process_for(context: DeviceContext) -> Process:
    if context not in _processes:
        _processes[context] = Process(context)
    return _processes[context]
