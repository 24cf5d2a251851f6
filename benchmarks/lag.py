"""How long a worker's event loop stands still."""

import asyncio
import time

#: How often the event loop is asked for a sign of life.
TICK = 0.001


def longest_stall(dask_worker):
    """The longest time between two turns of the loop since the last call. The first gives 0."""

    async def watch():
        while True:
            start = time.perf_counter()
            await asyncio.sleep(TICK)
            stalls[0] = max(stalls[0], time.perf_counter() - start - TICK)

    if "stalls" not in dask_worker.extensions:
        stalls = dask_worker.extensions["stalls"] = [0.0]
        stalls.append(asyncio.ensure_future(watch()))
    stalls = dask_worker.extensions["stalls"]
    longest, stalls[0] = stalls[0], 0.0
    return longest


def stop_watching(dask_worker):
    """The watch wakes the loop so often that it would slow later work down."""
    _, watching = dask_worker.extensions.pop("stalls")
    watching.cancel()
