"""A device's chunks have the dtype that Dask has declared, also where CuPy's own rule differs."""

import dask.array as da
import numpy as np
import pytest

from dask_devbuf._device.scheduler import device_of
from tests.fusion.rig import compute, make_fuser, task_of
from tests.support import DEVICES, on_host

STEPS = {
    "square of booleans": lambda x: (x > 1) ** 2,
    "root of booleans": lambda x: (x > 1) ** 0.5,
    "other powers of booleans": lambda x: (x > 1) ** 0 + (x > 1) ** 1 + (x >= 0) ** -1.0,
}


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
@pytest.mark.parametrize("fuse", [False, "always"])
@pytest.mark.parametrize("name", STEPS)
def test_a_chunk_has_the_declared_dtype(scheduler, name, fuse):
    x = np.arange(20, dtype="u1")
    result = STEPS[name](da.from_array(device_of(scheduler).upload(x), name=False, asarray=False))
    found = on_host(compute(result, fuse, scheduler)[0])
    expected = STEPS[name](da.from_array(x)).compute(scheduler="sync")
    assert found.dtype == result.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, 1e-12)


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
@pytest.mark.parametrize("func", [np.sinc, np.i0])
def test_these_functions_of_bytes_are_computed_in_doubles(scheduler, func):
    """With no elements, since the stand-in for CUDA lacks both functions."""
    chunk = device_of(scheduler).empty((0,), np.dtype("u1"))
    found = make_fuser(False, scheduler).run(task_of((func, "x")), {"x": chunk})
    assert (type(found), found.dtype) == (type(chunk), np.float64)
