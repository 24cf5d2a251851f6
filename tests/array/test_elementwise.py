import tracemalloc
import warnings

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import current_device
from dask_devbuf._kernels.tally import Tally
from dask_devbuf.array._elementwise.partials import REDUCTIONS
from tests.array.strategies import chunkings, data, shapes
from tests.support import DEVICES, MiB, values

FUNCS = [
    lambda a, b, s: a * s + b,
    lambda a, b, s: np.where(a > b, a, s),
    lambda a, b, s: np.sqrt(a * 1.0) / (b + 1.5),
    lambda a, b, s: a >= b,
    lambda a, b, s: b,
    lambda a, b, s: a + 1j * b,
    lambda a, b, s: np.where(a > b, np.nan, a / 4),
]


def untraceable(func):
    """The same function, which now has to run tile by tile."""
    return lambda a, *others: func(a.reshape(a.shape), *others)


@pytest.fixture
def small_tiles(local, monkeypatch):
    monkeypatch.setattr(current_device().backend, "tile_size", 6)


@settings(max_examples=250)
@given(st.data(), shapes(), st.sampled_from(FUNCS), st.sampled_from([2, 0.5, np.float32(3)]))
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_and_dtypes_are_those_of_numpy(small_tiles, draws, shape, func, scalar):
    draw = draws.draw
    narrow = tuple(draw(st.sampled_from([n, 1])) for n in shape[draw(st.integers(0, len(shape))) :])
    a, b = draw(data(shape[::-1])), draw(data(narrow))
    x, y = (dba.asarray(v, draw(chunkings(v.shape))) for v in (a, b))
    expected = np.asarray(func(*np.broadcast_arrays(a.T, b), scalar))
    if draw(st.booleans()):
        func = untraceable(func)
    reduce, axis, keepdims = draw(st.sampled_from([None, *REDUCTIONS])), None, False
    if reduce:
        axis = (
            draw(st.none() | st.sets(st.sampled_from(range(-len(shape), 0))).map(tuple))
            if shape
            else None
        )
        keepdims = draw(st.booleans())
        try:
            expected = getattr(np, reduce)(expected, axis=axis, keepdims=keepdims)
        except ValueError:
            with pytest.raises(ValueError, match="of zero elements"):
                dba.elementwise(func, x.T, y, scalar, reduce=reduce, axis=axis)
            return
    second = draw(st.sampled_from([y, b]))
    result = dba.elementwise(func, x.T, second, scalar, reduce=reduce, axis=axis, keepdims=keepdims)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(values(result), expected, rtol=1e-5, atol=1e-9, strict=True)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "std"])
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
    pool.reset(pool.limit)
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
    def fraction(v):
        return np.modf(v)[0]

    fraction.__name__ += local
    a = np.linspace(0, 1, 12)
    with warnings.catch_warnings(record=True, action="always") as caught:
        np.testing.assert_allclose(
            values(dba.elementwise(fraction, dba.asarray(a, 3))), fraction(a)
        )
    assert ["unfused" in str(w.message) and "modf" in str(w.message) for w in caught] == [True]


def counted(x):
    """The values of *x*, and what a worker would report of computing them."""
    tally = Tally()
    return tally.count(values, x), tally.figures()


def scale_in_place(v):
    v *= 2
    v[v > 10] = -1
    return np.add(v, 1, out=v)


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("wrap", [lambda func: func, untraceable], ids=["kernel", "tiles"])
def test_a_function_may_change_its_argument_and_the_input_stays(local, wrap):
    a = np.arange(12.0)
    x = dba.asarray(a, 5).persist()
    found, figures = counted(dba.elementwise(wrap(scale_in_place), x))
    np.testing.assert_array_equal(found, scale_in_place(a.copy()))
    np.testing.assert_array_equal(values(x), np.arange(12.0))
    assert figures["tasks"] == (wrap is not untraceable)


@pytest.mark.parametrize("backend", ["host"], indirect=True)
def test_a_function_of_scipys_runs_on_tiles_and_is_counted(local):
    special = pytest.importorskip("scipy.special")
    a = np.linspace(0, 1, 12)
    with warnings.catch_warnings(action="error"):
        found, figures = counted(dba.elementwise(lambda v: special.erf(v) * 2, a))
    np.testing.assert_array_equal(found, special.erf(a) * 2)
    assert (figures["tasks"], figures["unfused"]) == (0, {"elementwise: function erf": 1})


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("size", [lambda v: None, lambda v: v.shape], ids=["scalar", "array"])
def test_no_random_draw_is_frozen(local, size):
    random = np.random.default_rng(0)
    noisy = dba.elementwise(lambda v: v + random.random(size(v)), dba.asarray(np.zeros(6), 2))
    drawn = np.concatenate([values(noisy), values(noisy)])
    assert len(set(drawn)) == (6 if size(drawn) is None else 12)


