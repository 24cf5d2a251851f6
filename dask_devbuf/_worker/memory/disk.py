"""Writes spilled results to disk from any thread. Dask would write them on the event loop."""

from __future__ import annotations

import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from dask.sizeof import sizeof
from distributed.protocol import deserialize_bytes, serialize_bytelist
from distributed.protocol.compression import get_compression_settings
from distributed.spill import SpilledSize

from dask_devbuf._backends.hostmem import BYTE
from dask_devbuf._comm.parcel import Parcel


class SpillFile:
    """A parcel on disk. The file lasts as long as this object, so any thread may read it."""

    def __init__(self, path: str, size: SpilledSize) -> None:
        self.size = size
        self._path = Path(path)
        weakref.finalize(self, _remove, path)

    def read(self) -> Parcel:
        parcel: Parcel = deserialize_bytes(np.fromfile(self._path, BYTE).data)
        return parcel


def write_parcel(parcel: Parcel, folder: str, room: int | Literal[False]) -> SpillFile:
    """Write a parcel whose frames are host memory. Raises OSError if it takes more than *room*."""
    compression = get_compression_settings("distributed.worker.memory.spill-compression")
    frames = serialize_bytelist(parcel, compression=compression, on_error="raise")
    size = SpilledSize(sizeof(parcel), sum(memoryview(frame).nbytes for frame in frames))
    if room is not False and size.disk > room:
        raise OSError("distributed.worker.memory.max-spill is reached")
    descriptor, path = tempfile.mkstemp(prefix="devbuf-", dir=folder)
    try:
        with open(descriptor, "wb") as file:
            file.writelines(frames)
    except BaseException:
        _remove(path)
        raise
    return SpillFile(path, size)


def _remove(path: str) -> None:
    # A closing worker removes its whole folder.
    with suppress(FileNotFoundError):
        os.remove(path)
