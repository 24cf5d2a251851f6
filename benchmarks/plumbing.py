"""The pool, transfers, all-gather and the cost of a task, beside stock Dask's."""

from __future__ import annotations

import importlib
import importlib.util
import operator
import time
from functools import partial
from typing import Any

import numpy as np
from distributed import Client, wait

from benchmarks.harness import Case, Settings, Side, Trial

MIB = 2**20
PAGE = 4096
ALLGATHER_ROUNDS = 20
TRANSFERS = 5


def _scaled(full: int, settings: Settings) -> int:
    """*full* at the default size, and in proportion to the arrays' bytes at any other."""
    return max(64, int(full * (settings.size / Settings.size) ** 2) // 64 * 64)


def _devbuf() -> Any:
    """Imported late, so that a stock turn never loads it."""
    return importlib.import_module("dask_devbuf")


def _stock_module(backend: str) -> Any:
    return importlib.import_module("cupy" if backend == "cuda" else "numpy")


def _ramp(count: int, stock_backend: str | None) -> Any:
    values = np.arange(count, dtype=float)
    if stock_backend:
        return _stock_module(stock_backend).asarray(values)
    return _devbuf().DeviceBuffer.from_host(values).array()


def _ends(array: Any) -> list[float]:
    return [float(array[0]), float(array[array.size // 2]), float(array[-1])]


def _last_fetch_seconds(dask_worker: Any) -> float:
    return dask_worker.transfer_incoming_log[-1]["duration"]


def _transfer(stock: bool, client: Client, settings: Settings, *, whole: bool = False) -> Trial:
    """Times the fetch as Dask logs it, or the *whole* of a task that needs the data."""
    sender, *_, receiver = sorted(client.nthreads())
    count, backend = _scaled(128 * MIB, settings) // 8, settings.backend if stock else None

    def run() -> tuple[float, Any]:
        seconds = []
        for _ in range(TRANSFERS):
            data = client.submit(_ramp, count, backend, workers=[sender], pure=False)
            wait(data)
            start = time.perf_counter()
            ends = client.submit(_ends, data, workers=[receiver], pure=False).result()
            seconds.append(time.perf_counter() - start)
            if not whole:
                seconds[-1] = client.run(_last_fetch_seconds, workers=[receiver])[receiver]
            del data
        return float(np.median(seconds)), ends

    return Trial(run, operator.itemgetter(1), operator.itemgetter(0))


def _tiny_tasks(client: Client, settings: Settings) -> Trial:
    numbers = range(max(20, 2000 * settings.size // Settings.size))
    return Trial(lambda: sum(client.gather(client.map(operator.neg, numbers, pure=False))))


def _bump(vector: Any, start: int, stop: int) -> None:
    vector[start:stop] += 1


def _bumped_part(vector: Any, start: int, stop: int) -> Any:
    return vector[start:stop] + 1


def _concatenate(*parts: Any) -> Any:
    return np.concatenate(parts)


def _allgather_ours(client: Client, settings: Settings) -> Trial:
    vector = _devbuf().StretchedBuffer(_scaled(64 * MIB, settings) // 8, "f8", client=client)

    def run() -> float:
        vector.set(0)
        start = time.perf_counter()
        for _ in range(ALLGATHER_ROUNDS):
            vector.run(_bump)
            vector.allgather()
        return time.perf_counter() - start

    def check(_: float) -> list[float]:
        return list(vector.run(lambda array, start, stop: float(array.sum())).values())

    return Trial(run, check, float)


def _allgather_stock(client: Client, settings: Settings) -> Trial:
    workers, count = sorted(client.nthreads()), _scaled(64 * MIB, settings) // 8
    cuts = np.linspace(0, count, len(workers) + 1, dtype=int).tolist()

    def on_each(func: Any, *columns: Any) -> list[Any]:
        rows = zip(workers, *columns, strict=False)
        return [client.submit(func, *args, workers=[worker], pure=False) for worker, *args in rows]

    start = on_each(lambda: _stock_module(settings.backend).full(count, 0.0))
    wait(start)

    def run() -> list[Any]:
        vectors = start
        for _ in range(ALLGATHER_ROUNDS):
            parts = on_each(_bumped_part, vectors, cuts, cuts[1:])
            vectors = on_each(_concatenate, *([part] * len(workers) for part in parts))
        wait(vectors)
        return vectors

    return Trial(run, lambda vectors: client.gather(on_each(lambda v: float(v.sum()), vectors)))


def _in_worker(make_cycle: Any, loops: int, client: Client, settings: Settings) -> Trial:
    def timed() -> float:
        cycle = make_cycle()
        start = time.perf_counter()
        for _ in range(loops):
            cycle()
        return (time.perf_counter() - start) / loops

    return Trial(lambda: client.submit(timed, pure=False).result(), lambda _: 0, float)


def _pool_hit() -> Any:
    return partial(_devbuf().DeviceBuffer, MIB)


def _touch_pooled() -> Any:
    buffer = _devbuf().DeviceBuffer
    return lambda: buffer(16 * MIB).array()[::PAGE].fill(1)


def _touch_fresh() -> Any:
    return lambda: np.empty(16 * MIB, "u1")[::PAGE].fill(1)


def _ours(prepare: Any, **options: Any) -> Side:
    return Side("dask-devbuf", prepare, stock=False, **options)


_case = partial(Case, group="plumbing")

CASES = [
    _case(
        "allgather",
        f"all-gather of 64 MiB, {ALLGATHER_ROUNDS} rounds",
        _ours(_allgather_ours),
        [Side("futures and concatenate", _allgather_stock, target=(1.8, 2.5))],
    ),
    _case(
        "transfer",
        "128 MiB from worker to worker",
        _ours(partial(_transfer, False)),
        [Side("stock, same protocol", partial(_transfer, True), target=(0.95,))],
    ),
    _case(
        "tiny-tasks",
        "2,000 tiny tasks",
        _ours(_tiny_tasks),
        [Side("stock", _tiny_tasks, target=(0.95, 1))],
    ),
    _case(
        "pool-hit",
        "a 1 MiB DeviceBuffer, made and freed",
        _ours(partial(_in_worker, _pool_hit, 2000)),
        [],
    ),
    _case(
        "touch",
        "allocate, touch and free 16 MiB",
        _ours(partial(_in_worker, _touch_pooled, 500)),
        [
            Side(
                "numpy.empty",
                partial(_in_worker, _touch_fresh, 100),
                target=(20,),
                backends=("host",),
            )
        ],
    ),
]

if importlib.util.find_spec("distributed_ucxx"):
    for name, title, whole in (
        ("transfer-ucx", "128 MiB over tuned UCX", False),
        ("task-ucx", "the same, from submit to result", True),
    ):
        stock = partial(_transfer, True, whole=whole)
        others = [
            Side("stock, default UCX", stock, protocol="ucx", target=(4,)),
            Side("stock, TCP", stock, protocol="tcp", target=(1.4,)),
        ]
        ours = _ours(partial(_transfer, False, whole=whole), protocol="ucx")
        CASES.append(_case(name, title, ours, others))
