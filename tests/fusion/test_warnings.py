"""Under a filter that makes NumPy's warnings errors, kernels still run, and the error is raised."""

import warnings

import dask.array as da
import numpy as np
import pytest
from scipy import ndimage

from dask_devbuf._kernels.warning_filters import WARNING_IS_ERROR
from tests.fusion.rig import compute, outcome

RAMP = np.arange(64.0).reshape(8, 8)

WARN = {
    "division": lambda x: (1 / x).sum(),
    "zero over zero": lambda x: x / x + 1,
    "a division that is not chosen": lambda x: da.where(x > 0, 1 / x, 0),
    "an infinity that goes again": lambda x: 1 / da.exp(x * 20),
    "logarithm of zero": lambda x: da.log(x) > 0,
    "root": lambda x: da.sqrt(x - 1).max(),
    "arcsin": lambda x: da.arcsin(x),
    "power": lambda x: (x - 1) ** 1.5,
    "remainder": lambda x: 1 % x,
    "infinity minus infinity": lambda x: (x + np.inf) - np.inf,
    "integer division": lambda x: 7 // x.astype("i4"),
    "unsigned remainder": lambda x: 7 % x.astype("u1"),
    "the lowest integer": lambda x: (x - 128).astype("i1") // -1,
    "cast to an integer": lambda x: (x * np.nan).astype(int),
    "cast to a narrower float": lambda x: (x * 1e300).astype("f4"),
    "complex division": lambda x: 1 / (x * 1j),
    "complex division by NaN": lambda x: 1j / (x * np.nan),
    "complex logarithm": lambda x: da.log(x * 1j),
    "sum": lambda x: (x * 1e306).sum(),
    "variance": lambda x: (x * 1e30).astype("f4").var(),
    "deviation with an infinity": lambda x: da.where(x == 9, np.inf, x).std(),
    "windows of NaN": lambda x: da.coarsen(np.nanmax, x * np.nan, {0: 2}),
}
QUIET = {
    "NaN": lambda x: da.nanvar(da.log(da.where(x > 3, x, np.nan)) * 2),
    "infinity": lambda x: da.exp(da.where(x > 3, x, np.inf) * 2 + 1).max(),
    "underflow": lambda x: da.exp(-x * 100),
    "integers": lambda x: (x - 9).astype("i8") // -1 % 7,
    "complex division": lambda x: x / (x + 1j),
    "series": lambda x: da.hypot(da.cbrt(x), da.sin(x)) ** 2.5,
}


@pytest.mark.parametrize("name", WARN)
def test_the_error_is_the_one_that_dask_raises(name):
    result = WARN[name](da.from_array(RAMP))
    expected = outcome(lambda: result.compute(scheduler="sync"))
    assert expected[0] is RuntimeWarning
    assert outcome(lambda: compute(result)) == expected


@pytest.mark.parametrize("name", QUIET)
def test_steps_that_would_not_warn_are_still_compiled(name):
    result = QUIET[name](da.from_array(RAMP))
    found, figures = compute(result)
    np.testing.assert_allclose(found, result.compute(scheduler="sync"), 1e-12)
    assert figures["tasks"]
    assert WARNING_IS_ERROR not in figures["unfused"]


@pytest.mark.parametrize(
    "chosen, raises",
    [
        ({"category": RuntimeWarning}, True),
        ({"message": "divide by zero"}, True),
        ({"module": r"dask\."}, True),
        ({"message": "overflow"}, False),
        ({"module": "elsewhere"}, False),
        ({"category": DeprecationWarning}, False),
    ],
    ids=str,
)
def test_a_narrow_filter_fires_only_if_it_matches(chosen, raises):
    result = (1 / da.from_array(RAMP) + 1).max()
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", **chosen)
        found = outcome(lambda: compute(result)[0])
    assert found == ((RuntimeWarning, "divide by zero encountered in divide") if raises else np.inf)


@pytest.mark.parametrize(
    "silenced",
    [lambda: np.errstate(all="ignore"), lambda: warnings.catch_warnings(action="ignore")],
    ids=["errstate", "filter"],
)
def test_a_warning_that_is_silenced_costs_no_kernel(silenced):
    with silenced():
        found, figures = compute(1 / da.from_array(RAMP) + 1)
    assert (found[0, 0], figures["tasks"], figures["unfused"]) == (np.inf, 1, {})


def test_an_underflow_raises_if_numpy_is_asked_to_warn_of_it():
    result = QUIET["underflow"](da.from_array(RAMP))
    with np.errstate(under="warn"), pytest.raises(RuntimeWarning, match="underflow"):
        compute(result)


def test_scipys_filters_stay_silent_and_are_applied_once():
    image = np.random.default_rng(0).random((40, 40))
    image[20, 18:23] = np.inf
    found, figures = compute(da.from_array(image).map_blocks(ndimage.sobel, axis=0))
    np.testing.assert_array_equal(found, ndimage.sobel(image, axis=0))
    assert (figures["tasks"], figures["unfused"]) == (1, {})
