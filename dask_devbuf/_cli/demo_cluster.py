"""The cluster that a demo starts or joins, and what is printed about it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import click
from distributed import Client, Scheduler

from dask_devbuf._backends.discovery import resolve_backend
from dask_devbuf._cli.connection import connect, plugin_on_workers
from dask_devbuf._cli.terminal import explained, say
from dask_devbuf._cli.watch import WatchedClient
from dask_devbuf._deploy.local import local_cluster
from dask_devbuf._monitor.report import Report
from dask_devbuf._monitor.words import by_route
from dask_devbuf._options import Options
from dask_devbuf._scheduler.placement import Placement

#: The share of the smallest pool that the chunks of one worker's running tasks may take,
#: before their temporaries.
POOL_SHARE = 1 / 16
WAIT_FOR_WORKERS_SECONDS = 20


@contextmanager
def open_cluster(
    address: str | None, protocol: str | None, options: dict[str, str]
) -> Iterator[Client]:
    with ExitStack() as stack:
        if address is None:
            with explained("cannot start a local cluster"):
                cluster = stack.enter_context(local_cluster(**_local_options(protocol, options)))
                kind: type[WatchedClient] = WatchedClient
                client = stack.enter_context(kind(cluster))
            client.needs_all_workers = True
        else:
            with explained(f"cannot connect to {address}"):
                client = stack.enter_context(connect(address))
                stack.enter_context(client.as_current())
            client.needs_all_workers = True
            with explained(f"no worker has joined {address}"):
                client.wait_for_workers(1, timeout=WAIT_FOR_WORKERS_SECONDS)
            with explained("the workers cannot run dask-devbuf"):
                stack.enter_context(plugin_on_workers(client, options))
            with explained("the scheduler cannot run dask-devbuf"):
                # rechunk gives the scheduler a plugin of its own.
                if not client.run_on_scheduler(_has_placement):
                    stack.callback(client.run_on_scheduler, _remove_placement)
        yield client


def _has_placement(dask_scheduler: Scheduler) -> bool:
    return Placement.name in dask_scheduler.plugins


def _remove_placement(dask_scheduler: Scheduler) -> None:
    if _has_placement(dask_scheduler):
        dask_scheduler.remove_plugin(Placement.name)


def _local_options(protocol: str | None, options: dict[str, str]) -> dict[str, Any]:
    backend = resolve_backend(Options.load(options).backend)
    return {
        **({} if backend == "cuda" else {"n_workers": 2}),
        **options,
        "backend": backend,
        "protocol": protocol or "tcp",
        "silence_logs": logging.CRITICAL,
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }


def describe(figures: Report) -> str:
    workers = figures.to_dict()
    backends = " and ".join(sorted({status["backend"] for status in workers.values()}))
    protocols = " and ".join(sorted({address.partition("://")[0] for address in workers}))
    if len(workers) == 1:
        return f"1 worker, {backends} backend: with no other worker, no buffer will cross"
    return f"{len(workers)} workers over {protocols}, {backends} backend"


def room_for_a_chunk(client: Client, figures: Report) -> float:
    workers, threads = figures.to_dict(), client.nthreads()
    room: float = min(s["pool"]["limit"] / threads.get(at, 1) for at, s in workers.items())
    return room * POOL_SHARE


def say_traffic(before: Report, after: Report) -> None:
    """Print the bytes that were sent between two reports, and then the later report."""
    sent = {route: _sent(after, route) - _sent(before, route) for route in ("direct", "staged")}
    say("Moved", by_route(sent))
    click.echo(f"\n{after}")


def _sent(figures: Report, route: str) -> int:
    return sum(status["sent"][route] for status in figures.to_dict().values())
