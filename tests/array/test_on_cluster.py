"""Stock dask.array and xarray on our chunks, and where our operations send their bytes."""

import dask.array as da
import numpy as np
import pytest
from distributed import futures_of, wait

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._scheduler.snapshot import snapshot
from dask_devbuf.array._pieces import assemble, pack_pieces
from tests.clusters import on_clusters
from tests.probes import sent
from tests.support import BACKENDS, eventually, on_host, values

pytestmark = on_clusters(*BACKENDS)

DATA = np.random.default_rng(0).random((12, 12))

STOCK = {
    "arithmetic": lambda x: (x + x.T) * 2 - x.mean(axis=0),
    "std": lambda x: x.std(axis=1),
    "nan reductions": lambda x: np.nanmean(np.where(x > 0.9, np.nan, x), axis=0) + np.nanstd(x),
    "argmax": lambda x: x.argmax(axis=0),
    "matmul": lambda x: x @ x.T,
    "tensordot": lambda x: np.tensordot(x, x, 1),
    "einsum": lambda x: np.einsum("ij,jk->ik", x, x),
    "ones_like": lambda x: np.ones_like(x) + np.full_like(x, 3) * x,
    "tril": np.tril,
    "concatenate": lambda x: np.stack([np.concatenate([x, x]), np.vstack([x, -x])]),
    "slices": lambda x: x[::-2, 3:9][[1, 0, 4]],
    "mask": lambda x: x[:, 0][x[:, 0] > 0.5],
    "cumsum": lambda x: x.cumsum(axis=0),
    "reshape": lambda x: x.reshape(3, 4, 12).astype("f4"),
    "rechunk": lambda x: x.rechunk((12, 2), method="tasks"),
    "map_overlap": lambda x: x.map_overlap(lambda a: a - np.roll(a, 1, 0), depth=1, boundary=0),
    "pad": lambda x: np.pad(x, 2, mode="constant"),
    "diff": lambda x: np.diff(np.roll(x, 2, 1), axis=0).clip(0, 0.5),
    "fft": lambda x: abs(da.fft.rfft(x.rechunk((5, -1)))),
    "qr": lambda x: abs(da.linalg.qr(x[:, :3])[1]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STOCK)
def test_stock_operations_work_and_stay_on_the_device(client, name):
    result = STOCK[name](dba.asarray(DATA, 5)).persist()
    expected = STOCK[name](da.from_array(DATA, 5)).compute(scheduler="sync")
    np.testing.assert_allclose(values(result), expected, strict=True, atol=1e-12)
    kinds = client.gather(client.map(type, futures_of(result)))
    assert set(kinds) == {client.submit(lambda: type(db.DeviceBuffer(1).array())).result()}


def test_stock_p2p_rechunk_works(client):
    np.testing.assert_array_equal(values(dba.asarray(DATA, 5).rechunk((12, 2), method="p2p")), DATA)


def test_xarray_works(client):
    xr = pytest.importorskip("xarray")

    def analyse(data):
        array = xr.DataArray(data, dims=("time", "x"), coords={"time": np.arange(12)})
        anomaly = (array - array.mean("time")) / array.std("time")
        seasons = anomaly.where(anomaly > -1).groupby(array.time % 3).mean()
        return seasons.fillna(0).sum("x") + anomaly.isel(x=0).max()

    np.testing.assert_allclose(values(analyse(dba.asarray(DATA, 5)).data), analyse(DATA))


def sent_by(client, result):
    before = sent(client)
    wait(result := result.persist())
    return result, sent(client) - before


def spread(client, array, chunks):
    """Persisted, with the chunks on the workers in turn."""
    x, workers = dba.asarray(array, chunks), sorted(client.nthreads())
    blocks = [
        client.compute(block, workers=workers[i % 2]) for i, block in enumerate(x.to_delayed().flat)
    ]
    graph = {
        (x.name + "-spread", *i): b for i, b in zip(np.ndindex(x.numblocks), blocks, strict=True)
    }
    wait(x := da.Array(graph, x.name + "-spread", x.chunks, meta=x._meta).persist())
    return x


@pytest.mark.parametrize("persisted", [True, False], ids=["persisted", "lazy"])
@pytest.mark.parametrize("rows", [50, 300])
def test_rechunk_sends_each_byte_at_most_once(client, persisted, rows):
    array = np.random.default_rng(rows).random((600, 600))
    x = spread(client, array, (rows, -1)) if persisted else dba.asarray(array, (rows, -1))
    result, sent = sent_by(client, dba.rechunk(x, (-1, 50)))
    assert 0 < sent <= array.nbytes * (0.51 if persisted else 1.01)
    np.testing.assert_array_equal(values(result), array)


def test_a_pack_arrives_on_the_device_so_that_no_reader_uploads_it(client):
    first, second = sorted(client.nthreads())
    whole, half = ((0, 12), (0, 12)), ((0, 12), (0, 6))
    pack = client.submit(pack_pieces, DATA.dtype, [(whole, half)], DATA, workers=[first])
    assert "direct" in client.submit(repr, pack, workers=[second]).result()
    part = client.submit(assemble, half, DATA.dtype, (), pack, workers=[second])
    np.testing.assert_array_equal(on_host(part.result()), DATA[:, :6])


@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_a_full_reduction_batches_the_chunks_that_a_worker_holds(client, reduce):
    x = spread(client, DATA, 2)
    for other, expected in ((x, DATA), (x.T, DATA.T)):
        result = dba.elementwise(np.multiply, x, other, reduce=reduce)
        assert 4 <= sum(key[0].startswith("batch") for key in result.dask) < 21
        np.testing.assert_allclose(values(result), getattr(DATA * expected, reduce)())


def test_a_stencil_sends_only_halos(client):
    array = np.random.default_rng(0).random((900, 900))
    x = spread(client, array, 300)
    result, sent = sent_by(
        client, dba.stencil(lambda a: np.roll(a, 1, 0), x, 1, steps=4, boundary="periodic")
    )
    assert 0 < sent <= 9 * 4 * 4 * 300 * 8 * 1.05
    np.testing.assert_array_equal(values(result), np.roll(array, 4, 0))


def test_a_constant_fields_halo_moves_once(client):
    def step(u, k):
        return {"u": np.roll(u, 1, 0) * np.roll(k, -1, 0)}

    array = np.random.default_rng(0).random((400, 500))
    fields = {"u": spread(client, array, (200, -1)), "k": spread(client, array + 1, (200, -1))}
    result = dba.stencil(step, fields, (1, 0), steps=200, boundary="periodic")["u"]
    result, sent = sent_by(client, result)
    # Four rounds of 50 steps, in each of which both chunks send two faces.
    assert 4 <= sent / (2 * 2 * 50 * 500 * 8) <= 5.05
    expected = array
    for _ in range(200):
        expected = step(expected, array + 1)["u"]
    np.testing.assert_allclose(values(result), expected)


def test_files_that_workers_cannot_open_are_sent_chunk_by_chunk(client, tmp_path):
    h5py = pytest.importorskip("h5py")
    np.save(tmp_path / "a.npy", DATA)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    (tmp_path / "a.npy").unlink()
    with h5py.File("in-memory", "w", driver="core", backing_store=False) as file:
        both = dba.asarray(mapped, 5) + dba.asarray(file.create_dataset("a", data=DATA), 5)
    np.testing.assert_array_equal(values(both), 2 * DATA)


def test_workers_see_what_was_written_to_hdf5_since_asarray(client, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stored = file.create_dataset("a", DATA.shape, DATA.dtype, chunks=(4, 4))
        x = dba.asarray(stored, 4)
        stored[...] = DATA
        np.testing.assert_array_equal(values(x), DATA)


def test_netcdf_variables_are_unpacked_and_their_gaps_are_named(client, tmp_path):
    netcdf = pytest.importorskip("netCDF4")
    with netcdf.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 5)
        depth = file.createVariable("depth", "i2", "time", fill_value=-1)
        depth.scale_factor = 0.25
        depth[:] = np.arange(5) / 4
        x = dba.asarray(depth, 2)
        assert x.dtype == float
        depth[3] = np.ma.masked
        with pytest.raises(TypeError, match="'depth' has masked elements"):
            dba.asarray(depth, 2)
        depth.set_auto_maskandscale(False)
        assert values(dba.asarray(depth, 2)).tolist() == [0, 1, 2, -1, 4]
    assert values(x).tolist() == [0, 0.25, 0.5, 0.75, 1]


def test_the_list_of_workers_does_not_come_from_the_clients_cache(client, monkeypatch):
    monkeypatch.setattr(client, "scheduler_info", lambda n_workers: {"workers": {}})
    assert len(snapshot(client).addresses) == 2
    with db.StretchedBuffer(4, "f8", client=client) as vector:
        assert len(vector.ranges) == 2


def test_chunks_that_were_sent_outlive_one_worker_after_another(client, tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    x = dba.asarray(np.load(tmp_path / "a.npy", mmap_mode="c"), 10)
    keys = [future.key for future in futures_of(x)]

    def has_two_copies():
        # This is also when Dask drops copies that it takes to be spare.
        client.amm.run_once()
        return all(len(holders) == 2 for holders in client.who_has(futures_of(x)).values())

    assert keys and all("a.npy" in key for key in keys)
    for victim in client.nthreads():
        assert eventually(has_two_copies)
        client.restart_workers([victim])
    np.testing.assert_array_equal(values(x), DATA)


def test_a_reduction_of_a_transpose_does_not_rely_on_what_was_in_memory(client):
    shifted = dba.asarray(DATA, 2).persist() - 1
    wait(copy := shifted.persist())
    total = dba.elementwise(abs, shifted.T, reduce="sum")
    client.cancel(copy)
    assert eventually(lambda: not any(key[0] == shifted.name for key in client.who_has()))
    np.testing.assert_allclose(values(total), abs(DATA - 1).sum())


def test_zarr_by_a_relative_path_is_found_from_another_directory(client, tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.chdir(tmp_path)
    store = zarr.open_group("a.zarr", mode="w").create_array("inner/a", data=DATA, chunks=(4, 4))
    np.testing.assert_array_equal(values(dba.asarray(store, 4)), DATA)


def test_lost_parts_are_recomputed(client):
    array = np.random.default_rng(1).random((200, 200))
    x = dba.rechunk(dba.asarray(array, (20, -1)), (-1, 20))
    x = dba.stencil(lambda a: np.roll(a, 1, 1), x, (0, 1), steps=3, boundary="periodic")
    wait(x := dba.elementwise(np.negative, x).persist())
    victim = max(client.has_what().items(), key=lambda item: len(item[1]))[0]
    client.restart_workers([victim])
    np.testing.assert_array_equal(values(x), -np.roll(array, 3, 1))
    assert victim not in db.report(client).to_dict()


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
def test_each_chunk_of_elementwise_draws_numbers_of_its_own(client, make):
    def draws(**options):
        generator = make(0)
        calls = [dba.elementwise(lambda v: v + generator.normal(), x, **options) for _ in range(2)]
        return np.concatenate([values(each).ravel() for each in calls])

    wait(x := dba.asarray(np.zeros((4, 6)), 2).persist())
    assert len(set(draws())) == 12
    np.testing.assert_array_equal(draws(), draws())
    np.testing.assert_allclose(draws(reduce="sum"), draws().reshape(2, -1).sum(axis=1))
