"""Lets workers read memory maps, HDF5 and Zarr arrays by themselves, a chunk at a time."""

from __future__ import annotations

import mmap
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import address


@dataclass(frozen=True)
class File:
    """A file as the client saw it."""

    path: str
    size: int

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> File | None:
        try:
            status = os.stat(path)
        except OSError:
            return None
        return cls(os.path.abspath(path), status.st_size)

    def is_here(self) -> bool:
        found = File.at(self.path)
        return found is not None and found.size == self.size


@dataclass(frozen=True)
class MappedArray:
    """Any view of a memory map. Pickling the map itself would copy all of it."""

    file: File
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]

    def __getitem__(self, index: Any) -> NDArray[Any]:
        data = np.memmap(self.file.path, mode="r")
        return np.ndarray(self.shape, self.dtype, data, self.offset, self.strides)[index]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Hdf5Array:
    """An HDF5 dataset, which cannot be pickled."""

    file: File
    name: str

    def __getitem__(self, index: Any) -> NDArray[Any]:
        import h5py

        # The client may have the file open and locked, even in this process. Through a
        # file object, HDF5 neither takes the lock nor minds how it was opened before.
        with open(self.file.path, "rb") as stream, h5py.File(stream, "r") as file:
            return np.asarray(file[self.name][index])


@dataclass(frozen=True)
class ZarrArray:
    """A Zarr array in a directory, by its absolute path. `file` is its metadata.

    Where Zarr finds no chunk it gives the fill value, so a worker that lacks the
    directory must not be left to read it as it is.
    """

    file: File

    def __getitem__(self, index: Any) -> NDArray[Any]:
        import zarr

        return np.asarray(zarr.open_array(os.path.dirname(self.file.path), mode="r")[index])


def _zarr_reader(x: Any) -> ZarrArray | None:
    zarr = sys.modules.get("zarr")
    if zarr and isinstance(x, zarr.Array) and isinstance(x.store, zarr.storage.LocalStore):
        name = "zarr.json" if x.metadata.zarr_format == 3 else ".zarray"
        if found := File.at(x.store.root / x.path / name):
            return ZarrArray(found)
    return None


def is_hdf5(x: object) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(x, h5py.Dataset)


def file_reader(x: Any) -> MappedArray | Hdf5Array | ZarrArray | None:
    """A small object that reads *x* from its file, if a file holds what *x* holds."""
    if reader := _zarr_reader(x):
        return reader
    if is_hdf5(x):
        file = x.file
        if file.driver != "sec2" or x.name is None or x.is_virtual or x.external:
            return None
        if file.mode != "r":
            file.flush()
        found = File.at(file.filename)
        return Hdf5Array(found, x.name) if found else None

    root = x
    while isinstance(root, np.ndarray) and not isinstance(root.base, mmap.mmap):
        root = root.base
    if not isinstance(root, np.memmap) or root.mode == "c" or root.filename is None or not x.size:
        return None
    if root.mode != "r":
        root.flush()
    found = File.at(root.filename)
    offset = root.offset + address(x) - address(root)
    return MappedArray(found, offset, x.shape, x.dtype, x.strides) if found else None
