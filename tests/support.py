"""What tests in several folders share."""

import functools
import importlib.util
import os
import time
from contextlib import contextmanager

import pytest
from distributed import Client
from distributed.utils import LoopRunner

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._backends.discovery import cuda_problem
from dask_devbuf._kernels import tally
from dask_devbuf._worker.agent import agents

MiB = 2**20

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
BACKENDS = ["host", "simulated", CUDA]
#: The backends whose device memory is apart from the host's.
DEVICES = ["simulated", CUDA]
PROTOCOLS = ["tcp", pytest.param("ucx", marks=pytest.mark.ucx)]


def missing_for(marker):
    if marker == "gpu":
        return cuda_problem()
    return None if importlib.util.find_spec("distributed_ucxx") else "distributed-ucxx is missing"


def need(feature, problem):
    """Skip if there is a *problem*; but fail if DEVBUF_REQUIRE lists the *feature*."""
    if problem:
        required = feature in os.environ.get("DEVBUF_REQUIRE", "").split(",")
        (pytest.fail if required else pytest.skip)(f"needs {feature}: {problem}")


@functools.cache
def ucx_loop():
    """Tuned UCX serves one event loop in a process, so all its clusters share this one."""
    runner = LoopRunner()
    runner.start()
    ucx_loop.runner = runner
    return runner.loop


@contextmanager
def cluster_client(backend, **options):
    """A client of two worker processes on loopback, with the plugin."""
    defaults = {"n_workers": 2, "threads_per_worker": 1, "pool_limit": "256 MiB"}
    # Even with no dashboard, the scheduler would otherwise compete for port 8787.
    defaults["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    if options.get("protocol") == "ucx":
        defaults["loop"] = ucx_loop()
    with (
        db.local_cluster(backend=backend, dashboard_address=None, **defaults | options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def examples(usual):
    """How many examples a property test draws. DEVBUF_EXAMPLES multiplies that."""
    return max(1, round(usual * float(os.environ.get("DEVBUF_EXAMPLES", 1))))


def values(x):
    """A Dask array's values, in NumPy."""
    return dba.to_host(x).compute()


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def total(client, *path):
    """The sum over the workers of one figure of the report."""
    figures = db.report(client).to_dict().values()
    for key in path:
        figures = [figure[key] for figure in figures]
    return sum(figures)


def count_task(dask_worker, reasons=(), compile_seconds=None):
    """Have a worker count one task, which ran a new kernel if *compile_seconds* is given."""

    def task():
        if compile_seconds is not None:
            tally.note_compiled(compile_seconds)
            tally.note_kernel()
        for reason in reasons:
            tally.note_unfused(reason)

    agents[dask_worker.address].fuser.tally.count(task)


def eventually(condition, timeout=20):
    """Whether *condition* comes true in time."""
    deadline = time.monotonic() + timeout
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
