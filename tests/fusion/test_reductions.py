"""Each stage of Dask's reductions through the fuser, against the same tasks as Dask made them."""

import functools

import dask
import dask.array as da
import numpy as np
import pytest
from dask.array.reductions import moment_agg, moment_chunk
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from dask_devbuf._fusion.reductions.positions import LONGEST_AXIS
from tests.fusion.rig import compute, outcome
from tests.kernels.rig import assert_identical, special_values
from tests.support import DEVICES, examples, on_host

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RANDOM = np.random.default_rng(0)
POSITIONS = ["argmin", "argmax", "nanargmin", "nanargmax"]
SKIPPING = ["sum", "mean", "var", "std", "min", "max"]
OVER_AXES = [*SKIPPING, *(f"nan{name}" for name in SKIPPING), "prod", "any", "all"]
DTYPES = ["?", "u1", "i2", "i8", "f4", "f8", "c16"]


def blocks(x):
    """Whether each chunk lies in C order."""
    return x.map_blocks(lambda b: np.full([1] * b.ndim, b.flags.c_contiguous), dtype=bool)


def assert_as_dask(result, tolerance=0):
    """Gives the report's ``kernels``, or None if both raise the same error."""
    expected = outcome(lambda: result.compute(scheduler="sync"))
    found = outcome(lambda: compute(result))
    if type(expected) is tuple:
        assert found == expected
        return None
    assert type(found[0]) is type(expected)
    if tolerance:
        np.testing.assert_allclose(found[0], expected, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found[0], expected, strict=True)
    if result.ndim:
        assert_identical(compute(blocks(result))[0], blocks(result).compute(scheduler="sync"))
    return found[1]


