import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf as db
import dask_devbuf.array as dba
from tests.array.strategies import chunkings, data, shapes
from tests.support import DEVICES, MiB, values

FUNCS = [
    lambda a, b, s: a * s + b,
    lambda a, b, s: np.where(a > b, a, s),
    lambda a, b, s: np.sqrt(a * 1.0) / (b + 1.5),
    lambda a, b, s: a >= b,
    lambda a, b, s: b,
    lambda a, b, s: a + 1j * b,
]


@pytest.fixture
def small_tiles(local, monkeypatch):
    monkeypatch.setattr(db.get_device_scheduler()._backend, "tile_size", 6)


@settings(max_examples=150)
@given(st.data(), shapes(), st.sampled_from(FUNCS), st.sampled_from([2, 0.5, np.float32(3)]))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_and_dtypes_are_those_of_numpy(small_tiles, draws, shape, func, scalar):
    draw = draws.draw
    narrow = tuple(draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :])
    a, b = draw(data(shape[::-1])), draw(data(narrow))
    x, y = (dba.asarray(v, draw(chunkings(v.shape))) for v in (a, b))
    expected = np.asarray(func(*np.broadcast_arrays(a.T, b), scalar))
    reduce, axis = draw(st.sampled_from([None, "sum", "mean", "min", "max"])), None
    if reduce:
        axis = (
            draw(st.none() | st.sets(st.sampled_from(range(-len(shape), 0))).map(tuple))
            if shape
            else None
        )
        try:
            expected = getattr(np, reduce)(expected, axis=axis)
        except ValueError:
            with pytest.raises(ValueError, match="of zero elements"):
                dba.elementwise(func, x.T, y, scalar, reduce=reduce, axis=axis)
            return
    result = dba.elementwise(
        func, x.T, draw(st.sampled_from([y, b])), scalar, reduce=reduce, axis=axis
    )
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(values(result), expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_mirrored_chunks_share_a_task(local, reduce):
    a = np.random.default_rng(0).random((9, 9))
    x = dba.asarray(a, (4, 4))
    result = dba.elementwise(lambda p, q: p - 2 * q, x, x.T, reduce=reduce)
    assert sum(key[0].startswith("batch") for key in result.dask) == 6
    np.testing.assert_allclose(values(result), getattr(a - 2 * a.T, reduce)())


def test_cyclic_transposes_are_paired_rightly(local):
    a = np.random.default_rng(0).random((4, 4, 4))
    x = dba.asarray(a, 3)
    result = dba.elementwise(lambda p, q: p * p * q, x, x.transpose(1, 2, 0), reduce="sum")
    np.testing.assert_allclose(values(result), (a * a * a.transpose(1, 2, 0)).sum())


def test_there_are_no_chunk_sized_temporaries(local):
    x = dba.asarray(np.ones((1024, 1024)), -1).persist()
    pool = db.get_device_scheduler().pool
    pool._reset(pool.limit)
    before = pool.stats().in_use
    result = dba.elementwise(lambda v: (v * 2 + 1) * v - v * 0.5, x, reduce="sum")
    values(result)
    tracemalloc.start()
    assert values(result) == 2.5 * x.size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pool.stats().peak - before < MiB
    assert local != "host" or peak < 4 * MiB


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
def test_an_unfusable_function_warns_once(local):
    def rounded(v):
        return np.round(v, 1)

    rounded.__name__ += local
    a = np.linspace(0, 1, 12)
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_allclose(values(dba.elementwise(rounded, dba.asarray(a, 3))), rounded(a))
    assert ["unfused" in str(w.message) and "round" in str(w.message) for w in caught] == [True]


def test_dtype_casts_and_skips_the_sample(local):
    calls = []
    result = dba.elementwise(lambda v: calls.append(1) or v / 2, np.arange(4), dtype="i2")
    assert not calls
    np.testing.assert_array_equal(values(result), np.array([0, 0, 1, 1], "i2"), strict=True)


@pytest.mark.filterwarnings("ignore:elementwise runs")
def test_bad_calls_get_clear_errors(local):
    x = dba.asarray(np.ones((4, 4)), 2)
    with pytest.raises(ValueError, match="must return an array of the shape"):
        dba.elementwise(lambda v: v[0], x)
    with pytest.raises(ValueError, match=r"given \(2, 2\), and returned shape \(2,\)"):
        values(dba.elementwise(lambda v: v[0], x, dtype=float))
    with pytest.raises(ValueError, match="pass dtype="):
        dba.elementwise(lambda v: v.missing, x)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        dba.elementwise(abs, da.ones(4)[da.ones(4) > 0])
    with pytest.raises(ValueError, match="broadcast"):
        dba.elementwise(np.add, x, np.ones(3))
    with pytest.raises(ValueError, match="reduce='prod' is not one of"):
        dba.elementwise(abs, x, reduce="prod")
    with pytest.raises(ValueError, match="without reduce"):
        dba.elementwise(abs, x, axis=0)
    with pytest.raises(np.exceptions.AxisError):
        dba.elementwise(abs, x, reduce="sum", axis=2)
    with pytest.raises(TypeError, match="at least one array"):
        dba.elementwise(abs, 1)
