"""A cluster on this machine, with the plugin installed."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import dask
from distributed import Client, LocalCluster

from dask_devbuf._backends.cuda_rules import is_importing_main
from dask_devbuf._backends.discovery import resolve_backend
from dask_devbuf._compat import ucxx
from dask_devbuf._compat.ucx_guards import guard_connections
from dask_devbuf._deploy import nvlink
from dask_devbuf._options import NAMES, Options
from dask_devbuf._worker.plugin import DevbufPlugin

PRELOAD = "dask_devbuf.preload"
UCX_PRELOAD = "dask_devbuf._deploy.ucx_preload"
NET_DEVICES = "UCX_NET_DEVICES"
#: Each of these options makes dask-cuda choose UCX.
IMPLY_UCX = ("enable_nvlink", "enable_infiniband", "enable_tcp_over_ucx")

#: Whether the value of `NET_DEVICES` was put there for a cluster, and not by the user.
_loopback_is_ours = False


def local_cluster(**options: Any) -> LocalCluster:
    """Start dask-cuda's LocalCUDACluster on GPUs, else a LocalCluster, with the plugin.

    The options of `DevbufPlugin` go to the plugin, and the rest to the cluster.
    ``protocol="ucx"`` sets the environment variables that tune UCX, unless they are set.
    Where there are more workers than GPUs, they share the GPUs evenly.
    It warns if the GPUs have NVLink, and the cluster cannot use it.
    """
    _refuse_in_a_starting_worker()
    ours = {name: value for name in NAMES if (value := options.pop(name, None)) is not None}
    plugin = DevbufPlugin(**ours)
    if options.get("asynchronous"):
        raise ValueError("local_cluster is synchronous: await a cluster and register the plugin")
    implies_ucx = not options.get("protocol") and any(map(options.get, IMPLY_UCX))
    if over_ucx := implies_ucx or ucxx.is_ucx(str(options.get("protocol") or options.get("host"))):
        _tune_ucx(loopback=not any(map(options.get, ("host", "interface", "enable_infiniband"))))
        guard_connections()
        _add_preload(options, UCX_PRELOAD, "worker")
    options.setdefault("dashboard_address", "127.0.0.1:8787")
    scheduler = options["scheduler_kwargs"] = dict(options.get("scheduler_kwargs") or {})
    _add_preload(scheduler, PRELOAD, "scheduler")

    backend = resolve_backend(Options.load(ours).backend)
    on_gpus = backend == "cuda" and options.get("processes", True) is not False
    cluster = _cuda_cluster(options) if on_gpus else LocalCluster(**options)
    try:
        if over_ucx:
            ucxx.end_reading_on_close(cluster)
        with Client(cluster, set_as_default=False) as client:
            if on_gpus:
                # Importing CuPy is slow. Workers that share a GPU must count each other.
                client.run(resolve_backend, backend)
            client.register_plugin(plugin)
            if on_gpus:
                nvlink.warn_if_unused(client)
    except BaseException:
        cluster.close()
        raise
    return cluster


def _add_preload(options: dict[str, Any], module: str, server: str) -> None:
    """Add *module* to the preloads that the caller has given, or else Dask's config."""
    preload = options.get("preload") or dask.config.get(f"distributed.{server}.preload")
    options["preload"] = [*([preload] if isinstance(preload, str) else preload), module]
    argv = options.get("preload_argv") or dask.config.get(f"distributed.{server}.preload-argv")
    # Dask takes one list of arguments for all preloads, or a list for each.
    if argv and not isinstance(argv[0], str):
        options["preload_argv"] = [*argv, []]


def _refuse_in_a_starting_worker() -> None:
    if is_importing_main():
        raise SystemExit(
            "dask-devbuf: each worker imports your script, and so would start a cluster of its "
            'own. Put the code that calls local_cluster under `if __name__ == "__main__":`.'
        )


def _cuda_cluster(options: dict[str, Any]) -> LocalCluster:
    if importlib.util.find_spec("dask_cuda") is None:
        raise ValueError("a cluster on GPUs needs dask-cuda: install the extra cu12 or cu13")
    # Importing dask-cuda is slow, and changes Dask's registries.
    from dask_devbuf._compat.dask_cuda import SharingCUDACluster

    return SharingCUDACluster(**options)


def _tune_ucx(*, loopback: bool) -> None:
    """Set UCX's environment variables for the scheduler and the client. Workers inherit them."""
    global _loopback_is_ours
    if importlib.util.find_spec("distributed_ucxx") is None:
        raise ValueError("protocol='ucx' needs distributed-ucxx: install the extra cu12 or cu13")
    for name, value in ucxx.TUNING.items():
        os.environ.setdefault(name, value)
    # Workers that are added or restarted need the variable, so it stays until the next cluster.
    if _loopback_is_ours and os.environ.get(NET_DEVICES) == "lo":
        del os.environ[NET_DEVICES]
    _loopback_is_ours = loopback and NET_DEVICES not in os.environ
    if _loopback_is_ours:
        os.environ[NET_DEVICES] = "lo"
