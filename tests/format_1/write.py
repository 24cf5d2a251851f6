"""Wrote the pickles beside it. It runs only with the code of commit cad25fd: see README.md."""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import dask
import numpy as np

import dask_devbuf as db
from dask_devbuf.array import _pieces

GRID = np.arange(24.0).reshape(4, 6)
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f8")])
CUTS = [(((0, 4), (0, 6)), [((0, 1), (0, 2)), ((1, 3), (2, 5))])]


def store(name, value, protocol=4):
    Path(sys.argv[1], f"{name}.pickle").write_bytes(pickle.dumps(value, protocol))


def on_device(values):
    return db.DeviceBuffer.from_host(values).array().reshape(np.shape(values))


def buffers():
    found = {dtype: db.DeviceBuffer.from_host(GRID[0].astype(dtype)) for dtype in ("?", "f2", "c8")}
    found["empty"] = db.DeviceBuffer(0, "i4")
    found["records"] = db.DeviceBuffer.from_host(RECORDS)
    for route in ("direct", "staged"):
        with dask.config.set({"devbuf.route": route}):
            found[route] = db.CommunicationBuffer.adopt(db.DeviceBuffer.from_host(GRID[1]))
            found[f"{route} pack"] = _pieces.pack("another worker", CUTS, GRID)
    return found


def pack_on_the_host():
    """Outside a worker, a pack stays on the device even on the staged route."""
    with (
        dask.config.set({"devbuf.route": "staged"}),
        mock.patch.object(_pieces, "_is_here", return_value=False),
    ):
        return _pieces.pack("another worker", CUTS, GRID)


def arrays():
    grid = on_device(GRID)
    return {
        "C": grid,
        "F": grid.T,
        "strided": grid[::-2, 1::2],
        "broadcast": np.broadcast_to(grid[0], (2, 6)),
        "0-d": on_device(3.5),
        "empty": grid[:0],
        "nested": [(SimpleNamespace(row=grid[2]),)],
    }


def values():
    return {
        "MemAlloc": db.MemAlloc.host(1) + db.MemAlloc.device(2) + db.MemAlloc.zero_copy(3),
        "DeviceContext": db.DeviceContext("simulated"),
        "PoolStats": type(db.get_device_scheduler().pool.stats())(6, 5, 4, 3, 2, 1),
        "OutOfDeviceMemory": db.OutOfDeviceMemory("no room"),
    }


if __name__ == "__main__":
    for backend in ("simulated", "cuda"):
        with dask.config.set({"devbuf.backend": backend}):
            store(f"arrays-{backend}", arrays())
    with dask.config.set({"devbuf.backend": "simulated"}):
        for protocol in (2, 3, 4, 5):
            store(f"buffers-{protocol}", buffers(), protocol)
        store("pack-on-the-host", pack_on_the_host())
        store("values", values())
