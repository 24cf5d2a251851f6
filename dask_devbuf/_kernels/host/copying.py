"""Copies pieces that are too large for the cache, with non-temporal stores that bypass it.

An ordinary store first reads the line that it overwrites, which is a third of a copy's traffic.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import Any

from dask_devbuf._kernels.host.builder import Builder, Integer
from dask_devbuf._kernels.host.memory import CACHE_LINE, Memory
from dask_devbuf._kernels.host.processor import KERNEL_NAME, Kernel, this_processor
from dask_devbuf._kernels.pieces import CopyLoop, byte_loops

#: A copy of fewer bytes may still be in the cache when it is next read.
STREAMS_FROM = 2**23
#: Shorter runs are left to NumPy. A ragged run starts or ends inside a cache line, which is slow.
SHORTEST_RUN, SHORTEST_RAGGED_RUN = 1024, 4096
#: How many rows are copied side by side. One alone waits for memory most of the time.
ROWS = 8
LOOPS = 2

_LINE = f"<{CACHE_LINE // 8} x i64>"


def copy_all(pairs: Sequence[tuple[Any, Any]]) -> None:
    streams = sum(target.nbytes for target, _ in pairs) >= STREAMS_FROM
    for target, source in pairs:
        run, loops = byte_loops(target, source) if streams and target.size else (0, [])
        if not (0 < len(loops) <= LOOPS and _gains(target.ctypes.data, run, loops[0])):
            target[...] = source
            continue
        loops += [CopyLoop(1, 0, 0)] * (LOOPS - len(loops))
        numbers = [target.ctypes.data, source.ctypes.data, run, *loops[0], *loops[1]]
        _copier()(struct.pack(f"{len(numbers)}q", *numbers))


def _gains(target: int, run: int, rows: CopyLoop) -> bool:
    is_ragged = (target | run | rows.target_stride) % CACHE_LINE
    return rows.length >= 4 * ROWS and run >= (SHORTEST_RAGGED_RUN if is_ragged else SHORTEST_RUN)


@functools.cache
def _copier() -> Kernel:
    builder = Builder()
    first = builder.value("ptrtoint i8* %arguments to i64")
    target, source, run, *numbers = (
        builder.load(builder.integer("add", first, 8 * i), "i64") for i in range(3 + 3 * LOOPS)
    )
    inner, outer = numbers[:3], numbers[3:]
    last_group = builder.integer("sub", inner[0], ROWS)
    with builder.loop(0, outer[0]) as plane, builder.loop(0, inner[0], ROWS) as group:
        # The last group overlaps the one before, and copies some rows again.
        group, rows = builder.lesser(group, last_group), list[tuple[str, ...]]()
        for row in (builder.integer("add", group, i) for i in range(ROWS)):
            into, out_of = (
                builder.moved(builder.moved(start, plane, outer[i]), row, inner[i])
                for i, start in enumerate((target, source), 1)
            )
            rows.append((into, out_of, *_copy_ends(builder, into, out_of, run)))
        _copy_lines(builder, rows, run, builder.integer("mul", inner[2], ROWS))
    builder.fence()
    return Kernel(builder.source(KERNEL_NAME), this_processor())


def _copy_ends(builder: Builder, target: str, source: str, run: str) -> tuple[str, str]:
    """Copy the bytes outside the target's whole lines. Return the first and last line's offsets."""
    head = builder.integer("and", builder.integer("sub", 0, target), CACHE_LINE - 1)
    lines = builder.integer("and", builder.integer("sub", run, head), -CACHE_LINE)
    tail = builder.integer("add", head, lines)
    for start, stop in ((0, head), (tail, run)):
        with builder.loop(start, stop) as at:
            byte = builder.load(builder.integer("add", source, at), "i8")
            builder.store(builder.integer("add", target, at), "i8", byte)
    return head, builder.integer("sub", tail, CACHE_LINE)


def _copy_lines(builder: Builder, rows: list[tuple[str, ...]], run: str, ahead: Integer) -> None:
    """Copy the whole cache lines. A row with one line fewer than others copies its last twice."""
    with builder.loop(0, builder.integer("and", run, -CACHE_LINE), CACHE_LINE) as done:
        for target, source, first, last in rows:
            at = builder.lesser(builder.integer("add", first, done), last)
            address = builder.integer("add", source, at)
            Memory(builder, 1).prefetch(builder.integer("add", address, ahead), CACHE_LINE)
            builder.stream(builder.integer("add", target, at), _LINE, builder.load(address, _LINE))
