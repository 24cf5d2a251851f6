"""Tells which workers have gone silent, and asks the others without waiting long for any."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from distributed import Client

from dask_devbuf._compat.distributed import heartbeat_seconds

#: How often the scheduler is asked who has been heard from, while an answer is missing.
ROLL_CALL_SECONDS = 1.0
WHY_SILENT = "Such a worker is stopped, cut off, or held up by a task that keeps the GIL."


class Answer(NamedTuple):
    name: str
    #: If the worker is silent, the seconds since its last heartbeat.
    silent_seconds: float | None
    #: What the function gave or raised. With no answer in time, a TimeoutError.
    value: object


def silent_after(workers: int) -> float:
    """The seconds without a heartbeat after which one of so many workers is silent."""
    return 2 * heartbeat_seconds(workers) + 2


async def ask_workers(
    client: Client, func: Callable[..., Any], seconds: float
) -> dict[str, Answer]:
    """Run *func* on every worker, and wait for *seconds* at most, however many do not answer.

    A worker is not asked while it is silent. The scheduler's call could not be withdrawn, and
    would hold one of its limited connections for as long as the worker stays stopped.
    """
    roll = await _roll_call(client)
    deadline = time.monotonic() + seconds
    calls = _Calls(client, func)
    try:
        # One call is much the cheapest, but it gives no answer until it has them all.
        calls.start(_heard(roll))
        unasked = set(roll)
        while not await calls.wait_for(set(roll), until=deadline):
            # Workers that join meanwhile are left out, and so are those that leave.
            roll = {a: each for a, each in (await _roll_call(client)).items() if a in roll}
            if time.monotonic() >= deadline:
                break
            for address in unasked.intersection(_heard(roll)).difference(calls.values):
                unasked.remove(address)
                calls.start([address])
    finally:
        await calls.cancel()
    return {a: each._replace(value=calls.values.get(a, each.value)) for a, each in roll.items()}


async def _roll_call(client: Client) -> dict[str, Answer]:
    assert client.scheduler is not None
    workers = (await client.scheduler.identity(n_workers=-1))["workers"]
    try:
        # The client's clock may differ, and the scheduler may lack this package.
        now = await client.run_on_scheduler(time.time)
    except ValueError:
        # Its ``blocked-handlers`` forbid that.
        now = max((worker["last_seen"] for worker in workers.values()), default=0.0)
    roll, limit = {}, silent_after(len(workers))
    for address, worker in workers.items():
        age = now - worker["last_seen"]
        roll[address] = Answer(str(worker["name"]), age if age > limit else None, TimeoutError())
    return roll


def _heard(roll: dict[str, Answer]) -> list[str]:
    return [address for address, each in roll.items() if each.silent_seconds is None]


class _Calls:
    """Calls of one function on some of the workers, which run side by side."""

    def __init__(self, client: Client, func: Callable[..., Any]) -> None:
        self.values: dict[str, object] = {}
        self._client = client
        self._func = func
        self._running: set[asyncio.Future[dict[str, object]]] = set()

    def start(self, workers: list[str]) -> None:
        call = self._client.run(self._func, workers=workers, on_error="return")
        self._running.add(asyncio.ensure_future(call))

    async def wait_for(self, workers: set[str], until: float) -> bool:
        """Whether all *workers* have answered, by the next roll call and by *until*."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(ROLL_CALL_SECONDS, until - time.monotonic())):
                while not workers <= self.values.keys():
                    await self._take_next()
        return workers <= self.values.keys()

    async def _take_next(self) -> None:
        if not self._running:
            return await asyncio.sleep(ROLL_CALL_SECONDS)
        done, _ = await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
        for call in done:
            self._running.remove(call)
            self.values.update(call.result())

    async def cancel(self) -> None:
        for call in self._running:
            call.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
