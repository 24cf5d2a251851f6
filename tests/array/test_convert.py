import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf._device.scheduler import device_of
from tests.support import DEVICES, values

DATA = np.random.default_rng(0).random((200, 300))


def graph_bytes(x):
    return len(pickle.dumps(dict(x.dask)))


@pytest.mark.parametrize(
    "source",
    [DATA, np.asfortranarray(DATA), DATA.astype(">f8"), DATA[::-3, 5:], DATA[:0], [[1, 2]], 3.5],
    ids=["C", "Fortran", "big-endian", "strided", "empty", "list", "scalar"],
)
def test_arrays_land_in_the_pool_and_come_back(local, source):
    scheduler, expected = db.get_device_scheduler(), np.asarray(source)
    for x in (dba.asarray(source, 64), dba.asarray(da.from_array(expected, 50), 64)):
        assert type(x) is da.Array
        chunk = x.to_delayed().flat[0].compute()
        assert type(chunk) is device_of(scheduler).backend.array_type
        assert not chunk.size or device_of(scheduler).owns(device_of(scheduler).block(chunk))
        np.testing.assert_array_equal(values(x), expected)
        assert x.dtype == values(x).dtype == expected.dtype.newbyteorder("=")


@pytest.mark.parametrize("order", "CF")
def test_a_memory_map_stays_out_of_the_graph(local, tmp_path, order):
    np.save(tmp_path / "a.npy", np.asarray(DATA, ">f8", order=order))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")
    for view in (lambda a: a, lambda a: a[::-2, 7:].T, lambda a: np.asarray(a)[3]):
        x = dba.asarray(view(mapped), 100)
        assert graph_bytes(x) < 3000
        np.testing.assert_array_equal(values(x), view(DATA))


def test_a_copy_on_write_map_keeps_its_changes(local, tmp_path):
    np.save(tmp_path / "a.npy", DATA)
    mapped = np.load(tmp_path / "a.npy", mmap_mode="c")
    mapped[0] = 5
    np.testing.assert_array_equal(values(dba.asarray(mapped, 100)), mapped)


def test_zarr_is_read_in_whole_stored_chunks(local, tmp_path):
    zarr = pytest.importorskip("zarr")
    store = zarr.create_array(tmp_path / "a.zarr", data=DATA, chunks=(30, 300))
    with dask.config.set({"array.chunk-size": "200 kB"}):
        x = dba.asarray(store)
    assert len(x.chunks[0]) > 1
    assert not any(length % 30 for length in x.chunks[0][:-1])
    assert graph_bytes(x) < DATA.nbytes / 20
    np.testing.assert_array_equal(values(x), DATA)


def test_hdf5_is_read_while_open_for_writing_and_after_closing(local, tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        x = dba.asarray(file.create_dataset("group/a", data=DATA, compression="gzip"), 100)
        np.testing.assert_array_equal(values(x), DATA)
    assert graph_bytes(x) < 3000
    np.testing.assert_array_equal(values(x), DATA)


def test_what_cannot_be_device_data_is_refused():
    for source, message in [
        (np.array([None]), "not plain data"),
        (da.from_array(np.array([None]), 1), "not plain data"),
        (np.ma.masked_all(3), "mask"),
        ("a.npy", "open it first"),
    ]:
        with pytest.raises(TypeError, match=message):
            dba.asarray(source)
    with pytest.raises(TypeError, match="expected a Dask array"):
        dba.to_host(DATA)


def test_a_square_array_and_its_transpose_stay_apart(local):
    square = DATA[:6, :6].copy()
    np.testing.assert_array_equal(
        values(dba.asarray(square) / dba.asarray(square.T)), square / square.T
    )
    np.testing.assert_array_equal(
        values(dba.elementwise(np.divide, square, square.T)), square / square.T
    )
    assert dba.asarray(square).name == dba.asarray(np.asfortranarray(square)).name


@pytest.mark.parametrize(
    "use",
    [
        dba.asarray,
        lambda a: dba.rechunk(a, 2),
        lambda a: dba.elementwise(np.add, da.zeros(5, chunks=2), a),
        lambda a: dba.stencil(np.positive, a, 1),
    ],
    ids=["asarray", "rechunk", "elementwise", "stencil"],
)
def test_an_array_keeps_the_values_that_it_had_at_the_call(local, use):
    frame = DATA[0, :5].copy()
    x = use(frame)
    frame.fill(-1)
    np.testing.assert_array_equal(values(x), DATA[0, :5])


def test_to_host_leaves_masked_and_sparse_chunks_as_they_are(local):
    sparse = pytest.importorskip("scipy.sparse")
    # The first chunk has nothing masked.
    masked = values(da.ma.masked_greater(dba.asarray(np.arange(6), 2), 2))
    assert masked.tolist() == [0, 1, 2, None, None, None]
    identity = values(da.eye(4, chunks=2).map_blocks(sparse.csr_matrix))
    assert sparse.issparse(identity)
    np.testing.assert_array_equal(identity.toarray(), np.eye(4))


def test_to_host_goes_by_the_chunk_and_not_by_meta(local):
    x = dba.asarray(DATA, 100).map_blocks(lambda chunk: chunk, meta=np.empty((0, 0)))
    assert type(values(x)) is type(values(da.ones(3))) is np.ndarray


def test_building_graphs_needs_no_gpu_library_and_no_device():
    code = """
import sys
sys.modules.update(cupy=None, rmm=None)
import numpy as np, dask_devbuf as db, dask_devbuf.array as dba
from dask_devbuf._device.scheduler import _default
db.DevbufPlugin(backend="cuda")
x = dba.stencil(abs, dba.rechunk(dba.asarray(np.ones((8, 8)), 4), 2), 1)
dba.to_host(dba.elementwise(np.add, x, x.T, reduce="sum") + np.ones_like(x).std())
print(_default.cache_info().currsize)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "0\n"


@pytest.mark.parametrize("scheduler", ["sync", "threads"])
@pytest.mark.parametrize("index", [np.s_[:1, :1], np.s_[:0], np.s_[0, :1]], ids=str)
def test_tiny_array_made_like_ours_is_as_real_as_a_large_one(backend, scheduler, index):
    x = dba.asarray(DATA, chunks=100)
    tiny = da.ones_like(x[index])
    assert type(tiny._meta) is type(x._meta)
    with dask.config.set(scheduler=scheduler):
        assert type(tiny.compute()) is type(x.compute())
        np.testing.assert_array_equal(values(tiny), np.ones_like(DATA[index]), strict=True)


def test_arrays_can_be_built_and_computed_inside_a_local_task(local):
    def inner():
        x = dba.asarray(DATA, chunks=100)
        return values((da.ones_like(x) + x.T.T).std(axis=0))

    np.testing.assert_allclose(dask.delayed(inner)().compute(), DATA.std(axis=0))


@pytest.mark.parametrize("backend", DEVICES, indirect=True)
def test_a_device_array_is_not_named_by_its_contents(local):
    source = db.DeviceBuffer.from_host(DATA[0]).array()
    first, second = dba.asarray(source, 100), dba.asarray(source, 100)
    assert first.name != second.name
    np.testing.assert_array_equal(values(first), DATA[0])
