import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array._stencil import rounds, tiles
from tests.array.strategies import chunkings, data, shapes
from tests.support import values

BOUNDARIES = ["reflect", "periodic", "nearest", "none", 0, 7]


def lopsided(depths):
    """Reads a corner and one side of each axis, so that mirroring does not commute with it."""

    def shifted(a, by):
        out = np.zeros_like(a)
        spans = [(max(n - abs(d), 0), d) for n, d in zip(a.shape, by, strict=True)]
        target = tuple(slice(max(d, 0), max(d, 0) + n) for n, d in spans)
        out[target] = a[tuple(slice(max(-d, 0), max(-d, 0) + n) for n, d in spans)]
        return out

    def func(a):
        total = a + 2 * shifted(a, depths)
        for axis, depth in enumerate(depths):
            total = total - shifted(a, [-depth * (i == axis) for i in range(a.ndim)]) / (axis + 2)
        return total

    return func


def with_stock_dask(func, array, depths, boundaries, steps):
    x = da.from_array(array, -1)
    for _ in range(steps):
        x = x.map_overlap(func, depth=tuple(depths), boundary=tuple(boundaries))
    return x.compute()


@settings(max_examples=70)
@given(st.data(), shapes(2, 9, min_dims=1), st.integers(0, 4), st.booleans())
def test_values_are_those_of_map_overlap(local, monkeypatch, draws, shape, steps, deep):
    draw = draws.draw
    monkeypatch.setattr(current_device().backend, "tile_size", draw(st.sampled_from([30, 999])))
    monkeypatch.setattr(tiles, "HALOS_PER_TILE", 1)
    monkeypatch.setattr(tiles, "SHORTEST_ROW", 1)
    monkeypatch.setattr(rounds, "steps_per_round", lambda scheme, chunks: 3 if deep else 1)
    depths = [draw(st.integers(0, 2 if len(shape) < 3 else 1)) for _ in shape]
    boundaries = [draw(st.sampled_from(BOUNDARIES)) for _ in shape]
    array, func = draw(data(shape, ["f8", "f4", "i4"])), lopsided(depths)
    x = dba.asarray(array, draw(chunkings(shape)))
    result = dba.stencil(func, x, depths, steps=steps, boundary=boundaries)
    expected = with_stock_dask(func, array, depths, boundaries, steps)
    assert (result.chunks, result.dtype) == (x.chunks, expected.dtype)
    np.testing.assert_array_equal(values(result), expected, strict=True)


def test_dicts_name_axes_and_the_rest_have_no_halo(local):
    array, func = np.arange(60.0).reshape(6, 10), lopsided([0, 2])
    result = dba.stencil(func, dba.asarray(array, 3), {-1: 2}, steps=3, boundary={1: np.nan})
    expected = with_stock_dask(func, array, [0, 2], ["none", np.nan], 3)
    np.testing.assert_array_equal(values(result), expected)


def test_a_function_may_write_to_its_argument(local):
    def bump(a):
        a += 1
        return a

    x = dba.asarray(np.zeros(40), 20).persist()
    assert (values(dba.stencil(bump, x, 1, steps=3, dtype="f4")) == np.float32(3)).all()
    assert not values(x).any()


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_arrays_without_neighbours_work(local, shape):
    result = values(dba.stencil(lambda a: a * 2, np.ones(shape), 1, steps=2, boundary="periodic"))
    np.testing.assert_array_equal(result, np.full(shape, 4.0), strict=True)


def test_one_exchange_serves_many_steps():
    x = da.ones((1000, 1000), chunks=100)
    assert len(dba.stencil(abs, x, 1, steps=10).dask) == 3 * x.npartitions


def test_bad_calls_get_clear_errors(local):
    x = dba.asarray(np.ones((8, 8)), 4)
    for dtype in (None, float):
        with pytest.raises(ValueError, match="must return an array of the shape"):
            values(dba.stencil(lambda a: a[1:-1, 1:-1], x, 1, dtype=dtype))
    for options, message in [
        ({"depth": 1, "boundary": "wrap"}, "boundary='wrap' is not a number or one of"),
        ({"depth": -1}, "depth must not be negative"),
        ({"depth": 1, "steps": -1}, "steps must not be negative"),
        ({"depth": (1, 1, 1)}, "3 entries, but the array has 2 axes"),
        ({"depth": 10**9}, "copies of the array, and the limit is 4096"),
        ({"depth": 1, "steps": 10**12}, "the limit is 2,000,000 in all"),
        ({"depth": 1, "boundary": {0: ("periodic", 0)}}, "on both sides or on neither"),
        ({"depth": 1, "boundary": 1j}, "boundary=1j does not fit float64"),
    ]:
        with pytest.raises(ValueError, match=message):
            dba.stencil(abs, x, **options)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dba.stencil(abs, x[x > 0], 1)


@pytest.mark.parametrize(("dtype", "value"), [("i4", np.nan), ("i4", 0.5), ("u1", -1), ("?", 2)])
def test_a_constant_that_the_dtype_cannot_hold_is_refused(dtype, value):
    with pytest.raises(ValueError, match=r"boundary=.* does not fit"):
        dba.stencil(lambda a: a * 1.0, da.ones(4, dtype=dtype, chunks=2), 1, boundary=value)


@pytest.mark.parametrize("dtype", [None, "f8"], ids=["while building", "on the worker"])
def test_a_depth_that_is_too_small_is_refused(local, dtype):
    x = dba.asarray(np.ones((2, 12)), (1, 4))
    with pytest.raises(ValueError, match="depth is 1 on axis 1, but func reads 2 cells away"):
        values(dba.stencil(lambda a: np.roll(a, 2, 1) + a, x, (0, 1), dtype=dtype))
    with pytest.raises(ValueError, match="give that axis one chunk and depth 0"):
        values(dba.stencil(lambda a: a - a[0], x, (0, 1), dtype=dtype))


@pytest.mark.parametrize("dtype", ["M8[s]", "f2"])
def test_dtypes_that_have_no_kernels_are_stepped_too(local, dtype):
    if local != "host" and dtype != "f2":
        pytest.skip("A device holds dates, but does not compute with them.")
    array = np.arange(12).astype(dtype)
    result = dba.stencil(lambda a: np.roll(a, 1), dba.asarray(array, 5), 1, boundary="periodic")
    np.testing.assert_array_equal(values(result), np.roll(array, 1), strict=True)
