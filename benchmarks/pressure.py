"""What a worker does when its memory is full: whether work finishes, and at what cost.

The simulated backend shows what is moved, and where. Its times say nothing of a GPU.
"""

import argparse
import functools
import time
from contextlib import contextmanager

import dask.array as da
import numpy as np
from distributed import Client, wait
from distributed.utils import LoopRunner

import dask_devbuf as db
import dask_devbuf.array as dba
from benchmarks import lag

MiB = 2**20
WORKERS = 2
#: How many times the pools the data of `out_of_core` is.
MULTIPLE = 20


@functools.cache
def shared_loop():
    """Tuned UCX serves one event loop in a process, so all the clusters run on this one."""
    (runner := LoopRunner()).start()
    return runner


@contextmanager
def cluster(backend, pool_limit, threads=1, protocol="tcp"):
    with (
        db.local_cluster(
            backend=backend,
            protocol=protocol,
            n_workers=WORKERS,
            threads_per_worker=threads,
            pool_limit=pool_limit,
            dashboard_address="127.0.0.1:0",
            loop=shared_loop().loop,
        ) as started,
        Client(started) as client,
    ):
        yield client


def total(client, group, name):
    return sum(status[group][name] for status in db.report(client).to_dict().values())


def waves(rows, columns):
    return np.sin(np.arange(*rows)[:, None] * 0.37 + np.arange(*columns) ** 1.1)


def block(block_info=None):
    return waves(*block_info[None]["array-location"])


def persisted(side):
    chunks = ((side // 16,) * 16,) * 2
    wait(x := dba.asarray(da.map_blocks(block, chunks=chunks, dtype="f8")).persist())
    return x


def smooth(a):
    return (np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1)) / 4


def out_of_core(options):
    """Three jobs on many times the pools, each compared with NumPy in full."""
    side = options.side
    whole = waves((0, side), (0, side))
    jobs = {
        "rechunk": (lambda x: dba.rechunk(x, (side, side // 256)), whole),
        "stencil": (
            lambda x: dba.stencil(smooth, x, 1, steps=2, boundary="periodic"),
            smooth(smooth(whole)),
        ),
        "x + x.T": (lambda x: x + x.T, whole + whole.T),
    }
    limit = whole.nbytes // MULTIPLE // WORKERS
    for threads in options.threads:
        with cluster(options.backend, limit, threads, options.protocol) as client:
            x = persisted(side)
            for job, expected in jobs.values():
                wait(result := job(x).persist())
                np.testing.assert_allclose(dba.to_host(result).compute(), expected, atol=1e-12)
                del result
            statuses = db.report(client).to_dict().values()
            assert all(status["pool"]["peak"] <= limit for status in statuses)
            routes = "/".join({status["route"] for status in statuses})
            reruns = sum(sum(status["reruns"].values()) for status in statuses)
            print(f"{', '.join(jobs)}: right with {threads} threads, {routes}, {reruns} reruns")


def take_the_pool():
    db.DeviceBuffer(db.get_device_scheduler().pool.limit).close()


def on_worker(client, name, func, *args):
    return client.submit(func, *args, workers=[name], pure=False)


def clearing(options):
    """The bytes that are spilled to empty the pools of a rechunk's result."""
    side = options.side
    with cluster(options.backend, 2 * side * side * 8, protocol=options.protocol) as client:
        x = persisted(side)
        wait(result := dba.rechunk(x, (side, side // 256)).persist())
        del x
        while sum(map(len, client.has_what().values())) > result.npartitions:
            time.sleep(0.05)
        before = total(client, "spill", "to_host")
        client.gather([on_worker(client, name, take_the_pool) for name in range(WORKERS)])
        spilled = total(client, "spill", "to_host") - before
        print(f"clearing a rechunk's result spills {spilled / result.nbytes:.2f} times its size")


@contextmanager
def longest_stall(client, work):
    client.run(lag.longest_stall)
    start = time.perf_counter()
    yield
    seconds = time.perf_counter() - start
    stall = max(client.run(lag.longest_stall).values())
    print(f"{work}: {seconds:.2f} s, in which the longest stall is {stall * 1000:.0f} ms")


def filled(nbytes):
    buffer = db.DeviceBuffer(nbytes)
    (array := buffer.array()).fill(1)
    return array


def tiny_buffers(count):
    return [db.DeviceBuffer.from_host(np.full(2, i)) for i in range(count)]


def stalls(options):
    """How long the event loop stands still while a full pool is spilled, or sent."""
    limit = options.pool_mib * MiB
    # Spilling starts at 80% of the limit, so the pool is full only for a moment.
    pieces = [limit // 8] * 8
    with cluster(options.backend, limit, protocol=options.protocol) as client:
        with longest_stall(client, f"filling and spilling {options.pool_mib} MiB"):
            wait(results := [on_worker(client, 0, filled, nbytes) for nbytes in pieces])
            on_worker(client, 0, take_the_pool).result()
        assert total(client, "spill", "to_host") >= limit
        wait(results := [on_worker(client, 0, filled, nbytes) for nbytes in pieces])
        with longest_stall(client, "sending it to a worker"):
            client.gather([on_worker(client, 1, len, result) for result in results])
        del results
        wait(many := on_worker(client, 0, tiny_buffers, options.buffers))
        with longest_stall(client, f"sending {options.buffers:,} tiny buffers"):
            assert on_worker(client, 1, len, many).result() == options.buffers


PARTS = {"out-of-core": out_of_core, "clearing": clearing, "stalls": stalls}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, help="one part; by default all")
    parser.add_argument("--backend", choices=["simulated", "host", "cuda"], default="simulated")
    parser.add_argument("--protocol", choices=["tcp", "ucx"], default="tcp")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--side", type=int, default=6400, help="a multiple of 256")
    parser.add_argument("--pool-mib", type=int, default=1024, help="the pool of the stalls")
    parser.add_argument("--buffers", type=int, default=100_000)
    options = parser.parse_args()
    for name, part in PARTS.items():
        if options.only in (None, name):
            part(options)


if __name__ == "__main__":
    main()