def test_a_variable_that_has_changed_is_read_again(local):
    settings = {"factor": 2, "op": np.multiply}
    x = dba.elementwise(lambda v: settings["op"](v, settings["factor"]), np.arange(3))
    assert values(x).tolist() == [0, 2, 4]
    settings["factor"] = 3
    assert values(x).tolist() == [0, 3, 6]
    settings["op"] = np.add
    assert values(x).tolist() == [3, 4, 5]


def test_an_argument_kept_from_another_chunk_is_an_error(local):
    seen = []
    x = dba.asarray(np.zeros(9), ((2, 7),))
    with pytest.raises(ValueError, match="must not keep its arguments"):
        values(dba.elementwise(lambda v: seen.append(v) or seen[0] + 1, x, dtype=float))


def asks_for_its_type(v):
    return v + 1 if isinstance(v, np.ndarray) else v - 1


def hides_a_refusal(v):
    try:
        return np.asarray(v) + 1
    except TypeError:
        return v - 1


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("func", [asks_for_its_type, hides_a_refusal])
def test_a_function_takes_the_branch_that_it_takes_for_an_array(local, func):
    assert values(dba.elementwise(func, np.arange(3))).tolist() == [1, 2, 3]


@pytest.mark.parametrize("backend", ["host"], indirect=True)
def test_a_function_that_asks_for_floating_point_errors_gets_them(local):
    def strict(v):
        with np.errstate(divide="raise"):
            return 1 / v

    with pytest.raises(FloatingPointError):
        values(dba.elementwise(strict, np.arange(3.0)))


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("wrap", [lambda func: func, untraceable], ids=["kernel", "tiles"])
def test_a_deviation_survives_a_large_mean(local, wrap):
    a = 1e9 + np.random.default_rng(0).random((300, 40))
    found = dba.elementwise(wrap(lambda v: v), dba.asarray(a, (70, 30)), reduce="std", axis=0)
    np.testing.assert_allclose(values(found), (a - 1e9).std(0), rtol=1e-6)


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
    with pytest.raises(ValueError, match="reduce='median' is not one of"):
        dba.elementwise(abs, x, reduce="median")
    with pytest.raises(ValueError, match="keepdims means nothing without reduce"):
        dba.elementwise(abs, x, keepdims=True)
    with pytest.raises(TypeError, match="NumPy takes no nansum"):
        dba.elementwise(lambda v: v, x, dtype="M8[s]", reduce="nansum")
    with pytest.raises(ValueError, match="without reduce"):
        dba.elementwise(abs, x, axis=0)
    with pytest.raises(np.exceptions.AxisError):
        dba.elementwise(abs, x, reduce="sum", axis=2)
    with pytest.raises(TypeError, match="at least one array"):
        dba.elementwise(abs, 1)


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize(
    ("dtype", "reduce"),
    [
        *(("M8[s]", name) for name in ("min", "max", "nanmin", "nanmax")),
        *(
            ("m8[ms]", name)
            for name in ("min", "nanmax", "sum", "nansum", "mean", "nanmean", "any")
        ),
    ],
)
def test_dates_and_durations_reduce_as_in_numpy(local, dtype, reduce, axis):
    times = np.random.default_rng(0).integers(0, 10**6, (5, 7)).astype(dtype)
    times[1, 2] = "NaT"
    for array in (times, times[2:]):
        later = np.timedelta64(3, "s")
        result = dba.elementwise(np.add, dba.asarray(array, 2), later, reduce=reduce, axis=axis)
        expected = getattr(np, reduce)(array + later, axis=axis)
        np.testing.assert_array_equal(values(result), expected, strict=True)


@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "std"])
def test_a_full_reduction_on_the_host_computes_to_a_scalar(local, reduce):
    result = dba.elementwise(abs, dba.asarray(np.arange(6.0), 2), reduce=reduce).compute()
    assert type(result) is np.float64


def fill_gaps(v):
    return np.where(v > 10**6, np.nanmean(v), v)


def after_a_refusal(func):
    """The tracer stops before it has seen what *func* does."""
    return lambda v: func(v.reshape(v.shape))


MIXERS = {
    "mean": lambda v: v - v.mean(),
    "seldom seen": fill_gaps,
    "noisy": lambda v: v + v.std() * np.random.default_rng().random(),
    "max": lambda v: v / v.max(),
    "sum on an axis": lambda v: v / v.sum(0, keepdims=True),
    "hidden mean": after_a_refusal(lambda v: v - v.mean()),
    "hidden scan": after_a_refusal(lambda v: np.cumsum(v, 1)),
    "length": lambda v: v / len(v),
    "percentile": lambda v: np.minimum(v, np.percentile(v, 99.9)),
    "branch on a maximum": lambda v: v / 255 if v.max() > 10 else v,
    "branch on a minimum": lambda v: v + 1 if (v < 0).any() else v,
}
REORDERINGS = {
    "sort": lambda v: np.sort(v),
    "roll": lambda v: np.roll(v, 1, 0),
    "reversed": lambda v: v[:, ::-1],
}


