"""A stencil whose values would depend on the tiles is refused, and no other is."""

import itertools
import pickle

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from scipy import ndimage, signal

import dask_devbuf.array as dba
from dask_devbuf.array._stencil import tiles
from tests.array.stencils import untraced
from tests.support import values

DATA = np.random.default_rng(0).random((24, 30))
GRID = da.from_array(DATA, (12, 10))
LARGE = da.ones((1000, 1000), chunks=500)
both_ways = pytest.mark.parametrize(
    "way", [lambda func: func, untraced], ids=["traced", "untraced"]
)
on_the_host = pytest.mark.parametrize("backend", ["host"], indirect=True)


def zeroing(index):
    def func(a):
        a[index] = 0
        return a

    return func


BY_TILE = {
    "maximum": lambda a: a - a.max(),
    "mean of rows": lambda a: a - a.mean(axis=1, keepdims=True),
    "deviation": lambda a: a / a.std(),
    "scan": lambda a: np.cumsum(a, axis=0),
    "sort": lambda a: np.sort(a, axis=1),
    "transform": lambda a: np.fft.fft(a).real,
    "reversal": lambda a: a[::-1],
    "length": lambda a: a / len(a),
    "ratio of sides": lambda a: a * (a.shape[0] / a.shape[1]),
    "branch on size": lambda a: a + 1 if len(a) < 200 else a + 2,
    "ramp": lambda a: a + np.arange(a.shape[1]),
    "near position": zeroing(np.s_[5:9]),
    "far position": zeroing(np.s_[300:310]),
    "parity": zeroing(np.s_[:, ::2]),
    "labels": lambda a: ndimage.label(a > 0.5)[0],
    "one seed for all tiles": lambda a: a + np.random.default_rng(1).random(a.shape),
}


@both_ways
@pytest.mark.parametrize("name", BY_TILE)
def test_a_function_of_its_tile_is_refused_at_the_call(way, name):
    with pytest.raises(ValueError, match="tile"):
        dba.stencil(way(BY_TILE[name]), LARGE, 1)


@both_ways
def test_a_function_that_counts_its_calls_is_refused(way):
    calls = itertools.count()
    with pytest.raises(ValueError, match="use a scalar field"):
        dba.stencil(way(lambda a: a + next(calls)), GRID, 1)


class Clock:
    time = 0

    def __call__(self, a):
        self.time += 1
        return a + (self.time > 500)


def forced_later(kind):
    count, held, array, series = 0, {"time": 0.0}, np.zeros(1), iter([0] * 500 + [1])

    def by_closure(a):
        nonlocal count
        count += 1
        return a + (count > 500)

    def by_dict(a):
        held["time"] += 0.01
        return a + (held["time"] > 5)

    def by_array(a):
        array[0] += 1
        return a + (array[0] > 500)

    funcs = {"closure": by_closure, "dict": by_dict, "array": by_array, "object": Clock()}
    return (funcs | {"method": Clock().__call__, "iterator": lambda a: a + next(series)})[kind]


@both_ways
@pytest.mark.parametrize("dtype", [None, float])
@pytest.mark.parametrize("kind", ["closure", "dict", "array", "object", "method", "iterator"])
def test_a_clock_that_shows_only_after_many_steps_is_refused(local, way, kind, dtype):
    with pytest.raises(ValueError, match="use a scalar field"):
        values(dba.stencil(way(forced_later(kind)), GRID, 1, steps=2, dtype=dtype))


@both_ways
def test_a_function_may_fill_a_cache_and_keep_a_log(local, way):
    cache, log = {"factor": 0}, []

    def doubled(a):
        cache["factor"] = 2
        log.append(len(log))
        return a * cache["factor"]

    np.testing.assert_array_equal(values(dba.stencil(way(doubled), GRID, 1)), 2 * DATA)


@on_the_host
@both_ways
@pytest.mark.parametrize("name", ["mean of rows", "sort", "transform", "ramp", "parity"])
def test_a_function_may_use_all_of_an_axis_that_is_whole(local, way, name):
    result = dba.stencil(way(BY_TILE[name]), GRID.rechunk((5, -1)), (1, 0))
    np.testing.assert_allclose(values(result), BY_TILE[name](DATA.copy()), atol=1e-12)


