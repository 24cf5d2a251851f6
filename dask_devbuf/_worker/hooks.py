"""The patches that hold for a whole process, for as long as a worker in it has the plugin."""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from dask.typing import Key

from dask_devbuf._backends import cuda_rules, cuda_types
from dask_devbuf._comm.serializers import register_cupy
from dask_devbuf._compat.cudf import patch_cudf
from dask_devbuf._compat.distributed import mean_shard_size, open_workers
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._compat.simulated import patch_scipy_linalg
from dask_devbuf._compat.ucx_guards import guard_connections
from dask_devbuf._compat.wrapping import put
from dask_devbuf._device.queue import wait_for_all
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._device.thread import Effort, this_thread
from dask_devbuf._worker import graphs
from dask_devbuf._worker.memory.holders import Holder, current_holder
from dask_devbuf._worker.memory.loans import Loans
from dask_devbuf._worker.memory.store import ResultStore
from dask_devbuf._worker.process import RefCounted, off_loop
from dask_devbuf._worker.transfer import landing, messages
from dask_devbuf._worker.transfer.receive import Receiver

#: By worker address.
receivers: dict[str, Receiver] = {}


async def _fetch(stock: Any, rpc: Any, keys: Collection[Key], worker: str, **options: Any) -> Any:
    if receiver := receivers.get(options.get("who") or ""):
        return await receiver.fetch(stock, rpc, keys, worker, **options)
    # The sender holds its memory until the reply is acknowledged, so load only after that.
    with messages.taking_unloaded():
        response = await stock(rpc, keys, worker, **options)
    return await messages.load_all(response, _reader)


def _gather(gather: Callable[..., Any], *args: Any, local_worker: Any = None, **kwargs: Any) -> Any:
    if local_worker and isinstance(local_worker.data, ResultStore):
        local_worker = SimpleNamespace(data=Loans(local_worker.data))
    return gather(*args, local_worker=local_worker, **kwargs)


def _scatter(scatter: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Work on the default stream needs no wait, since every queue follows it.
    if this_thread.queue:
        wait_for_all(current_device().pending_work())
    return scatter(*args, **kwargs)


class _Reader:
    """Loads messages through the process's newest worker, since none says which it is for."""

    async def settle(self, data: dict[Any, Any]) -> None:
        if receivers and all(worker.address in receivers for worker in open_workers()):
            await next(reversed(receivers.values())).settle_scattered(data)

    async def load(self, func: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            if receivers:
                process = next(reversed(receivers.values())).process
                # A task's own client reads in that task's context.
                if not process.arbiter.is_holding(current_holder()):
                    stack.enter_context(process.holding(Holder("a message")))
            return await off_loop(func, effort=Effort.WAIT)


_reader = _Reader()


def _patch_dask(undo: ExitStack) -> None:
    """Call this only once `Feature.WORKER` has been found to be on."""
    Patch.CLIENT_GATHER.wrap(undo, _gather)
    Patch.CLIENT_SCATTER.wrap(undo, _scatter)
    Patch.MESSAGES.wrap_everywhere(undo, partial(messages.read_message, _reader))
    Patch.SERIALIZED_PARTS.wrap(undo, messages.load_part)
    Patch.PICKLED_PARTS.wrap(undo, messages.load_part)
    Patch.FETCH.wrap(undo, _fetch)
    if Feature.TRANSFERS.is_on():
        Patch.TCP_FRAMES.wrap(undo, partial(landing.allocate_frame, True))
    if Feature.P2P.is_on():
        Patch.P2P_SHARD_SIZE.wrap(undo, mean_shard_size)
    graphs.patch_graphs(undo)


def _patch_ucx(undo: ExitStack) -> None:
    guard_connections()
    if Feature.UCX_TRANSFERS.is_on():
        Patch.UCX_HOST_FRAMES.wrap(undo, partial(landing.allocate_frame, True))
        Patch.UCX_DEVICE_FRAMES.wrap(undo, partial(landing.allocate_frame, False))
        Patch.UCX_SYNC.wrap(undo, landing.synchronize_unless_complete)


def _where(where: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return where(*cuda_rules.as_scalars(args), **kwargs)


def _patch_cupy(undo: ExitStack) -> None:
    register_cupy()
    put(undo, copyreg.dispatch_table, cuda_types.cupy_array_type(), graphs.reduce_array)
    put(undo, copyreg.dispatch_table, cuda_types.cupy_ufunc_type(), graphs.reduce_ufunc)
    if Feature.CUPY.is_on():
        Patch.CUPY_WHERE.wrap(undo, _where)
        patch_cudf(undo)


dask_patches = RefCounted(_patch_dask)
ucx_patches = RefCounted(_patch_ucx)
cupy_patches = RefCounted(_patch_cupy)
simulated_patches = RefCounted(patch_scipy_linalg)
