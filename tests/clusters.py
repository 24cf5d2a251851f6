"""Starts the clusters that tests run on. conftest.py makes fixtures of them."""

import functools
from contextlib import contextmanager

import dask
import pytest
from distributed import Client
from distributed.utils import LoopRunner

import dask_devbuf as db
from tests.backends import stand_in
from tests.forking import METHOD, forking_workers
from tests.support import missing_for, need

#: Even with no dashboard, a scheduler would otherwise compete for port 8787.
NO_DASHBOARD = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
ON_LOOPBACK = {**NO_DASHBOARD, "host": "127.0.0.1"}
IN_PROCESS = {"processes": False, "host": "127.0.0.1", "protocol": "tcp"}

_MARKERS = {"cuda": "gpu", "ucx": "ucx"}


def markers_for(*settings):
    """The markers that a test needs for these backends and protocols."""
    return [getattr(pytest.mark, _MARKERS[each]) for each in settings if each in _MARKERS]


def skip_unless_available(*settings):
    """Skip if a backend or protocol is missing. Module fixtures run before markers are checked."""
    for marker in markers_for(*settings):
        need(marker.name, missing_for(marker.name))


def on_clusters(*variants, **options):
    """Mark tests to run on one cluster for each variant. The tests of a module share the cluster.

    A variant is one of `BACKENDS`, or a dict of options that are added to *options*.
    """
    parameters = []
    for variant in variants:
        (backend,) = [variant] if isinstance(variant, str | dict) else variant.values
        own = backend if isinstance(backend, dict) else {"backend": backend}
        name = "-".join(str(value) for value in own.values() if value is not True)
        parameters.append(pytest.param(options | own, id=name, marks=markers_for(*own.values())))
    return pytest.mark.clusters(parameters)


@functools.cache
def ucx_loop():
    """The event loop of all UCX clusters. With our tuning, UCX serves only one in a process."""
    runner = LoopRunner()
    runner.start()
    ucx_loop.runner = runner
    return runner.loop


@contextmanager
def cluster_client(backend, *, config=None, spawn=False, **options):
    """A client of two worker processes on loopback, with the plugin and under Dask's *config*.

    The workers are forked, which is quicker, unless *spawn* is set or they use a real GPU.
    """
    skip_unless_available(backend, options.get("protocol"))
    defaults = {"n_workers": 2, "threads_per_worker": 1, "pool_limit": "256 MiB", **NO_DASHBOARD}
    # In this process the meter would count the tests' own devices too.
    if options.get("processes", True):
        defaults["preload"] = ["tests.meter"]
    if over_ucx := options.get("protocol") == "ucx":
        defaults["loop"] = ucx_loop()
    # CUDA does not survive a fork, and UCX uses CUDA wherever it finds a card.
    if backend == "cuda" or over_ucx:
        spawn |= not (stand_in.ACTIVE or missing_for("gpu"))
    with (
        dask.config.set({METHOD: "spawn"}) if spawn else forking_workers(),
        # Arrays that a test makes for itself are on the workers' backend.
        dask.config.set({"devbuf.backend": backend, **(config or {})}),
        db.local_cluster(backend=backend, **defaults | options) as cluster,
        Client(cluster) as client,
    ):
        client.backend, client.protocol = backend, options.get("protocol", "tcp")
        yield client
