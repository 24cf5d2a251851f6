"""Runs a small job for a feature whose target has been made to look moved.

Most patches are never undone, so each job needs a process that has applied none. As a program,
this reads the names of features, forks for each, and prints a line of JSON with the outcome.
"""

import asyncio
import importlib
import json
import logging
import os
import signal
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster, Nanny, Scheduler, Worker

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._compat import patches
from dask_devbuf._compat.patches import Feature, Patch
from dask_devbuf._compat.targets import read
from dask_devbuf._compat.wrapping import unpatched
from dask_devbuf._deploy import pod
from tests.clusters import IN_PROCESS, NO_DASHBOARD
from tests.probes import run, status
from tests.support import on_host, values
from tests.tasks import make, matches, pattern

VALUES = np.arange(64.0).reshape(8, 8)
#: What this process has logged about features since `move` was called.
messages = []


class Recorder(logging.Handler):
    def emit(self, record):
        messages.append(record.getMessage())


def move(name):
    """Rename the last target of a feature in our table, and forget all earlier checks."""
    feature = Feature[name]
    patches._problems.clear()
    patches.logger.handlers, messages[:] = [Recorder()], []
    if own := feature.patches():
        own[-1].attribute += "_moved"
    else:
        feature.needs = (*feature.needs[:-1], feature.needs[-1] + "_moved")


def move_back():
    patches._problems.clear()
    for patch in Patch:
        patch.attribute = patch.attribute.removesuffix("_moved")


def is_applied(patch, root=None):
    found = read(patch.owner(root), patch.attribute.removesuffix("_moved"))
    return unpatched(found) is not found


def holds(array, seed):
    """Like `matches`, but for a worker without the plugin too."""
    return np.array_equal(on_host(array), pattern(seed))


def arithmetic():
    x = dba.asarray(VALUES, chunks=4)
    result = (x * 2 + x.T).sum(axis=0) + da.concatenate([x, x]).max(axis=0)
    np.testing.assert_array_equal(values(result), (VALUES * 2 + VALUES.T).sum(0) + VALUES.max(0))


def joined():
    x = da.concatenate([dba.asarray(VALUES, chunks=4), VALUES])
    np.testing.assert_array_equal(values(x + 1), np.concatenate([VALUES, VALUES]) + 1)


def labelled():
    x = xr.DataArray(dba.asarray(VALUES, chunks=4), dims=["y", "x"]).mean("y")
    np.testing.assert_array_equal(values(x.data), VALUES.mean(0))


def columns():
    frame = dask.dataframe.from_pandas(pd.DataFrame({"a": VALUES[0]}), npartitions=2)
    result = frame.assign(b=dba.to_host(dba.asarray(frame.a) * 2)).compute()
    np.testing.assert_array_equal(result.b, VALUES[0] * 2)


def choice():
    expected = da.random.RandomState(1).choice(9, size=8, chunks=4).compute()
    with dask.config.set({"array.backend": "devbuf"}):
        drawn = da.random.RandomState(1).choice(9, size=8, chunks=4)
    np.testing.assert_array_equal(values(drawn), expected)


def rechunked():
    x = dba.rechunk(dba.asarray(VALUES, chunks=4), 3, balance=True)
    np.testing.assert_array_equal(values(x), VALUES)


def grouped():
    import flox

    labels = np.arange(8) % 2
    sums, _ = flox.groupby_reduce(da.from_array(VALUES, 4), labels, func="sum", engine="numpy")
    np.testing.assert_array_equal(sums.compute(), VALUES.reshape(8, 4, 2).sum(1))


def filtered():
    from scipy.ndimage import uniform_filter

    result = da.from_array(VALUES).map_blocks(uniform_filter).compute()
    np.testing.assert_array_equal(result, uniform_filter(VALUES))


def on_a_cluster(job, **options):
    """The cluster is left running, since UCX may not survive closing without its guards."""
    defaults = {"n_workers": 1, "threads_per_worker": 1, **IN_PROCESS, **NO_DASHBOARD}
    client = Client(db.local_cluster(pool_limit="16 MiB", **defaults | options))
    job()
    return client


