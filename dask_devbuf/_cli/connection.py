"""Connects to a running cluster, and installs the plugin on its workers for one command."""

from __future__ import annotations

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import Client, Worker
from distributed.versions import VersionMismatchWarning

from dask_devbuf._cli.terminal import cause, failure
from dask_devbuf._cli.watch import WatchedClient
from dask_devbuf._compat.ucxx import is_ucx
from dask_devbuf._monitor.report import report
from dask_devbuf._options import configured
from dask_devbuf._worker.plugin import DevbufPlugin, options_of

CONNECT_SECONDS = 5
#: The first connection also starts UCX, and perhaps CUDA.
UCX_CONNECT_SECONDS = 15
HANDSHAKE_SECONDS = 4

#: The name under which a worker has a plugin, and that plugin.
Installed = tuple[str, DevbufPlugin]


@contextmanager
def quiet() -> Iterator[None]:
    """Keep Dask's log off the terminal: the commands explain each failure themselves."""
    # distributed-ucxx sets a variable that UCX reads only with a GPU, and UCX says so on stdout.
    os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
    os.environ.setdefault("UCXPY_LOG_LEVEL", "CRITICAL")
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(level)


class _SelfClosingClient(WatchedClient):
    """Closes itself if it fails to start, as it does when the TLS settings are missing.

    Dask leaves such a client half open. Collecting it delays another's start by ten seconds.
    """

    def start(self, **options: Any) -> None:
        try:
            super().start(**options)  # type: ignore[no-untyped-call]
        except Exception:
            self.close()  # type: ignore[no-untyped-call]
            raise


def connect(address: str) -> WatchedClient:
    """Connect with the credentials in Dask's config, or raise within seconds."""
    if not address.strip():
        # Client would start a cluster of its own.
        raise ValueError("the address is empty")
    seconds = UCX_CONNECT_SECONDS if is_ucx(address) else CONNECT_SECONDS
    outcome: Future[WatchedClient] = Future()

    def attempt() -> None:
        try:
            kind: type[WatchedClient] = _SelfClosingClient
            outcome.set_result(kind(address, timeout=seconds, set_as_default=False))
        except Exception as error:
            outcome.set_exception(error)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VersionMismatchWarning)
        # Dask's timeout does not cover the handshake, which a frozen peer blocks for ever.
        threading.Thread(target=attempt, name="devbuf-connect", daemon=True).start()
        if not wait([outcome], seconds + HANDSHAKE_SECONDS).done:
            raise TimeoutError("something listens there, but it does not answer as a scheduler")
    return outcome.result()


@contextmanager
def plugin_on_workers(client: Client, options: dict[str, Any]) -> Iterator[None]:
    """Run the plugin with *options* on every worker, and afterwards restore what each had.

    The scheduler is not told, because it could not bring back a plugin that came from a
    worker's preload. A worker that has the plugin is left alone unless *options* change it.
    """
    before: dict[str, Installed | None] = client.run(_installed)
    working = report(client).to_dict()
    usual = next(
        (options_of(found[1]) for a, found in before.items() if found and a in working), None
    )
    wanted: dict[str, Installed] = {}
    for address, found in before.items():
        name = found[0] if found else DevbufPlugin.name
        base = options_of(found[1]) if found and address in working else usual or configured()
        if address not in working or base | options != base:
            wanted[address] = name, DevbufPlugin(**base | options)
    with ExitStack() as undo:
        if wanted:
            undo.callback(client.run, _restore, wanted, before, on_error="ignore")
            for _, problem in sorted(client.run(_install, wanted).items()):
                if problem:
                    raise failure(problem)
        yield


def _installed(dask_worker: Worker) -> Installed | None:
    plugins = dask_worker.plugins.items()
    return next(((name, p) for name, p in plugins if isinstance(p, DevbufPlugin)), None)


async def _install(wanted: dict[str, Installed], dask_worker: Worker) -> str | None:
    """Start the plugin that is *wanted* for this worker. If that fails, return the reason."""
    if dask_worker.address not in wanted:
        return None
    name, plugin = wanted[dask_worker.address]
    try:
        await dask_worker.plugin_add(plugin, name, catch_errors=False)
    except Exception as error:
        # The outer error says that the worker takes no tasks, which holds only until `_restore`.
        reason = cause(error.__cause__ or error)
        return f"the plugin cannot start on worker {dask_worker.name}: {reason}"
    return None


async def _restore(
    wanted: dict[str, Installed], before: dict[str, Installed | None], dask_worker: Worker
) -> None:
    if dask_worker.address not in wanted:
        return
    if found := before[dask_worker.address]:
        await dask_worker.plugin_add(found[1], found[0])
    else:
        await dask_worker.plugin_remove(DevbufPlugin.name)
