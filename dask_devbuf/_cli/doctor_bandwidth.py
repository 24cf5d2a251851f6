"""Times real transfers of pooled memory between some of a cluster's workers."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Iterator, Sequence
from typing import Any

import distributed.worker
import numpy as np
from dask.typing import Key
from dask.utils import format_bytes
from distributed import Client, Future, Worker, wait
from numpy.typing import NDArray

from dask_devbuf._backends.protocol import Array
from dask_devbuf._cli.finding import Finding, error, ok, warning
from dask_devbuf._cli.terminal import cause
from dask_devbuf._cli.watch import DEADLINE_SECONDS
from dask_devbuf._comm.parcel import Parcel
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._monitor.silence import REMEDY, roll_call
from dask_devbuf._worker.agent import agents

MOST_PAIRS = 8
SAMPLE_BYTES = 32 * 2**20
#: The share of the smallest pool that the sample may take.
POOL_SHARE = 1 / 8
#: Each pair's best of this many transfers counts. The first also connects, and fills the pools.
ROUNDS = 3
#: How long the senders have to find a free thread, and each pair to finish.
START_SECONDS = 5
PAIR_SECONDS = 10
#: No pair starts after this long.
TOTAL_SECONDS = 20


def sample_pairs(workers: Sequence[str]) -> list[tuple[str, str]]:
    """Choose (sender, receiver) pairs from all over *workers*, which are sorted by address.

    The receiver is by turns the next worker, probably on the same machine, and a distant one.
    """
    total = len(workers)
    count = min(total, MOST_PAIRS) if total > 1 else 0
    places = (turn * total // count for turn in range(count))
    return [
        (workers[place], workers[(place + (total // 2 if turn % 2 else 1)) % total])
        for turn, place in enumerate(places)
    ]


def check_bandwidth(client: Client, workers: dict[str, dict[str, Any]]) -> Iterator[Finding]:
    """Time transfers between some of *workers*, which maps each address to its status."""
    pairs = sample_pairs(sorted(workers))
    if not pairs:
        yield ok("bandwidth", "not measured: that takes two running workers with the plugin")
        return
    smallest = min(workers[worker]["pool"]["limit"] for pair in pairs for worker in pair)
    nbytes = min(SAMPLE_BYTES, int(smallest * POOL_SHARE))
    samples = {
        sender: client.submit(_make, nbytes, workers=[sender], pure=False, priority=100)
        for sender, _ in pairs
    }
    try:
        try:
            wait(list(samples.values()), timeout=START_SECONDS)
        except TimeoutError:
            # The senders may be busy, or they or the scheduler may have stopped since the survey.
            roll = client.sync(roll_call, client.scheduler, DEADLINE_SECONDS)
            silent = {
                a: each.worker for a, each in roll.items() if a in workers and each.silent_seconds
            }
            for worker in silent.values():
                yield error("worker", f"{worker} has gone silent", REMEDY)
            pairs = [pair for pair in pairs if silent.keys().isdisjoint(pair)]
        deadline = time.monotonic() + TOTAL_SECONDS
        for done, pair in enumerate(pairs):
            if time.monotonic() > deadline:
                detail = f"stopped after {done} of {len(pairs)} pairs, which were slow"
                yield warning("bandwidth", detail, "check the network between the workers")
                break
            yield _check_pair(client, workers, pair, samples[pair[0]], nbytes)
    finally:
        client.cancel(list(samples.values()))


def _check_pair(
    client: Client,
    workers: dict[str, dict[str, Any]],
    pair: tuple[str, str],
    sample: Future[Any],
    nbytes: int,
) -> Finding:
    sender, receiver = pair
    label = " to ".join(workers[worker]["name"] for worker in pair)
    data: dict[str, Any] = {"sender": sender, "receiver": receiver}
    if not sample.done():
        detail = f"{label}: not measured, as the sender had no free thread for {START_SECONDS} s"
        return warning("bandwidth", detail, "run the doctor when the cluster is idle", **data)
    if sample.status == "error":
        detail = f"{label}: the sender cannot make a buffer: {sample.exception()!r}"
        return error("bandwidth", detail, "read the sender's log", **data)

    async def measure() -> float:
        answer = client.run(_fetch, sample.key, sender, nbytes, workers=[receiver])
        return float((await asyncio.wait_for(answer, PAIR_SECONDS + 1))[receiver])

    try:
        seconds = client.sync(measure)
    except Exception as problem:
        why = (
            f"not done in {PAIR_SECONDS} s" if isinstance(problem, TimeoutError) else cause(problem)
        )
        fix = "let the workers reach each other's ports; over UCX, try route='staged'"
        return error("bandwidth", f"{label}: the transfer failed: {why}", fix, **data)
    route = "direct" if all(workers[worker]["route"] == "direct" for worker in pair) else "staged"
    rate = nbytes / seconds
    detail = (
        f"{label}: {format_bytes(int(rate))}/s, {route} (best of {ROUNDS} x {format_bytes(nbytes)})"
    )
    return ok("bandwidth", detail, **data, route=route, bytes=nbytes, bytes_per_second=rate)


def _pattern(nbytes: int) -> NDArray[np.uint8]:
    return np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8)


def _make(nbytes: int) -> Array:
    return current_device().upload(_pattern(nbytes))


async def _fetch(key: Key, sender: str, nbytes: int, dask_worker: Worker) -> float:
    """Fetch *key* several times, as a task's input is fetched, and return the best seconds."""
    device, times = agents[dask_worker.address].device, list[float]()
    async with asyncio.timeout(PAIR_SECONDS):
        while len(times) < ROUNDS:
            response: Any = None
            start = time.perf_counter()
            # The plugin replaces this function, so it must not be imported by name.
            fetch = distributed.worker.get_data_from_worker
            # A fetch counts as holding memory until its asyncio task ends.
            response = await asyncio.create_task(
                fetch(dask_worker.rpc, [key], sender, who=dask_worker.address)
            )
            if response["status"] == "busy":
                await asyncio.sleep(0.1)
            elif key in response["data"]:
                times.append(time.perf_counter() - start)
            else:
                raise OSError("the sender no longer has the buffer")

    def is_whole(value: Any) -> bool:
        if isinstance(value, Parcel):
            value = value.unpack(device)
        return np.array_equal(device.to_numpy(value), _pattern(nbytes))

    if not await asyncio.to_thread(is_whole, response["data"][key]):
        raise OSError("the bytes arrived changed")
    return min(times)
