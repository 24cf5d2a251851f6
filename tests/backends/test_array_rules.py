"""The simulated array follows CuPy's rules. The same tests on CuPy show that they are its."""

from contextlib import ExitStack

import numpy as np
import pytest

from dask_devbuf._worker.hooks import cupy_patches
from tests.support import DEVICES

pytestmark = pytest.mark.parametrize("backend", DEVICES, indirect=True)

VALUES = np.arange(6.0).reshape(2, 3)

REFUSED = {
    "asarray": np.asarray,
    "array": np.array,
    "list of arrays": lambda x: np.array([x, x]),
    "buffer": memoryview,
    "add": lambda x: x + VALUES,
    "reflected add": lambda x: VALUES + x,
    "add a list": lambda x: x + [1.0, 2.0, 3.0],  # noqa: RUF005
    "out": lambda x: np.add(x, x, out=VALUES.copy()),
    "concatenate": lambda x: np.concatenate([x, VALUES]),
    "where": lambda x: np.where(VALUES > 0, x, x),
    "assign into NumPy": lambda x: VALUES.copy().__setitem__(..., x),
    "assign from NumPy": lambda x: x.__setitem__(..., VALUES),
    "assign a list": lambda x: x.__setitem__(0, [1, 2, 3]),
    "assign a wrong shape": lambda x: x.__setitem__(..., x.T),
    "attribute": lambda x: setattr(x, "label", 1),
    "truth of many": bool,
    "compute in dates": lambda x: x.view("m8[s]") + x.view("m8[s]"),
    "assign dates": lambda x: x.view("M8[s]").__setitem__((slice(None), 0), x.view("M8[s]")[:, 1]),
    "fields": lambda x: np.empty_like(x, dtype=[("a", int)]),
    "cast to text": lambda x: x.astype("U4"),
    "cast to objects": lambda x: x.astype(object),
}

ALLOWED = {
    "arithmetic": lambda x: x * 2 + x,
    "NumPy scalar": lambda x: np.float64(2) * x,
    "sum": lambda x: x.sum(),
    "element": lambda x: x[1, 2],
    "row": lambda x: next(iter(x)),
    "transpose": lambda x: np.transpose(x),
    "concatenate": lambda x: np.concatenate([x, x]),
    "like": lambda x: np.ones_like(x, shape=2),
    "NumPy index": lambda x: x[np.array([1, 0])],
}


# NumPy takes CuPy's TypeError for a sign of an old signature, and warns before it tries again.
@pytest.mark.filterwarnings("ignore:__array__ implementation")
@pytest.mark.parametrize("use", REFUSED.values(), ids=REFUSED)
def test_it_refuses(device, use):
    array = device.upload(VALUES)
    with pytest.raises((TypeError, ValueError, AttributeError)):
        use(array)


@pytest.mark.parametrize("use", ALLOWED.values(), ids=ALLOWED)
def test_results_are_device_arrays_with_numpys_values(device, use):
    found, expected = use(device.upload(VALUES)), np.asarray(use(VALUES))
    assert type(found) is device.backend.array_type
    assert found.dtype == expected.dtype
    assert np.array_equal(found.get(), expected)


def test_views_share_memory_and_results_do_not(device):
    array = device.upload(VALUES)
    element, doubled = array[1, 2], array * 2
    array.T[2].fill(-1)
    assert (float(element), doubled.get()[1, 2]) == (-1, 10)


def test_a_view_has_the_first_array_as_its_base(device):
    array = device.upload(VALUES)
    assert array.base is None
    assert array[1:].T.base is array


def test_where_takes_0d_numpy_arrays_on_a_worker(device):
    array = device.upload(VALUES)
    with ExitStack() as undo:
        if device.backend.name == "cuda":
            cupy_patches.use(undo)
        found = np.where(array > 2, array, np.array(-1.0))
    assert np.array_equal(found.get(), np.where(VALUES > 2, VALUES, -1))


def test_results_come_from_the_allocator_that_is_connected(device):
    array = device.upload(VALUES)
    device.backend.install(2**24)
    try:
        ptr, owner = device.backend.locate(array * 2)
    finally:
        device.backend.uninstall()
    assert owner.ptr == ptr
