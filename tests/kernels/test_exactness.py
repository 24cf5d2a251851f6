"""Functions keep their ranges and hit exact results. `sweep` does the same for all of float32."""

import numpy as np
import pytest

from tests.kernels.exact_cases import exact_cases, near_the_ends
from tests.kernels.rig import assert_close, assert_identical
from tests.kernels.sweep import MOST_ULPS, UNARY, faults, sweep

floats = pytest.mark.parametrize("dtype", ["f4", "f8"])


def any_floats(dtype, shape):
    """Every pattern of bits is as likely as another, but for NaNs, which are quiet."""
    count = np.prod(shape) * np.dtype(dtype).itemsize
    x = np.frombuffer(np.random.default_rng(0).bytes(count), dtype).reshape(shape)
    return np.where(np.isnan(x), np.nan, x)


@floats
def test_a_true_result_that_is_a_float_comes_out_exactly(rig, dtype):
    for ufunc, (*operands, expected) in exact_cases(dtype).items():
        assert_identical(rig.run(ufunc, *operands), expected, ufunc.__name__)


@floats
def test_functions_keep_their_ranges_and_signs(rig, dtype):
    x = near_the_ends(dtype)
    results = rig.run(lambda x: [ufunc(x) for ufunc in UNARY.values()], x)
    for (name, ufunc), found in zip(UNARY.items(), results, strict=True):
        for rule, where in faults(name, x, found, ufunc(x, dtype="f8")).items():
            assert not where.any(), (name, rule, x[where][:3])


@floats
def test_functions_of_two_operands_of_any_size(rig, dtype):
    a, b = any_floats(dtype, (2, 20000))
    b[::2] = a[::2] * np.random.default_rng(0).normal(size=10000).astype(dtype)
    sides, angles = rig.run(lambda a, b: [np.hypot(a, b), np.arctan2(a, b)], a, b)
    assert_close(sides, np.hypot(a, b), 2)
    assert not (sides < np.maximum(abs(a), abs(b))).any()
    assert not (abs(angles) > np.pi).any()


def test_cube_roots_of_doubles_of_any_size(rig):
    x = np.append(any_floats("f8", 20000), [5e-324, -1e-310])
    assert_close(rig.run(np.cbrt, x), np.cbrt(x.astype(np.longdouble)).astype("f8"), 1)


@pytest.mark.parametrize("name", UNARY)
def test_a_sample_of_the_sweep(name):
    worst, counts = sweep(name, [any_floats("f4", 2**16)])
    assert (counts, 0 < worst <= MOST_ULPS) == ({}, True)


def test_the_sweeps_rules_see_each_kind_of_fault():
    x = np.array([np.pi / 2, -0.0, np.inf, 0], "f4")
    found = np.array([1.0000001, 0, 1, 1e-45], "f4")
    with np.errstate(invalid="ignore"):
        broken = faults("sin", x, found, np.sin(x, dtype="f8"))
    assert [np.flatnonzero(where).tolist() for where in broken.values()] == [[0], [1], [2], [3]]
