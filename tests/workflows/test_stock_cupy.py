"""No call goes through the host if CuPy-backed Dask can do it without the plugin."""

import subprocess
import sys

import pytest

pytest.importorskip("dask_image")
pytest.importorskip("flox")

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

#: It makes no array of ours, so nothing is patched.
PROGRAM = """
import cupy, dask
from tests.workflows import page, table

def place(x):
    return x.map_blocks(cupy.asarray, meta=cupy.asarray(x._meta))

for call, runs_on in page.read().items():
    if runs_on == "host":
        try:
            with dask.config.set(scheduler="sync"):
                table.assert_same(table.evaluate(call, place), table.with_numpy(call))
        except Exception as error:
            print(type(error).__name__, call)
        else:
            print("works", call)
"""


def test_each_call_with_a_step_on_the_host_fails_on_stock_cupy(request):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcomes = done.stdout.splitlines()
    assert outcomes
    assert [line for line in outcomes if line.startswith("works")] == []
