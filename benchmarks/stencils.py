"""Simulations over several fields, beside stock Dask and beside a stencil compiler."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks import arrays
from benchmarks.harness import OURS, Case, Settings, Side, Trial
from benchmarks.inputs import uniform

#: Tiles, Dask arrays or Devito's functions, by name.
Fields = dict[str, Any]
Laplacian = Callable[[Any], Any]


def laplacian(a: Any) -> Any:
    out, inner = np.empty_like(a), (slice(1, -1),) * a.ndim
    total = -2 * a.ndim * a[inner]
    for axis in range(a.ndim):
        for side in (slice(None, -2), slice(2, None)):
            total += a[(*inner[:axis], side, *inner[axis + 1 :])]
    out[inner] = total
    return out


def gray_scott(u: Any, v: Any, laplacian: Laplacian = laplacian) -> Fields:
    reaction = u * v * v
    return {
        "u": u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u),
        "v": v + 0.08 * laplacian(v) + reaction - 0.1 * v,
    }


def wave(u: Any, before: Any, speed: Any, laplacian: Laplacian = laplacian) -> Fields:
    return {"u": 2 * u - before + speed * laplacian(u), "before": u}


def five_point(u: Any) -> Fields:
    return {"u": arrays.five_point(u)}


class Problem(NamedTuple):
    step: Callable[..., Fields]
    names: tuple[str, ...]
    ndim: int
    #: The side of the fields, where the settings' size is 12000.
    side: int
    boundary: Any

    def fields(self, settings: Settings) -> dict[str, da.Array]:
        """Random, and small enough for every step to be stable."""
        side = round(self.side * (settings.size / Settings.size) ** (2 / self.ndim))
        chunks = settings.chunk if self.ndim == 2 else -(-side // 2)
        return {
            name: uniform((side,) * self.ndim, chunks, seed, settings.backend) / 4
            for seed, name in enumerate(self.names)
        }


GRAY_SCOTT = Problem(gray_scott, ("u", "v"), 2, 8000, "periodic")
WAVE = Problem(wave, ("u", "before", "speed"), 3, 384, 0.0)
FIVE_POINT = Problem(five_point, ("u",), 2, Settings.size, 0.0)


def _moments(x: Any) -> list[float]:
    """Sums in which the cells' values and places count."""
    weights = np.cos(np.arange(x.shape[0])) + 2
    others = ([other for other in range(x.ndim) if other != axis] for axis in range(x.ndim))
    sums = dask.compute(*((x * x).sum(axis=tuple(axes)) for axes in others))
    return [float(_to_numpy(each) @ weights) for each in sums]


def _to_numpy(chunk: Any) -> np.ndarray:
    return chunk.get() if hasattr(chunk, "get") else chunk


def _overlap_each_step(problem: Problem, fields: Fields) -> Fields:
    """Only the Laplacians need halos, and Dask fuses the rest into their tasks."""

    def overlapped(x: da.Array) -> da.Array:
        return x.map_overlap(laplacian, depth=1, boundary=problem.boundary, meta=x._meta)

    for _ in range(arrays.STEPS):
        fields = fields | problem.step(**fields, laplacian=overlapped)
    return fields


def _stencil(problem: Problem, fields: Fields) -> Fields:
    options = {"steps": arrays.STEPS, "boundary": problem.boundary}
    return arrays.ops().stencil(problem.step, fields, 1, **options)


def _on_cluster(problem: Problem, stock: bool, client: Client, settings: Settings) -> Trial:
    given = problem.fields(settings)
    fields = {name: arrays.persisted(x, stock) for name, x in given.items()}

    def run() -> da.Array:
        """Building the graph is part of the work."""
        (result,) = dask.persist((_overlap_each_step if stock else _stencil)(problem, fields))
        wait(list(result.values()))
        if stock and settings.backend == "cuda":
            client.run(arrays.synchronize)
        return result["u"]

    return Trial(run, _moments)


def _devito(problem: Problem, client: None, settings: Settings) -> Trial:
    """With its default optimisations. Its halos hold zeros, which is the problems' boundary."""
    devito, (given,) = importlib.import_module("devito"), dask.compute(problem.fields(settings))
    devito.configuration["log-level"] = "ERROR"
    shape, is_wave = given["u"].shape, problem is WAVE
    grid = devito.Grid(shape, extent=tuple(n - 1 for n in shape), dtype=np.float64)
    u = devito.TimeFunction(name="u", grid=grid, time_order=1 + is_wave, space_order=2)
    near = sum(u.subs(d, d + side * d.spacing) for d in grid.dimensions for side in (-1, 1))
    if is_wave:
        speed = devito.Function(name="speed", grid=grid)
        speed.data[:] = given["speed"]
        update = 2 * u - u.backward + speed * (near - 6 * u)
    else:
        update = 0.2 * (u + near)
    operator, first = devito.Operator(devito.Eq(u.forward, update)), int(is_wave)

    def run() -> float:
        u.data[0], u.data[first] = given.get("before", given["u"]), given["u"]
        start = time.perf_counter()
        operator.apply(time_m=first, time_M=first + arrays.STEPS - 1)
        return time.perf_counter() - start

    last = (first + arrays.STEPS) % len(u.data)
    return Trial(run, lambda _: _moments(np.asarray(u.data[last])), seconds=float)


def _beside_stock(name: str, title: str, problem: Problem, target: tuple[float, float]) -> Case:
    ours = Side(OURS, partial(_on_cluster, problem, False), stock=False)
    stock = Side("map_overlap each step", partial(_on_cluster, problem, True), target=target)
    return Case(name, f"{title}, {arrays.STEPS} steps", ours, [stock], "stencils")


def _beside_devito(name: str, title: str, problem: Problem) -> Case:
    side = partial(Side, backends=("host",))
    ours = side(OURS, partial(_on_cluster, problem, False), stock=False, place="one worker")
    options = {"place": "one core", "needs": "devito", "target": (0.7, 1.2)}
    devito = side("Devito on one core", partial(_devito, problem), **options)
    return Case(name, f"{title}, on one worker", ours, [devito], "stencils")


CASES = [
    _beside_stock("gray-scott", "Gray-Scott, two fields", GRAY_SCOTT, (10, 20)),
    _beside_stock("wave", "3-D wave, three fields", WAVE, (5, 10)),
    _beside_devito("one-worker/stencil", "5-point stencil", FIVE_POINT),
    _beside_devito("one-worker/wave", "3-D wave", WAVE),
]
