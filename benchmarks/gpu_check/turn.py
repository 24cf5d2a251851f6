"""What the check runs in processes of its own, so that it never touches a GPU itself.

A stock turn never imports dask_devbuf, whose serializers would otherwise serve it too.
"""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import sys
import traceback
from contextlib import ExitStack
from typing import Any

from distributed import Client, LocalCluster

from benchmarks import arrays
from benchmarks.clusters import common_options, dask_cuda_cluster
from benchmarks.gpu_check.rows import CASES, Setup
from benchmarks.gpu_check.trials import tight_limit
from benchmarks.harness import Measurement, Settings
from benchmarks.timing import Bench

#: Of the card, what the workers' pools take together. The rest is for the allocators' row.
POOL_SHARE = 0.7
#: A stencil's steps in a rehearsal. Further ones would only repeat the same calls.
REHEARSAL_STEPS = 3
#: Is set in a process that has the stand-in for CUDA beneath it.
STAND_IN = "DEVBUF_STAND_IN"
LIBRARIES = ("dask", "cudf", "cupy", "rmm", "ucxx", "distributed-ucxx", "numba", "numpy", "xarray")


def _cluster(setup: Setup, settings: Settings, rehearsal: bool) -> LocalCluster:
    options = common_options(settings, setup.protocol)
    share = POOL_SHARE / settings.workers
    if setup.unmapping:
        os.environ["UCX_CUDA_IPC_CACHE"] = "n"
    if not setup.stock:
        return importlib.import_module("dask_devbuf").local_cluster(
            backend=settings.backend,
            route=setup.route,
            pool_limit=tight_limit(settings) if setup.tight else share,
            staging_limit=tight_limit(settings) // 4 if setup.little_pinned else None,
            # A rehearsal's chunks are too small to be compiled otherwise.
            fuse="always" if rehearsal else True,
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


def measure(output: str, setup: Any, settings: Any, sides: list[Any], rehearsal: bool) -> None:
    """Report why there is no cluster, or None; then each side. A failure may linger, so stop."""
    setup, settings = Setup(*setup), Settings(**settings)
    if rehearsal:
        arrays.STEPS = REHEARSAL_STEPS
    known = {(case.name, s.label): s for case in CASES for s in case.sides}
    try:
        client = Client(_cluster(setup, settings, rehearsal))
        client.wait_for_workers(settings.workers)
    except Exception as error:
        traceback.print_exc()
        return _report(repr(error), output)
    _report(None, output)
    bench = Bench(client, settings)
    for name, label in sides:
        try:
            found = bench.measure(known[name, label])
            if not setup.stock:
                found.report = str(importlib.import_module("dask_devbuf").report(client))
        except Exception as error:
            traceback.print_exc()
            return _report(vars(Measurement(errors=[repr(error)])), output)
        _report(vars(found), output)


def smoke(output: str, settings: Any) -> None:
    """Report the names of the steps, and then the problem of each, or None."""
    with ExitStack() as stack:
        module = importlib.import_module("benchmarks.gpu_check.smoke")
        steps = module.Smoke(stack, Settings(**settings)).steps()
        _report(list(steps), output)
        for step in steps.values():
            try:
                step()
            except Exception as error:
                traceback.print_exc()
                return _report(" ".join(repr(error).split())[:300], output)
            _report(None, output)


def describe(output: str, backend: str) -> None:
    discovery = importlib.import_module("dask_devbuf._backends.discovery")
    try:
        device = discovery.create_backend(discovery.resolve_backend(backend), 0)
    except ValueError as error:
        return _report({"error": str(error)}, output)
    versions = {
        found.name: found.version
        for found in importlib.metadata.distributions()
        if (found.name or "").startswith(LIBRARIES)
    }
    driver = discovery.find_driver()
    facts = {
        "device": device.describe(),
        "rehearsal": backend != "cuda" or STAND_IN in os.environ,
        "memory": (device.capacity() or (0, 0))[1],
        "bandwidth": device.bandwidth(),
        "cuda": driver and driver.version,
        "cores": os.cpu_count(),
        "versions": dict(sorted(versions.items())),
    }
    _report(facts, output)


if __name__ == "__main__":
    task = {"measure": measure, "smoke": smoke, "describe": describe}[sys.argv[1]]
    task(**json.loads(sys.argv[2]))
