"""Describes the copy of one strided array into another as loops over runs of bytes."""

from __future__ import annotations

from typing import Any, NamedTuple


class CopyLoop(NamedTuple):
    length: int
    #: In bytes.
    target_stride: int
    source_stride: int


def byte_loops(target: Any, source: Any) -> tuple[int, list[CopyLoop]]:
    """Return the bytes in a run contiguous in both, and the loops over runs, innermost first."""
    axes = map(CopyLoop, target.shape, target.strides, source.strides)
    loops = [CopyLoop(target.itemsize, 1, 1)]
    for axis in sorted((x for x in axes if x.length > 1), key=lambda x: abs(x.target_stride)):
        inner = loops[-1]
        if axis[1:] == (inner.length * inner.target_stride, inner.length * inner.source_stride):
            loops[-1] = inner._replace(length=inner.length * axis.length)
        else:
            loops.append(axis)
    return loops[0].length, loops[1:]
