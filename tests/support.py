"""Constants and small helpers that tests in several folders use."""

import importlib.util
import os
import time

import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._backends.discovery import cuda_problem
from dask_devbuf._kernels import tally
from dask_devbuf._worker.agent import agents

MiB = 2**20

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
BACKENDS = ["host", "simulated", CUDA]
#: The backends whose device memory is separate from host memory.
DEVICES = ["simulated", CUDA]
PROTOCOLS = ["tcp", pytest.param("ucx", marks=pytest.mark.ucx)]


def missing_for(marker):
    """Why a test with the marker "gpu" or "ucx" cannot run here, or None."""
    if marker == "gpu":
        return cuda_problem()
    return None if importlib.util.find_spec("distributed_ucxx") else "distributed-ucxx is missing"


def need(feature, problem):
    """Skip if there is a *problem*; but fail if DEVBUF_REQUIRE lists the *feature*."""
    if problem:
        required = feature in os.environ.get("DEVBUF_REQUIRE", "").split(",")
        (pytest.fail if required else pytest.skip)(f"needs {feature}: {problem}")


def examples(usual):
    """How many examples a property test draws. DEVBUF_EXAMPLES multiplies that."""
    return max(1, round(usual * float(os.environ.get("DEVBUF_EXAMPLES", 1))))


def values(x):
    """Compute a Dask array, and return it as a NumPy array."""
    return dba.to_host(x).compute()


def on_host(array):
    return array.get() if hasattr(array, "get") else array


def total(client, *path):
    """Sum one figure of the report over the workers. *path* is the figure's nested keys."""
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
    """Poll *condition* until it is true or *timeout* seconds pass, and return its last value."""
    deadline, pause = time.monotonic() + timeout, 0.005
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.05))
    return met