@st.composite
def chunked(draw, dtypes=DTYPES):
    """Small whole numbers, so that many tie and no sum is rounded, with some NaN and infinity."""
    shape = draw(st.lists(st.sampled_from([1, 2, 5, 18]), min_size=1, max_size=3))
    random = np.random.default_rng(draw(st.integers(0, 999)))
    x = random.integers(0, 3, shape).astype(draw(st.sampled_from(dtypes)))
    if x.dtype.kind in "fc":
        for special in (np.nan, np.inf, -np.inf):
            x[random.random(shape) < draw(st.sampled_from([0, 0, 0.05, 0.6]))] = special
    chunks = [draw(st.sampled_from([n, -(-n // 2), -(-n // 5)])) for n in shape]
    array = da.from_array(x, chunks)
    return array.T if draw(st.booleans()) else array


@settings(max_examples=examples(60))
@given(chunked(), st.sampled_from(OVER_AXES), st.booleans(), st.sampled_from([2, 16]), st.data())
def test_random_reductions_give_dasks_values(x, name, keepdims, fan_in, data):
    axes = tuple(data.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1)))
    result = getattr(da, name)(x, axis=axes, keepdims=keepdims, split_every=fan_in)
    assert_as_dask(result, 1e-5 if x.dtype == "f4" else 1e-12)


@settings(max_examples=examples(40))
@given(chunked(), st.sampled_from(POSITIONS), st.data())
def test_random_positions_are_dasks(x, name, data):
    axis = data.draw(st.sampled_from([None, *range(x.ndim)]))
    assert_as_dask(getattr(da, name)(x, axis=axis))


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f4"])
def test_the_ends_of_a_dtypes_range_have_their_first_position(dtype):
    values = special_values(np.dtype(dtype))
    x = da.from_array(np.tile(values, (40, 1)), (20, -1))
    for result in (x.argmin(0), x.argmax(0), x.argmax()):
        assert assert_as_dask(result)["unfused"] == {}


def test_a_very_long_axis_is_left_to_the_library():
    figures = assert_as_dask(da.from_array(RANDOM.random(LONGEST_AXIS + 1)).argmax())
    assert figures["unfused"] == {"a position along a very long axis": 1}


def images():
    stack = RANDOM.random((7, 6, 10))
    stack[RANDOM.random(stack.shape) < 0.4] = np.nan
    stack[:, 0, 0] = stack[:4, 1, 1] = np.nan
    return stack


@pytest.mark.parametrize("name", ["nansum", "nanmean", "nanvar", "var", "nanmax"])
def test_every_task_of_a_reduction_over_a_stack_is_a_kernel(name):
    result = getattr(da, name)(da.from_array(images(), (1, -1, -1)), axis=0, split_every=4)
    figures = assert_as_dask(result, 1e-13)
    # One for each image, two that merge four and three of them, and the last.
    assert (figures["tasks"], figures["unfused"]) == (7 + 2 + 1, {})


def test_merging_small_partial_results_is_not_counted():
    x = da.from_array(RANDOM.random((1024, 512)), 512)
    assert compute(x.std(0), fuse=True)[1]["unfused"] == {}


@pytest.mark.parametrize("order", [3, 4, 6])
def test_higher_moments_lose_no_digits_to_a_large_mean(order):
    x = da.from_array(RANDOM.exponential(size=(300, 40)) + 1e6, (100, 20))
    assert assert_as_dask(da.moment(x, order, axis=0), 1e-8)["unfused"] == {}


@pytest.mark.parametrize("reduction", [np.mean, np.sum, np.nanmax])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_coarsen_gives_dasks_values(reduction, dtype):
    x = da.from_array((RANDOM.random((27, 42)) * 999).astype(dtype), (15, 21))
    for source, factors in [(x, {0: 3, 1: 7}), (x * x[0], {1: 4}), (x.T, {0: 5, 1: 1})]:
        result = da.coarsen(reduction, source, factors, trim_excess=True)
        assert assert_as_dask(result, 1e-6)["unfused"] == {}


def test_coarsen_with_another_function_is_counted():
    result = da.coarsen(np.median, da.from_array(RANDOM.random((8, 8))), {0: 4})
    assert assert_as_dask(result)["unfused"] == {"coarsen with median": 1}


WEIGHTED = {
    "the last axis": ((4, 6, 10), (10,), ((2,), (0,))),
    "two axes, crossed": ((4, 6, 10), (10, 4), ((0, 2), (1, 0))),
    "weights first": ((6,), (4, 6, 10), ((0,), (1,))),
    "every axis": ((4, 6), (6, 4), ((0, 1), (1, 0))),
    "a negative axis": ((4, 6), (6,), ((1,), (-1,))),
}


@pytest.mark.parametrize(("left", "right", "axes"), WEIGHTED.values(), ids=WEIGHTED)
def test_a_tensordot_that_is_a_weighted_sum_is_compiled(left, right, axes):
    a, b = (da.from_array(RANDOM.integers(9, size=shape), 4) for shape in (left, right))
    for result in da.tensordot(a * 1.5, b, axes), da.tensordot(a.astype("u1"), b > 3, axes):
        figures = assert_as_dask(result)
        assert figures["tasks"] > 0
        assert figures["unfused"] == {}


def test_a_lone_weight_of_zero_hides_nan_as_it_does_in_blas():
    data = np.ones((3, 50), "f4")
    data[2, 0] = np.nan
    assert_as_dask(da.dot(da.from_array(np.array([1, 1, 0]), 1), da.from_array(data, (1, -1))))


def test_a_users_own_sum_in_a_merge_gets_real_arrays():
    seen = set()

    def own_sum(x, **options):
        seen.add(type(x))
        return np.sum(x, **options)

    x, last = da.from_array(images(), 2), functools.partial(moment_agg, sum=own_sum)
    assert_as_dask(da.reduction(x, moment_chunk, last, 0, dtype="f8", concatenate=False), 1e-13)
    assert seen == {np.ndarray}


def test_a_merged_sum_of_negative_zeros_is_zero():
    x = da.from_array(np.full((2, 4), -0.0), (1, 4))
    assert_identical(compute(da.reduction(x, np.max, np.sum, 0, dtype=float))[0], np.zeros(4))


def test_results_of_broadcast_and_overlapping_chunks_lie_in_memory_as_dasks():
    repeated = da.broadcast_to(da.from_array(RANDOM.random((4, 20))), (3, 4, 20))
    windows = da.lib.stride_tricks.sliding_window_view(da.from_array(images()[:, 2]), 4, 1)
    assert_as_dask(repeated.sum(1), 1e-13)
    for x in repeated, windows:
        assert_as_dask(da.coarsen(np.sum, x, {2: 2}), 1e-13)


@pytest.mark.parametrize(
    ("func", "options"), [(np.max, {"dtype": None}), (np.sum, {"axis": (True,)})]
)
def test_arguments_that_numpy_refuses_are_still_refused(func, options):
    with pytest.raises(TypeError):
        compute(dask.delayed(func)(images(), keepdims=True, **options))


ON_DEVICE = {
    "stacked deviation": functools.partial(da.nanstd, axis=0, split_every=4),
    "stacked mean": functools.partial(da.nanmean, axis=0),
    "position": lambda x: da.nanargmax(x[:, 2:], axis=1),
    "position of all": lambda x: da.nan_to_num(x).argmin(),
    "NaN beside infinity": lambda x: da.nanargmin(x[:, 2:] + np.inf, axis=2),
    "coarsen": lambda x: da.coarsen(np.mean, x, {1: 2, 2: 5}),
}


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
@pytest.mark.parametrize("program", ON_DEVICE.values(), ids=ON_DEVICE)
def test_device_chunks_give_their_librarys_values(scheduler, program):
    stack = images()
    stack[:, 2, 9] = stack[:, 3] = stack[:, 2:, 5] = 0.5
    result = dba.to_host(program(dba.asarray(stack, (1, -1, -1))))
    found, figures = compute(result, scheduler=scheduler)
    np.testing.assert_allclose(on_host(found), result.compute(scheduler="sync"), 1e-12, strict=True)
    assert figures["tasks"] >= 7
    assert figures["unfused"] == {}
