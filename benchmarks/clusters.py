"""Equal clusters for the two sides."""

from __future__ import annotations

import copy
import importlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from distributed import Client, LocalCluster

from benchmarks.harness import Settings

#: The GPU memory that the stock side's RMM pools share, as ours do by default.
STOCK_POOL_SHARE = 0.85


def common_options(settings: Settings, protocol: str) -> dict[str, Any]:
    return {
        "threads_per_worker": settings.threads,
        "protocol": protocol,
        "dashboard_address": None,
        "silence_logs": logging.ERROR,
    }


@contextmanager
def open_client(
    settings: Settings, *, stock: bool, protocol: str, fuse: bool = True, dask_cuda: bool = False
) -> Iterator[Client]:
    options, on_cuda = common_options(settings, protocol), settings.backend == "cuda"
    share = STOCK_POOL_SHARE / settings.workers
    if on_cuda:
        # Equal clusters: on both sides, the workers share the first card.
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = first
    if stock:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if not stock:
        cluster = importlib.import_module("dask_devbuf").local_cluster(
            backend=settings.backend, fuse=fuse, n_workers=settings.workers, **options
        )
    elif on_cuda and dask_cuda:
        cluster = dask_cuda_cluster(settings.workers, share, **options)
    else:
        cluster = LocalCluster(n_workers=settings.workers, **options)
    with cluster, Client(cluster) as client:
        client.wait_for_workers(settings.workers)
        if stock and on_cuda and not dask_cuda:
            client.run(_use_rmm_pool, share)
        yield client


def dask_cuda_cluster(workers: int, share: float, **options: Any) -> LocalCluster:
    """dask-cuda's cluster on one card, of which each worker's RMM pool takes *share*."""
    cluster = importlib.import_module("dask_cuda").LocalCUDACluster(
        n_workers=1, rmm_pool_size=share, rmm_allocator_external_lib_list="cupy", **options
    )
    # By itself, dask-cuda gives a card only one worker.
    (spec,) = cluster.worker_spec.values()
    cluster.worker_spec.update({f"twin-{i}": copy.deepcopy(spec) for i in range(1, workers)})
    cluster.scale(workers)
    return cluster


def _use_rmm_pool(share: float) -> None:
    import cupy
    import rmm
    from rmm.allocators.cupy import rmm_cupy_allocator

    size = int(rmm.mr.available_device_memory()[1] * share) // 256 * 256
    rmm.reinitialize(pool_allocator=True, initial_pool_size=size)
    cupy.cuda.set_allocator(rmm_cupy_allocator)
