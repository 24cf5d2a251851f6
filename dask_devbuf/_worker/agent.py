"""Everything that the plugin adds to one worker."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distributed import Worker
from distributed.comm.addressing import parse_address
from distributed.system import MEMORY_LIMIT

from dask_devbuf._accounting import MemAlloc
from dask_devbuf._comm.serializers import register_cupy
from dask_devbuf._compat import ucxx as ucxx_internals
from dask_devbuf._compat.distributed import put, put_metric
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.memory import choose_limits
from dask_devbuf._device.scheduler import DeviceScheduler, worker_schedulers
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._options import Options
from dask_devbuf._worker import process as runtime
from dask_devbuf._worker.executor import TaskRunner
from dask_devbuf._worker.memory.spilling import Spilling
from dask_devbuf._worker.sharing import count_sharers
from dask_devbuf._worker.steps.fuser import Fuser, start_fuser
from dask_devbuf._worker.steps.results import HostResults
from dask_devbuf._worker.transfer.receive import Transfers
from dask_devbuf._worker.transfer.route import Route, choose_route

#: The key of our figures in a worker's heartbeat.
HEARTBEAT = "devbuf"

#: By worker address.
agents: dict[str, Agent] = {}
#: What the layers above add to each agent once it has started.
extensions: list[Callable[[Agent], None]] = []


class Agent:
    """Use it on the worker's event loop only."""

    options: Options
    scheduler: DeviceScheduler
    route: Route
    fuser: Fuser
    results: HostResults
    spilling: Spilling
    tasks: TaskRunner
    transfers: Transfers
    #: The device's name, which is slow to ask CUDA for.
    device: str

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        #: Closing this restores the worker to what it was.
        self.undo = ExitStack()

    async def start(self, options: Options) -> None:
        """Set everything up; if that raises, close `undo`."""
        worker, undo, self.options = self.worker, self.undo, options
        context = DeviceContext(options.backend)
        shared = runtime.runtime_for(context)
        backend = shared.memory.backend

        self.device, gpu = backend.describe(), backend.identity()
        sharers = await count_sharers(undo, gpu) if gpu and options.pool_limit is None else 1
        capacity, host_memory = (
            backend.capacity(),
            worker.memory_manager.memory_limit or MEMORY_LIMIT,
        )
        limits = choose_limits(options, capacity, host_memory, sharers)
        shared.join(undo, limits, whole=capacity[1] if capacity else MEMORY_LIMIT)
        if gpu:
            register_cupy()

        scheduler = DeviceScheduler._for_worker(context, shared.memory, worker.state.nthreads)
        self.scheduler = scheduler
        worker_schedulers.append(scheduler)
        undo.callback(worker_schedulers.remove, scheduler)
        runtime.dask_hooks.use(undo)
        if parse_address(worker.address)[0] in ucxx_internals.SCHEMES:
            runtime.ucx_hooks.use(undo)

        self.results = results = HostResults(host_memory)
        self.fuser = start_fuser(
            undo, options, Runner(backend.kernels, shared.memory.empty), results
        )

        # Nothing is awaited between these, so no task or request sees only some of them.
        pressure = shared.pressure
        self.spilling = Spilling(
            undo, worker, scheduler, pressure, results.pool, enabled=options.spill
        )
        self.tasks = TaskRunner(undo, worker, scheduler, pressure, self.spilling.store, self.fuser)
        self.transfers = Transfers(undo, worker, scheduler, pressure)
        put(undo, runtime.transfers, worker.address, self.transfers)

        self.route = await choose_route(options.route, scheduler, worker.address)
        scheduler._direct = self.route.direct
        put(undo, agents, worker.address, self)
        put(undo, worker.handlers, "devbuf_status", self.status)
        put_metric(undo, worker, HEARTBEAT, self._heartbeat)
        for extend in extensions:
            extend(self)

    def _heartbeat(self, worker: Worker) -> dict[str, Any]:
        """What the dashboard draws. Unlike `status`, this does not walk the stored results."""
        memory = self.scheduler._memory
        pool, pinned = memory.pool.stats(), memory.staging.stats()
        return {
            "time": time.monotonic(),
            "backend": self.scheduler.context.backend,
            "device": self.device,
            "route": self.route.name,
            "limit": pool.limit,
            "in_use": pool.in_use,
            "cached": pool.cached,
            "pinned": pinned.in_use + pinned.cached,
            "spilled": self.spilling.counters()["to_host"],
            "kernels": self.fuser.tally.figures(),
            **self.transfers.sent,
        }

    def status(self) -> dict[str, Any]:
        """This worker's part of the report, in plain types."""
        memory, store = self.scheduler._memory, self.spilling.store
        pool, pinned = memory.pool.stats(), memory.staging.stats()
        held = (
            MemAlloc.host(0 if store is None else store.pageable_bytes())
            + MemAlloc.device(pool.in_use + pool.cached)
            + MemAlloc.zero_copy(pinned.in_use + pinned.cached)
        )
        return {
            "name": str(self.worker.name),
            "backend": self.scheduler.context.backend,
            "device": self.device,
            "route": self.route.name,
            "route_reason": self.route.reason,
            "memory": {
                "host": held.host_bytes,
                "device": held.device_bytes,
                "zero_copy": held.zero_copy_bytes,
            },
            "pool": pool._asdict(),
            "sent": dict(self.transfers.sent),
            "send_seconds": dict(self.transfers.seconds),
            "fallbacks": self.transfers.fallbacks,
            "spill": self.spilling.counters(),
            "kernels": self.fuser.tally.figures(),
        }
