"""A file is read as the object that was opened would read it, or else refused."""

import os
import shutil

import dask
import dask.array as da
import numpy as np
import pytest

import dask_devbuf.array as dba
from tests.support import values

h5py = pytest.importorskip("h5py")
zarr = pytest.importorskip("zarr")

OLD, NEW = np.arange(8.0), -np.arange(8.0)


def write_npy(path, data):
    with open(path, "wb") as file:
        np.save(file, data)


def write_hdf5(path, data):
    with h5py.File(path, "w") as file:
        file["a"] = data


#: How to write each, and how to open it for reading.
FORMATS = {
    "npy": (write_npy, lambda path: np.load(path, mmap_mode="r")),
    "hdf5": (write_hdf5, lambda path: h5py.File(path)["a"]),
    "zarr": (
        lambda path, data: zarr.create_array(str(path), data=data, chunks=(4,)),
        lambda path: zarr.open_array(str(path), mode="r"),
    ),
}


def replace(path, write):
    write(newer := path.with_name("newer"), NEW)
    if path.is_dir():
        shutil.rmtree(path)
    os.replace(newer, path)


@pytest.mark.parametrize("name", ["npy", "hdf5"])
def test_an_open_file_keeps_its_values_when_another_has_taken_its_name(local, tmp_path, name):
    write, read = FORMATS[name]
    write(path := tmp_path / "data", OLD)
    opened = read(path)
    replace(path, write)
    np.testing.assert_array_equal(values(dba.asarray(opened, 4)), OLD)


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_that_is_replaced_before_it_is_read_is_refused(local, tmp_path, name):
    write, read = FORMATS[name]
    write(path := tmp_path / "data", OLD)
    x = dba.asarray(read(path), 4)
    replace(path, write)
    with pytest.raises(OSError, match=r"data.* was replaced or changed"):
        values(x)


@pytest.mark.parametrize("name", FORMATS)
def test_a_relative_name_outlives_a_change_of_folder(local, tmp_path, monkeypatch, name):
    write, read = FORMATS[name]
    for folder, data in (("new", NEW), ("old", OLD)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        write("data", data)
    opened = read("data")
    before = dba.asarray(opened, 4)
    monkeypatch.chdir(tmp_path / "new")
    np.testing.assert_array_equal(values(before), OLD)
    # Zarr's own object follows the name, and the others keep their file.
    np.testing.assert_array_equal(values(dba.asarray(opened, 4)), opened[:])


def test_a_relative_zarr_name_that_leads_nowhere_is_refused(local, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    opened = zarr.create_array("data", data=OLD)
    monkeypatch.chdir(tmp_path / "data")
    with pytest.raises(OSError, match="the current folder has changed"):
        dba.asarray(opened)


def test_a_zarr_array_may_grow_and_gain_attributes(local, tmp_path):
    opened = zarr.create_array(tmp_path, data=OLD, chunks=(4,))
    x = dba.asarray(opened, 4)
    opened.append(NEW)
    opened.attrs["units"] = "K"
    np.testing.assert_array_equal(values(x), OLD)


def test_a_map_that_is_open_for_writing_is_read_as_it_is_then(local, tmp_path):
    mapped = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", shape=(8,))
    x = dba.asarray(mapped, 4)
    mapped[:] = NEW
    mapped.flush()
    np.testing.assert_array_equal(values(x), NEW)


class Packed:
    """Like a netCDF variable with a scale factor."""

    shape, ndim, dtype = (4,), 1, np.dtype("i2")

    def __getitem__(self, index):
        return np.array([25, 150, 275, 399], "i2")[index] / 100


USES = {
    "rechunk": lambda x: dba.rechunk(x, 4),
    "stencil": lambda x: dba.stencil(np.negative, x, 1),
    "elementwise": lambda x: dba.elementwise(np.negative, x),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("wrap", [dba.asarray, da.from_array])
def test_values_are_not_cut_to_a_dtype_that_was_declared_wrongly(local, wrap, use):
    with pytest.raises(TypeError, match="declares the dtype int16, but gives a chunk of float64"):
        values(use(wrap(Packed(), chunks=2)))


def test_the_advice_for_a_wrong_dtype_works(local):
    x = da.from_array(Packed(), chunks=2).astype("float64")
    np.testing.assert_array_equal(values(dba.rechunk(x, 4)), [0.25, 1.5, 2.75, 3.99])


@pytest.mark.parametrize("limit", ["10 kB", "1 MB", "30 MB", "128 MiB"])
@pytest.mark.parametrize("shards", [None, (700, 2100)])
def test_automatic_chunks_are_whole_chunks_or_shards(local, tmp_path, shards, limit):
    stored = zarr.create_array(
        tmp_path, shape=(9000, 9000), chunks=(70, 300), shards=shards, dtype="f4"
    )
    with dask.config.set({"array.chunk-size": limit}):
        x = dba.asarray(stored)
    for lengths, unit in zip(x.chunks, shards or stored.chunks, strict=True):
        assert not any(length % unit for length in lengths[:-1])


def test_hdf5_that_is_open_for_writing_is_read_with_its_unflushed_writes(local, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        # Chunked, and through a handle that is gone by the time of the write.
        x = dba.asarray(file.create_dataset("a", (8,), float, chunks=(2,)), 4)
        kept = file["a"]
        kept[:] = NEW
        np.testing.assert_array_equal(values(x), NEW)
        kept.resize((6,))
        with pytest.raises(ValueError, match="resized after asarray"):
            values(x)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_zarr_array_with_both_formats_is_read_in_the_one_that_was_opened(
    local, tmp_path, zarr_format
):
    migration = pytest.importorskip("zarr.metadata.migrate_v3")
    zarr.create_array(tmp_path, data=OLD, chunks=(4,), zarr_format=2)
    migration.migrate_v2_to_v3(input_store=zarr.storage.LocalStore(tmp_path))
    opened = zarr.open_array(tmp_path, mode="r", zarr_format=zarr_format)
    np.testing.assert_array_equal(values(dba.asarray(opened, 4)), OLD)


@pytest.mark.skipif(not hasattr(zarr.Array, "write_chunk_sizes"), reason="needs a newer Zarr")
def test_uneven_zarr_chunks_are_read_whole(local, tmp_path):
    data, lengths = np.arange(120.0).reshape(40, 3), [3, 9, 1, 14, 2, 11]
    with zarr.config.set({"array.rectilinear_chunks": True}):
        stored = zarr.create_array(tmp_path, shape=data.shape, chunks=[lengths, [3]], dtype=float)
        stored[:] = data
        with dask.config.set({"array.chunk-size": 16 * 3 * 8}):
            x = dba.asarray(stored)
        assert len(x.chunks[0]) > 1
        assert set(np.cumsum(x.chunks[0])) <= set(np.cumsum(lengths))
        np.testing.assert_array_equal(values(x), data)