@pytest.mark.parametrize("options", [{}, {"dtype": float}, {"reduce": "sum"}], ids=str)
@pytest.mark.parametrize("func", (MIXERS | REORDERINGS).values(), ids=MIXERS | REORDERINGS)
def test_a_function_that_mixes_elements_is_refused(local, func, options):
    x = dba.asarray(np.random.default_rng(0).random((6, 8)) + 1, 4)
    with pytest.raises(ValueError, match="only a tile of the array at a time"):
        values(dba.elementwise(func, x, **options))


@pytest.mark.parametrize("func", MIXERS.values(), ids=MIXERS)
def test_mixing_is_seen_in_chunks_of_one_element(local, func):
    with pytest.raises(ValueError, match="only a tile of the array at a time"):
        values(dba.elementwise(func, dba.asarray(np.array([[1.0, 2], [3, 4]]), 1)))


@pytest.mark.parametrize("dtype", ["u1", "i8", "f4"])
def test_mixing_is_seen_though_each_chunk_has_only_one_value_beside_zero(local, dtype):
    x = dba.asarray(np.array([0, 0, 2, 0, 8, 0], dtype), 3)
    with pytest.raises(ValueError, match="only a tile of the array at a time"):
        values(dba.elementwise(lambda v: v / (v.max() + 1e-9), x))


def test_the_advice_for_mixing_works(local):
    x = dba.asarray(np.arange(6.0), 4)
    centred = dba.elementwise(lambda v, m: v - m, x, x.mean())
    assert values(centred).tolist() == [-2.5, -1.5, -0.5, 0.5, 1.5, 2.5]


def guarded_root(v):
    if v.min() < 0 or (v > 100).sum():
        raise ValueError("out of range")
    return np.sqrt(v)


def root_by_iteration(v):
    root = v + 1
    while abs(root * root - v).max() > 1e-6:
        root = (root + v / root) / 2
    return root


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("backend", ["host"], indirect=True)
@pytest.mark.parametrize(
    "func",
    [
        guarded_root,
        root_by_iteration,
        lambda v: np.stack([v, 2 - v]).mean(0),
        lambda v: np.interp(v, [0, 200], [5, 7]),
        lambda v: np.arange(101.0)[::-1][v.astype(int)],
        lambda v: v * np.array([0.3, 0.6, 0.1, 0.2, 0.5]),
    ],
)
def test_a_function_may_reduce_as_long_as_each_element_stands_alone(local, func):
    a = np.vstack([np.linspace(1, 100, 20).reshape(4, 5), np.full((4, 5), 100)])
    found = dba.elementwise(func, dba.asarray(a, (4, 5)), dtype=float)
    np.testing.assert_allclose(values(found), func(a), rtol=1e-6)


@pytest.mark.parametrize("backend", ["host"], indirect=True)
def test_a_result_is_not_cut_to_the_dtype_of_the_sample(local):
    with pytest.raises(TypeError, match="pass dtype='complex128'"):
        values(dba.elementwise(np.emath.sqrt, np.array([4.0, -4.0])))
    factor = 2
    scaled = dba.elementwise(lambda v: v * factor, np.arange(3))
    factor = 0.5
    with pytest.raises(TypeError, match="pass dtype='float64'"):
        values(scaled)


def test_blocks_that_are_transposed_in_place_are_not_paired(local):
    a = np.arange(36.0).reshape(6, 6)
    x = dba.asarray(a, 3)
    turned = x.map_blocks(np.transpose, axes=(1, 0))
    expected = a * a.reshape(2, 3, 2, 3).transpose(0, 3, 2, 1).reshape(6, 6)
    assert values(dba.elementwise(np.multiply, x, turned, reduce="sum")) == expected.sum()


def test_the_array_behind_two_transposes_is_not_fused_away(local):
    a = np.arange(64.0).reshape(4, 4, 4)
    x = dba.asarray(a, 2) * 2 + 1
    b, orders = a * 2 + 1, [(1, 0, 2), (2, 1, 0)]
    found = dba.elementwise(np.multiply, *map(x.transpose, orders), reduce="sum")
    assert values(found) == np.multiply(*map(b.transpose, orders)).sum()


@pytest.mark.filterwarnings("ignore:elementwise runs")
@pytest.mark.parametrize("wrap", [lambda func: func, untraceable], ids=["kernel", "tiles"])
@pytest.mark.parametrize("reduce", ["prod", "nanprod"])
@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        (np.array([3, 0, 2.0**900, 2.0**900]), 0),
        (np.array([2.0**-1000, 3, 2.0**900, -(2.0**900)]), -3 * 2.0**800),
        (np.array([2.0**1000, 5j, 2.0**-700, 2.0**-700]), 5j * 2.0**-400),
        (np.array([2.0**-120, 3, 2.0**100, 2.0**100], "f4"), 3 * 2.0**80),
        (np.array([2.0**-900, 2.0**-900, 2, -np.inf]), -np.inf),
    ],
)
def test_a_product_is_right_though_a_chunks_is_out_of_range(local, wrap, reduce, factors, expected):
    found = values(dba.elementwise(wrap(lambda v: v), dba.asarray(factors, 2), reduce=reduce))
    assert (found, found.dtype) == (expected, factors.dtype)
