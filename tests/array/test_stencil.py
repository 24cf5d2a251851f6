import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import current_device
from dask_devbuf.array import _stencil, _sweep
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
    monkeypatch.setattr(_sweep, "HALOS_PER_TILE", 1)
    monkeypatch.setattr(_stencil, "_steps_per_round", lambda x, depths: 3 if deep else 1)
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
        ({"depth": 9}, "cannot be reflected on axis 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            dba.stencil(abs, x, **options)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dba.stencil(abs, x[x > 0], 1)
