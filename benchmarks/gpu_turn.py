"""What ``gpu_check`` runs in processes of its own, so that it never touches a GPU itself.

A stock turn never imports dask_devbuf, whose serializers would otherwise serve it too.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import sys
from typing import Any

from distributed import Client, LocalCluster

from benchmarks.clusters import common_options, dask_cuda_cluster
from benchmarks.gpu_cases import CASES, Setup, tight_limit
from benchmarks.harness import Measurement, Settings
from benchmarks.timing import Bench

#: Of the card, what the workers' pools take together. The rest is for the allocators' row.
POOL_SHARE = 0.7
LIBRARIES = ("dask", "cupy", "rmm", "ucxx", "distributed-ucxx", "numba", "numpy", "xarray")


def _cluster(setup: Setup, settings: Settings) -> LocalCluster:
    options = common_options(settings, setup.protocol)
    share = POOL_SHARE / settings.workers
    if not setup.stock:
        return importlib.import_module("dask_devbuf").local_cluster(
            backend=settings.backend,
            route=setup.route,
            pool_limit=tight_limit(settings) if setup.tight else share,
            n_workers=settings.workers,
            **options,
        )
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if setup.tight:
        # Only a threshold: dask-cuda's pool stays large, so that it never runs out.
        options["device_memory_limit"] = tight_limit(settings)
    return dask_cuda_cluster(settings.workers, share, **options)


def _report(line: object, path: str) -> None:
    with open(path, "a") as output:
        print(json.dumps(line), file=output)


def measure_sides(output: str, setup: Any, settings: Any, sides: list[list[str]]) -> None:
    """Report once the cluster is up, and then each side. Stop at a failure, which may linger."""
    setup, settings = Setup(*setup), Settings(**settings)
    known = {(case.name, s.label): s for case in CASES for s in case.sides}
    try:
        client = Client(_cluster(setup, settings))
        client.wait_for_workers(settings.workers)
    except Exception as error:
        _report({"error": repr(error)}, output)
        raise
    _report({}, output)
    bench = Bench(client, settings)
    for name, label in sides:
        try:
            found = bench.measure(known[name, label])
        except Exception as error:
            _report(vars(Measurement(errors=[repr(error)])), output)
            raise
        _report(vars(found), output)


def describe(output: str, backend: str) -> None:
    devbuf = importlib.import_module("dask_devbuf")
    try:
        device_of = importlib.import_module("dask_devbuf._device.scheduler").device_of
        device = device_of(devbuf.DeviceScheduler(devbuf.DeviceContext(backend))).backend.describe()
    except ValueError as error:
        _report({"error": str(error)}, output)
        return
    versions = {
        found.name: found.version
        for found in importlib.metadata.distributions()
        if (found.name or "").startswith(LIBRARIES)
    }
    _report({"device": device, "versions": dict(sorted(versions.items()))}, output)


if __name__ == "__main__":
    {"measure": measure_sides, "describe": describe}[sys.argv[1]](**json.loads(sys.argv[2]))
