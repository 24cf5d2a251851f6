"""Random operations, long tasks, kills and scaling on a cluster that spills, checked against NumPy.

The work goes in rounds. After each, everything is dropped and each process is measured.
The last worker is never killed, so that a slow leak has time to show.
"""

import argparse
import gc
import logging
import os
import signal
import statistics
import sys
import time
from collections import Counter

import dask
import numpy as np
import psutil
from distributed import Client, wait

import dask_devbuf as db
import dask_devbuf.array as dba

logger = logging.getLogger("soak")

MiB = 2**20
SIDE = 1024
CHUNKS = [(256, 256), (128, 512), (64, SIDE), (SIDE, 64)]
#: Four arrays of 8 MiB are kept, and each worker has 6 MiB.
KEPT, POOL_LIMIT = 4, 6 * MiB
STEPS_A_ROUND = 8
#: A long task holds half of a pool for up to so many seconds.
LONGEST_TASK = 12
#: What a process may gain from the second quarter of the run to the last.
SLACK = {"rss": 24 * MiB, "threads": 4, "fds": 12}
CONFIG = {
    # A local cluster drops a worker for good if it is absent 15 s after an earlier death.
    "distributed.deploy.lost-worker-timeout": "1 day",
    # Dask's profiler adds an entry a second to a history of this length. At the default of
    # 1000, that would grow through the whole run and hide a leak.
    "distributed.admin.low-level-log-length": 50,
}


def smooth(a):
    return (np.roll(a, 1, 0) + np.roll(a, -1, 0) + np.roll(a, 1, 1) + np.roll(a, -1, 1)) / 4


def polynomial(a, b):
    return (a * 0.5 + 0.1) * b - a * 0.3


def noise(seed):
    return np.random.default_rng(seed).uniform(-1, 1, (SIDE, SIDE))


def to_buffer(seed):
    return db.DeviceBuffer.from_host(np.random.default_rng(seed).random(2**17))


