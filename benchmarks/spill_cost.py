"""The cost of spilling: one job on the host backend, with data of 1, 2 and 4 times the limit.

The data stays the same and the limit changes, so that each row does the same work.
"""

import argparse
import statistics
import time

import dask.array as da
import numpy as np
from distributed import Client, wait

import dask_devbuf as db
import dask_devbuf.array as dba

MiB = 2**20
WORKERS, SIDE, CHUNK = 2, 8192, 1024
NBYTES = SIDE * SIDE * 8
#: The data as a multiple of the cluster's limit. The first row spills nothing.
MULTIPLES = (0.25, 1, 2, 4)


def block(block_id=None):
    return np.random.default_rng(block_id).random((CHUNK, CHUNK))


def job():
    """Make the array in the pools, then read it all twice."""
    chunks = ((CHUNK,) * (SIDE // CHUNK),) * 2
    x = dba.asarray(da.map_blocks(block, chunks=chunks, dtype="f8")).persist()
    wait(x)
    return float(dba.to_host((x + x.T).std()).compute())


def measure(client, multiple):
    limit = int(NBYTES / multiple / WORKERS)
    client.register_plugin(db.DevbufPlugin(backend="host", pool_limit=limit))
    start = time.perf_counter()
    answer = job()
    seconds = time.perf_counter() - start
    statuses = db.report(client).to_dict().values()
    assert all(status["pool"]["peak"] <= limit for status in statuses)
    while any(client.run(lambda dask_worker: len(dask_worker.data)).values()):
        time.sleep(0.02)
    return answer, seconds, sum(status["spill"]["to_host"] for status in statuses)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = max(1, parser.parse_args().repeats)
    with (
        db.local_cluster(
            backend="host",
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit="3 GiB",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        expected, *_ = measure(client, MULTIPLES[0])
        runs = [[measure(client, multiple) for multiple in MULTIPLES] for _ in range(repeats)]

    print(f"{NBYTES // MiB} MiB on {WORKERS} workers, host backend, median of {repeats}")
    print("data/limit  seconds  ratio  spilled MiB")
    unspilled = statistics.median(run[0][1] for run in runs)
    for multiple, results in zip(MULTIPLES, zip(*runs, strict=True), strict=True):
        answers, seconds, spilled = zip(*results, strict=True)
        np.testing.assert_allclose(answers, expected)
        took, moved = statistics.median(seconds), statistics.median(spilled) / MiB
        print(f"{multiple:10}  {took:7.2f}  {took / unspilled:5.2f}  {moved:11.0f}")


if __name__ == "__main__":
    main()
