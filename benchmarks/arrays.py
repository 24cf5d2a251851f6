"""The chunked operations, beside the best ways to write them with stock Dask."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.harness import OURS, Case, Settings, Side, Trial
from benchmarks.inputs import uniform

STEPS = 10
CHAIN = "(x*2+1)*x - x*.3"


def chain(x: Any) -> Any:
    return (x * 2 + 1) * x - x * 0.3


def exp_sin(x: Any) -> Any:
    return np.exp(np.sin(x))


def five_point(a: Any) -> Any:
    out = a.copy()
    out[1:-1, 1:-1] = 0.2 * (
        a[1:-1, 1:-1] + a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]
    )
    return out


def five_point_steps(a: Any) -> Any:
    for _ in range(STEPS):
        a = five_point(a)
    return a


def _five_point_loops(a: Any, out: Any) -> None:
    for i in range(1, a.shape[0] - 1):
        for j in range(1, a.shape[1] - 1):
            out[i, j] = 0.2 * (a[i, j] + a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1])


@cache
def _compiled_loops() -> Any:
    return importlib.import_module("numba").njit(nogil=True)(_five_point_loops)


def five_point_steps_with_numba(a: Any) -> Any:
    """Two buffers take turns. What they hold in their outer cells is discarded."""
    buffers = np.empty_like(a), np.empty_like(a)
    for step in range(STEPS):
        _compiled_loops()(a, a := buffers[step % 2])
    return a


def chain_with_numexpr(x: Any) -> Any:
    return importlib.import_module("numexpr").evaluate(CHAIN, {"x": x})


def ops() -> Any:
    """Imported late, so that a stock turn never loads it."""
    return importlib.import_module("dask_devbuf.array")


def synchronize() -> None:
    importlib.import_module("cupy").cuda.Device().synchronize()


def _fingerprint(chunk: Any, block_info: Any = None) -> np.ndarray:
    """A sum in which every element's value and place count."""
    rows, columns = (np.cos(np.arange(*bounds)) + 2 for bounds in block_info[0]["array-location"])
    if type(chunk).__module__.startswith("cupy"):
        weighted = chunk * importlib.import_module("cupy").asarray(columns)
        return np.full((1, 1), rows @ weighted.sum(axis=1).get())
    return np.full((1, 1), rows @ (chunk.get() if hasattr(chunk, "get") else chunk) @ columns)


def _check(result: Any) -> float:
    if not isinstance(result, da.Array):
        return float(result)
    ones = tuple((1,) * count for count in result.numblocks)
    return float(result.map_blocks(_fingerprint, chunks=ones, meta=np.empty((0, 0))).sum())


def persisted(x: da.Array, stock: bool) -> da.Array:
    """*x* on the workers, in the memory that its side computes in."""
    x = (x if stock else ops().asarray(x)).persist()
    wait(x)
    return x


def prepare(
    build: Callable[[da.Array, Settings], da.Array],
    chunks: Callable[[Settings], Any],
    stock: bool,
    client: Client,
    settings: Settings,
) -> Trial:
    x = uniform((settings.size,) * 2, chunks(settings), 0, settings.backend)
    x, stock_cuda = persisted(x, stock), stock and settings.backend == "cuda"

    def run() -> Any:
        """Building the graph is part of the work."""
        result = build(x, settings)
        if not result.ndim:
            return float((result if stock else ops().to_host(result)).compute())
        result = result.persist()
        wait(result)
        if stock_cuda:
            client.run(synchronize)
        return result

    return Trial(run, _check)


def _square(settings: Settings) -> int:
    return settings.chunk


def _rows(settings: Settings) -> tuple[int, int]:
    return settings.chunk // 5, -1


def _columns(settings: Settings) -> tuple[int, int]:
    return -1, settings.chunk // 5


def _side(label: str, build: Any, chunks: Any = _square, **options: Any) -> Side:
    stock = label != OURS
    return Side(label, partial(prepare, build, chunks, stock), stock, **options)


def _overlap_each_step(x: da.Array, settings: Settings) -> da.Array:
    for _ in range(STEPS):
        x = x.map_overlap(five_point, depth=1, boundary="reflect", meta=x._meta)
    return x


def _one_overlap(func: Any, x: da.Array, settings: Settings) -> da.Array:
    return x.map_overlap(func, depth=STEPS, boundary="reflect", meta=x._meta)


CASES = [
    Case(
        "chain",
        f"({CHAIN}).sum()",
        _side(OURS, lambda x, s: ops().elementwise(chain, x, reduce="sum")),
        [
            _side("the same expression", lambda x, s: chain(x).sum(), target=(6, 9)),
            _side(
                "numexpr under map_blocks",
                lambda x, s: x.map_blocks(chain_with_numexpr, meta=x._meta).sum(),
                backends=("host",),
            ),
        ],
        "elementwise",
    ),
    Case(
        "stencil",
        f"5-point stencil, {STEPS} steps",
        _side(OURS, lambda x, s: ops().stencil(five_point, x, 1, steps=STEPS)),
        [
            _side("map_overlap each step", _overlap_each_step, target=(18, 35)),
            _side(
                f"one map_overlap of depth {STEPS}",
                partial(_one_overlap, five_point_steps),
                target=(1.5,),
            ),
            _side(
                "Numba under one map_overlap",
                partial(_one_overlap, five_point_steps_with_numba),
                target=(1.5, 3),
                backends=("host",),
                needs="numba",
            ),
        ],
        "movement",
    ),
    Case(
        "rechunk",
        "rows to columns",
        _side(OURS, lambda x, s: ops().rechunk(x, _columns(s)), _rows),
        [
            _side(
                f"rechunk, {method}",
                lambda x, s, method=method: x.rechunk(_columns(s), method=method),
                _rows,
                target=(4.5, 6),
            )
            for method in ("tasks", "p2p")
        ],
        "movement",
    ),
    Case(
        "transpose",
        "(x + x.T).sum()",
        _side(OURS, lambda x, s: ops().elementwise(np.add, x, x.T, reduce="sum")),
        [_side("the same expression", lambda x, s: (x + x.T).sum(), target=(1.4, 2))],
        "elementwise",
    ),
    Case(
        "exp-sin",
        "exp(sin(x)).sum()",
        _side(OURS, lambda x, s: ops().elementwise(exp_sin, x, reduce="sum")),
        [_side("the same expression", lambda x, s: exp_sin(x).sum(), target=(4, 7))],
        "elementwise",
    ),
]
