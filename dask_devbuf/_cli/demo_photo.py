"""The demo's job for a photograph: ordinary Dask code, timed with kernels and without."""

from __future__ import annotations

import importlib
import math
from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import NDArray

import dask_devbuf.array as dba
from dask_devbuf._cli import demo
from dask_devbuf._cli.connection import plugin_on_workers
from dask_devbuf._cli.demo_tone import mosaic, tone_map
from dask_devbuf._cli.terminal import explained, failure, say
from dask_devbuf._monitor.kernel_counts import KernelCounts

CREDIT = "the astronaut Eileen Collins, by NASA (public domain), from scikit-image"
#: The bytes of a chunk as float64. A GPU would finish a smaller one before Dask schedules the next.
HOST_CHUNK, CUDA_CHUNK = 32 * 2**20, 512 * 2**20
#: The mosaic has two rows of chunks for each worker, up to `MOST_ROWS`.
MOST_ROWS, COLUMNS = 8, 4
#: The values lie between 0 and 1, and are rounded to float32.
TOLERANCE = 1e-6
MOST_REASONS_SHOWN = 3


def run(scheduler: str | None, protocol: str | None, options: dict[str, str]) -> None:
    photo = load_photo()
    say("Photograph", CREDIT)
    if own_cluster := scheduler is None:
        options = {**options, "fuse": "true"}

    def part_at(index: tuple[int, ...]) -> demo.Part:
        return demo.Part(result.blocks[index], expected, lambda i: f"{i} of chunk {index}")

    with demo.start(scheduler, protocol, options) as runner:
        copies, image = _lay_out(runner, photo, own_cluster)
        demo.say_input("a mosaic of it", image)
        unfused = None
        if own_cluster:
            with plugin_on_workers(runner.client, {"fuse": "false"}):
                unfused, result = runner.time("fuse=False", tone_map, image)
                runner.forget(result)
        fused, result = runner.time("fuse=True" if own_cluster else "Tone map", tone_map, image)
        # Every copy has the same typical value as the whole, so NumPy need work out only one.
        expected = np.tile(tone_map(photo), (copies, copies, 1))
        runner.check(result, [*np.ndindex(*result.numblocks)], part_at, rtol=0, atol=TOLERANCE)
        runner.lines = dict(_lines(runner, fused, unfused))


def load_photo() -> NDArray[np.uint8]:
    try:
        samples = importlib.import_module("skimage.data")
    except ImportError:
        raise failure("the photograph needs scikit-image: install dask-devbuf[demo]") from None
    with explained("cannot read scikit-image's photograph"):
        # This one is inside the wheel, where many of the others would be downloaded.
        photo: NDArray[np.uint8] = samples.astronaut()
    return photo


def _lay_out(runner: demo.Runner, photo: NDArray[Any], own_cluster: bool) -> tuple[int, da.Array]:
    """Return the copies of *photo* on a chunk's side, and the mosaic in the workers' array type."""
    chunk_bytes = int(runner.chunk_bytes(CUDA_CHUNK if runner.backends == {"cuda"} else HOST_CHUNK))
    copies = max(1, math.isqrt(chunk_bytes // (8 * photo.size)))
    image = mosaic(photo, copies, (min(MOST_ROWS, 2 * len(runner.workers)), COLUMNS))
    if runner.backends == {"host"}:
        return copies, image
    if runner.backends == {"cuda"} and own_cluster:
        return copies, image.to_backend("cupy")
    # Dask does not know the simulated device, and the client of a cluster may have no GPU.
    return copies, dba.asarray(image)


def _lines(
    runner: demo.Runner, fused: demo.Timing, unfused: demo.Timing | None
) -> Iterator[tuple[str, str]]:
    old, new = (KernelCounts.total(r.to_dict().values()) for r in (runner.before, runner.after))
    yield "Kernels", str(counts := new - old)
    if reasons := counts.reasons()[:MOST_REASONS_SHOWN]:
        yield "Left alone", ", ".join(f"{reason} ({tasks} tasks)" for reason, tasks in reasons)
    if not unfused:
        yield "Time", str(fused)
        return
    yield "Unfused", str(unfused)
    yield "Fused", str(fused)
    if "simulated" in runner.backends:
        yield "Speed", "not compared: the simulated backend's times say nothing about a device"
    else:
        yield "Speed", f"{unfused.usual / fused.usual:.1f} times that of fuse=False"
