"""Starts the clusters that tests run on. conftest.py makes fixtures of them."""

import functools
from contextlib import contextmanager

import dask
import pytest
from distributed import Client
from distributed.utils import LoopRunner, get_mp_context

import dask_devbuf as db
from tests.support import missing_for, need

#: Even with no dashboard, a scheduler would otherwise compete for port 8787.
NO_DASHBOARD = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
ON_LOOPBACK = {**NO_DASHBOARD, "host": "127.0.0.1"}
IN_PROCESS = {"processes": False, "host": "127.0.0.1", "protocol": "tcp"}
#: For tests that count spills. Dask's profiler may hold a frame of the spiller's for a moment, and
#: with it the block that has just been spilled, and then one more result goes.
NO_PROFILER = {"distributed.worker.profile.enabled": False}

_FORK = {"distributed.worker.multiprocessing-method": "forkserver"}
_PRELOADED = [
    "dask.dataframe",
    "xarray",
    "dask_devbuf.array",
    "dask_devbuf.preload",
    "tests.probes",
]
_MARKERS = {"cuda": "gpu", "ucx": "ucx"}


def markers_for(*settings):
    return [getattr(pytest.mark, _MARKERS[each]) for each in settings if each in _MARKERS]


def skip_unless_available(*settings):
    """For what starts before a test's markers are looked at, or has none."""
    for marker in markers_for(*settings):
        need(marker.name, missing_for(marker.name))


def on_clusters(*variants, **options):
    """Marks tests to run on a cluster for each variant, which the tests of a module share.

    A variant is one of `BACKENDS`, or a dict of options beside *options*.
    """
    parameters = []
    for variant in variants:
        (backend,) = [variant] if isinstance(variant, str | dict) else variant.values
        own = backend if isinstance(backend, dict) else {"backend": backend}
        name = "-".join(str(value) for value in own.values() if value is not True)
        parameters.append(pytest.param(options | own, id=name, marks=markers_for(*own.values())))
    return pytest.mark.clusters(parameters)


@contextmanager
def forking_workers():
    """Fork workers from a process that has done their imports, which saves each a second."""
    with dask.config.set(_FORK):
        get_mp_context().set_forkserver_preload(_PRELOADED)
        yield


@functools.cache
def ucx_loop():
    """Tuned UCX serves one event loop in a process, so all its clusters share this one."""
    runner = LoopRunner()
    runner.start()
    ucx_loop.runner = runner
    return runner.loop


@contextmanager
def cluster_client(backend, *, config=None, **options):
    """A client of two worker processes on loopback, with the plugin and under Dask's *config*."""
    skip_unless_available(backend, options.get("protocol"))
    defaults = {"n_workers": 2, "threads_per_worker": 1, "pool_limit": "256 MiB", **NO_DASHBOARD}
    # In this process the meter would count the tests' own devices too.
    if options.get("processes", True):
        defaults["preload"] = ["tests.meter"]
    if options.get("protocol") == "ucx":
        defaults["loop"] = ucx_loop()
    # UCX and CUDA read their settings from an environment that a forked worker would not have.
    must_spawn = backend == "cuda" or options.get("protocol") == "ucx"
    spawning = dask.config.set(dict.fromkeys(_FORK, "spawn")) if must_spawn else None
    with (
        spawning or forking_workers(),
        # Arrays that a test makes for itself are of the workers' kind.
        dask.config.set({"devbuf.backend": backend, **(config or {})}),
        db.local_cluster(backend=backend, **defaults | options) as cluster,
        Client(cluster) as client,
    ):
        client.backend, client.protocol = backend, options.get("protocol", "tcp")
        yield client