def over_ucx():
    client = on_a_cluster(arithmetic, protocol="ucx", host="127.0.0.1", n_workers=2)
    assert run(client, matches, run(client, make, 1, on=0), 1, on=1).result()
    assert status(client)["route"] == ("direct" if Feature.UCX_TRANSFERS.is_on() else "staged")


def only_over_tcp():
    with pytest.raises(RuntimeError, match="Scheduler failed to start") as caught:
        on_a_cluster(arithmetic, protocol="ucx", host="127.0.0.1")
    assert "cannot listen over UCX" in "".join(traceback.format_exception(caught.value))
    on_a_cluster(arithmetic)


def on_a_gpu():
    with dask.config.set({"devbuf.backend": "cuda"}):
        client = on_a_cluster(lambda: None)
        assert run(client, matches, run(client, make, 1), 1).result()


def in_a_pod():
    async def scenario():
        local = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with (
            Scheduler(**local) as scheduler,
            Worker(scheduler.address, preload=["dask_devbuf.preload"], **local) as worker,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            pod.keep_worker(Nanny(scheduler.address, host="127.0.0.1"))
            assert ("devbuf" in worker.plugins) == Feature.PRELOAD.is_on()
            assert await client.submit(matches, client.submit(make, 1), 1)

    with (
        tempfile.TemporaryDirectory() as os.environ[pod.FOLDER],
        dask.config.set({"distributed.worker.memory.max-spill": "1 GiB"}),
    ):
        asyncio.run(scenario())


JOBS = {
    "WORKER": partial(on_a_cluster, arithmetic),
    "CUPY": on_a_gpu,
    "GRAPHS": partial(on_a_cluster, arithmetic),
    "METAS": joined,
    "NUMPY": arithmetic,
    "LOCAL": arithmetic,
    "XARRAY": labelled,
    "DASK_IMAGE": arithmetic,
    "COLUMNS": columns,
    "CHOICE": choice,
    "BALANCE": rechunked,
    "FLOX": partial(on_a_cluster, grouped),
    "FLOX_MERGES": partial(on_a_cluster, grouped),
    "SCIPY": partial(on_a_cluster, filtered),
    "DASHBOARD": in_a_pod,
    "PRELOAD": in_a_pod,
    "POD_DISK": in_a_pod,
    "POD_RESTARTS": in_a_pod,
    "UCX_TRANSFERS": over_ucx,
    "UCX_LISTENERS": only_over_tcp,
    "UCX_HANDSHAKES": over_ucx,
    "UCX_CLOSING": over_ucx,
    "SIMULATED_LINALG": arithmetic,
    "SIMULATED_XARRAY": labelled,
    "SIMULATED_IMAGES": arithmetic,
}


def outcome(name):
    move(name)
    with dask.config.set({"devbuf.backend": "simulated"}):
        JOBS[name]()
    plain = [patch for patch in Feature[name].patches() if patch.path[0].islower()]
    return {"messages": messages, "applied": [patch.name for patch in plain if is_applied(patch)]}


def problems():
    """Each feature's problem on the installed libraries, with nothing moved."""

    async def check():
        local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        async with LocalCluster(0, asynchronous=True, **IN_PROCESS, **NO_DASHBOARD) as cluster:
            address = cluster.scheduler_address
            roots = {"POD_RESTARTS": Nanny(address, host="127.0.0.1"), "UCX_CLOSING": cluster}
            async with Worker(address, **local) as worker:
                return {each.name: each.problem(roots.get(each.name, worker)) for each in Feature}

    return asyncio.run(check())


def serve():
    for library in ("dask.dataframe", "dask_image.dispatch._utils", "flox", "scipy.ndimage"):
        with suppress(ImportError):
            importlib.import_module(library)
    # UCX logs to the standard output.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for name in map(str.strip, sys.stdin):
        if not (child := os.fork()):
            signal.alarm(100)
            try:
                answer = outcome(name) if name else problems()
            except BaseException:
                answer = traceback.format_exc()
            print(json.dumps(answer), file=answers, flush=True)
            os._exit(0)
        if ending := os.waitpid(child, 0)[1]:
            print(json.dumps(f"the job ended with status {ending}"), file=answers, flush=True)


if __name__ == "__main__":
    serve()
