"""One kernel on one large array, beside a copy on the device that moves as many bytes."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.arrays import chain
from benchmarks.harness import Settings
from benchmarks.inputs import uniform_chunk
from benchmarks.unchanged import fingerprint

LAUNCHES = 20
#: So many copies of an operand keep the device busy while the host queues those.
BALLAST = 100


class Kernel(NamedTuple):
    func: Callable[..., Any]
    #: Whether it has a second operand, whose axes lie in memory the other way round.
    transposed: bool = False
    #: The axes that it sums over.
    axes: tuple[int, ...] = ()

    @property
    def passes(self) -> int:
        """How many arrays it reads or writes in full."""
        return 1 + self.transposed + (not self.axes)


KERNELS = {
    "map": Kernel(chain),
    "transposed": Kernel(np.add, transposed=True),
    "sum": Kernel(chain, axes=(0, 1)),
    "columns": Kernel(chain, axes=(0,)),
    "transposed-sum": Kernel(np.add, transposed=True, axes=(0, 1)),
}


def _device() -> Any:
    """Imported late, so that a stock turn never loads the package."""
    return importlib.import_module("dask_devbuf._device.scheduler").current_device()


def _operands(kernel: Kernel, dtype: str, settings: Settings) -> list[Any]:
    """Each is far larger than the card's cache."""
    shape, device = (settings.size // 2,) * 2, _device()
    made = (uniform_chunk(shape, dtype, seed, settings.backend) for seed in (0, 1))
    arrays = (x if device.is_array(x) else device.upload(x) for x in made)
    return [next(arrays), next(arrays).T] if kernel.transposed else [next(arrays)]


def _seconds_each(launch: Callable[[], object], ballast: Callable[[], object]) -> float:
    """The device's time alone. The host takes about as long for a launch as a fast card does."""
    queue = _device().current_queue()
    launch()
    for _ in range(BALLAST):
        ballast()
    first = queue.record()
    for _ in range(LAUNCHES):
        launch()
    last = queue.record()
    if first.done:
        # The device has caught up with the host, so count the host's time as well.
        queue.synchronize()
        start = time.perf_counter()
        for _ in range(LAUNCHES):
            launch()
        last = queue.record()
    else:
        first.wait()
        start = time.perf_counter()
    last.wait()
    return (time.perf_counter() - start) / LAUNCHES


def _copier(nbytes: int) -> Callable[[], None]:
    device = _device()
    target, source = device.pool.allocate(nbytes), device.pool.allocate(nbytes)
    stream = device.current_queue().stream
    return lambda: device.backend.copy(target.ptr, source.ptr, nbytes, stream)


def fused(kernel: Kernel, dtype: str, settings: Settings) -> tuple[float, Any]:
    fused_pass = importlib.import_module("dask_devbuf.array._elementwise.fused").FusedPass
    kind, operands = np.dtype(dtype), _operands(kernel, dtype, settings)
    run = fused_pass(kernel.func, {}, kind, "sum" if kernel.axes else None, kernel.axes, kind)
    seconds = _seconds_each(lambda: run(*operands), _copier(operands[0].nbytes))
    return seconds, fingerprint(run(*operands))


def copy(kernel: Kernel, dtype: str, settings: Settings) -> tuple[float, Any]:
    """Its values, which the kernel's must equal, are those of the array library's own steps."""
    operands = _operands(kernel, dtype, settings)
    # A copy reads and writes each of its bytes.
    launch = _copier(operands[0].nbytes * kernel.passes // 2)
    seconds = _seconds_each(launch, launch)
    del launch
    values = kernel.func(*operands)
    if kernel.axes:
        values = values.sum(kernel.axes, "f8", keepdims=True).astype(dtype)
    return seconds, fingerprint(values)
