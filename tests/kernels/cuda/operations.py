"""Cases that apply every ufunc to awkward values, with one kernel for each dtype."""

import warnings

import numpy as np

from dask_devbuf._kernels.library import NUMPY
from dask_devbuf._kernels.ops import COMPLEX_FUNCTIONS, FUNCTIONS
from dask_devbuf._kernels.ufuncs import numpy_name
from tests.kernels.cuda.harness import Case

DTYPES = [np.dtype(char) for char in "?bhilBHILfdFD"]
_ROUNDED = {*map(numpy_name, FUNCTIONS), "float_power"}
_ROUNDED_COMPLEX = {*map(str, COMPLEX_FUNCTIONS), "absolute", "multiply", "square", "divide"}


def awkward(dtype):
    if dtype.kind == "c":
        parts = [0.0, -0.0, 0.3, -1.7, 20.1, np.inf, -np.inf, np.nan]
        return np.array([complex(real, imag) for real in parts for imag in parts], dtype)
    if dtype.kind == "f":
        small = [0.0, -0.0, 0.1, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, -7.3, 20, 1e10]
        return np.array([*small, np.finfo(dtype).max, np.inf, -np.inf, np.nan], dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array(
        [0, 1, 2, 7, 33, 64, high, high - 1, *([-1, -2, -7, low] if low else [])], dtype
    )


def ufuncs_of(dtype):
    """Return the ufuncs that have a kernel and that NumPy computes in exactly this dtype."""
    names = sorted(name for name, kind in NUMPY.ufuncs if kind == dtype.kind)
    ufuncs = [getattr(np, name) for name in names if not name.startswith("clip")]
    return [
        ufunc
        for ufunc in dict.fromkeys(ufuncs)
        if ufunc.resolve_dtypes((dtype,) * ufunc.nin + (None,))[0] == dtype
    ]


def is_exact(name, dtype):
    return name not in (_ROUNDED_COMPLEX if dtype.kind == "c" else _ROUNDED)


def all_pairs(func, dtype, library=NUMPY):
    values = awkward(dtype)
    return Case(func, (values.repeat(len(values)), np.tile(values, len(values))), library=library)


def ufunc_case(dtype, library=NUMPY):
    ufuncs = ufuncs_of(dtype)
    return all_pairs(lambda *xs: [ufunc(*xs[: ufunc.nin]) for ufunc in ufuncs], dtype, library)


def _casts(*arrays):
    with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
        return [array.astype(dtype) for array in arrays for dtype in DTYPES]


def cast_cases():
    """Yield casts between all dtypes. The floats lie within the range of every integer dtype."""
    for dtypes in (DTYPES[:5], DTYPES[5:9], DTYPES[9:]):
        floats = np.array([0, -0.0, 0.5, 1.5, 100.9])
        arrays = (floats.astype(d) if d.kind in "fc" else awkward(d) for d in dtypes)
        yield Case(_casts, tuple(np.resize(array, 12) for array in arrays))


def assert_same(found, expected, *, exact=True, zero_signs=True, message=""):
    """Compare to the bit or within 4 ulp, with the same NaNs and infinities in each part."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), message
    if found.dtype.kind not in "fc":
        np.testing.assert_array_equal(found, expected, message)
        return
    tolerance = 0 if exact else 4 * np.finfo(found.dtype).eps
    for part in (np.real, np.imag):
        ours, theirs = part(found), part(expected)
        np.testing.assert_allclose(ours, theirs, tolerance, err_msg=message)
        zeros = (theirs == 0) & zero_signs
        np.testing.assert_array_equal(np.signbit(ours) & zeros, np.signbit(theirs) & zeros, message)
