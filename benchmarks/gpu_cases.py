"""The rows of ``make gpu-check``, and the cluster that each side needs."""

from __future__ import annotations

import importlib
import operator
import time
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from distributed import Client, wait
from distributed.protocol import deserialize, serialize

from benchmarks import arrays, unchanged
from benchmarks.harness import OURS, Case, Settings, Side, Trial

#: The arrays' side at full size, where they take 2 GB. Other sizes are in proportion.
FULL_SIZE = 16000
ALLOCATION_BYTES = 16 * 2**20
ALLOCATIONS = 500
SPILLED_CHUNKS = 16


class Setup(NamedTuple):
    """A cluster of two workers on one card: dask-cuda's with an RMM pool, or ours."""

    stock: bool
    protocol: str = "tcp"
    route: str = "staged"
    #: Whether the workers' device memory together holds only half of an array.
    tight: bool = False


def tight_limit(settings: Settings) -> int:
    return settings.size**2 * 8 // (2 * settings.workers)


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
    return 256 * 2**20 * settings.size**2 // FULL_SIZE**2


def _self_timed(run: Any) -> Trial:
    """*run* gives its seconds, and then the values to compare."""
    return Trial(run, operator.itemgetter(1), operator.itemgetter(0))


def _in_task(timed: Any, client: Client, settings: Settings) -> Trial:
    first = [min(client.nthreads())]
    return _self_timed(lambda: client.submit(timed, settings, workers=first, pure=False).result())


def _round_trip(settings: Settings) -> tuple[float, Any]:
    array = _ramp(_message_bytes(settings), settings.backend)
    start = time.perf_counter()
    back = deserialize(*serialize(array, ["dask"], on_error="raise"))
    _finish(settings.backend)
    return time.perf_counter() - start, _ends(back)


def _download(settings: Settings) -> tuple[float, Any]:
    array = _ramp(_message_bytes(settings), settings.backend)
    start = time.perf_counter()
    _, (frame,) = serialize(array, ["dask"], on_error="raise")
    return time.perf_counter() - start, _ends(np.frombuffer(frame))


def _bare_download(settings: Settings) -> tuple[float, Any]:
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


def _allocations(name: str, settings: Settings) -> tuple[float, Any]:
    allocate = _allocator(name, settings)
    nbytes = ALLOCATION_BYTES * settings.size**2 // FULL_SIZE**2
    allocate(nbytes)
    start = time.perf_counter()
    for _ in range(ALLOCATIONS):
        allocate(nbytes)
    return (time.perf_counter() - start) / ALLOCATIONS, 0


def _transfer(client: Client, settings: Settings) -> Trial:
    sender, receiver = ([worker] for worker in sorted(client.nthreads()))
    nbytes = _message_bytes(settings)

    def run() -> tuple[float, Any]:
        data = client.submit(_ramp, nbytes, settings.backend, workers=sender, pure=False)
        wait(data)
        start = time.perf_counter()
        ends = client.submit(_ends, data, workers=receiver, pure=False).result()
        return time.perf_counter() - start, ends

    return _self_timed(run)


def _spill_cycle(client: Client, settings: Settings) -> Trial:
    """Read twice the limit in a circle, so that each read brings one chunk back and spills one."""
    submit = partial(client.submit, workers=[min(client.nthreads())], pure=False)
    nbytes = 2 * tight_limit(settings) // SPILLED_CHUNKS
    chunks = [submit(_ramp, nbytes, settings.backend, i) for i in range(SPILLED_CHUNKS)]
    wait(chunks)
    return Trial(lambda: [submit(_ends, chunk).result() for chunk in chunks])


def _transpose_sum(stock: bool, client: Client, settings: Settings) -> Trial:
    return arrays.prepare(
        lambda x, _: (x + x.T).sum(), lambda s: s.size // 8, stock, client, settings
    )


#: By the names of the case and of the side.
SETUPS: dict[tuple[str, str], Setup] = {}
CASES: list[Case] = []


def _row(name: str, title: str, *sides: tuple[str, Any, float | None, Setup]) -> None:
    """Each side is a label, how to prepare it, the target and its cluster. Ours is first."""
    made = []
    for label, prepare, target, setup in sides:
        SETUPS[name, label] = setup
        made.append(Side(label, prepare, setup.stock, target=(target,) if target else ()))
    CASES.append(Case(name, title, made[0], made[1:]))


def _array_row(name: str, source: str, target: float) -> None:
    """A case of the general benchmarks, beside its first stock side."""
    case = next(case for case in arrays.CASES if case.name == source)
    stock = case.others[0]
    _row(
        name,
        case.title,
        (OURS, case.ours.prepare, None, _STAGED),
        (f"dask.array, {stock.label}", stock.prepare, target, _STOCK),
    )


def _program_row(case: Case) -> None:
    """An unchanged program, beside dask-cuda."""
    stock = replace(case.others[0], label="dask-cuda", target=())
    SETUPS[case.name, OURS], SETUPS[case.name, stock.label] = _STAGED, _STOCK
    CASES.append(replace(case, others=[stock]))


_STAGED, _STOCK = Setup(stock=False), Setup(stock=True)
_ALLOCATORS = {
    "cudaMalloc": 20,
    "rmm_cupy_allocator": 1,
    "RMM's pool": None,
    "CuPy's pool": None,
    "RMM's async resource": None,
}

_row(
    "serialize",
    "serialize and deserialize 256 MiB, staged",
    (OURS, partial(_in_task, _round_trip), None, _STAGED),
    ("Dask's CuPy serializers", partial(_in_task, _round_trip), 3, _STOCK),
)
_row(
    "download",
    "serialize 256 MiB, staged",
    (OURS, partial(_in_task, _download), None, _STAGED),
    ("a bare pinned copy", partial(_in_task, _bare_download), 0.85, _STOCK),
)
_row(
    "tcp",
    "256 MiB from worker to worker, over TCP",
    (OURS, _transfer, None, _STAGED),
    ("dask-cuda", _transfer, 1.5, _STOCK),
)
_row(
    "ucx",
    "256 MiB from worker to worker, direct over UCX",
    (OURS, _transfer, None, Setup(False, "ucx", "direct")),
    ("dask-cuda", _transfer, 1, Setup(True, "ucx")),
    ("dask-devbuf, staged", _transfer, 1, Setup(False, "ucx")),
)
_row(
    "allocate",
    "allocate and free 16 MiB",
    (OURS, partial(_in_task, partial(_allocations, OURS)), None, _STAGED),
    *(
        (name, partial(_in_task, partial(_allocations, name)), target, _STOCK)
        for name, target in _ALLOCATORS.items()
    ),
)
_row(
    "spill",
    "spill and bring back twice the memory limit",
    (OURS, _spill_cycle, None, Setup(False, tight=True)),
    ("dask-cuda", _spill_cycle, 3, Setup(True, tight=True)),
)
_array_row("elementwise", "chain", 2.5)
_array_row("stencil", "stencil", 3)
_array_row("rechunk", "rechunk", 2)
for _case in unchanged.ON_GPU:
    _program_row(_case)
_row(
    "out-of-core",
    "unchanged (x + x.T).sum() at twice the memory limit",
    (OURS, partial(_transpose_sum, False), None, Setup(False, tight=True)),
    ("dask-cuda", partial(_transpose_sum, True), 2, Setup(True, tight=True)),
)
