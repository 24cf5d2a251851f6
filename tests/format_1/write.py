"""Wrote the pickles beside it. It runs only with the code of commit cad25fd: see README.md."""

import os
import pickle
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import dask
import numpy as np
from distributed import Client

import dask_devbuf as db
import dask_devbuf.array as dba
from dask_devbuf.array import _batches, _chunks, _convert, _frames, _meta, _pieces, _sources
from dask_devbuf.array._fused import FusedPass
from dask_devbuf.array._sweep import Rule

GRID = np.arange(24.0).reshape(4, 6)
RECORDS = np.array([(1, 2.5), (3, 4.5)], [("a", "i2"), ("b", "f8")])
ROLL = partial(np.roll, shift=1, axis=0)
WHOLE = ((0, 4), (0, 6))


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
            cuts = [(WHOLE, [((0, 1), (0, 2)), ((1, 3), (2, 5))])]
            found[f"{route} pack"] = _pieces.pack("another worker", cuts, GRID)
    return found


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


def lazy():
    x = dba.asarray(GRID, (2, 6))
    return {
        "elementwise": dba.to_host(dba.elementwise(np.subtract, 1, x)),
        "reduction": dba.elementwise(np.multiply, x, x, reduce="mean", axis=0),
        "rechunk": dba.rechunk(x, (4, 3)),
        "stencil": dba.stencil(ROLL, x, {0: 1}, steps=2, boundary="periodic"),
    }


def calls():
    """What graphs hold of ours, with none of Dask's classes."""
    f8 = GRID.dtype
    total = FusedPass(np.add, {1: 2}, f8, "sum", (0, 1), f8)
    rule = Rule(ROLL, GRID.shape, (1, 0), ("periodic", "none"), None)
    mapped = _sources.MappedArray(_sources.File("grid.bin", 192), 0, (4, 6), f8, (48, 8))
    hdf5 = _sources.Hdf5Array(_sources.File("grid.h5", 0), "/grid")
    zarr = _sources.ZarrArray(_sources.File(os.path.join("grid.zarr", "zarr.json"), 0))
    return {
        "pooled": partial(_chunks.pooled, GRID),
        "on_host": partial(_chunks.on_host, _meta.Placeholder(GRID)),
        "map": partial(FusedPass(np.subtract, {0: 1}, f8, None, (), f8), GRID),
        "max": partial(FusedPass(np.negative, {}, f8, "max", (1,), f8), GRID),
        "reduce": partial(total.reduce, GRID, axis=(0,), keepdims=False),
        "batch": partial(_batches._fold_blocks, total, [(1, 0)], [GRID], [GRID]),
        "sweep": partial(rule.sweep, WHOLE, 2, f8, GRID),
        "assemble": partial(_pieces.assemble, ((1, 3), (0, 6)), f8, [WHOLE], GRID),
        "pack": partial(_pieces.pack, None, [(WHOLE, [((1, 3), (0, 6))])], GRID),
        "partition": partial(_frames._partition, dtype=f8, rows=4),
        "mapped": partial(_convert._read, mapped, WHOLE),
        "h5py": partial(_convert._read, hdf5, WHOLE),
        "zarr": partial(_convert._read, zarr, WHOLE),
    }


def objects(client):
    return {
        "MemAlloc": db.MemAlloc.host(1) + db.MemAlloc.device(2) + db.MemAlloc.zero_copy(3),
        "DeviceContext": db.DeviceContext("simulated"),
        "PoolStats": type(db.get_device_scheduler().pool.stats())(6, 5, 4, 3, 2, 1),
        "OutOfDeviceMemory": db.OutOfDeviceMemory("no room"),
        "DevbufPlugin": db.DevbufPlugin(backend="host", pool_limit="8 MiB", spill=False),
        "Report": db.report(client),
        "Placement": db._cluster.placement.Placement(),
        "UnfusedTask": db._cluster.dask_internals.UnfusedTask,
        "close": db.DeviceBuffer.close,
        "public": {name: getattr(module, name) for module in (db, dba) for name in module.__all__},
    }


if __name__ == "__main__":
    for backend in ("simulated", "cuda"):
        with dask.config.set({"devbuf.backend": backend}):
            store(f"arrays-{backend}", arrays())
    with dask.config.set({"devbuf.backend": "simulated"}):
        for protocol in (2, 3, 4, 5):
            store(f"buffers-{protocol}", buffers(), protocol)
        store("calls", calls())
    options = {"backend": "simulated", "pool_limit": "64 MiB", "dashboard_address": None}
    with db.local_cluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        store("objects", objects(client))
        for name, array in lazy().items():
            store(f"lazy-{name}", array)
