"""The accessor, and the labels of what `elementwise` is given."""

import functools

import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import device_of
from tests.support import values

xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")
pytest.importorskip("dask_devbuf.xarray")

GRID = np.random.default_rng(0).random((6, 6))
SQUARE = xr.DataArray(GRID, coords={"y": np.arange(6), "x": np.arange(6) * 10})


def dataset():
    data = xr.Dataset(
        {
            "t": (("time", "x"), GRID, {"units": "K"}),
            "station": ("x", list("abcdef")),
            "seen": ("time", pd.date_range("2001", periods=6).values),
            "crs": ((), 4326),
        },
        {"time": pd.date_range("2000", periods=6), "height": ("x", np.arange(6.0))},
        {"title": "Stations"},
    )
    data.t.encoding["scale_factor"] = 0.01
    data.encoding["source"] = "stations.nc"
    return data


def chunk_type(array):
    return type(array.data.to_delayed().flat[0].compute())


def device_type():
    return device_of(db.get_device_scheduler()).backend.array_type


@pytest.mark.parametrize("chunked", [False, True])
def test_a_dataset_goes_to_the_device_and_comes_back_the_same(local, chunked):
    given = dataset().chunk(time=2) if chunked else dataset()
    moved = given.devbuf.to_device()
    assert chunk_type(moved.t) is type(moved.t.data._meta) is device_type()
    assert moved.indexes["time"].equals(given.indexes["time"])
    for name in ("station", "seen", "height"):
        assert moved[name].data is given[name].data
    for back in (moved.devbuf.to_host().compute(), moved.compute().devbuf.to_host()):
        xr.testing.assert_identical(back, dataset())
        assert (back.encoding, back.t.encoding) == (given.encoding, given.t.encoding)
    xr.testing.assert_identical(given.compute(), dataset())


def test_a_file_is_not_read_until_it_is_computed(local, tmp_path):
    zarr = pytest.importorskip("zarr")
    encoding = {"t": {"chunks": (2, 6)}}
    SQUARE.to_dataset(name="t").to_zarr(tmp_path, encoding=encoding, consolidated=False)
    moved = xr.open_zarr(tmp_path, chunks=None, consolidated=False).devbuf.to_device()
    zarr.open_array(tmp_path / "t")[:] = -GRID
    np.testing.assert_array_equal(moved.t, -GRID)


def test_rechunk_goes_by_name_and_keeps_the_variables_in_step(local):
    given = dataset().chunk(time=2, x=3)
    result = given.devbuf.rechunk(time=-1, x=2)
    assert dict(result.chunksizes) == {"time": (6,), "x": (2, 2, 2)}
    assert chunk_type(result.t) is device_type()
    assert given.t.devbuf.rechunk({"x": 1}).chunks == ((2, 2, 2), (1,) * 6)
    xr.testing.assert_identical(result.devbuf.to_host().compute(), dataset())


def test_stencil_takes_depth_and_boundary_by_name(local):
    array = SQUARE.assign_attrs(units="K").chunk(3)
    result = array.devbuf.stencil(
        lambda tile: np.roll(tile, 1, axis=1), {"x": 1}, steps=2, boundary={"x": "periodic"}
    )
    xr.testing.assert_identical(result.devbuf.to_host().compute(), array.roll(x=2).compute())


def test_an_unknown_dimension_is_named(local):
    with pytest.raises(ValueError, match="no dimension 'z', only 'y', 'x'"):
        SQUARE.devbuf.rechunk(z=2)
    with pytest.raises(ValueError, match="no dimension 'z'"):
        SQUARE.devbuf.stencil(abs, {"z": 1})


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    "other", [SQUARE.T, SQUARE.y, SQUARE.x, SQUARE.mean(), SQUARE.variable.T], ids=range(5)
)
def test_elementwise_lines_arrays_up_by_name(local, other, chunked):
    array = SQUARE.chunk(4) if chunked else SQUARE
    found = values(dba.elementwise(np.subtract, array, other))
    np.testing.assert_array_equal(found, (SQUARE - other).values)


@pytest.mark.parametrize("other", [SQUARE.sortby("x", ascending=False), SQUARE.variable[:, :1]])
def test_elementwise_refuses_labels_that_differ(local, other):
    with pytest.raises(ValueError, match=r"dimension 'x': call xarray\.align"):
        dba.elementwise(np.subtract, SQUARE, other)


def test_a_dataset_is_not_taken_for_an_array(local):
    with pytest.raises(TypeError, match="pick a variable"):
        dba.asarray(dataset())


def test_dates_that_were_put_on_the_device_come_back(local):
    dates = xr.DataArray(pd.date_range("2001", periods=3).values, dims="time")
    back = dates.copy(data=dba.asarray(dates.values)).devbuf.to_host().compute()
    assert type(back.data) is np.ndarray
    xr.testing.assert_identical(back, dates)


def test_a_datasets_stencil_takes_its_fields_and_options_by_name(local):
    def step(heat, source, x):
        return {"heat": np.roll(heat, 1, 1) + source * x, "source": source + 1}

    data = xr.Dataset(
        {"heat": (("y", "x"), GRID, {"units": "K"}), "source": ("y", GRID[0]), "name": "plate"},
        {"x": np.arange(6) * 10},
    )
    result = data.chunk(x=2).devbuf.stencil(step, {"x": 1}, steps=2, boundary={"heat": {"x": 0}})
    expected = data.copy()
    for _ in range(2):
        heat = expected.heat.shift(x=1, fill_value=0) + expected.source * expected.x
        expected["heat"], expected["source"] = heat.assign_attrs(units="K"), expected.source + 1
    xr.testing.assert_identical(result.devbuf.to_host().compute(), expected)


def test_a_datasets_fields_line_up_whatever_the_order_of_their_dimensions(local):
    data = xr.Dataset({"a": (("y", "x"), GRID), "b": (("x", "y"), 2 * GRID)})
    result = data.devbuf.stencil(lambda **tiles: {"b": tiles["a"] + tiles["b"]}, 0)
    xr.testing.assert_identical(result.devbuf.to_host().b.compute(), (data.b + data.a).rename("b"))
    with pytest.raises(ValueError, match="there is no dimension 'z'"):
        data.devbuf.stencil(lambda a: {"a": a}, {"z": 1})


def test_a_datasets_fields_depend_on_neither_a_partials_keywords_nor_the_parameters_order(local):
    def step(b, a, scale):
        return {"a": np.roll(a, 1, 0) * scale}

    data = xr.Dataset({"a": (("y", "x"), GRID), "b": (("x", "y"), GRID), "scale": 0.5})
    result = data.devbuf.stencil(functools.partial(step, scale=3), 1, boundary="periodic")
    xr.testing.assert_identical(result.devbuf.to_host().a.compute(), data.a.roll(y=1) * 3)


def test_units_go_to_the_device_and_back(local):
    units = pytest.importorskip("pint").UnitRegistry(force_ndarray_like=True)
    hours, minutes = (xr.DataArray(units.Quantity(GRID, unit)) for unit in ("hour", "minute"))
    total = hours.devbuf.to_device() + minutes.devbuf.rechunk(dim_0=2)
    found = total.devbuf.to_host().compute().data
    assert type(found.magnitude) is np.ndarray
    np.testing.assert_allclose(found.m_as("minute"), 61 * GRID)
    with pytest.raises(TypeError, match="units"):
        hours.devbuf.stencil(np.negative, 1)
