"""Sets the plugin up on a worker, replaces it and tears it down.

``DevbufPlugin`` holds only options. Each worker that it reaches starts an `Agent` with them::

    client.register_plugin(DevbufPlugin(pool_limit="8 GiB"))
    client.register_plugin(DevbufPlugin(pool_limit="4 GiB"))  # New agents keep the results.
    client.unregister_worker_plugin("devbuf")
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from dask.typing import Key
from distributed import Worker, WorkerPlugin
from distributed.core import Status

from dask_devbuf._compat.distributed import hold_paused, is_closing, is_starting, put_metric
from dask_devbuf._compat.patches import Feature
from dask_devbuf._options import Duration, Fuse, Options, Size, configured
from dask_devbuf._worker.agent import HEARTBEAT, Agent, agents, announce

#: How often a worker that is to lose the plugin asks whether the cluster's tasks have ended.
DRAIN_SECONDS = 0.25


class DevbufPlugin(WorkerPlugin):
    """Gives each worker compiled kernels, a pool, a DeviceScheduler, serializers and spilling.

    An option that is left out comes from the Dask config key of the same name under
    ``devbuf.``, here or else on the worker.

    Parameters
    ----------
    backend
        ``"auto"`` (the default), ``"cuda"``, ``"host"`` or ``"simulated"``.
    pool_limit
        The device memory that a worker may use: bytes, ``"8 GiB"``, ``"80%"`` or a fraction.
        ``"auto"`` is 85% of a GPU, divided among its workers; off CUDA, 60% of the worker's
        memory limit, or less where the process itself takes much of that.
    staging_limit
        The pinned host memory that a worker may use. ``"auto"`` is 10% of its memory limit.
    route
        ``"auto"`` (the default), ``"direct"`` or ``"staged"``.
    spill
        Whether results move to the host when the pool is full. True by default.
    fuse
        Whether the known steps of a task run as compiled kernels. True by default. False leaves
        every task as Dask made it, and ``"always"`` also compiles chunks too small to gain.
    host_fallback
        Whether a library's step that the device refuses runs on the host. True by default.
        False makes that an error.
    rerun
        Whether a task that is deadlocked over memory, and has changed nothing, may run again.
        True by default. False makes that an error.
    wait_limit
        How long a request for memory waits while nothing is freed and no task ends: seconds,
        ``"90s"`` or a timedelta. ``"10 minutes"`` by default. False waits for ever.
    """

    name = "devbuf"

    def __init__(
        self,
        *,
        backend: str | None = None,
        pool_limit: Size | None = None,
        staging_limit: Size | None = None,
        route: str | None = None,
        spill: bool | None = None,
        fuse: Fuse | None = None,
        host_fallback: bool | None = None,
        rerun: bool | None = None,
        wait_limit: Duration | None = None,
    ) -> None:
        given = {
            "backend": backend,
            "pool_limit": pool_limit,
            "staging_limit": staging_limit,
            "route": route,
            "spill": spill,
            "fuse": fuse,
            "host_fallback": host_fallback,
            "rerun": rerun,
            "wait_limit": wait_limit,
        }
        self._options = configured() | {k: v for k, v in given.items() if v is not None}
        Options.load(self._options)

    async def setup(self, worker: Worker) -> None:
        if Feature.WORKER.is_on(worker):
            await _slots.setdefault(worker.id, _Slot(worker)).fill(self._options)
        else:
            # Otherwise the scheduler would take the worker for one that is still starting.
            put_metric(ExitStack(), worker, HEARTBEAT, lambda _: {"off": True})

    async def teardown(self, worker: Worker) -> None:
        if slot := _slots.get(worker.id):
            await slot.empty()

    def transition(self, key: Key, start: str, finish: str, **kwargs: Any) -> None:
        if finish in ("long-running", "cancelled"):
            # In-process workers can share one plugin object, and Dask does not name the worker.
            for agent in agents.values():
                agent.executor.notice(key)

    def __repr__(self) -> str:
        return f"DevbufPlugin({', '.join(f'{k}={v!r}' for k, v in self._options.items())})"


def options_of(plugin: DevbufPlugin) -> dict[str, Any]:
    """The options that *plugin* was given, by argument or by the client's config."""
    return plugin._options  # noqa: SLF001


