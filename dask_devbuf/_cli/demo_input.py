"""Generates the demo's array, or opens it from a file."""

from __future__ import annotations

import importlib.util
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from dask_devbuf._cli.terminal import explained, failure


class GeneratedTable:
    """Computes any slice on demand, in any process, so that the graph holds none of the data."""

    shape = (4096, 2048)
    dtype = np.dtype("f8")

    def __getitem__(self, index: slice | tuple[slice, slice]) -> NDArray[np.float64]:
        index = index if isinstance(index, tuple) else (index, slice(None))
        rows, columns = (np.arange(n)[part] for n, part in zip(self.shape, index, strict=True))
        noise = (rows[:, None] * 2654435761 ^ columns * 40503) & 0xFFF
        values: NDArray[np.float64] = noise * (1 + columns / 100) + columns
        return values


def open_array(path: Path) -> Any:
    """Open the array at *path* without reading it. Raise if the demo cannot use it."""
    with explained(f"cannot read {path}"):
        if not path.exists():
            raise ValueError("no such file or directory")
        array = _open_zarr(path) if path.is_dir() else _open_npy(path)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise failure(
            f"{path} has dtype {array.dtype}; the demo needs real numbers of 64 bits or less"
        )
    if not array.shape:
        raise failure(f"{path} holds a single value, so it has no columns to standardise")
    if not math.prod(array.shape):
        raise failure(f"{path} is empty: its shape is {array.shape}")
    return array


def _open_npy(path: Path) -> Any:
    if not path.is_file():
        raise ValueError("it is not a regular file")
    with path.open("rb") as stream:
        if not npy.MAGIC_PREFIX.startswith(stream.read(len(npy.MAGIC_PREFIX))):
            raise ValueError("it is neither a .npy file nor a Zarr array")
    try:
        return np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        if "Python objects" in str(error):
            raise ValueError("it has the object dtype, and the demo needs numbers") from error
        raise ValueError(f"it is truncated or damaged ({error})") from error


def _open_zarr(path: Path) -> Any:
    if not any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup")):
        raise ValueError("it is a directory that holds no Zarr array")
    if importlib.util.find_spec("zarr") is None:
        raise ValueError("Zarr is not installed: install the extra dask-devbuf[zarr]")
    import zarr

    # Workers have working directories of their own.
    found = zarr.open(os.path.abspath(path), mode="r")
    if isinstance(found, zarr.Group):
        names = ", ".join(sorted(found.array_keys())) or "none"
        raise ValueError(f"it is a Zarr group: give the path of an array in it (it has {names})")
    return found
