"""Lets workers read memory maps, HDF5 and Zarr arrays by themselves, a chunk at a time."""

from __future__ import annotations

import mmap
import os
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from dask.base import tokenize
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import address
from dask_devbuf.array._files import File, is_mapped_at, path_of_descriptor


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
        self.file.check()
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
        with open(self.file.path, "rb") as stream:
            self.file.check()
            with h5py.File(stream, "r") as file:
                return np.asarray(file[self.name][index])


class ZarrState(NamedTuple):
    """What tells an array whose metadata has been edited from another one in its place."""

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
    """A Zarr array in a directory, by its absolute path. `file` is its metadata.

    Where Zarr finds no chunk it gives the fill value, so a worker that lacks the
    directory must not be left to read it as it is.
    """

    file: File
    #: None in a pickle of format 1.
    state: ZarrState | None = None

    def __getitem__(self, index: Any) -> NDArray[Any]:
        import zarr

        array = zarr.open_array(os.path.dirname(self.file.path), mode="r")
        values = np.asarray(array[index])
        if self.state and not (self.file.is_here() or ZarrState.of(array).is_edit_of(self.state)):
            raise self.file.changed()
        return values


def file_reader(x: Any) -> MappedArray | Hdf5Array | ZarrArray | None:
    """A small object that reads *x* from its file, if a file holds what *x* holds."""
    zarr = sys.modules.get("zarr")
    if zarr and isinstance(x, zarr.Array) and isinstance(x.store, zarr.storage.LocalStore):
        return _zarr_reader(x)
    return _hdf5_reader(x) if is_hdf5(x) else _map_reader(x)


def _zarr_reader(x: Any) -> ZarrArray:
    import zarr

    # Zarr keeps a relative name as it is, and so follows a change of folder.
    folder = os.path.abspath(x.store.root / x.path)
    name = "zarr.json" if x.metadata.zarr_format == 3 else ".zarray"
    if found := File.at(os.path.join(folder, name)):
        state = ZarrState.of(zarr.open_array(folder, mode="r"))
        opened = ZarrState.of(x)
        if state == opened or state.is_edit_of(opened):
            return ZarrArray(found, state)
    raise OSError(
        f"{folder} does not hold the Zarr array that was opened: it has been replaced, or its "
        "name is relative and the current folder has changed. Open it again."
    )


def is_hdf5(x: object) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(x, h5py.Dataset)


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
