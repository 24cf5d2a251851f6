"""Tasks and probes that the cluster's tests share."""

import resource
from contextlib import contextmanager

import numpy as np
import pytest
from distributed import Future, wait
from distributed.protocol.cuda import cuda_deserialize, cuda_serialize

import dask_devbuf as db
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.agent import agents
from dask_devbuf._worker.memory.disk import SpillFile
from tests.support import MiB, eventually, missing_for, need, on_host


def skip_unless_available(*settings):
    """For module-scoped fixtures, which start before a test's markers are looked at."""
    for setting, marker in (("cuda", "gpu"), ("ucx", "ucx")):
        if setting in settings:
            need(marker, missing_for(marker))


def combinations(*rows):
    """Parameters that are tuples of settings, each with the markers that it needs."""
    markers = {"cuda": pytest.mark.gpu, "ucx": pytest.mark.ucx}
    return [
        pytest.param(
            row, id="-".join(map(str, row)), marks=[markers[s] for s in row if s in markers]
        )
        for row in rows
    ]


def pattern(seed, mib=1):
    return np.arange(int(mib * MiB) // 8, dtype="i8") * 7 + seed


def put(array):
    return current_device().upload(array)


def make(seed, mib=1):
    return put(pattern(seed, mib))


def is_native(array):
    """Whether *array* is what this worker's backend computes with."""
    return (backend_of(array) or "host") == db.get_device_scheduler().context.backend


def matches(array, seed, mib=1):
    return is_native(array) and np.array_equal(on_host(array), pattern(seed, mib))


def run(client, func, *args, on=None, **kwargs):
    """Submit *func*, to the worker named *on* if that is given."""
    workers = None if on is None else [on]
    return client.submit(func, *args, workers=workers, pure=False, **kwargs)


def status(client, name=0):
    (found,) = (s for s in db.report(client).to_dict().values() if s["name"] == str(name))
    return found


def _call_with_agent(func, *args, dask_worker):
    return func(agents[dask_worker.address], *args)


def on_agent(client, func, *args, on=0):
    """Call ``func(agent, *args)`` on the event loop of one worker."""
    return ask(client, _call_with_agent, func, *args, on=on)


def on_device(client, on=0):
    """The results that hold blocks of the pool."""
    return on_agent(client, lambda agent: set(agent.store.spillable), on=on)


def on_disk(client):
    def keys(agent):
        ours = (key for key, value in agent.store.kept.items() if type(value) is SpillFile)
        return {*ours, *agent.store.host.slow}

    return on_agent(client, keys)


def someone_waits(client):
    return on_agent(client, lambda agent: agent.process.arbiter.has_waiters)


def fill(client, count=16, mib=2, func=make):
    """Results that are made one after another."""
    futures = []
    for seed in range(count):
        futures.append(run(client, func, seed, mib))
        wait(futures[-1])
    return futures


def all_match(client, futures, mib=2):
    return all(client.gather([run(client, matches, f, i, mib) for i, f in enumerate(futures)]))


def address(client, name):
    (found,) = (a for a, s in client.run(lambda dask_worker: dask_worker.name).items() if s == name)
    return found


def ask(client, func, *args, on=0):
    """Call *func* on the event loop of one worker."""
    (answer,) = client.run(func, *args, workers=[address(client, on)]).values()
    return answer


def in_use(client):
    """What the workers' pools have out, of device and of pinned memory."""

    def measure():
        memory = current_device()
        return memory.pool.stats().in_use + memory.staging.stats().in_use

    return sum(client.run(measure).values())


def cancel_everything(client):
    client.cancel([Future(key, client) for key in list(client.futures)], force=True)


def drop_everything(client):
    """Cancel every future, and check that all memory comes back with no garbage collection."""
    cancel_everything(client)
    assert eventually(lambda: in_use(client) == 0, 5), f"{in_use(client)} bytes are still held"


def within_limit(client):
    pools = [status["pool"] for status in db.report(client).to_dict().values()]
    return all(pool["peak"] <= pool["limit"] for pool in pools)


def _limit_files(nbytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))


@contextmanager
def full_disk(client):
    """Have the system refuse each worker's writes beyond the first half MiB of a file."""
    client.run(_limit_files, MiB // 2)
    try:
        yield
    finally:
        client.run(_limit_files, resource.RLIM_INFINITY)


class Sparse:
    """Several device buffers and some host data, which only a `cuda` serializer can move."""

    def __init__(self, values, indices, label):
        self.values, self.indices, self.label = values, indices, label

    @classmethod
    def make(cls, seed, mib=1):
        return cls(make(seed, mib / 2), make(seed + 1, mib / 2), f"label {seed}".encode())

    def matches(self, seed, mib=1):
        halves = matches(self.values, seed, mib / 2) and matches(self.indices, seed + 1, mib / 2)
        return halves and self.label == f"label {seed}".encode()

    def __sizeof__(self):
        return self.values.nbytes + self.indices.nbytes

    def __reduce__(self):
        raise TypeError("a Sparse is moved by its cuda serializer only")


@cuda_serialize.register(Sparse)
def _dump(sparse):
    return {}, [sparse.values, sparse.label, sparse.indices]


@cuda_deserialize.register(Sparse)
def _load(header, frames):
    return Sparse(frames[0], frames[2], bytes(frames[1]))
