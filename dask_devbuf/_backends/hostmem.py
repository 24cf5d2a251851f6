"""Host memory by address: whole pages from the system, and NumPy views of them."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

BYTE = np.dtype("u1")
ALIGNMENT = 256
HUGE_PAGE = 2 * 2**20
#: From this size a block is mapped by itself, so that freeing it shrinks the process.
MAPPED_FROM = 2**18


class _Exporter:
    """The base object of a NumPy view. Every sub-view keeps it alive, and so the owner too."""

    __slots__ = ("__array_interface__", "owner")

    def __init__(self, ptr: int, nbytes: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "data": (ptr, False),
            "shape": (nbytes,),
            "typestr": "|u1",
            "version": 3,
        }


def host_bytes(ptr: int, nbytes: int, owner: object) -> NDArray[np.uint8]:
    """The *nbytes* at *ptr*, as an array that keeps *owner* alive."""
    return np.asarray(_Exporter(ptr, nbytes, owner))


def span(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> int:
    """The extent in bytes of an array that is not empty and has no negative stride."""
    return itemsize + sum(step * (n - 1) for n, step in zip(shape, strides, strict=True))


def host_view(
    ptr: int,
    owner: object,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    strides: tuple[int, ...] | None,
) -> NDArray[Any]:
    """An array over the memory at *ptr* that keeps *owner* alive. No stride is negative."""
    nbytes = dtype.itemsize
    for length in shape:
        nbytes *= length
    if not nbytes:
        return np.empty(shape, dtype)
    if strides is not None:
        nbytes = span(shape, strides, dtype.itemsize)
    data = host_bytes(ptr, nbytes, owner)
    if strides is None and dtype is BYTE and len(shape) == 1:
        return data
    return np.ndarray(shape, dtype, data, strides=strides)


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def host_owner(view: object) -> object:
    """The object that owns the memory of *view*, found through any arrays and memoryviews."""
    while True:
        if isinstance(view, np.ndarray) and view.base is not None:
            view = view.base
        elif isinstance(view, memoryview):
            view = view.obj
        else:
            return view.owner if isinstance(view, _Exporter) else view


def copy_bytes(target: int, source: int, nbytes: int) -> None:
    """Copy between host addresses, without the GIL."""
    if nbytes:
        np.copyto(host_bytes(target, nbytes, None), host_bytes(source, nbytes, None))


def copy_rows(
    target: int, target_pitch: int, source: int, source_pitch: int, width: int, height: int
) -> None:
    """Copy *height* rows of *width* bytes between host addresses, without the GIL."""
    np.copyto(
        host_view(target, None, (height, width), BYTE, (target_pitch, 1)),
        host_view(source, None, (height, width), BYTE, (source_pitch, 1)),
    )


class Pages:
    """Hands out aligned blocks of ordinary memory by address. Thread-safe."""

    def __init__(self) -> None:
        self._blocks: dict[int, NDArray[np.uint8]] = {}

    def allocate(self, nbytes: int) -> int:
        alignment = HUGE_PAGE if nbytes >= 2 * HUGE_PAGE else ALIGNMENT
        if nbytes < MAPPED_FROM:
            block = np.empty(nbytes + alignment, BYTE)
        else:
            try:
                mapping = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise MemoryError(str(error)) from error
            if alignment == HUGE_PAGE:
                # Only Linux has this hint, and only some of its kernels take it.
                with suppress(AttributeError, OSError):
                    mapping.madvise(mmap.MADV_HUGEPAGE)
            block = np.frombuffer(mapping, BYTE)
        ptr = -(-address(block) // alignment) * alignment
        self._blocks[ptr] = block
        return ptr

    def free(self, ptr: int) -> object:
        """Forget a block. Its memory stays mapped for as long as the returned object lives."""
        return self._blocks.pop(ptr)
