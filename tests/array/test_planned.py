"""The operations and the compiled steps under Dask's query planning, and with dask-array."""

import importlib.util
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import numpy as np
import {package} as da
import dask_devbuf.array as dba
from tests.clusters import IN_PROCESS, cluster_client
from tests.support import total

data = np.random.default_rng(0).random((12, 8))

def same(x, expected):
    assert isinstance(x, da.Array), type(x)
    np.testing.assert_allclose(dba.to_host(x).compute(), expected)

with cluster_client("simulated", fuse="always", n_workers=1, **IN_PROCESS) as client:
    x = dba.asarray(da.from_array(data, chunks=4))
    assert type(x[:4, :4].compute()).__name__ == "SimulatedArray"
    same(((x * 2 + 1) * x).sum(axis=0), ((data * 2 + 1) * data).sum(axis=0))
    assert total(client, "kernels", "tasks")
    same(x.mean(axis=1)[2:], data.mean(axis=1)[2:])
    same((x.astype('f4') * 2).max(axis=0), (data.astype('f4') * 2).max(axis=0))
    same(x * da.from_array(data[0], chunks=4) + da.ones(8, chunks=4), data * data[0] + 1)
    same(da.concatenate([x, da.from_array(data, chunks=4)]), np.concatenate([data, data]))
    same(dba.rechunk(x + 1, (12, 2)) - 1, data)
    same(dba.elementwise(np.hypot, x, x, reduce="max", axis=0), np.hypot(data, data).max(axis=0))
    rolled = dba.stencil(lambda t: np.roll(t, 1, 0), x, (1, 0), boundary="periodic")
    same(rolled, np.roll(data, 1, 0))
    if da.__name__ == "dask_array":  # Dask's planner has neither of these yet.
        x.store(target := np.empty_like(data), scheduler="threads")
        np.testing.assert_array_equal(target, data)
        v, expected = x[:, 0], data[:, 0].copy()
        v[dba.asarray(da.from_array(np.array([1, 2])))] = expected[[1, 2]] = -1
        same(v, expected)
    assert total(client, "pool", "requests")
"""


@pytest.mark.parametrize("package", ["dask.array", "dask_array"])
def test_planned_arrays_are_right_and_compiled(package, request):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    planning = {"DASK_ARRAY__QUERY_PLANNING": str(package == "dask.array")}
    command = [sys.executable, "-c", PROGRAM.format(package=package)]
    done = subprocess.run(
        command, cwd=request.config.rootpath, env=os.environ | planning, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
