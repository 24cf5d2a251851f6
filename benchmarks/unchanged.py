"""The cases that run ordinary programs with the plugin, with ``fuse=False``, and without it."""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from distributed import Client, futures_of, wait

from benchmarks import arrays
from benchmarks.harness import OURS, Case, Settings, Side, Trial
from benchmarks.inputs import uniform
from benchmarks.programs import FOR_STOCK_CUDA, MORE_PROGRAMS, PROGRAMS, Program

#: Sums of float32 depend on their order, by this much at most.
FLOAT32_TOLERANCE = 2e-5
NO_SLOWER = (0.95, 1)
GPU_BACKENDS = ("cuda", "simulated")

#: The side of the arrays, and their chunks.
LAYOUTS: dict[str, Callable[[Settings], tuple[int, Any]]] = {
    "usual": lambda s: (s.size, s.chunk),
    "auto": lambda s: (s.size, "auto"),
    "card": lambda s: (s.card_chunk * s.card_blocks, s.card_chunk),
    # At the default size, 400 chunks of 100 x 100, of 300 x 300, and of 400 x 400.
    # The last are just large enough to be compiled.
    "tiny": lambda s: (s.size // 6, max(5, s.chunk // 20)),
    "small": lambda s: (s.size // 2, max(15, s.chunk * 3 // 20)),
    "medium": lambda s: (s.size * 2 // 3, max(20, s.chunk // 5)),
}


@dataclass(frozen=True)
class Inputs:
    """Two persisted arrays: NumPy-backed on the host backend, and CuPy-backed on CUDA."""

    stock: bool
    layout: str
    kind: str

    def __call__(self, client: Client, settings: Settings) -> tuple[da.Array, ...]:
        pair = self.lazy(settings)
        if settings.backend == "simulated" and not self.stock:
            # No library but ours can make an array on the simulated device.
            pair = [arrays.ops().asarray(x) for x in pair]
        pair = client.persist(pair)
        wait(pair)
        return tuple(pair)

    def lazy(self, settings: Settings) -> list[da.Array]:
        size, chunks = LAYOUTS[self.layout](settings)
        if self.kind == "image":
            generators = [da.random.default_rng(seed) for seed in (1, 2)]
            shape, chunks = (size // 2, size // 2, 3), (chunks // 2, chunks // 2, 3)
            return [g.integers(256, size=shape, dtype="u1", chunks=chunks) for g in generators]
        y, z = (uniform((size, size), chunks, seed, settings.backend, self.kind) for seed in (1, 2))
        return [da.map_blocks(_sum_with_gaps, y, z, meta=y._meta), y]


def _sum_with_gaps(y: np.ndarray, z: np.ndarray) -> np.ndarray:
    """One step that no worker knows, so that making the inputs compiles nothing."""
    return np.where(z < 0.05, np.nan, y + z)


def fingerprint(chunk: Any) -> list[float]:
    """Sums in which every element's value and place count, and in which nothing cancels."""
    on_cuda = type(chunk).__module__.startswith("cupy")
    xp = importlib.import_module("cupy") if on_cuda else np
    values = xp.atleast_2d(chunk.get() if hasattr(chunk, "get") and not on_cuda else chunk)
    values = values.reshape(len(values), -1)
    rows, columns = (xp.asarray(np.cos(np.arange(length)) + 2) for length in values.shape)

    def weigh(part: Any) -> float:
        return float(((part * columns).sum(axis=1) * rows).sum())

    positive, negative = weigh(xp.fmax(values, 0)), weigh(xp.fmin(values, 0))
    return [positive, negative, weigh(xp.isnan(values)), values.dtype.num]


def _prepare(
    program: Program, stock: bool, client: Client, settings: Settings, x: da.Array, y: da.Array
) -> Trial:
    stock_cuda = stock and settings.backend == "cuda"
    if stock_cuda:
        program = FOR_STOCK_CUDA.get(program, program)

    def run() -> da.Array:
        """Building the graph is part of the work."""
        result = program(x, y).persist()
        wait(result)
        if stock_cuda:
            client.run(arrays.synchronize)
        return result

    def check(result: da.Array) -> list[list[float]]:
        chunks = sorted(futures_of(result), key=operator.attrgetter("key"))
        return client.gather(client.map(fingerprint, chunks))

    return Trial(run, check)


def _case(
    group: str,
    name: str,
    program: Program,
    beside: Iterable[Side],
    *,
    layout: str = "usual",
    kind: str = "float64",
    **options: Any,
) -> Case:
    """*beside* are patterns for the other sides, and *options* are for every side."""
    options["needs"] = "xarray" if name.startswith("xarray") else None

    def fill(side: Side) -> Side:
        prepare = partial(_prepare, program, side.stock)
        return replace(side, prepare=prepare, inputs=Inputs(side.stock, layout, kind), **options)

    ours, *others = map(fill, (Side(OURS, _prepare, stock=False), *beside))
    tolerance = FLOAT32_TOLERANCE if kind == "float32" else Case.tolerance
    return Case(f"{group}/{name}", f"{name} ({group})", ours, others, group, tolerance)


_STOCK = Side("stock", _prepare, dask_cuda=True, target=NO_SLOWER, mean_target=(3.5, 5))
_UNFUSED = Side("fuse=False", _prepare, stock=False, fuse=False, mean_target=(2.5, 4))
_STOCK_FIRST_RUN = replace(_STOCK, label="stock, first run", target=(), mean_target=(2.5, 4))
_ON_GPU = [replace(side, mean_target=()) for side in (_STOCK, _UNFUSED)]


def _programs(group: str, beside: Iterable[Side], **options: Any) -> list[Case]:
    return [_case(group, name, program, beside, **options) for name, program in PROGRAMS.items()]


WARM = _programs("programs", [_STOCK, _UNFUSED])
COLD = _programs("cold", [_STOCK_FIRST_RUN], place="new cluster")
MORE = [
    _case("more", name, program, [_STOCK, _UNFUSED], kind=kind, backends=("host",))
    for kind, programs in MORE_PROGRAMS.items()
    for name, program in programs.items()
]
SMALL = [
    _case(
        "small-chunks",
        f"{name}-{layout}",
        PROGRAMS[name],
        [replace(_STOCK, mean_target=None)],
        layout=layout,
    )
    for layout in ("tiny", "small", "medium")
    for name in ("chain", "index", "xarray-std")
]
ON_GPU = [
    *_programs("auto-chunks", _ON_GPU, layout="auto", backends=GPU_BACKENDS),
    *_programs("card-chunks", _ON_GPU, layout="card", backends=GPU_BACKENDS),
]
