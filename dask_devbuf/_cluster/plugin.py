"""The one line that a user writes."""

from __future__ import annotations

from contextlib import ExitStack

from distributed import Worker, WorkerPlugin
from distributed.core import Status

from dask_devbuf._cluster.agent import Agent
from dask_devbuf._cluster.dask_internals import hold_paused, is_starting
from dask_devbuf._options import Options, Size, configured

#: What undoes each worker's set-up. In-process workers can share one plugin object.
_installed: dict[str, ExitStack] = {}


class DevbufPlugin(WorkerPlugin):
    """Gives each worker a recycling pool, a DeviceScheduler, serializers and spilling.

    An option that is left out comes from the Dask config key of the same name under
    ``devbuf.``, here or else on the worker.

    Parameters
    ----------
    backend
        ``"auto"`` (the default), ``"cuda"``, ``"host"`` or ``"simulated"``.
    pool_limit
        The device memory that a worker may use: bytes, ``"8 GiB"``, ``"80%"`` or a fraction.
        ``"auto"`` is 85% of a GPU, divided among its workers; off CUDA, 60% of the worker's
        memory limit.
    staging_limit
        The pinned host memory that a worker may use. ``"auto"`` is 10% of its memory limit.
    route
        ``"auto"`` (the default), ``"direct"`` or ``"staged"``.
    spill
        Whether results move to the host when the pool is full. True by default.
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
    ) -> None:
        given = {
            "backend": backend,
            "pool_limit": pool_limit,
            "staging_limit": staging_limit,
            "route": route,
            "spill": spill,
        }
        self._options = configured() | {k: v for k, v in given.items() if v is not None}
        Options.load(self._options)

    async def setup(self, worker: Worker) -> None:
        agent = Agent(worker)
        _installed[worker.id] = agent.undo
        try:
            await agent.start(Options.load(self._options))
        except Exception as error:
            agent.undo.close()
            _take_out_of_service(agent.undo, worker)
            kind = ValueError if isinstance(error, ValueError) else RuntimeError
            raise kind(
                f"dask-devbuf cannot start on worker {worker.name} at {worker.address}: {error}. "
                "The worker takes no tasks until the plugin is registered again or unregistered."
            ) from error

    def teardown(self, worker: Worker) -> None:
        if worker.status in (Status.closing, Status.closed):
            # The results are about to be dropped, so they are not worth moving back.
            for key in list(getattr(worker.data, "entries", ())):
                del worker.data[key]
        _installed.pop(worker.id, ExitStack()).close()

    def __repr__(self) -> str:
        return f"DevbufPlugin({', '.join(f'{k}={v!r}' for k, v in self._options.items())})"


def _take_out_of_service(undo: ExitStack, worker: Worker) -> None:
    """Dask only logs a failed set-up, and would run tasks without the plugin."""
    if worker.status not in (Status.running, Status.paused):
        return  # A start-up plugin: the error aborts the start.
    if is_starting(worker):
        # Nobody is waiting for this error, and tasks may be on their way here already.
        worker.loop.add_callback(worker.close, reason="devbuf-setup-failed")
    hold_paused(undo, worker)
