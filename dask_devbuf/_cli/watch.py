"""A client whose calls end with an error when the scheduler or a worker stops answering."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client

from dask_devbuf._cli.terminal import failure
from dask_devbuf._monitor.silence import REMEDY, ROLL_CALL_SECONDS, WHY_SILENT, roll_call
from dask_devbuf._monitor.words import duration, first_few

#: A command gives up on a scheduler or a worker that has been silent for this long.
DEADLINE_SECONDS = 12


class WatchedClient(Client):
    """Checks that the cluster still answers while a blocking call waits in `sync`.

    On a cluster that answers, a call may take as long as it needs.
    """

    #: Whether a silent worker makes a call fail, as a silent scheduler always does.
    needs_all_workers = False
    #: The error of a scheduler that missed its deadline. Later calls raise it without waiting.
    _lost: TimeoutError | None = None

    def sync(self, func: Callable[..., Awaitable[Any]], *args: Any, **kwargs: Any) -> Any:
        async def watched(*args: Any, **kwargs: Any) -> Any:
            call = asyncio.ensure_future(func(*args, **kwargs))
            watch = asyncio.create_task(self._watch())
            try:
                await asyncio.wait([call, watch], return_when=asyncio.FIRST_COMPLETED)
                return (call if call.done() else watch).result()
            finally:
                call.cancel()
                watch.cancel()
                await asyncio.gather(call, watch, return_exceptions=True)

        is_blocking = not (self.asynchronous or kwargs.get("asynchronous"))
        return super().sync(watched if is_blocking else func, *args, **kwargs)  # type: ignore[no-untyped-call]

    async def _watch(self) -> None:
        """Raise when a deadline passes, and never return."""
        while not self._lost:
            await asyncio.sleep(ROLL_CALL_SECONDS)
            if self.scheduler is None:
                raise OSError("the connection to the scheduler has closed")
            try:
                roll = await roll_call(self.scheduler, DEADLINE_SECONDS)
            except TimeoutError as error:
                self._lost = error
                break
            silent = [
                f"{worker} has been silent for {duration(age)}"
                for worker, _, age, _ in roll.values()
                if age and age >= DEADLINE_SECONDS
            ]
            if silent and self.needs_all_workers:
                raise failure(f"{first_few(silent)}. {WHY_SILENT} {REMEDY}")
        raise self._lost
