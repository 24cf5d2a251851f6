"""A CUDA cluster whose scheduler cannot import CuPy, with a client that can or cannot."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

pytest.importorskip("dask_image")
pytest.importorskip("flox")

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

NO_GPU = "import sys; sys.modules.update(cupy=None, cupyx=None, rmm=None)\n"
DASK = "from dask.__main__ import main; main()"
CLIENT = """
import sys
import dask, dask.array as da, numpy as np, pandas as pd, scipy.ndimage, xarray as xr
from dask_image import ndfilters
from distributed import Client
import dask_devbuf.array as dba, dask_devbuf.xarray

values = np.random.default_rng(0).random((12, 4))
stock = xr.DataArray(values, {"time": pd.date_range("2000", periods=12, freq="QS"), "x": range(4)})

def in_a_task():
    x = dba.asarray(values, chunks=6)
    return type(x._meta).__module__, np.asarray(da.zeros_like(x) + x)

def same(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected)

with Client(scheduler_file=sys.argv[1]) as client:
    client.wait_for_workers(1)
    t = stock.chunk(time=6).devbuf.to_device()
    x = t.data
    chunk = client.futures_of(x.persist())[0]
    assert client.submit(lambda array: type(array).__module__, chunk).result() == "cupy"
    same(t * t.x + xr.zeros_like(t), stock * stock.x)
    same(t.groupby("time.month").sum(), stock.groupby("time.month").sum())
    same(da.concatenate([x, values]), np.concatenate([values, values]))
    same(ndfilters.sobel(x), scipy.ndimage.sobel(values))
    with dask.config.set({"array.backend": "devbuf"}):
        same(da.ones(4) + x, values + 1)
    module, found = client.submit(in_a_task).result()
    assert module == "cupy"
    same(found, values)
    print(type(x._meta).__module__, type(x.compute()).__module__)
"""


@pytest.fixture(scope="module")
def scheduler_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "scheduler.json"
    common = ["--scheduler-file", path, "--host", "127.0.0.1", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0", "--preload", "dask_devbuf.preload"]
    commands = [
        [NO_GPU + DASK, "scheduler", "--port", "0", *common],
        [DASK, "worker", "--no-nanny", "--nthreads", "1", *common],
    ]
    with ExitStack() as stack:
        for command in commands:
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", *command]))
            stack.callback(process.kill)
        yield path


@pytest.mark.parametrize(
    ("start", "library"), [(NO_GPU, "numpy"), ("", "cupy")], ids=["none", "one"]
)
def test_a_client_with_a_gpu_or_without_gets_right_values(scheduler_file, start, library):
    command = [sys.executable, "-c", start + CLIENT, scheduler_file]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == [library, library], done.stderr