class _Slot:
    """Holds one worker's agent, and makes overlapping set-ups and teardowns take turns."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._turn = asyncio.Lock()
        self._agent: Agent | None = None
        #: Keeps the worker paused after a failed set-up, until it is closed.
        self._hold: ExitStack | None = None
        self._users = 0
        self._failed = False
        #: Stops the agent once the cluster is idle, after a teardown that had to wait.
        self._drain: asyncio.Task[None] | None = None

    async def fill(self, options: dict[str, Any]) -> None:
        worker = self._worker
        async with self._changing():
            self._stop_agent()
            self._agent = agent = Agent(worker)
            try:
                await agent.start(Options.load(options))
            except Exception as error:
                self._stop_agent()
                self._take_out_of_service()
                kind = ValueError if isinstance(error, ValueError) else RuntimeError
                raise kind(
                    f"dask-devbuf cannot start on worker {worker.name} at {worker.address}: "
                    f"{error}. The worker takes no tasks until the plugin is registered again "
                    "or unregistered."
                ) from error

    async def empty(self) -> None:
        async with self._changing():
            if await self._is_still_needed():
                self._drain = asyncio.create_task(self._empty_when_idle())
            else:
                self._stop_agent()

    async def _is_still_needed(self) -> bool:
        """Whether the cluster is running tasks, which may need the device in order to finish."""
        if not self._agent or self._agent.device.backend.unified or is_closing(self._worker):
            return False
        try:
            running = await self._worker.scheduler.processing(workers=None)
        except (OSError, RuntimeError):  # The scheduler is gone, or the connections are closed.
            return False
        return any(running.values())

    async def _empty_when_idle(self) -> None:
        while await self._is_still_needed():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._worker.finished(), DRAIN_SECONDS)
        self._drain = None
        self._stop_agent()
        self._settle()

    @asynccontextmanager
    async def _changing(self) -> AsyncIterator[None]:
        """Wait for earlier set-ups and teardowns, and cancel a teardown that is still pending."""
        self._users += 1
        try:
            async with self._turn:
                self._failed = False
                if drain := self._drain:
                    self._drain = None
                    drain.cancel()
                yield
        finally:
            self._users -= 1
            # Dask replaces a plugin with no pause between teardown and set-up, so by the
            # time that `_settle` runs, a replacement has already begun.
            asyncio.get_running_loop().call_soon(self._settle)

    def _stop_agent(self) -> None:
        agent, self._agent = self._agent, None
        if agent:
            agent.undo.close()

    def _settle(self) -> None:
        """After the last change, resume the worker, and drop this slot if it has no agent."""
        if self._users or self._failed:
            return
        hold, self._hold = self._hold, None
        if hold:
            hold.close()
        if self._agent is None and _slots.get(self._worker.id) is self:
            del _slots[self._worker.id]
            if self._worker.status in (Status.running, Status.paused):
                self._worker.loop.add_callback(announce, self._worker, None)

    def _take_out_of_service(self) -> None:
        """Pause or close the worker. Dask only logs a failed set-up, and goes on with tasks."""
        worker = self._worker
        if worker.status not in (Status.running, Status.paused):
            return  # A start-up plugin: the error aborts the start.
        self._failed = True
        if is_starting(worker):
            # Nobody is waiting for this error, and tasks may be on their way here already.
            worker.loop.add_callback(worker.close, reason="devbuf-setup-failed")
        if self._hold is None:
            self._hold = ExitStack()
            hold_paused(self._hold, worker)


#: By worker id. In-process workers can share one plugin object.
_slots: dict[str, _Slot] = {}
