"""What the rows about memory and transfers time. Each runs with the plugin and without it."""

from __future__ import annotations

import importlib
import operator
import time
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, wait
from distributed.protocol import deserialize, serialize

from benchmarks import arrays
from benchmarks.harness import Settings, Trial

MESSAGE_BYTES = 256 * 2**20
ALLOCATION_BYTES = 16 * 2**20
ALLOCATIONS = 500
SPILLED_CHUNKS = 16


def tight_limit(settings: Settings) -> int:
    """With this limit, the workers together hold half of an array."""
    return settings.size**2 * 8 // (2 * settings.workers)


def _sizes(usual: int, count: int, spread: float, random: np.random.Generator) -> list[int]:
    return [int(usual * factor) for factor in random.uniform(1 - spread, 1 + spread, count)]


def _cupy() -> Any:
    return importlib.import_module("cupy")


def _finish(backend: str) -> None:
    if backend == "cuda":
        _cupy().cuda.Device().synchronize()


def _ramp(nbytes: int, backend: str, start: int = 0) -> Any:
    if backend != "cuda":
        buffer = importlib.import_module("dask_devbuf").DeviceBuffer
        return buffer.from_host(np.arange(start, start + nbytes // 8, dtype=float)).array()
    ramp = _cupy().arange(start, start + nbytes // 8, dtype=float)
    _finish(backend)
    return ramp


def _ends(array: Any) -> list[float]:
    return [float(array[0]), float(array[array.size // 2]), float(array[-1])]


def _message_bytes(settings: Settings) -> int:
    return min(MESSAGE_BYTES, settings.chunk**2 * 8)


def _self_timed(run: Any) -> Trial:
    """*run* gives its seconds, and then the values to compare."""
    return Trial(run, operator.itemgetter(1), operator.itemgetter(0))


def in_task(timed: Any, client: Client, settings: Settings) -> Trial:
    first = [min(client.nthreads())]
    return _self_timed(lambda: client.submit(timed, settings, workers=first, pure=False).result())


def round_trip(settings: Settings) -> tuple[float, Any]:
    array = _ramp(_message_bytes(settings), settings.backend)
    start = time.perf_counter()
    back = deserialize(*serialize(array, ["dask"], on_error="raise"))
    _finish(settings.backend)
    return time.perf_counter() - start, _ends(back)


def download(settings: Settings) -> tuple[float, Any]:
    array = _ramp(_message_bytes(settings), settings.backend)
    start = time.perf_counter()
    _, (frame,) = serialize(array, ["dask"], on_error="raise")
    return time.perf_counter() - start, _ends(np.frombuffer(frame))


def bare_download(settings: Settings) -> tuple[float, Any]:
    array = _ramp(_message_bytes(settings), settings.backend)
    pinned = importlib.import_module("cupyx").empty_pinned(array.shape, array.dtype)
    start = time.perf_counter()
    array.get(out=pinned)
    return time.perf_counter() - start, _ends(pinned)


def _allocator(name: str, settings: Settings) -> Any:
    """A function of a size, whose result frees the memory when it is dropped."""
    if settings.backend != "cuda":
        return importlib.import_module("dask_devbuf").DeviceBuffer
    rmm = importlib.import_module("rmm")
    if name == "RMM's pool":
        return lambda nbytes: rmm.DeviceBuffer(size=nbytes)
    if name == "RMM's async resource":
        resource = rmm.mr.CudaAsyncMemoryResource()
        return lambda nbytes: rmm.DeviceBuffer(size=nbytes, mr=resource)
    if name == "CuPy's pool":
        return _cupy().cuda.MemoryPool().malloc
    # CuPy's allocator is ours on our cluster, and rmm_cupy_allocator on the stock one.
    return _cupy().cuda.Memory if name == "cudaMalloc" else _cupy().cuda.alloc


def allocations(name: str, settings: Settings) -> tuple[float, Any]:
    allocate = _allocator(name, settings)
    nbytes = min(ALLOCATION_BYTES, settings.chunk**2)
    allocate(nbytes)
    start = time.perf_counter()
    for _ in range(ALLOCATIONS):
        allocate(nbytes)
    return (time.perf_counter() - start) / ALLOCATIONS, 0


def transfer(client: Client, settings: Settings, count: int = 1, spread: float = 0) -> Trial:
    """With a *spread*, each run has messages of other sizes than the last."""
    sender, receiver = ([worker] for worker in sorted(client.nthreads()))
    submit, random = partial(client.submit, pure=False), np.random.default_rng(0)

    def run() -> tuple[float, Any]:
        sizes = _sizes(_message_bytes(settings), count, spread, random)
        sources = [submit(_ramp, nbytes, settings.backend, workers=sender) for nbytes in sizes]
        wait(sources)
        start = time.perf_counter()
        found = client.gather([submit(_ends, source, workers=receiver) for source in sources])
        seconds = time.perf_counter() - start
        # Where its last value is right, this is the same for a message of any size.
        return seconds, [ends[-1] - n // 8 for ends, n in zip(found, sizes, strict=True)]

    return _self_timed(run)


def spill_cycle(client: Client, settings: Settings, spread: float = 0) -> Trial:
    """Read twice the limit in a circle, so that each read brings one chunk back and spills one."""
    submit = partial(client.submit, workers=[min(client.nthreads())], pure=False)
    usual = 2 * tight_limit(settings) // SPILLED_CHUNKS
    sizes = _sizes(usual, SPILLED_CHUNKS, spread, np.random.default_rng(0))
    chunks = [submit(_ramp, nbytes, settings.backend, i) for i, nbytes in enumerate(sizes)]
    wait(chunks)
    return Trial(lambda: [submit(_ends, chunk).result() for chunk in chunks])


def transpose_sum(stock: bool, client: Client, settings: Settings) -> Trial:
    return arrays.prepare(
        lambda x, _: (x + x.T).sum(), lambda s: s.size // 8, stock, client, settings
    )
