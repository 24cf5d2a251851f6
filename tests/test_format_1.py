"""What users pickled with the first release still loads. format_1/README.md describes the files."""

import pickle
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import dask_devbuf as db
from dask_devbuf._backends.discovery import backend_of
from dask_devbuf.array._pieces import assemble
from tests.backends import stand_in
from tests.support import DEVICES, need, on_host

FOLDER = Path(__file__).parent / "format_1"
GRID = np.arange(24.0).reshape(4, 6)
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f8")])


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def assert_same(array, expected):
    np.testing.assert_array_equal(on_host(array), expected, strict=True)


def assert_has_both_pieces(pack):
    assert_same(assemble(((0, 1), (0, 2)), GRID.dtype, (), pack), GRID[:1, :2])
    assert_same(assemble(((1, 3), (2, 5)), GRID.dtype, (), pack), GRID[1:3, 2:5])


def run_python(*arguments, env=None):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=FOLDER.parents[1], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_buffers_load_on_any_backend(backend, protocol):
    stored = load(f"buffers-{protocol}")
    for dtype in ("?", "f2", "c8"):
        assert_same(stored[dtype].to_host(), GRID[0].astype(dtype))
    assert_same(stored["empty"].to_host(), np.empty(0, "i4"))
    assert_same(stored["records"].to_host(), RECORDS)
    for route in ("direct", "staged"):
        assert route in repr(stored[route])
        assert_same(stored[route].into_device_buffer().to_host(), GRID[1])
        assert_has_both_pieces(stored[f"{route} pack"])


def test_a_pack_in_host_memory_loads_on_any_backend(backend):
    pack = load("pack-on-the-host")
    assert "staged" in repr(pack[0])
    assert_has_both_pieces(pack)


@pytest.mark.parametrize("device", DEVICES)
def test_device_arrays_load_on_their_own_backend(device):
    stored = load(f"arrays-{device}")
    stored["nested"] = stored["nested"][0][0].row
    expected = {
        "C": GRID,
        "F": GRID.T,
        "strided": GRID[::-2, 1::2],
        "broadcast": GRID[[0, 0]],
        "0-d": np.array(3.5),
        "empty": GRID[:0],
        "nested": GRID[2],
    }
    for name, array in stored.items():
        assert backend_of(array) == device
        assert_same(array, expected[name])
    assert stored["F"].flags.f_contiguous


def test_cupy_arrays_load_on_the_stand_in(tmp_path):
    need("rapids", stand_in.problem())
    test = f"{__file__}::test_device_arrays_load_on_their_own_backend[cuda]"
    run_python("-m", "pytest", "-p", "no:cacheprovider", test, env=stand_in.environment())


def test_plain_values_load():
    stored = load("values")
    assert str(stored["MemAlloc"]) == "1 2 3"
    assert stored["DeviceContext"] == db.DeviceContext("simulated")
    counts = {"limit": 6, "in_use": 5, "cached": 4, "peak": 3, "requests": 2, "recycled": 1}
    assert counts.items() <= stored["PoolStats"]._asdict().items()
    with pytest.raises(db.OutOfDeviceMemory, match="no room"):
        raise stored["OutOfDeviceMemory"]


def test_a_buffer_loads_in_a_process_that_has_not_imported_the_package():
    program = f"""
import pathlib, pickle, sys
stored = pickle.loads(pathlib.Path({str(FOLDER / "values.pickle")!r}).read_bytes())
assert not {{"cupy", "dask.array"}} & set(sys.modules)
stored = pickle.loads(pathlib.Path({str(FOLDER / "buffers-5.pickle")!r}).read_bytes())
assert stored["f2"].to_host().tolist() == [0, 1, 2, 3, 4, 5]
"""
    run_python("-c", program)


@pytest.mark.parametrize("order", ["cupy, dask_devbuf", "dask_devbuf, cupy"])
def test_importing_the_package_leaves_cupys_pickles_and_tokens_alone(order):
    need("rapids", None if find_spec("cupy") else "cupy not installed")
    program = f"""
import copyreg
import {order}
from dask.tokenize import normalize_token
from distributed.protocol import dask_serialize

# This runs what is registered lazily for CuPy.
dask_serialize.dispatch(cupy.ndarray)
assert normalize_token.dispatch(cupy.ndarray) is normalize_token.dispatch(object)
assert cupy.ndarray not in copyreg.dispatch_table
"""
    run_python("-c", program)
