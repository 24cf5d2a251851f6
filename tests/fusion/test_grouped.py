"""flox's grouped reductions of a chunk give the values of its own engines."""

import dask.array as da
import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._fusion.libraries import grouped
from tests.fusion.rig import fusing, make_fuser

flox = pytest.importorskip("flox")

RANDOM = np.random.default_rng(0)
#: In each, a group is missing from the first chunk or from all.
LABELS = {
    "in turn": np.arange(24) % 4,
    "in runs": np.arange(24) // 5,
    "at random, some in no group": RANDOM.choice([0, 1, 3, np.nan], 24),
}
NAMES = ["sum", "nansum", "mean", "nanmean", "min", "nanmin", "max", "nanmax", "count", "nanprod"]


def sample(dtype):
    data = (RANDOM.random((3, 24)) * 4).astype(dtype)
    if data.dtype.kind == "f":
        data[0], data[1, ::5] = np.nan, np.nan
    return data


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("large", [1, 1000], ids=["one by one", "together"])
@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("name", NAMES)
def test_groups_are_reduced_where_the_chunk_is(backend, monkeypatch, name, dtype, large):
    monkeypatch.setattr(grouped, "LARGE_GROUP", large)
    data, fuser = sample(dtype), make_fuser("always", db.get_device_scheduler())
    options = {"func": name, "expected_groups": np.arange(5), "fill_value": 7}
    for labels in LABELS.values():
        stock, _ = flox.groupby_reduce(da.from_array(data, (3, 12)), labels, **options)
        ours, _ = flox.groupby_reduce(dba.asarray(data, (3, 12)), labels, **options)
        with fusing(fuser):
            found = dba.to_host(ours).compute(scheduler="sync")
        np.testing.assert_allclose(found, stock.compute(scheduler="sync"), rtol=1e-6, strict=True)
    assert fuser.host_steps() == {}
    assert fuser.tally.figures()["tasks"] or (name, dtype) == ("count", "u1")


@pytest.mark.parametrize("chunks", [(3, 12), (2, 3)], ids=["at once", "in stages"])
def test_partial_sums_are_merged_without_stacking_them(backend, monkeypatch, chunks):
    data, labels = RANDOM.random((3, 24)), LABELS["in turn"]
    ours, _ = flox.groupby_reduce(
        dba.asarray(data, chunks), labels, func="nanmean", method="map-reduce"
    )
    fuser = make_fuser("always", db.get_device_scheduler())
    monkeypatch.delattr("flox.dask._conc2")
    with fusing(fuser):
        found = dba.to_host(ours).compute(scheduler="sync")
    np.testing.assert_allclose(found, data.reshape(3, 6, 4).mean(axis=1))


def test_a_long_float32_mean_is_exact_with_no_kernel_too(backend):
    data, labels = (280 + RANDOM.random((400_000, 2))).astype("f4"), np.arange(400_000) % 2
    ours, _ = flox.groupby_reduce(dba.asarray(data).T, labels, func="mean")
    expected = data.reshape(-1, 2, 2).mean(axis=0, dtype=float).T
    np.testing.assert_allclose(dba.to_host(ours).compute(scheduler="sync"), expected, rtol=1e-6)