@both_ways
def test_a_reduction_that_only_guards_is_allowed(local, way):
    def doubled(a):
        if a.min() < 0:
            raise ValueError
        return 2 * a

    np.testing.assert_array_equal(values(dba.stencil(way(doubled), GRID, 1)), 2 * DATA)


@both_ways
@pytest.mark.parametrize("boundary", ["none", {0: 0, 1: ("none", 0)}])
def test_a_roll_over_an_edge_with_no_boundary_is_refused(way, boundary):
    with pytest.raises(ValueError, match=r"edge of axis 1.*boundary='periodic'"):
        dba.stencil(way(lambda a: np.roll(a, 1, 1)), GRID, 1, boundary=boundary)


@both_ways
def test_a_roll_whose_wrapped_cells_are_overwritten_is_allowed(local, way):
    def func(a):
        return zeroing(np.s_[:1])(np.roll(a, 1, 0))

    result = dba.stencil(way(func), GRID, 1, steps=2, boundary="none")
    np.testing.assert_array_equal(values(result), func(func(DATA)))


@on_the_host
def test_a_one_sided_formula_has_room_at_an_edge_even_in_a_small_pool(local, monkeypatch):
    def slope(a):
        return np.gradient(a, axis=0, edge_order=2)

    monkeypatch.setattr(tiles, "POOL_SHARE", 1e-12)
    result = dba.stencil(slope, GRID[:, :2], (1, 0), boundary="none")
    np.testing.assert_array_equal(values(result), slope(DATA[:, :2]))


def dilated(mask):
    return ndimage.binary_dilation(mask, iterations=2)


#: Each reads so many cells away, in an array of this dtype.
FILTERS = {
    "running sum": (lambda a: ndimage.uniform_filter(a, 5), 2, "f4"),
    "transform": (lambda a: signal.fftconvolve(a, np.ones((5, 5), "f4"), "same"), 2, "f4"),
    "thin tail": (lambda a: ndimage.gaussian_filter(a, 0.5, truncate=6), 3, "f8"),
    "median": (lambda a: ndimage.median_filter(a, (1, 5)), 2, "u1"),
    "maximum": (lambda a: ndimage.maximum_filter(a, (5, 1)), 2, "i4"),
    "closing": (ndimage.binary_closing, 2, "?"),
    "erosion": (lambda a: ndimage.binary_erosion(a, iterations=2), 2, "?"),
    "count": (lambda a: ndimage.convolve(a.astype(int), np.ones((5, 5), int)) == 12, 2, "?"),
    "threshold": (lambda a: dilated((a > 290) & (a < 300)), 2, "f8"),
    "one label": (lambda a: dilated(a == 77), 2, "i2"),
    "ties": (lambda a: a > ndimage.uniform_filter(a.astype(float), 5), 2, "u1"),
    "truncation": (lambda a: signal.fftconvolve(a, np.ones((5, 5)), "same").astype(int), 2, "f8"),
    "noisy": (lambda a: ndimage.uniform_filter(a, 5) + np.random.normal(size=a.shape), 2, "f8"),
}


@pytest.mark.parametrize("name", FILTERS)
def test_a_filter_that_is_not_traced_needs_its_depth_and_no_more(name):
    func, reach, dtype = FILTERS[name]
    dba.stencil(func, GRID.astype(dtype), reach)
    with pytest.raises(ValueError, match=f"depth (is|of) {reach - 1} on axis"):
        dba.stencil(func, GRID.astype(dtype), reach - 1)


def test_each_axis_each_field_and_each_dtype_is_probed():
    def step(u, rate):
        return {"u": u + ndimage.maximum_filter1d(rate, 5)}

    def wider_in_floats(a):
        return ndimage.maximum_filter(a, 3 if a.dtype.kind == "i" else 5) / 2

    dba.stencil(step, {"u": GRID, "rate": DATA[0]}, (0, 2))
    with pytest.raises(ValueError, match="depth is 1 on axis 1, but func reads at least 2"):
        dba.stencil(step, {"u": GRID, "rate": DATA[0]}, (2, 1))
    dba.stencil(wider_in_floats, GRID.astype(int), 1)
    with pytest.raises(ValueError, match="depth is 1"):
        dba.stencil(wider_in_floats, GRID.astype(int), 1, steps=2)


