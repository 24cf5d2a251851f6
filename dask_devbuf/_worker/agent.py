"""Everything that the plugin adds to one worker."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from distributed import Worker
from distributed.core import Status
from distributed.system import MEMORY_LIMIT

from dask_devbuf._accounting import MemAlloc
from dask_devbuf._backends import malloc
from dask_devbuf._compat import ucxx
from dask_devbuf._compat.distributed import is_starting, put_metric
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._compat.wrapping import put
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.device import Device
from dask_devbuf._device.limits import choose_limits
from dask_devbuf._device.scheduler import worker_schedulers
from dask_devbuf._device.thread import this_thread
from dask_devbuf._fusion.fuser import Fuser, start_fuser
from dask_devbuf._fusion.results import HostResults
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._options import Options
from dask_devbuf._timesheet import Timesheet
from dask_devbuf._worker import hooks
from dask_devbuf._worker.executor import Executor
from dask_devbuf._worker.memory import headroom
from dask_devbuf._worker.memory.outside import bytes_outside_pool
from dask_devbuf._worker.memory.results import fit_under_limit, manage_results
from dask_devbuf._worker.memory.spiller import Spiller
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.process import Process, off_loop, process_for
from dask_devbuf._worker.sharing import count_sharers
from dask_devbuf._worker.threads import TaskThreads
from dask_devbuf._worker.timing.pace import Pace
from dask_devbuf._worker.timing.task_watch import TaskWatch
from dask_devbuf._worker.transfer import messages
from dask_devbuf._worker.transfer.links import Link, link_for
from dask_devbuf._worker.transfer.proof import Proofs
from dask_devbuf._worker.transfer.receive import Receiver
from dask_devbuf._worker.transfer.route import Route, choose_route
from dask_devbuf._worker.transfer.send import Sender
from dask_devbuf._worker.transfer.wire import Traffic

#: The key of our figures in a worker's heartbeat.
HEARTBEAT = "devbuf"
#: The scheduler's metadata has the backend and the limit of the latest registration under this key.
ANNOUNCED = "devbuf-pool"

#: By worker address.
agents: dict[str, Agent] = {}
#: Functions from higher layers, such as the metrics', that are called with each started agent.
extensions: list[Callable[[Agent], None]] = []


class Agent:
    """Owns the plugin's parts on one worker. Use it on the worker's event loop only."""

    options: Options
    process: Process
    device: Device
    #: Cached, because asking CUDA for the name is slow.
    device_name: str
    threads: TaskThreads
    fuser: Fuser
    results: HostResults
    store: ResultStore
    spiller: Spiller
    executor: Executor
    link: Link
    route: Route
    pace: Pace
    watch: TaskWatch

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.traffic = Traffic()
        self.timesheet = Timesheet()
        self.proofs = Proofs()
        #: The worker's copies of StretchedBuffers, by name.
        self.replicas: dict[str, Any] = {}
        #: Closing this restores the worker to what it was.
        self.undo = ExitStack()

    async def start(self, options: Options) -> None:
        """Set everything up; if that raises, close `undo`."""
        worker, undo, self.options = self.worker, self.undo, options
        self.process = process = process_for(DeviceContext(options.backend))
        self.device = device = process.device
        backend = device.backend

        self.device_name, gpu = backend.describe(), backend.identity()
        sharers = await count_sharers(undo, gpu) if gpu and options.pool_limit is None else 1
        capacity = backend.capacity()
        host_memory = worker.memory_manager.memory_limit or MEMORY_LIMIT
        idle = headroom.idle_bytes()
        usable = headroom.usable_memory(host_memory, idle)
        limits = choose_limits(options, capacity, host_memory, sharers, usable)

        # Nothing is awaited in this part, so no task or request sees a half-finished set-up.
        whole = capacity[1] if capacity else MEMORY_LIMIT
        process.join(undo, options, limits, whole, worker.state.nthreads)
        process.faults.watch(undo, worker)
        this_thread.waits_for_buffers = False
        hooks.dask_patches.use(undo)
        if ucxx.is_ucx(worker.address):
            hooks.ucx_patches.use(undo)
        if gpu:
            hooks.cupy_patches.use(undo)
        if options.backend == "simulated":
            hooks.simulated_patches.use(undo)
        self.store, self.spiller = manage_results(undo, worker, process, spill=options.spill)
        headroom.lower_dasks_target(undo, self.store.host, host_memory, idle)
        if backend.unified and usable < host_memory * headroom.CRAMPED_SHARE:
            malloc.keep_small_temporaries()
        self.pace = Pace(self.timesheet, self.traffic, self.store, self.spiller)
        self._start_executor(usable)
        self._start_transfers()
        if Feature.TRIMMING.is_on(worker):
            Patch.PROCESS_MEMORY.wrap(undo, self._process_memory, worker)

        if device.pool.stats().in_use > device.pool.limit:
            await off_loop(fit_under_limit, process, self.spiller.spill_one)
        self.route = await choose_route(options.route, self.link, worker.address)
        device.direct = self.route.direct
        put(undo, agents, worker.address, self)
        put(undo, worker.handlers, "devbuf_status", self.status)
        put_metric(undo, worker, HEARTBEAT, lambda _: self.status())
        for extend in extensions:
            extend(self)
        if not is_starting(worker):
            await announce(worker, {"backend": device.context.backend, "limit": device.pool.limit})

    def _start_executor(self, host_memory: int) -> None:
        worker, undo, device = self.worker, self.undo, self.device
        self.threads = TaskThreads(worker, self.process)
        worker_schedulers.append(self.threads.scheduler)
        undo.callback(worker_schedulers.remove, self.threads.scheduler)
        self.results = HostResults(host_memory)
        runner = Runner(device.backend.kernels, device.empty)
        self.fuser = start_fuser(undo, self.options, runner, self.results)
        self.watch = TaskWatch(worker, self.process, self.timesheet)
        parts = worker, self.process, self.threads, self.store, self.fuser, self.watch
        self.executor = Executor(*parts, rerun=self.options.rerun)
        self.executor.attach(undo)

    def _start_transfers(self) -> None:
        worker, undo = self.worker, self.undo
        self.link = link_for(self.process)
        parts = worker, self.process, self.link, self.store, self.traffic
        Patch.SEND.replace(undo, Sender(*parts).get_data, worker)
        put(undo, hooks.receivers, worker.address, Receiver(*parts, self.proofs, self.timesheet))
        put(undo, worker.handlers, messages.FAIL, messages.fail)

    def _process_memory(self, measure: Callable[[], int]) -> int:
        """Measure the process's memory, first freeing what is idle if Dask would spill or pause."""
        used, manager = measure(), self.worker.memory_manager
        shares = (
            manager.memory_target_fraction,
            manager.memory_spill_fraction,
            manager.memory_pause_fraction,
        )
        if not manager.memory_limit or used <= manager.memory_limit * min(s or 1 for s in shares):
            return used
        self.spiller.spill_host_heavy()
        self.results.pool.trim()
        going = self.process.tier.trim(self.process.in_background)
        self.device.backend.trim_host()
        return max(0, measure() - going)

    def status(self) -> dict[str, Any]:
        """This worker's part of the report, in plain types. It does not look inside any result."""
        pool, spilled = self.device.pool.stats(), self.store.levels()
        reason = self.route.reason
        ipc: bool | None = False
        if self.route.is_provisional:
            reason, ipc = f"{reason}; {self.proofs.describe()}", self.proofs.ipc
        held = (
            MemAlloc.host(spilled["host"])
            + MemAlloc.device(pool.in_use + pool.cached)
            + MemAlloc.zero_copy(self.device.slabs.nbytes)
        )
        return {
            "name": str(self.worker.name),
            "pid": os.getpid(),
            "backend": self.device.context.backend,
            "device": self.device_name,
            "route": self.route.name,
            "route_reason": reason,
            "ipc": ipc,
            "paused": self.worker.status == Status.paused,
            "memory": {
                "host": held.host_bytes,
                "device": held.device_bytes,
                "zero_copy": held.zero_copy_bytes,
            },
            "pool": pool._asdict(),
            "pool_id": self.process.id,
            "pool_workers": self.process.workers,
            "pool_is_automatic": self.options.pool_limit is None,
            "outside_pool": bytes_outside_pool(self.worker, self.store),
            "sent": dict(self.traffic.sent),
            "send_seconds": dict(self.traffic.seconds),
            "fallbacks": self.traffic.fallbacks,
            "spill": {
                "to_host": self.spiller.spilled_bytes,
                "to_device": self.store.restored_bytes,
            },
            "spilled_now": spilled,
            "process_memory": self.worker.monitor.recent()["memory"],
            **self.watch.figures(),
            **self.pace.figures(),
            "kernels": self.fuser.tally.figures(),
            "host_steps": self.fuser.host_steps(),
            "reruns": dict(self.executor.reruns),
        }


async def announce(worker: Worker, pool: dict[str, Any] | None) -> None:
    """Tell clients what kind of pool their chunks will be in, before the next heartbeat does.

    An extra heartbeat would do, but Dask closes a worker if two of them overlap.
    """
    with suppress(OSError):
        await worker.scheduler.set_metadata(keys=[ANNOUNCED], value=pool)
