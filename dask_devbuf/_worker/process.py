"""What the workers of one process share: a device's memory, and the hooks into Dask."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

from dask.typing import Key

from dask_devbuf._comm.parcel import stand_ins
from dask_devbuf._compat import distributed as dask_internals
from dask_devbuf._device.context import DeviceContext
from dask_devbuf._device.memory import Memory
from dask_devbuf._device.pool import NOTHING_TO_SPILL
from dask_devbuf._worker.failures import run_async_task
from dask_devbuf._worker.memory.arbiter import Pressure
from dask_devbuf._worker.memory.handles import revive
from dask_devbuf._worker.transfer import landing
from dask_devbuf._worker.transfer.receive import Transfers

#: How often blocks that outlive the plugin are given back once they are free.
REAP_SECONDS = 1.0

#: Each worker's, by its address.
transfers: dict[str, Transfers] = {}


class Shared:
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


class Runtime:
    """A device's memory in this process. It outlives the plugin, as its blocks can."""

    def __init__(self, context: DeviceContext) -> None:
        self.memory = Memory(context)
        self.pressure = Pressure(self.memory.pool)
        self._limits = (0, 0)
        self._reaper: asyncio.TimerHandle | None = None
        self._installed = Shared(self._install)

    def join(self, undo: ExitStack, limits: tuple[int, int], whole: int) -> None:
        """Use the device until *undo* closes. The limits of the latest worker hold for all."""
        self._whole = whole
        if self._installed.users and limits != self._limits:
            self.memory.backend.uninstall()
            self.memory.set_limits(*limits)
            self.memory.backend.install(limits[0])
        self._limits = limits
        self._installed.use(undo)

    def _install(self, undo: ExitStack) -> None:
        memory = self.memory
        memory.set_limits(*self._limits)
        memory.backend.install(memory.pool.limit)
        memory.pool._relieve = self.pressure.relieve
        undo.callback(self._uninstall)

    def _uninstall(self) -> None:
        self.memory.pool._relieve, self.memory.pool._obstacle = None, NOTHING_TO_SPILL
        # Results that outlive the plugin still allocate here, with nothing to spill them.
        self.memory.set_limits(self._whole, 0)
        self.memory.backend.uninstall()
        self._reap()

    def _reap(self) -> None:
        if self._reaper:
            self._reaper.cancel()
        if not self._installed.users:
            pools = (self.memory.pool, self.memory.staging)
            for pool in pools:
                pool._trim_idle()
            if any(stats.in_use or stats.cached for stats in (pool.stats() for pool in pools)):
                self._reaper = asyncio.get_running_loop().call_later(REAP_SECONDS, self._reap)


_runtimes: dict[DeviceContext, Runtime] = {}


def runtime_for(context: DeviceContext) -> Runtime:
    if context not in _runtimes:
        _runtimes[context] = Runtime(context)
    return _runtimes[context]


async def _fetch(fetch: Any, rpc: Any, keys: Collection[Key], worker: str, **options: Any) -> Any:
    ours = transfers.get(options.get("who") or "")
    # Where the families are restricted, as for safety, our pickled parcels are not wanted.
    if ours is None or rpc.serializers or rpc.deserializers or options.get("serializers"):
        return await fetch(rpc, keys, worker, **options)
    return await ours.fetch(keys, worker)


def _client_call(sync: Any, client: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A client on a worker's loop gets handles when the device is full. Its caller must not."""
    result = sync(client, *args, **kwargs)
    return revive(result) if stand_ins and not inspect.isawaitable(result) else result


def _hook_dask(undo: ExitStack) -> None:
    dask_internals.wrap_client_calls(undo, _client_call)
    dask_internals.wrap_fetch(undo, _fetch)
    dask_internals.wrap_async_tasks(undo, run_async_task)
    dask_internals.let_p2p_measure_device_shards(undo)
    landing.hook_tcp(undo)


dask_hooks = Shared(_hook_dask)
ucx_hooks = Shared(landing.hook_ucx)
