"""Readers that take one chunk at a time from a file, on the workers where possible."""

from __future__ import annotations

import mmap
import os
import sys
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import address
from dask_devbuf._compat.h5py import hdf5_lock
from dask_devbuf.array._io.files import File, is_mapped_at, path_of_descriptor


@dataclass(frozen=True)
class MappedArray:
    """A picklable reader for any view of a memory map. Pickling the map would copy all of it."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        data = np.memmap(self.file.path, mode="r")
        self.file.check()
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)[index]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Hdf5Array:
    """A picklable reader for an HDF5 dataset. h5py's own objects cannot be pickled."""

    file: File
    name: str

    def __getstate__(self) -> dict[str, Any]:
        """Flush the file: a graph is pickled just before other processes read from it."""
        _flush_hdf5(self.file)
        return vars(self)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        import h5py

        _flush_hdf5(self.file)
        # The client may have the file open and locked, even in this process. Through a
        # file object, HDF5 neither takes the lock nor minds how it was opened before.
        with open(self.file.path, "rb") as stream:
            self.file.check()
            with h5py.File(stream, "r") as file:
                return np.asarray(file[self.name][index])


def _flush_hdf5(file: File) -> None:
    """Flush every writable HDF5 handle that this process has open on *file*."""
    if not (file.is_live and (h5py := sys.modules.get("h5py"))):
        return
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_GROUP | h5py.h5f.OBJ_DATASET
    # Another thread must not close a handle meanwhile.
    with hdf5_lock():
        for handle in {h5py.h5i.get_file_id(each) for each in h5py.h5f.get_obj_ids(types=kinds)}:
            is_writable = handle.get_intent() & h5py.h5f.ACC_RDWR
            is_on_disk = handle.get_access_plist().get_driver() == h5py.h5fd.SEC2
            if (
                is_writable
                and is_on_disk
                and os.fstat(handle.get_vfd_handle()).st_ino == file.inode
            ):
                h5py.h5f.flush(handle)


class NetcdfArray:
    """Wraps a netCDF4 variable, and declares the dtype that its values have once unpacked.

    Only the process that opened the file can read it.
    """

    #: The netCDF library releases the GIL, and is not thread-safe.
    _lock = threading.Lock()

    def __init__(self, variable: Any) -> None:
        self._variable = variable
        self.shape: tuple[int, ...] = variable.shape
        self.filename: str = variable.group().filepath()
        chunks = variable.chunking()
        self.chunks = tuple(chunks) if isinstance(chunks, list) else None
        self.dtype = np.ma.asarray(self._read((slice(1),) * len(self.shape))).dtype

    def __getitem__(self, index: Any) -> Any:
        values = self._read(index)
        if np.ma.is_masked(values):
            raise TypeError(
                f"the netCDF variable {self._variable.name!r} has masked elements, and a device "
                "cannot hold a mask: open the file with xarray, which gives NaN for them, or "
                "call .set_auto_mask(False) to get the fill values"
            )
        return values

    def _read(self, index: Any) -> Any:
        root = self._variable.group()
        while root.parent is not None:
            root = root.parent
        with self._lock:
            # The variable refers to its file by an id, which is reused once the file is closed.
            if not root.isopen():
                raise OSError("the netCDF file was closed before it was read: persist the array")
            return self._variable[index or ...]


def is_netcdf(x: object) -> bool:
    netcdf = sys.modules.get("netCDF4")
    return netcdf is not None and isinstance(x, netcdf.Variable)


class ZarrState(NamedTuple):
    """Enough metadata to tell an edited Zarr array from another array at the same path."""

    folder: int
    encoding: str
    attributes: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, x: Any) -> ZarrState:
        others = x.metadata.to_dict()
        attributes = others.pop("attributes", None)
        del others["shape"]
        folder = os.stat(x.store.root / x.path).st_ino
        return cls(folder, tokenize(repr(others)), tokenize(attributes), x.shape)

    def is_edit_of(self, before: ZarrState) -> bool:
        is_alike = (self.folder, self.encoding) == (before.folder, before.encoding)
        return is_alike and self != before and all(map(int.__ge__, self.shape, before.shape))


@dataclass(frozen=True)
class ZarrArray:
    """A picklable reader for a Zarr directory. `file` is the metadata, by its absolute path.

    Zarr returns the fill value for a missing chunk, so a worker that lacks the directory
    would silently read wrong values if it were given the Zarr array itself.
    """

    file: File
    state: ZarrState

    def __getitem__(self, index: Any) -> NDArray[Any]:
        array = _open_zarr(self.file.path)
        values = np.asarray(array[index])
        if not (self.file.is_here() or ZarrState.of(array).is_edit_of(self.state)):
            raise self.file.changed()
        return values


def _open_zarr(metadata: str) -> Any:
    """Open the array in the format of the file *metadata*, since a migrated array has both."""
    import zarr

    folder, name = os.path.split(metadata)
    return zarr.open_array(folder, mode="r", zarr_format=3 if name == "zarr.json" else 2)


def stored_chunks(x: Any) -> Any:
    """Return the shard shape of *x*, or else its chunk shape; all the lengths if irregular."""
    try:
        return getattr(x, "shards", None) or getattr(x, "chunks", None)
    except NotImplementedError:
        return x.write_chunk_sizes


def source_name(x: Any) -> str:
    """The name of the file or the folder that *x* reads, or else that of its type."""
    path = getattr(getattr(x, "file", x), "filename", None)
    path = path or getattr(getattr(x, "store", None), "root", None)
    return os.path.basename(str(path)) if path else type(x).__name__


def file_reader(x: Any) -> MappedArray | Hdf5Array | ZarrArray | None:
    """Return a small picklable reader for *x*, or None unless a file holds all of its data."""
    zarr = sys.modules.get("zarr")
    if zarr and isinstance(x, zarr.Array) and type(x.store) is zarr.storage.LocalStore:
        return _zarr_reader(x)
    h5py = sys.modules.get("h5py")
    return _hdf5_reader(x) if h5py and isinstance(x, h5py.Dataset) else _map_reader(x)


def _zarr_reader(x: Any) -> ZarrArray:
    # Zarr keeps a relative path as it is, so its meaning changes with the working directory.
    folder = os.path.abspath(x.store.root / x.path)
    name = "zarr.json" if x.metadata.zarr_format == 3 else ".zarray"
    if found := File.at(os.path.join(folder, name)):
        state = ZarrState.of(_open_zarr(found.path))
        opened = ZarrState.of(x)
        if state == opened or state.is_edit_of(opened):
            return ZarrArray(found, state)
    raise OSError(
        f"{folder} does not hold the Zarr array that was opened: it has been replaced, or its "
        "name is relative and the current folder has changed. Open it again."
    )


def _hdf5_reader(x: Any) -> Hdf5Array | None:
    file = x.file
    if file.driver != "sec2" or x.name is None or x.is_virtual or x.external:
        return None
    if file.mode != "r":
        file.flush()
    path = path_of_descriptor(file.id.get_vfd_handle())
    found = File.at(path, is_live=file.mode != "r" or file.swmr_mode) if path else None
    return Hdf5Array(found, x.name) if found else None


def _map_reader(x: Any) -> MappedArray | None:
    root = x
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or root.filename is None or not x.size:
        return None
    if root.mode != "r":
        root.flush()
    found = File.at(root.filename, is_live=root.mode != "r")
    if not (found and is_mapped_at(address(root), root.filename)):
        return None
    offset = root.offset + address(x) - address(root)
    return MappedArray(found, offset, x.shape, x.dtype, x.strides)
