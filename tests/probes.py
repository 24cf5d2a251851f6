"""Submits work to a cluster, and inspects its workers."""

import resource
from contextlib import contextmanager

from distributed import wait

import dask_devbuf as db
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._worker.agent import agents
from dask_devbuf._worker.memory.disk import SpillFile
from tests import meter
from tests.support import MiB, eventually, total
from tests.tasks import make, matches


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
    """The keys of one worker's results that hold blocks of its pool."""
    return on_agent(client, lambda agent: set(agent.store.spillable), on=on)


def on_disk(client):
    def keys(agent):
        ours = (key for key, value in agent.store.kept.items() if type(value) is SpillFile)
        return {*ours, *agent.store.host.slow}

    return on_agent(client, keys)


def someone_waits(client):
    return on_agent(client, lambda agent: agent.process.arbiter.has_waiters)


def fill(client, count=16, mib=2, func=make):
    """Compute *count* results of *mib* MiB, one after another, and return their futures."""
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
    """The bytes of device and pinned memory that are in use in all the workers' pools."""

    def measure():
        memory = current_device()
        if memory.backend.identity():
            # CuPy holds the pinned buffer of an upload outside a task until it next checks.
            memory.backend.trim_host()
        return memory.pool.stats().in_use + memory.staging.stats().in_use

    return sum(client.run(measure).values())


def cancel_everything(client):
    # Client.cancel breaks the connection if no client wants one of the dependent tasks.
    for key in list(client.futures):
        client._release_key(key)


def drop_everything(client):
    """Cancel every future, and check that all memory comes back with no garbage collection."""
    cancel_everything(client)
    assert eventually(lambda: in_use(client) == 0), f"{in_use(client)} bytes are still held"


def within_limit(client):
    """Whether every worker has kept to its limit since the last call, by the meter's count."""
    return set(client.run(meter.take_excess).values()) == {0}


def sent(client):
    """Wait for the transfers under way to end, and return the bytes that the workers have sent."""

    def sending(dask_worker):
        return dask_worker.transfer_outgoing_count

    assert eventually(lambda: not any(client.run(sending).values()))
    return total(client, "sent", "direct") + total(client, "sent", "staged")


def _limit_files(nbytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.RLIM_INFINITY))


@contextmanager
def full_disk(client):
    """Simulate a full disk: the workers cannot write more than half a MiB to any file."""
    client.run(_limit_files, MiB // 2)
    try:
        yield
    finally:
        client.run(_limit_files, resource.RLIM_INFINITY)