def test_with_a_dtype_the_workers_probe_on_their_own_arrays(local):
    kind = type(dba.asarray(DATA)._meta)

    def func(a):
        assert type(a) is kind
        return np.roll(a, 2, 0)

    result = dba.stencil(func, GRID, 2, boundary="periodic", dtype=float)
    np.testing.assert_array_equal(values(result), np.roll(DATA, 2, 0))
    result = dba.stencil(func, GRID, 1, boundary="periodic", dtype=float)
    with pytest.raises(ValueError, match="depth is 1 on axis 0"):
        values(result)


def test_a_dependence_on_the_tile_for_some_values_is_refused_if_the_data_reaches_them(local):
    func = untraced(lambda a: a / max(a.max(), 50))
    np.testing.assert_array_equal(values(dba.stencil(func, GRID, 1)), DATA / 50)
    with pytest.raises(ValueError, match="all of its tile"):
        values(dba.stencil(func, GRID * 99, 1))


@on_the_host
@pytest.mark.parametrize("speed", [DATA, 0.9], ids=["a field", "a scalar"])
def test_a_reach_that_a_field_sets_is_judged_on_the_real_data(local, speed):
    def advect(u, speed):
        cells = np.indices(u.shape) - speed
        return {"u": ndimage.map_coordinates(u, cells, order=1, mode="nearest")}

    found = dba.stencil(advect, {"u": GRID, "speed": speed}, 1, boundary="nearest")["u"]
    np.testing.assert_allclose(values(found), advect(DATA, speed)["u"])
    with pytest.raises(ValueError, match="depth is 1"):
        values(dba.stencil(advect, {"u": GRID, "speed": 3 * speed}, 1)["u"])


@on_the_host
def test_a_function_may_rely_on_a_coordinate_that_rises(local):
    def shift(u, x):
        return {"u": np.interp(x - 0.4, x, u)}

    u, x = DATA[0], np.arange(30.0)
    found = dba.stencil(shift, {"u": GRID[0], "x": x}, 1, boundary="none")["u"]
    np.testing.assert_array_equal(values(found), shift(u, x)["u"])


@on_the_host
def test_a_function_that_takes_only_square_tiles_is_refused(local):
    with pytest.raises(ValueError, match="a certain shape"):
        values(dba.stencil(untraced(lambda a: a + a.T), GRID[:20, :20].rechunk(10), 1))


@on_the_host
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_each_chunk_step_and_call_draws_numbers_of_its_own(local, make):
    def as_on_a_cluster(graph, keys, **options):
        tasks = dict(graph.__dask_graph__()).items()
        return dask.get({key: pickle.loads(cloudpickle.dumps(task)) for key, task in tasks}, keys)

    def draws():
        held = {"generator": make(7)}

        def step(now, before):
            return {"now": held["generator"].uniform(size=now.shape), "before": now}

        fields = dict.fromkeys(["now", "before"], da.zeros(40, chunks=20))
        dtype = dict.fromkeys(fields, float)
        calls = [dba.stencil(step, fields, 1, steps=2, dtype=dtype) for _ in range(2)]
        found = [x for call in calls for x in call.values()]
        return np.concatenate(dask.compute(*found, scheduler=as_on_a_cluster))

    assert len(set(draws())) == 160
    np.testing.assert_array_equal(draws(), draws())


@on_the_host
def test_neighbouring_chunks_see_the_same_draws(local):
    def kept(u, before, shifted):
        return {"u": np.random.uniform(size=u.shape), "before": u, "shifted": np.roll(u, 1)}

    fields = dict.fromkeys(["u", "before", "shifted"], da.zeros(80, chunks=40))
    (found,) = dask.compute(dba.stencil(kept, fields, 1, steps=2, boundary="periodic"))
    np.testing.assert_array_equal(found["shifted"], np.roll(found["before"], 1))


