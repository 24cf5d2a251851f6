"""The share of a scheduler's event loop that one open dashboard page takes.

Heartbeats are recorded from two real workers whose jobs spill, and replayed
under many names, at the rate that the scheduler asks for. Another process holds the page open.
The figure is the processor time of the scheduler's loop with the page, less that without it.
It is the median of several rounds, each with a scheduler of its own.
"""

import argparse
import asyncio
import copy
import gc
import itertools
import logging
import subprocess
import sys
import time
from contextlib import contextmanager
from statistics import median

import dask
import dask.array as da
from distributed import Client, Scheduler
from distributed.core import Status
from distributed.scheduler import WorkerState, heartbeat_interval

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat.workers import list_workers

#: The most that a page may take.
TARGET = 0.02
VIEWER = """
import sys, time
from bokeh.client import pull_session

session = pull_session(url=sys.argv[1])
print("open", flush=True)
while True:
    time.sleep(0.5)
    session.force_roundtrip()
"""
#: The replayed workers have no connections, so nothing may be sent to them.
PASSIVE = {
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.active-memory-manager.start": False,
}


def despeckle(chunk):
    return chunk


def record(jobs):
    """The metrics of the heartbeats that stand after each of so many jobs."""
    options = {"backend": "simulated", "pool_limit": "32 MiB", "dashboard_address": "127.0.0.1:0"}
    found = []
    with db.local_cluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        x = dba.asarray(da.random.default_rng(0).random((4096, 4096), chunks=512)).persist()
        while len(found) < 2 * jobs:
            dba.to_host((x.map_blocks(despeckle) + x.T.astype("f2")).sum()).compute()
            workers = list_workers(client).values()
            found += [worker["metrics"] for worker in workers if "devbuf" in worker["metrics"]]
    return found


def add_worker(scheduler, number, recorded):
    """Gives its address, and its own copies of the *recorded* metrics."""
    address = f"tcp://127.0.0.1:{number + 1}"
    scheduler.workers[address] = WorkerState(
        address=address,
        status=Status.running,
        pid=0,
        name=f"worker-{number}",
        nthreads=1,
        memory_limit=0,
        local_directory="",
        nanny=None,
        server_id=address,
        scheduler=scheduler,
    )
    own = copy.deepcopy(recorded)
    for metrics in own:
        metrics["devbuf"] |= {"name": f"worker-{number}", "pool_id": address}
    scheduler.heartbeat_worker(address=address, metrics=own[0])
    return address, itertools.cycle(own)


async def replay(scheduler, workers):
    while True:
        await asyncio.sleep(heartbeat_interval(len(workers)))
        for address, beats in workers:
            scheduler.heartbeat_worker(address=address, metrics=next(beats))


@contextmanager
def viewer(scheduler):
    url = f"http://127.0.0.1:{scheduler.http_server.port}/individual-devbuf"
    with subprocess.Popen([sys.executable, "-c", VIEWER, url], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


async def share_of_loop(seconds):
    # Clearing away an earlier round's scheduler is no part of either load.
    gc.collect()
    start, used = time.monotonic(), time.thread_time()
    await asyncio.sleep(seconds)
    return (time.thread_time() - used) / (time.monotonic() - start)


async def measure(recorded, count, seconds):
    """The loop's load with no page, and with one."""
    options = {"host": "127.0.0.1", "port": 0, "dashboard_address": "127.0.0.1:0"}
    async with Scheduler(dashboard=True, preload=["dask_devbuf.preload"], **options) as scheduler:
        workers = [add_worker(scheduler, number, recorded) for number in range(count)]
        replaying = asyncio.create_task(replay(scheduler, workers))
        try:
            closed = await share_of_loop(seconds)
            with viewer(scheduler) as process:
                if not await asyncio.to_thread(process.stdout.readline):
                    raise RuntimeError("the page did not open")
                opened = await share_of_loop(seconds)
                if process.poll() is not None or replaying.done():
                    raise RuntimeError("the page or the heartbeats ended early")
            return closed, opened
        finally:
            replaying.cancel()
            scheduler.workers.clear()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[10, 32, 199, 512])
    parser.add_argument("--seconds", type=float, default=21)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=8, help="how many to record heartbeats from")
    options = parser.parse_args(arguments)
    recorded = record(options.jobs)
    logging.getLogger("distributed").setLevel(logging.WARNING)
    print(f"workers  no page  the page    least     most  (the target is {TARGET:.0%})")
    for count in options.workers:
        with dask.config.set(PASSIVE):
            rounds = [
                asyncio.run(measure(recorded, count, options.seconds))
                for _ in range(options.rounds)
            ]
        load = median(closed for closed, _ in rounds)
        costs = [opened - closed for closed, opened in rounds]
        figures = f"{load:7.2%}  {median(costs):8.2%}  {min(costs):7.2%}  {max(costs):7.2%}"
        print(f"{count:7}  {figures}", flush=True)


if __name__ == "__main__":
    main()
