"""Unchanged programs through the fuser, against the same tasks as Dask made them."""

import functools

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_devbuf.array as dba
from tests.fusion.rig import compute, make_fuser, outcome, run, task_of
from tests.kernels.rig import REAL_DTYPES, assert_identical
from tests.kernels.strategies import evaluate, expressions, operands, shapes
from tests.support import DEVICES, examples, on_host

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

RANDOM = np.random.default_rng(0)
Y = RANDOM.random((60, 70))
X = np.where(RANDOM.random(Y.shape) < 0.1, np.nan, Y * 2 + RANDOM.random(Y.shape))
X[:, 3] = np.nan


def labelled(x):
    return pytest.importorskip("xarray").DataArray(x, dims=("time", "cell"))


def masked_assignment(x, y):
    y = y * 2
    y[y > 1] = 0
    return y


PROGRAMS = {
    "chain": lambda x, y: ((y * 2 + 1) * y - y * 0.3).sum(),
    "std": lambda x, y: y.std(),
    "zscore": lambda x, y: (y - y.mean(0)) / y.std(0),
    "zscore of all": lambda x, y: (y - y.mean()) / y.std(),
    "arc": lambda x, y: da.arcsin(da.sqrt(da.sin(y / 2) ** 2 * da.cos(1 - y))).mean(),
    "extremes": lambda x, y: da.nanmax(x, 0) - da.nanmin(x, 0) + y.max(0) * y.min(),
    "tests": lambda x, y: (x > 2.9).any(1) | da.isclose(x, y, atol=2).all(1),
    "counts": lambda x, y: da.count_nonzero(x > 1, axis=1) + (y * 3).astype("i1").prod(1),
    "transposed": lambda x, y: ((y[:, :60] * 2).T + y[:, :60]).sum(0),
    "assignment": masked_assignment,
    "complex": lambda x, y: (y + 1j * y**2).var(0) + abs((y * 1j).mean(0)),
    "integers": lambda x, y: (y * 255).astype("u1").std(1, ddof=1),
    "average": lambda x, y: da.average(da.nan_to_num(x), weights=y, axis=0),
    "xarray mean": lambda x, y: labelled(x).mean("time").data,
    "xarray std": lambda x, y: labelled(x).std("cell").data,
    "xarray sum": lambda x, y: (labelled(x).sum("time") / labelled(x).count("time")).data,
    "xarray clean": lambda x, y: labelled(x).where(labelled(y) > 0.2).fillna(0).clip(0.1, 0.9).data,
    "xarray corr": lambda x, y: (
        pytest.importorskip("xarray").corr(labelled(x), labelled(y), "time").data
    ),
    "xarray coarsen": lambda x, y: labelled(x).coarsen(time=2, cell=5).mean().data,
    "xarray rolling": lambda x, y: labelled(y).rolling(time=5).mean().data,
    "select": lambda x, y: da.select([x < 1, y < 0.5], [y * 2, (x > 2).astype("f4")], -1),
    "einsum": lambda x, y: da.einsum("ij,ji,j->i", y * 2, y.T, y[0]),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_ordinary_programs_are_compiled_whole_and_give_dasks_values(program):
    result = program(da.from_array(X, (30, 35)), da.from_array(Y, (30, 35)))
    found, figures = compute(result)
    np.testing.assert_allclose(found, result.compute(scheduler="sync"), 1e-12, 1e-13, strict=True)
    assert figures["tasks"] >= 4
    assert figures["unfused"] == {}


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
@pytest.mark.parametrize("name", ["chain", "zscore", "extremes", "xarray std", "transposed"])
def test_device_chunks_are_compiled_too(scheduler, name):
    result = dba.to_host(PROGRAMS[name](dba.asarray(X, (30, 70)), dba.asarray(Y, (30, 70))))
    found, figures = compute(result, scheduler=scheduler)
    np.testing.assert_allclose(on_host(found), result.compute(scheduler="sync"), 1e-12, 1e-13)
    assert figures["tasks"] >= 2
    assert figures["unfused"] == {}


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
def test_complex_nans_are_skipped_as_the_devices_library_skips_them(scheduler):
    x = dba.asarray(np.array([complex(np.nan, 1), 2 + 3j, 4j]))
    result = dba.to_host(da.nansum(x, axis=0, keepdims=True))
    assert_identical(compute(result, scheduler=scheduler)[0], result.compute(scheduler="sync"))


@settings(max_examples=examples(100))
@given(st.data(), shapes(), expressions(2))
def test_random_tasks_give_the_same_bits_or_the_same_error(data, shape, tree):
    dtypes = [*REAL_DTYPES, "f2", ">f8"]
    arrays = [data.draw(operands(shape, dtypes, broadcast=True)).array for _ in range(2)]
    expected = outcome(lambda: evaluate(tree, *arrays))
    found = outcome(lambda: run(task_of(tree), a=arrays[0], b=arrays[1])[0])
    if type(expected) is tuple:
        assert found == expected
    else:
        assert_identical(found, expected)
        assert found.flags.c_contiguous == expected.flags.c_contiguous


@pytest.mark.parametrize("reduction", ["sum", "mean", "var", "nansum", "nanmean", "nanvar", "max"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_reductions_of_special_values_are_dasks(reduction, dtype):
    large = np.finfo(dtype).max / 100
    columns = [[np.inf, 1], [np.inf, -np.inf], [np.nan, np.nan], [np.nan, -np.inf], [-0.0, -0.0]]
    columns += [[large, -large], [np.nan, 2], [7, 7]]
    x = da.from_array(np.tile(np.array(columns, dtype).T, (12, 1)), (4, -1))
    result = getattr(da, reduction)(x, axis=0)
    assert_identical(compute(result)[0], result.compute(scheduler="sync"))


def test_small_chunks_are_left_alone_and_counted():
    for length, tasks, unfused in [(100, 0, {"small chunks": 2}), (2**17, 2, {})]:
        x = da.from_array(np.ones(2 * length), length)
        found, figures = compute(x * 2 + 1, fuse=True)
        assert (found == 3).all()
        assert (figures["tasks"], figures["unfused"]) == (tasks, unfused)


def test_a_lone_reduction_is_left_alone_and_counted_only_if_its_chunk_is_small():
    step = task_of((functools.partial(np.sum, axis=(0,), keepdims=True), "a"))
    for length, tasks, unfused in [(100, 0, {"small chunks": 1}), (2**17, 1, {})]:
        fuser = make_fuser(fuse=True)
        assert fuser.run(step, {"a": np.ones(length)}).tolist() == [length]
        figures = fuser.tally.figures()
        assert (figures["tasks"], figures["unfused"]) == (tasks, unfused)


def test_with_fuse_off_nothing_is_compiled_or_counted():
    found, figures = compute(da.from_array(Y, 30).map_blocks(np.sort) * 2, fuse=False)
    assert found.shape == Y.shape
    assert figures == {"tasks": 0, "compiled": 0, "compile_seconds": 0, "unfused": {}}


REASONS = {
    "unknown step sort": lambda y: y.map_blocks(np.sort, dtype=float),
    "dtype float16": lambda y: y.astype("f2") * 2,
    "dtype datetime64": lambda y: da.from_array(np.zeros(4, "M8[s]")) + np.timedelta64(1, "s"),
    "chunks of type MaskedArray": lambda y: da.from_array(np.ma.masked_less(Y, 0.5)) * 2,
    "a product of floats": lambda y: (y + 0.5).prod(0),
    "this moment of complex128": lambda y: da.moment(y + 1j, 3),
    "unknown step cumsum": lambda y: y.cumsum(0),
    "a product that is not a weighted sum": lambda y: da.einsum("ij,kj->ik", y, y),
    "these arguments of einsum": lambda y: da.einsum(
        "ij,ij->i", *[(y * 255).astype("u1")] * 2, dtype=np.dtype("f8")
    ),
    "function modf": lambda y: da.modf(y * 9)[0],
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_is_not_compiled_gives_dasks_values_and_its_reason(reason):
    result = REASONS[reason](da.from_array(Y, 35))
    found, figures = compute(result)
    expected = result.compute(scheduler="sync")
    assert type(found) is type(expected)
    if expected.dtype.kind == "M":
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        np.testing.assert_allclose(found, expected, 1e-12, strict=True)
    assert reason in figures["unfused"]


def test_seterr_raise_is_honoured():
    x = 1 / da.from_array(np.arange(4.0)) + 1
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        compute(x)
    with np.errstate(under="raise", divide="ignore"):
        assert compute(x)[1]["unfused"] == {"np.seterr": 1}
