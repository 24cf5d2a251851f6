"""Clusters of any size and state, made from the heartbeat of one real worker."""

import copy
import functools
from types import SimpleNamespace

from distributed.core import Status

from dask_devbuf._monitor.heartbeats import read_heartbeats
from tests.clusters import IN_PROCESS, cluster_client
from tests.support import MiB

NOW = 1000.0
#: The heartbeat of a worker on the first release, and the keys of its status.
OLD_BEAT = {"time": 1.0, "backend": "host", "device": "host", "route": "direct", "limit": MiB}
OLD_BEAT |= dict.fromkeys(["in_use", "cached", "pinned", "spilled", "direct", "staged"], 0)
OLD_KEYS = "name backend device route route_reason memory pool sent send_seconds fallbacks spill"


@functools.cache
def _recorded():
    with cluster_client("simulated", n_workers=1, pool_limit=64 * MiB, **IN_PROCESS) as client:
        (beat,) = client.run(
            lambda dask_worker: dask_worker.metrics["devbuf"](dask_worker)
        ).values()
    return beat


def beat(name, **changes):
    """That of an idle worker with a pool of its own. Double underscores lead into its mappings."""
    found = copy.deepcopy(_recorded()) | {"name": str(name), "pool_id": f"pool of {name}"}
    # The recorded worker shared its process with the tests.
    empty = {"pool__in_use": 0, "memory__zero_copy": 0, "process_memory": 0}
    for path, value in (empty | changes).items():
        *parents, key = path.split("__")
        functools.reduce(dict.__getitem__, parents, found)[key] = value
    return found


def as_first_release(status):
    return {key: status[key] for key in OLD_KEYS.split()}


def slowed(name, cause, seconds, busy=30.0, **changes):
    costs = {"recent__busy_seconds": busy, f"recent__cost_seconds__{cause}": seconds}
    return beat(name, **costs, **changes)


def worker(heartbeat, age=0.1, name=None, status=Status.running):
    """What a scheduler knows of a worker, which lacks the plugin if *heartbeat* is None."""
    metrics = {"devbuf": heartbeat} if heartbeat else {}
    name = name or heartbeat["name"]
    place = {"address": f"tcp://{name}:1", "pid": 4321}
    return SimpleNamespace(name=name, last_seen=NOW - age, metrics=metrics, status=status, **place)


def heard(*workers, stalled=0.0, plugins=()):
    """Each is a `worker`, or the heartbeat of one that has just been heard."""
    states = [worker(each) if isinstance(each, dict) else each for each in workers]
    return read_heartbeats(
        SimpleNamespace(workers=dict(enumerate(states)), worker_plugins=plugins), NOW, stalled
    )
