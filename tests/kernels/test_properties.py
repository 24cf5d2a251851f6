"""Random expressions, dtypes, layouts and special values, on each target against NumPy."""

import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dask_devbuf._kernels.errors import CannotFuse
from dask_devbuf._kernels.program import LONGEST_CHAIN
from tests.kernels.rig import ALL_DTYPES, REAL_DTYPES, assert_identical, real_parts
from tests.kernels.strategies import evaluate, expressions, operands, shapes
from tests.support import examples


def placed(rig, *chosen):
    return [rig.place(operand.base, operand.view) for operand in chosen]


@settings(max_examples=examples(120))
@given(st.data(), shapes(), expressions(3))
def test_real_arithmetic_equals_numpys_to_the_bit(rig, data, shape, tree):
    chosen = [data.draw(operands(shape, REAL_DTYPES, broadcast=True)) for _ in range(3)]
    try:
        value = rig.trace(lambda *args: evaluate(tree, *args), *placed(rig, *chosen))
    except CannotFuse:
        assume(False)
    expected = evaluate(tree, *(operand.array for operand in chosen))
    found = rig.evaluate(value)
    assert_identical(found, expected)
    if rig.target.array_type is np.ndarray:
        moving = np.array(expected.shape) > 1
        assert (np.array(found.strides) == expected.strides)[moving].all()


@settings(max_examples=examples(25))
@given(st.data(), shapes())
def test_complex_numbers_move_rightly_in_any_layout(rig, data, shape):
    a = data.draw(operands(shape, ["c8", "c16"]))
    b = data.draw(operands(shape, ALL_DTYPES, broadcast=True))

    def func(a, b):
        return [np.where(a.real > 0, a.conj(), b) - a, a.imag + b.real]

    results = rig.evaluate(rig.trace(func, *placed(rig, a, b)))
    for found, expected in zip(results, func(a.array, b.array), strict=True):
        assert_identical(found, expected)


def draw_axes(data, shape):
    return tuple(sorted(data.draw(st.sets(st.sampled_from(range(len(shape)))))))


@settings(max_examples=examples(60))
@given(st.data(), shapes())
def test_exact_reductions_equal_numpys(rig, data, shape):
    a, axes = data.draw(operands(shape, REAL_DTYPES, special=0.01)), draw_axes(data, shape)
    names = ["min", "max", "nanmin", "nanmax", "any", "all"]
    names += [] if a.base.dtype.kind == "f" else ["sum", "prod"]
    names = data.draw(st.lists(st.sampled_from(names), min_size=1, max_size=3, unique=True))
    with warnings.catch_warnings(action="ignore"):
        expected = {name: getattr(np, name)(a.array, axes, keepdims=True) for name in names}
    value = rig.trace(lambda x: x, *placed(rig, a))
    results = rig.reduce(value, axes, **{name: each.dtype for name, each in expected.items()})
    for name, found in zip(names, results, strict=True):
        assert_identical(found, expected[name], name, zeros=False)


@settings(max_examples=examples(60))
@given(st.data(), shapes(), st.sampled_from(["", "nan"]))
def test_a_count_a_sum_and_squares_come_from_one_pass(rig, data, shape, prefix):
    dtypes = [data.draw(st.sampled_from(["f4", "f8", "c16"]))]
    a, axes = data.draw(operands(shape, dtypes, special=0)), draw_axes(data, shape)
    b = data.draw(operands(shape, dtypes, broadcast=True, special=0))

    def func(a, b):
        return np.where(a.real > (10 if prefix else 60), np.nan, a - b)

    x = func(a.array, b.array)
    folds = {"nancount": "i8", f"{prefix}sum": x.dtype, f"{prefix}squares": x.real.dtype}
    count, total, squares = rig.reduce(rig.trace(func, *placed(rig, a, b)), axes, **folds)

    add, options = getattr(np, f"{prefix}sum"), {"axis": axes, "keepdims": True}
    precise, tolerance = x.astype(np.result_type(x, np.longdouble)), 40 * np.finfo(x.dtype).eps
    np.testing.assert_array_equal(count, (~np.isnan(x)).sum(**options), strict=True)
    expected = add(precise, **options)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(~np.isnan(total), known)
    assert (abs(total - expected) <= tolerance * add(abs(x), **options))[known].all()
    expected = add(abs(precise - expected / np.maximum(count, 1)) ** 2, **options)
    np.testing.assert_allclose(squares[known], expected[known].astype("f8"), tolerance, 1e-30)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape, axes", [((2**21,), (0,)), ((2**17, 16), (0,)), ((2**19, 3), (0,))])
def test_a_long_sum_is_as_good_as_a_pairwise_one_and_the_same_each_time(rig, dtype, shape, axes):
    # Equal addends make every rounding go the same way.
    value = rig.trace(lambda x: x, rig.place(np.full(shape, 0.1, dtype)))
    (found,), (again,) = (rig.reduce(value, axes, sum=dtype) for _ in range(2))
    exact = np.longdouble(np.dtype(dtype).type(0.1)) * shape[0]
    assert abs(found / exact - 1).max() < 8 * np.finfo(dtype).eps
    assert_identical(found, again)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("first", [1e9, 0.0], ids=["alike", "an outlier first"])
def test_squares_lose_nothing_to_a_large_mean(rig, axes, first):
    x = 1e9 + np.random.default_rng(0).random((700, 300))
    x[0] = x[:, 0] = x[0, 0] + (first - 1e9)
    (found,) = rig.reduce(rig.trace(lambda x: x, rig.place(x)), axes, squares="f8")
    precise = (x - 1e9).astype(np.longdouble)
    expected = ((precise - precise.mean(axes, keepdims=True)) ** 2).sum(axes, keepdims=True)
    # A chain that starts on an outlier cancels by as much as its length.
    tolerance = 8 * np.finfo("f8").eps * (1 if first else LONGEST_CHAIN)
    np.testing.assert_allclose(found, expected.astype("f8"), rtol=tolerance, atol=1e-20)


def test_squares_that_overflow_are_infinite_and_those_of_a_huge_constant_are_zero(rig):
    x = np.stack([np.tile([1e200, -1e200], 50), np.full(100, 1e200)])
    (found,) = rig.reduce(rig.trace(lambda x: x, rig.place(x)), (1,), squares="f8")
    assert found.ravel().tolist() == [np.inf, 0]


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [1.3e154, 1e-158], ids=["huge", "tiny"])
def test_squares_are_right_up_to_both_ends_of_the_range(rig, dtype, axis, size):
    """Each slice has its one outlier in another place, so some chains start on it."""
    x = np.eye(300, dtype=dtype) * (size * 1j if dtype == "c16" else size)
    x[5, 6] = np.nan
    (found,) = rig.reduce(rig.trace(lambda x: x, rig.place(x)), (axis,), nansquares="f8")
    counts = (x == x).sum(axis, keepdims=True)
    np.testing.assert_allclose(found, size**2 * (1 - 1 / counts), 1e-13, 1e-321)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_a_product_does_not_overflow_on_the_way(rig, dtype):
    large = 2.0 ** (100 if dtype == "f4" else 900)
    x = np.tile([large, 1 / large], (4, 200)).astype(dtype)
    x[0, 0] *= -3
    x[1, 7], x[2, 1::2], x[3, ::2] = 0, 1, 1
    (found,) = rig.reduce(rig.trace(lambda x: x, rig.place(x)), (1,), prod=dtype)
    assert real_parts(found).ravel()[:4].tolist() == [-3, 0, np.inf, 0]
