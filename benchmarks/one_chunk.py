"""One kernel on one chunk and one core, beside jax.jit and beside the speed of memory."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.arrays import CHAIN, chain, exp_sin
from benchmarks.harness import OURS, Case, Settings, Side, Trial
from benchmarks.unchanged import fingerprint

#: A run takes each in turn. At the default size they hold 512 MB, so that none stays in cache.
CHUNKS = 16

Function = Callable[[Any], Any]

#: Each reads every byte once. Which is fastest depends on the processor.
READS: Sequence[Function] = (
    np.sum,
    np.max,
    lambda x: np.vdot(x, x),
    lambda x: x.view("u1").max(),
    lambda x: x.view("i8").max(),
    lambda x: np.bitwise_or.reduce(x.view("u8"), axis=None),
)
COPIES = (
    lambda x, out: np.copyto(out, x),
    lambda x, out: np.positive(x, out=out),
    lambda x, out: np.add(x, 0.0, out=out),
)


def scale(x: Any) -> Any:
    return x * 2 + 1


def _chunks(settings: Settings) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.random((settings.chunk,) * 2) for _ in range(CHUNKS)]


def _seconds_each(call: Function, chunks: Sequence[Any]) -> float:
    start = time.perf_counter()
    for chunk in chunks:
        call(chunk)
    return (time.perf_counter() - start) / len(chunks)


def _fastest(calls: Sequence[Function], chunks: Sequence[Any], answer: Function) -> Trial:
    """Times the fastest of *calls*. The sides are compared by *answer* for the first chunk."""
    return Trial(
        run=lambda: min(_seconds_each(call, chunks) for call in calls),
        check=lambda _: fingerprint(np.asarray(answer(chunks[0]))),
        seconds=float,
    )


def _ours(func: Function, summed: bool, client: None, settings: Settings) -> Trial:
    # Imported late, so that a stock turn never loads the package.
    from dask_devbuf.array._elementwise.fused import FusedPass

    float64 = np.dtype("f8")
    fold, axes = ("sum", (0, 1)) if summed else (None, ())
    kernel = FusedPass(func, {}, float64, fold, axes, float64)
    return _fastest([kernel], _chunks(settings), kernel)


def _jax(build: Callable[[Any, Any], Any], client: None, settings: Settings) -> Trial:
    jax = importlib.import_module("jax")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    # With one core, handing each call to another thread could only cost time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    jitted = jax.jit(lambda x: build(jax.numpy, x).sum())
    chunks = jax.block_until_ready(jax.device_put(_chunks(settings)))
    return _fastest([lambda x: jitted(x).block_until_ready()], chunks, jitted)


def _read(client: None, settings: Settings) -> Trial:
    return _fastest(READS, _chunks(settings), lambda x: chain(x).sum())


def _copy(client: None, settings: Settings) -> Trial:
    chunks = _chunks(settings)
    # Its pages are faulted in, as are those of the block that our side's pool recycles.
    out = np.ones_like(chunks[0])
    return _fastest([partial(copy, out=out) for copy in COPIES], chunks, scale)


def _side(label: str, prepare: Any, **options: Any) -> Side:
    return Side(label, prepare, label != OURS, backends=("host",), place="one core", **options)


def _case(name: str, title: str, func: Function, summed: bool, other: Side) -> Case:
    ours = _side(OURS, partial(_ours, func, summed))
    return Case(f"one-chunk/{name}", f"{title}, one chunk", ours, [other], "one-chunk")


def _jax_side(build: Callable[[Any, Any], Any]) -> Side:
    return _side("jax.jit", partial(_jax, build), target=(1, 2), needs="jax")


_CHAIN_SUM = f"({CHAIN}).sum()"
CASES = [
    _case("chain", _CHAIN_SUM, chain, True, _jax_side(lambda jnp, x: chain(x))),
    _case(
        "exp-sin", "exp(sin(x)).sum()", exp_sin, True, _jax_side(lambda jnp, x: jnp.exp(jnp.sin(x)))
    ),
    _case("read", _CHAIN_SUM, chain, True, _side("a plain read", _read, target=(0.7, 0.9))),
    _case("copy", "x*2 + 1", scale, False, _side("a plain copy", _copy, target=(0.7, 0.9))),
]