def hold_for(seconds, seed):
    with db.DeviceBuffer.from_host(np.full(POOL_LIMIT // 16, seed)) as buffer:
        time.sleep(seconds)
        return set(buffer.to_host().tolist())


def too_large():
    return [db.DeviceBuffer(POOL_LIMIT // 2) for _ in range(3)]


def measure():
    gc.collect()
    process = psutil.Process()
    return {
        "rss": process.memory_info().rss,
        "threads": process.num_threads(),
        "fds": process.num_fds(),
    }


class Soak:
    def __init__(self, client, seed, workers, longest_task):
        self.client, self.workers, self.longest_task = client, workers, longest_task
        self.random = np.random.default_rng(seed)
        self.done = Counter()
        self.arrays = []
        self.long_tasks = {}

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def keep(self, x, expected):
        self.arrays = [*self.arrays[1 - KEPT :], (x.persist(), expected)]

    def check(self, x, expected):
        np.testing.assert_allclose(dba.to_host(x).compute(), expected, atol=1e-9)

    def load(self):
        data = noise(self.random.integers(2**32))
        self.keep(dba.asarray(data, chunks=self.pick(CHUNKS)), data)

    def transpose(self):
        x, expected = self.pick(self.arrays)
        x = dba.rechunk(x, CHUNKS[0])
        self.keep((x + x.T) / 2, (expected + expected.T) / 2)

    def rechunk(self):
        x, expected = self.pick(self.arrays)
        self.keep(dba.rechunk(x, self.pick(CHUNKS)), expected)

    def stencil(self):
        x, expected = self.pick(self.arrays)
        self.keep(dba.stencil(smooth, x, 1, boundary="periodic"), smooth(expected))

    def elementwise(self):
        (x, a), (y, b) = self.pick(self.arrays), self.pick(self.arrays)
        self.keep(dba.elementwise(polynomial, x, dba.rechunk(y, x.chunks)), polynomial(a, b))

    def reduce(self):
        x, expected = self.pick(self.arrays)
        self.check(x.std(axis=0), expected.std(axis=0))

    def buffers(self):
        seed = int(self.random.integers(2**32))
        source = self.client.submit(to_buffer, seed)
        reader = self.pick(sorted(self.client.nthreads()) or [None])
        options = {"workers": reader, "allow_other_workers": reader is not None}
        found = self.client.submit(db.DeviceBuffer.to_host, source, **options).result()
        np.testing.assert_array_equal(found, np.random.default_rng(seed).random(2**17))

    def cancel(self):
        x, _ = self.pick(self.arrays)
        doomed = dba.rechunk(x + self.random.random(), self.pick(CHUNKS)).persist()
        time.sleep(self.random.uniform(0, 0.2))
        self.client.cancel(doomed)

    def overflow(self):
        error = self.client.submit(too_large, pure=False).exception()
        assert isinstance(error, db.OutOfDeviceMemory), repr(error)

    def long_task(self):
        """It goes on beside the following steps, which must wait for its memory."""
        seed, seconds = int(self.random.integers(2**32)), self.random.uniform(0, self.longest_task)
        self.long_tasks[seed] = self.client.submit(hold_for, seconds, seed)

    def scale(self):
        """Add a worker, and retire it while it has data and work."""
        self.client.cluster.scale(self.workers + 1)
        self.client.wait_for_workers(self.workers + 1, timeout=60)
        self.transpose()
        time.sleep(self.random.uniform(0, 0.5))
        self.client.cluster.scale(self.workers)
        until(lambda: self.all_are_up(dead=None), "a worker did not retire")
        self.check(*self.arrays[-1])

    def kill(self):
        """Kill one of this cluster's workers while a computation is under way."""
        pids = dict(self.client.run(lambda dask_worker: (dask_worker.name, os.getpid())).values())
        victim = pids[self.pick(sorted(pids)[:-1])]
        self.transpose()
        time.sleep(self.random.uniform(0, 0.3))
        os.kill(victim, signal.SIGKILL)
        self.check(*self.arrays[-1])
        until(lambda: self.all_are_up(victim), "a killed worker did not come back")

    def all_are_up(self, dead):
        pids = self.client.run(os.getpid, on_error="ignore").values()
        return len(pids) == self.workers and dead not in pids

    def round(self):
        steps = [self.load, self.transpose, self.rechunk, self.stencil, self.elementwise]
        steps += [self.reduce, self.buffers, self.cancel, self.overflow]
        chosen = [self.pick(steps) for _ in range(STEPS_A_ROUND)]
        for step, chance in (self.kill, 0.5), (self.long_task, 0.4), (self.scale, 0.25):
            if self.random.random() < chance:
                chosen.insert(self.random.integers(STEPS_A_ROUND), step)
        for step in (self.load, *chosen):
            logger.info("%s", step.__name__)
            step()
            wait(self.arrays[-1][0])
            self.done[step.__name__] += 1
        while self.arrays:
            self.check(*self.arrays.pop())
        while self.long_tasks:
            seed = next(iter(self.long_tasks))
            assert self.long_tasks.pop(seed).result() == {seed}
        until(lambda: not any(pool["in_use"] for pool in self.pools()), "memory did not come back")
        assert all(pool["peak"] <= pool["limit"] for pool in self.pools())

    def pools(self):
        gc.collect()
        return [status["pool"] for status in db.report(self.client).to_dict().values()]

    def survivor(self):
        names = self.client.run(lambda dask_worker: dask_worker.name)
        return max(names, key=names.get)


def until(condition, complaint):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, complaint
        time.sleep(0.1)


def growth(samples):
    """The median of each figure in the second quarter of *samples*, and in the last."""
    quarter = max(1, len(samples) // 4)
    early, late = samples[quarter : 2 * quarter] or samples, samples[-quarter:]
    return {
        name: [statistics.median(sample[name] for sample in part) for part in (early, late)]
        for name in SLACK
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="start no round after this")
    parser.add_argument("--threads", type=int, default=4, help="of each worker")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["simulated", "host", "cuda"], default="simulated")
    parser.add_argument("--protocol", choices=["tcp", "ucx"], default="tcp")
    parser.add_argument("--verbose", action="store_true", help="show each step, and Dask's log")
    options = parser.parse_args()
    if options.verbose:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)

    with (
        dask.config.set(CONFIG),
        db.local_cluster(
            backend=options.backend,
            protocol=options.protocol,
            n_workers=2,
            threads_per_worker=options.threads,
            pool_limit=POOL_LIMIT,
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.WARNING if options.verbose else logging.CRITICAL,
            # Kills are the point here, so no task is to be blamed for them.
            scheduler_kwargs={"allowed_failures": 100, "dashboard": False},
        ) as cluster,
        Client(cluster) as client,
    ):
        longest_task = min(LONGEST_TASK, options.seconds / 10)
        soak = Soak(client, options.seed, workers=2, longest_task=longest_task)
        start, samples = time.monotonic(), []
        survivor = soak.survivor()
        while not samples or time.monotonic() < start + options.seconds:
            try:
                soak.round()
            except Exception:
                # Closing a cluster in this state can raise too, and would hide the cause.
                logger.exception("round %d failed", len(samples))
                raise
            samples.append(client.run(measure, workers=[survivor])[survivor])
        status = db.report(client).to_dict()[survivor]
        seconds = time.monotonic() - start

    print(f"{options.backend} over {options.protocol}, seed {options.seed}: ", end="")
    print(f"{len(samples)} rounds in {seconds:.0f} s, all results right")
    print(", ".join(f"{count} {name}" for name, count in sorted(soak.done.items())))
    spilled, sent = status["spill"]["to_host"] / MiB, sum(status["sent"].values()) / MiB
    print(f"the worker that was never killed spilled {spilled:.0f} MiB and sent {sent:.0f} MiB")
    grown = []
    for name, (early, late) in growth(samples).items():
        unit, scale = (" MiB", MiB) if name == "rss" else ("", 1)
        print(f"{name:8}{early / scale:6.0f} -> {late / scale:.0f}{unit}")
        if late > early + SLACK[name]:
            grown.append(name)
    if grown:
        sys.exit(f"not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
