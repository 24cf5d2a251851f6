"""Copies bytes between a device and the host. Each copy is complete when it returns."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from dask_devbuf._backends.hostmem import address, copy_bytes
from dask_devbuf._device.block import Block
from dask_devbuf._device.layout import Rows
from dask_devbuf._device.queue import Mark, Queue

#: Pageable memory is moved through two pinned slots of this size, so that the host
#: fills or drains one while the device works on the other.
SLOT_BYTES = 8 * 2**20
#: Below this many bytes, the driver's own staging of pageable memory is quicker than ours.
PINNING_PAYS_FROM = 2**16


def take_slots(nbytes: int, allocate: Callable[[int], Block | None]) -> list[Block]:
    """Pinned slots to copy *nbytes* through; none for a small copy, or if too few are free."""
    if nbytes < PINNING_PAYS_FROM:
        return []
    size, count = min(SLOT_BYTES, nbytes), 1 + (nbytes > SLOT_BYTES)
    slots = [slot for _ in range(count) if (slot := allocate(size))]
    return slots if len(slots) == count else []


def download(queue: Queue, data: NDArray[np.uint8], source: int, slots: list[Block]) -> None:
    """Fill *data* from the device address *source*."""
    target = address(data)
    pending: tuple[Mark, int, int, int] | None = None
    try:
        if not slots:
            queue.backend.copy(target, source, data.nbytes, queue.stream)
            return
        for turn, start in enumerate(range(0, data.nbytes, SLOT_BYTES)):
            slot, count = slots[turn % 2].ptr, min(SLOT_BYTES, data.nbytes - start)
            queue.backend.copy(slot, source + start, count, queue.stream)
            previous, pending = pending, (queue.record(), target + start, slot, count)
            if previous:
                previous[0].wait()
                copy_bytes(*previous[1:])
    finally:
        queue.synchronize()
    if pending:
        copy_bytes(*pending[1:])


def download_rows(queue: Queue, data: NDArray[np.uint8], source: int, plan: Iterable[Rows]) -> None:
    """Fill *data* by the copies in *plan*, whose offsets are from the device address *source*."""
    target = address(data)
    try:
        for rows in plan:
            placed = rows._replace(target=target + rows.target, source=source + rows.source)
            queue.backend.copy_rows(*placed, queue.stream)
    finally:
        queue.synchronize()


def upload(queue: Queue, target: int, data: NDArray[np.uint8], slots: list[Block]) -> None:
    """Copy *data* to the device address *target*."""
    source = address(data)
    marks: list[Mark] = []
    try:
        if not slots:
            queue.backend.copy(target, source, data.nbytes, queue.stream)
            return
        for turn, start in enumerate(range(0, data.nbytes, SLOT_BYTES)):
            slot, count = slots[turn % 2].ptr, min(SLOT_BYTES, data.nbytes - start)
            if turn >= 2:
                marks[turn - 2].wait()
            copy_bytes(slot, source + start, count)
            queue.backend.copy(target + start, slot, count, queue.stream)
            marks.append(queue.record())
    finally:
        queue.synchronize()
