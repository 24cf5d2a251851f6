"""Counts what P2P shuffles write against ``max-spill``, which Dask applies to spills alone."""

from __future__ import annotations

import errno
import logging
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

from dask.utils import format_bytes
from distributed import Worker
from distributed.utils import nbytes

from dask_devbuf._compat.patches import Feature, Patch

logger = logging.getLogger(__name__)


class SharedDisk:
    """Shares ``max-spill`` out in a process with one worker, on whose event loop P2P writes."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._limit = int(worker.memory_manager.max_spill)
        self._written: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def enforce(self, undo: ExitStack) -> None:
        if self._limit and Feature.POD_DISK.is_on():
            Patch.P2P_WRITE.wrap(undo, self._write)
            Patch.P2P_CLOSE.wrap(undo, self._close)

    def _write(
        self, write: Callable[..., None], buffer: Any, frames: Iterable[Any], name: str
    ) -> None:
        frames = list(frames)
        size, spilled = sum(map(nbytes, frames)), getattr(self._worker.data, "spilled_total", None)
        if size + sum(self._written.values()) + (spilled.disk if spilled else 0) > self._limit:
            logger.error(
                "A shuffle and the spilled results need more than this worker's %s of disk. "
                "Raise the chart's spillSize, or add workers.",
                format_bytes(self._limit),
            )
            # Dask fails the shuffle with an error of its own for this.
            raise OSError(errno.ENOSPC, "distributed.worker.memory.max-spill is reached")
        write(buffer, frames, name)
        self._written[buffer] = self._written.get(buffer, 0) + size
        self._leave_the_rest_to_spills()

    async def _close(self, close: Callable[..., Any], buffer: Any) -> None:
        try:
            await close(buffer)
        finally:
            self._written.pop(buffer, None)
            self._leave_the_rest_to_spills()

    def _leave_the_rest_to_spills(self) -> None:
        rest, data = self._limit - sum(self._written.values()), self._worker.data
        self._worker.memory_manager.max_spill = rest
        # The plugin's store has Dask's own mapping as its host tier.
        if (disk := getattr(getattr(data, "host", data), "_slow_uncached", None)) is not None:
            disk.max_weight = rest
