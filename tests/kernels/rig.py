"""Runs traced functions on any backend's target, from and to NumPy's arrays."""

import numpy as np

from dask_devbuf._device.scheduler import device_of
from dask_devbuf._kernels.folds import fold
from dask_devbuf._kernels.launch import Runner
from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.nodes import DTYPES
from dask_devbuf._kernels.tracer import Trace
from tests.support import on_host

ALL_DTYPES = sorted(DTYPES, key=lambda dtype: dtype.num)
REAL_DTYPES = [dtype for dtype in ALL_DTYPES if dtype.kind != "c"]


class Rig:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.target = device_of(scheduler).backend.kernels
        self.runner = Runner(self.target, device_of(scheduler).empty)

    def place(self, array, view=lambda x: x):
        """A *view* of a copy of *array* on the device."""
        return view(device_of(self.scheduler).upload(np.array(array, order="C")))

    def trace(self, func, *placed):
        trace = Trace(self.target, NUMPY)
        return func(*map(trace.read, placed))

    def run(self, func, *arrays):
        """Run *func* as one kernel, and return its array or its list of arrays."""
        return self.evaluate(self.trace(func, *map(self.place, arrays)))

    def evaluate(self, values):
        if type(values) is list:
            return [on_host(array) for array in self.runner.evaluate(values)]
        return self.evaluate([values])[0]

    def reduce(self, value, axes, **dtypes):
        """The folds that the keywords name, each in its dtype, from one pass."""
        shape = value.layout.shape
        kept = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
        folds = [fold(name, value.element, np.dtype(dtype)) for name, dtype in dtypes.items()]
        outputs = [self.runner.allocate(kept, each.dtype) for each in folds]
        self.runner.reduce(folds, shape, axes, outputs)
        return [on_host(output) for output in outputs]


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        negative = [-1, -2, -7, low, low + 1] if low else []
        return np.array([0, 1, 2, 3, 7, bits - 1, bits, 100, high - 1, high, *negative], dtype)
    if dtype.kind == "c":
        parts = np.array([0.0, -0.0, 1, -2.5, np.inf, -np.inf, np.nan], dtype.char.lower())
        return np.stack(np.meshgrid(parts, parts), axis=-1).view(dtype).ravel()
    limits = np.finfo(dtype)
    sizes = [0, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 20, 1e10, limits.max, limits.tiny, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def real_parts(array):
    array = np.asarray(array)
    return np.stack([array.real, array.imag]) if array.dtype.kind == "c" else array


def assert_identical(found, expected, note="", zeros=True):
    """Assert equality to the bit, except for the payload and sign of a NaN."""
    np.testing.assert_array_equal(real_parts(found), real_parts(expected), note, strict=True)
    assert found.dtype == expected.dtype, note
    if zeros and expected.dtype.kind in "fc":
        found, expected = real_parts(found), real_parts(expected)
        zero = expected == 0
        np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(expected[zero]), note)


def assert_close(found, expected, ulps, note=""):
    """Assert equality within *ulps*, with the same NaNs, infinities and zeros."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), note
    unit = np.spacing(np.minimum(abs(expected), np.finfo(expected.dtype).max / 2))
    found, expected = real_parts(found), real_parts(expected)
    special = ~np.isfinite(expected) | ~np.isfinite(found) | ((expected == 0) & (found == 0))
    assert_identical(found[special], expected[special], note)
    with np.errstate(invalid="ignore"):
        error = np.where(special | np.isnan(unit), 0, abs(found - expected) / unit)
    assert error.max(initial=0) <= ulps, note
