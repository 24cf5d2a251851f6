"""``dask devbuf demo --sample photo``: ordinary Dask code as kernels, checked and timed."""

from __future__ import annotations

import importlib
import math
import statistics
import time
from contextlib import closing
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, futures_of, wait
from numpy.typing import NDArray

import dask_devbuf.array as dba
from dask_devbuf._cli.connection import plugin_on_workers, quiet
from dask_devbuf._cli.demo_cluster import describe, open_cluster, room_for_a_chunk, say_traffic
from dask_devbuf._cli.demo_tone import mosaic, tone_map
from dask_devbuf._cli.terminal import explained, failure, progress, say
from dask_devbuf._monitor.kernel_counts import KernelCounts
from dask_devbuf._monitor.report import Report, report

CREDIT = "the astronaut Eileen Collins, by NASA (public domain), from scikit-image"
#: As float64. A GPU is through a smaller chunk sooner than Dask can schedule it.
HOST_CHUNK, CUDA_CHUNK = 32 * 2**20, 512 * 2**20
#: The mosaic has two rows of chunks for each worker, up to this many.
MOST_ROWS, COLUMNS = 8, 4
#: After the first, which compiles.
LATER_RUNS = 3
#: The values lie between 0 and 1, and are rounded to float32.
TOLERANCE = 1e-6
MOST_REASONS_SHOWN = 3


class Timing(NamedTuple):
    first: float
    #: The median of the later runs.
    usual: float

    def __str__(self) -> str:
        return f"{self.usual:.2f} s a run (the first took {self.first:.2f} s)"


def run(scheduler: str | None, protocol: str | None, options: dict[str, str]) -> None:
    photo = load_photo()
    say("Photograph", CREDIT)
    own_cluster = scheduler is None
    if own_cluster:
        options = {**options, "fuse": "true"}
    with (
        quiet(),
        explained("the demo failed"),
        open_cluster(scheduler, protocol, options) as client,
    ):
        figures = report(client)
        say("Cluster", describe(figures))
        copies, image = _lay_out(client, figures, photo, own_cluster)
        shape = " x ".join(map(str, image.shape))
        say("Input", f"a mosaic of it: {shape} {image.dtype}, {format_bytes(int(image.nbytes))}")

        unfused = None
        if own_cluster:
            with plugin_on_workers(client, {"fuse": "false"}):
                unfused, result = _time(client, "fuse=False", image)
                _forget(client, result)
        before = report(client)
        fused, result = _time(client, "fuse=True" if own_cluster else "Tone map", image)
        # The check runs tasks too, which are no part of the job.
        after = report(client)
        # Every copy has the same typical value as the whole, so NumPy need work out only one.
        worst = _check(result, np.tile(tone_map(photo), (copies, copies, 1)))
        client.cancel(result)

    say("Result", f"matches NumPy (largest difference {worst:.1e})")
    _say_kernels(_kernels(after) - _kernels(before))
    if unfused:
        say("Unfused", str(unfused))
    say("Fused" if unfused else "Time", str(fused))
    if unfused:
        say("Speed", _compare(fused, unfused, figures))
    say_traffic(before, after)


def load_photo() -> NDArray[np.uint8]:
    try:
        samples = importlib.import_module("skimage.data")
    except ImportError:
        raise failure("the photograph needs scikit-image: install dask-devbuf[demo]") from None
    with explained("cannot read scikit-image's photograph"):
        # This one is inside the wheel, where many of the others would be downloaded.
        photo: NDArray[np.uint8] = samples.astronaut()
    return photo


def _backends(figures: Report) -> set[str]:
    return {status["backend"] for status in figures.to_dict().values()}


def _lay_out(
    client: Client, figures: Report, photo: NDArray[Any], own_cluster: bool
) -> tuple[int, da.Array]:
    """How often *photo* fits along a chunk's side, and the mosaic, in the workers' array type."""
    backends = _backends(figures)
    wanted = CUDA_CHUNK if backends == {"cuda"} else HOST_CHUNK
    chunk_bytes = int(min(wanted, room_for_a_chunk(client, figures)))
    copies = max(1, math.isqrt(chunk_bytes // (8 * photo.size)))
    image = mosaic(photo, copies, (min(MOST_ROWS, 2 * len(figures.to_dict())), COLUMNS))
    if backends == {"host"}:
        return copies, image
    if backends == {"cuda"} and own_cluster:
        return copies, image.to_backend("cupy")
    # Dask does not know the simulated device, and the client of a cluster may have no GPU.
    return copies, dba.asarray(image)


def _time(client: Client, label: str, image: da.Array) -> tuple[Timing, da.Array]:
    """Time the job on *image*, once that is in the workers' memory. Gives the last result too."""
    image = _finish(image.persist())
    runs, seconds = range(1 + LATER_RUNS), list[float]()
    with closing(progress(label, runs, len(runs), unit="runs")) as numbers:
        for number in numbers:
            start = time.perf_counter()
            result = _finish(tone_map(image).persist())
            seconds.append(time.perf_counter() - start)
            if number < LATER_RUNS:
                _forget(client, result)
    _forget(client, image)
    return Timing(seconds[0], statistics.median(seconds[1:])), result


def _finish(x: da.Array) -> da.Array:
    for future in wait(x).done:
        if future.status != "finished":
            future.result()
    return x


def _forget(client: Client, x: da.Array) -> None:
    """Drop *x* and wait until it is gone, or the next run would take over its chunks."""
    futures = futures_of(x)
    keys = [future.key for future in futures]
    for future in futures:
        future.release()
    # The client's own who_has refuses futures that were released.
    scheduler: Any = client.scheduler
    while any(client.sync(scheduler.who_has, keys=keys).values()):
        time.sleep(0.01)


def _check(result: da.Array, expected: NDArray[np.float32]) -> float:
    """The largest difference between any chunk of *result* and *expected*."""
    worst, blocks = 0.0, list(np.ndindex(*result.numblocks))
    with closing(progress("Check", blocks, len(blocks))) as indices:
        for index in indices:
            found = dba.to_host(result.blocks[index]).compute()
            difference = np.abs(found - expected)
            # The comparison is false for NaN too.
            if not (largest := float(difference.max())) <= TOLERANCE:
                at = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
                raise failure(
                    f"the result differs from NumPy's: element {at} of chunk {index} "
                    f"is {found[at]}, and NumPy gives {expected[at]}"
                )
            worst = max(worst, largest)
    return worst


def _kernels(figures: Report) -> KernelCounts:
    return KernelCounts.total(figures.to_dict().values())


def _say_kernels(counts: KernelCounts) -> None:
    say("Kernels", str(counts))
    if reasons := counts.reasons()[:MOST_REASONS_SHOWN]:
        say("Left alone", ", ".join(f"{reason} ({tasks} tasks)" for reason, tasks in reasons))


def _compare(fused: Timing, unfused: Timing, figures: Report) -> str:
    if "simulated" in _backends(figures):
        return "not compared: the simulated backend's times say nothing about a device"
    return f"{unfused.usual / fused.usual:.1f} times that of fuse=False"
