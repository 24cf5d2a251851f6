"""Finds the silent workers, whose heartbeats have stopped, and calls the others with a timeout."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import dask.config
from dask.utils import parse_timedelta
from distributed import Client, Scheduler

from dask_devbuf._compat.distributed import heartbeat_seconds, run_on_scheduler
from dask_devbuf._compat.first_heartbeat import is_from_joining
from dask_devbuf._monitor.words import shortened
from dask_devbuf._worker.agent import HEARTBEAT

#: While an answer is missing, the scheduler is asked this often which workers are silent.
ROLL_CALL_SECONDS = 1.0
WHY_SILENT = (
    "Such a worker is stopped, cut off, slow to start, or held up by a task that keeps the GIL."
)
REMEDY = "Read its log. If it stays silent, kill its process, and Dask gives its tasks to others."


class Identity(NamedTuple):
    """What a user needs to find a worker's process."""

    name: str
    address: str
    pid: int | None

    def __str__(self) -> str:
        return f"worker {shortened(self.name)} ({self.place})"

    @property
    def place(self) -> str:
        return self.address if self.pid is None else f"{self.address}, pid {self.pid}"


class Answer(NamedTuple):
    worker: Identity
    is_starting: bool
    #: If the worker is silent, the seconds since its last heartbeat.
    silent_seconds: float | None
    #: What the function returned or raised on the worker, or a TimeoutError if it did not answer.
    value: object


def is_starting(status: str, metrics: Mapping[str, Any]) -> bool:
    """Whether a worker is still starting, to judge by Dask's *status* and its last *metrics*."""
    return status == "init" or (HEARTBEAT not in metrics and is_from_joining(metrics))


def silent_after(workers: int) -> float:
    """Return the seconds without a heartbeat that count as silence, in a cluster of this size."""
    return 2 * heartbeat_seconds(workers) + 2


async def ask_workers(
    client: Client, func: Callable[..., Any], seconds: float
) -> dict[str, Answer]:
    """Run *func* on every worker, and wait for *seconds* at most, however many do not answer.

    A worker is not asked while it is silent. The scheduler relays the call and cannot cancel it,
    so the call would hold one of the scheduler's limited connections until the worker resumes.
    Raises TimeoutError if the scheduler is silent for as long as Dask waits for a connection.
    """
    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    roll = await roll_call(client.scheduler, patience)
    deadline = time.monotonic() + seconds
    calls = _Calls(client, func)
    try:
        # One call to all workers is cheapest, but returns nothing until all have answered. If it
        # is slow, the loop asks each worker by itself.
        calls.start(_heard(roll))
        unasked = set(roll)
        while not await calls.wait_for(set(roll), until=deadline):
            # Workers that join meanwhile are left out, and so are those that leave.
            present = await roll_call(client.scheduler, patience)
            roll = {address: each for address, each in present.items() if address in roll}
            if time.monotonic() >= deadline:
                break
            for address in unasked.intersection(_heard(roll)).difference(calls.values):
                unasked.remove(address)
                calls.start([address])
    finally:
        await calls.cancel()
    return {a: each._replace(value=calls.values.get(a, each.value)) for a, each in roll.items()}


async def roll_call(scheduler: Any, seconds: float) -> dict[str, Answer]:
    """List the workers and how long each has been silent. *scheduler* must answer in *seconds*."""
    try:
        async with asyncio.timeout(seconds):
            workers = (await scheduler.identity(n_workers=-1))["workers"]
            try:
                # Use the scheduler's clock, through a function that needs none of this package.
                now = await run_on_scheduler(scheduler, time.time)
            except ValueError:
                # The scheduler's ``blocked-handlers`` forbid running functions.
                now = max((worker["last_seen"] for worker in workers.values()), default=0.0)
            # A worker sends no heartbeats until it runs.
            ages = {a: now - w["last_seen"] for a, w in workers.items() if w["status"] != "init"}
            limit = silent_after(len(workers))
            silent = {address: age for address, age in ages.items() if age > limit}
            pids = await _find_pids(scheduler, workers, silent)
    except TimeoutError:
        raise TimeoutError(
            f"the scheduler at {scheduler.address} did not answer in {seconds:g} s"
        ) from None
    roll = {}
    for address, worker in workers.items():
        who = Identity(str(worker["name"]), address, pids.get(address))
        starts = is_starting(worker["status"], worker["metrics"])
        roll[address] = Answer(
            who, starts and address not in silent, silent.get(address), TimeoutError()
        )
    return roll


async def _find_pids(
    scheduler: Any, workers: Mapping[str, Any], needed: Iterable[str]
) -> dict[str, int | None]:
    """Get the pids that Dask's list lacks from our heartbeats, or else the scheduler's state."""
    pids = {a: worker["metrics"].get(HEARTBEAT, {}).get("pid") for a, worker in workers.items()}
    if not all(map(pids.get, needed)):
        # The scheduler may lack this package, or refuse to run functions.
        with suppress(Exception):
            pids |= await run_on_scheduler(scheduler, _pids)
    return pids


def _pids(dask_scheduler: Scheduler) -> dict[str, int]:
    return {address: worker.pid for address, worker in dask_scheduler.workers.items()}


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
        """Wait until the next roll call or *until*. Return whether all *workers* have answered."""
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
