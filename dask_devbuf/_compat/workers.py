"""Asks the scheduler for its workers."""

from __future__ import annotations

from typing import Any

from distributed import Client


def list_workers(client: Client) -> dict[str, Any]:
    """What ``scheduler_info`` says of each worker, by address.

    In Dask 2026.7.1, ``scheduler_info`` returns a cached answer, which a timer may just have
    replaced with one that lists no workers.
    """
    assert client.scheduler is not None
    workers: dict[str, Any] = client.sync(client.scheduler.identity, n_workers=-1)["workers"]
    return workers
