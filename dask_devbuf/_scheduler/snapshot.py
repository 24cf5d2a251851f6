"""What a planner may know of the cluster. It comes from the scheduler, and no worker is asked."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from distributed import Client

from dask_devbuf._compat.workers import list_workers
from dask_devbuf._worker.agent import ANNOUNCED, HEARTBEAT


class Cluster(NamedTuple):
    #: The workers' addresses, sorted. An index into these is a *slot*, as in `placement`.
    addresses: tuple[str, ...] = ()
    #: The smallest pool_limit, if a worker has the plugin.
    pool_limit: int | None = None
    #: The most threads that a worker has.
    threads: int = 1
    backends: frozenset[str] = frozenset()


def current_client() -> Client | None:
    """Return the client that would compute a collection, if it is running and synchronous."""
    try:
        client: Client = Client.current()
    except ValueError:
        return None
    return client if client.status == "running" and not client.asynchronous else None


def snapshot(client: Client) -> Cluster:
    workers = list_workers(client)
    beats = (worker["metrics"].get(HEARTBEAT, {}) for worker in workers.values())
    pools = [(beat["pool"]["limit"], beat["backend"]) for beat in beats if "pool" in beat]
    if announced := client.get_metadata(ANNOUNCED, None):
        pools.append((announced["limit"], announced["backend"]))
    return Cluster(
        tuple(sorted(workers)),
        min((limit for limit, _ in pools), default=None),
        max((worker["nthreads"] for worker in workers.values()), default=1),
        frozenset(backend for _, backend in pools),
    )


def find_slots(client: Client, cluster: Cluster, keys: Iterable[Any]) -> dict[Any, list[int]]:
    """Map each of *keys* that is in memory now to the slots of the workers that hold it."""
    assert client.scheduler is not None
    slots = {address: slot for slot, address in enumerate(cluster.addresses)}
    holders: dict[Any, list[str]] = client.sync(client.scheduler.who_has, keys=list(keys))
    found = {key: sorted(slots[x] for x in some if x in slots) for key, some in holders.items()}
    return {key: some for key, some in found.items() if some}