SQUARE = xr.DataArray(DATA[:6, :6], dims=("y", "x"))
CONSTANTS = {
    "column": SQUARE.isel(x=0),
    "row": SQUARE.isel(y=0),
    "transposed": SQUARE.T,
    "chunked and transposed": SQUARE.T.chunk(4),
    "variable": SQUARE.isel(x=0).variable,
    "scalar": SQUARE[0, 0],
}


def scale(u, factor):
    return {"u": u * factor}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("name", CONSTANTS)
def test_a_labelled_constant_comes_back_lined_up_with_the_other_fields(local, name, steps):
    factor = CONSTANTS[name]
    first = dba.stencil(scale, {"u": SQUARE, "factor": factor}, 1, steps=steps)
    expected = SQUARE * factor ** (steps + 1)
    np.testing.assert_allclose(values(dba.stencil(scale, first, 1)["u"]), expected)


def test_a_labelled_vector_beside_a_plain_square_is_refused(local):
    row = CONSTANTS["row"]
    with pytest.raises(ValueError, match="unclear on which of its axes 'factor' lies"):
        dba.stencil(scale, {"u": SQUARE.values, "factor": row}, 1)
    found = dba.stencil(scale, {"u": DATA[:, :6], "factor": row}, 1)["u"]
    np.testing.assert_array_equal(values(found), DATA[:, :6] * row.values)


def test_an_axis_that_is_named_twice_is_refused():
    with pytest.raises(ValueError, match="names an axis twice"):
        dba.stencil(abs, GRID, 1, boundary={1: 0, -1: "periodic"})


@on_the_host
@pytest.mark.parametrize("dtype", [None, float])
def test_a_mask_is_refused_whether_it_is_returned_or_assigned(local, dtype):
    weights = np.ma.masked_less(DATA[0], 0.5)

    def in_place(a):
        a *= weights
        return a

    rows = GRID.rechunk((5, -1))
    for func in (lambda a: np.ma.masked_less(a, 0.5), lambda a: a * weights, in_place):
        with pytest.raises(TypeError, match=r"func.* has masked elements"):
            values(dba.stencil(func, rows, (1, 0), dtype=dtype))
    result = dba.stencil(lambda a: a * weights.filled(0), rows, (1, 0), dtype=dtype)
    np.testing.assert_array_equal(values(result), DATA * weights.filled(0))


@on_the_host
@pytest.mark.parametrize("dtype", [None, float])
def test_units_are_refused_whether_they_are_returned_or_assigned(local, dtype):
    quantity = pytest.importorskip("pint").Quantity
    length = quantity(2.0, "km")

    def assigned(a):
        a[1:] = length * a[:-1]
        return a

    for func in (lambda a: quantity(a, "km"), lambda a: a * length, assigned):
        with pytest.raises(TypeError, match=r"func.* cannot hold a quantity's units"):
            values(dba.stencil(func, GRID, 1, dtype=dtype))
    result = dba.stencil(lambda a: a * length.m_as("m"), GRID, 1, dtype=dtype)
    np.testing.assert_array_equal(values(result), DATA * 2000)


def test_a_chunk_that_is_its_own_neighbour_is_judged_whole(local):
    def step(u, k, rate):
        return {"u": np.roll(u, 1) * k * rate}

    fields = {"u": DATA[0], "k": DATA[1], "rate": 2.0}
    boundary = {"u": "periodic", "k": "reflect"}
    found = dba.stencil(untraced(step), fields, 2, boundary=boundary)["u"]
    np.testing.assert_array_equal(values(found), step(**fields)["u"])


@pytest.mark.parametrize("dtype", [float, int])
def test_a_branch_on_a_tiles_maximum_is_refused_if_one_cell_takes_it(local, dtype):
    def halved(a):
        return a if a.max() < 500 else a // 2

    a = np.zeros(2000, dtype)
    a[1500] = 10
    np.testing.assert_array_equal(values(dba.stencil(halved, dba.asarray(a, 1000), 1)), a)
    a[5] = 1000
    with pytest.raises(ValueError, match="all of its tile"):
        values(dba.stencil(halved, dba.asarray(a, 1000), 1))
